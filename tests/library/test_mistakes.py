import numpy as np
import pytest
import scipy

from bda_jax.metrics.mistakes import count_mistakes, expected_error, fit_error_curve


def drawn(random, num_groups, size, overconfidence):
    """Confidences and mistakes, which are the same throughout a group."""
    log_odds = random.normal(-3, 1.5, num_groups)
    is_wrong = random.random(num_groups) < scipy.special.expit(log_odds + overconfidence)
    parts = scipy.special.expit(-log_odds), is_wrong, np.arange(num_groups)
    return [np.repeat(part, size) for part in parts]


@pytest.mark.parametrize("size, overconfidence", [(1, 0), (1, 1), (1, -1), (8, 0.5)])
def test_the_intervals_cover_the_truth_even_if_the_confidence_is_off(size, overconfidence):
    random, covered = np.random.RandomState(0), []
    error = drawn(random, 200_000, 1, overconfidence)[1].mean()
    for _ in range(100):
        curve = fit_error_curve(*drawn(random, 150, size, overconfidence))
        confidence, is_wrong, groups = drawn(random, 600 // size, size, overconfidence)
        count, rate = (f(curve, confidence, groups) for f in (count_mistakes, expected_error))
        covered.append([count.low <= is_wrong.sum() <= count.high, rate.low <= error <= rate.high])
    assert (np.sum(covered, axis=0) >= 90).all()


def test_many_examples_overrule_the_confidence():
    random = np.random.RandomState(0)
    curve = fit_error_curve(*drawn(random, 20_000, 1, 2))
    confidence, is_wrong, groups = drawn(random, 20_000, 1, 2)
    count = count_mistakes(curve, confidence, groups)
    assert count.value == pytest.approx(is_wrong.sum(), rel=0.04)
    assert count.high - count.low < 0.4 * count.value


@pytest.mark.parametrize("confidence", [0.0, 1.0])
@pytest.mark.parametrize("count", [0, 1, 50])
def test_an_interval_stays_within_the_predictions_that_there_are(confidence, count):
    curve = fit_error_curve(np.full(20, confidence), np.arange(20) < 20 * confidence, np.arange(20))
    value, low, high = count_mistakes(curve, np.full(count, confidence), np.zeros(count, int))
    assert 0 <= low <= value <= high <= count
