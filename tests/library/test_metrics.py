import numpy as np
import pytest

from bda_jax import metrics
from bda_jax.metrics import diagnostics
from bda_jax.metrics.samples import class_spreads
from bda_jax.metrics.scores import outcomes
from tests.marks import slow


def calibrated_predictions(count, seed=0):
    """Log probabilities of five classes, and labels drawn from them."""
    random = np.random.default_rng(seed)
    log_probs = metrics.apply_temperature(2 * random.normal(size=(count, 5)), 1)
    return log_probs, (log_probs + random.gumbel(size=log_probs.shape)).argmax(axis=1)


def test_scores_worked_by_hand():
    probs = np.array([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7], [0.45, 0.55]])
    scores = metrics.classification_scores(np.log(probs), np.array([0, 1, 1, 0]))
    assert scores == pytest.approx(
        {
            "error": 0.5,
            "nlpd": -np.log([0.9, 0.1, 0.7, 0.45]).mean(),
            "nlpd_misclassified": -np.log([0.1, 0.45]).mean(),
            "ece": (2 * abs(0.5 - 0.9) + 0.3 + 0.55) / 4,
        }
    )


def test_without_mistakes_their_nlpd_is_none():
    scores = metrics.classification_scores(np.array([[0.0, -200.0]]), np.array([0]))
    assert scores == {"error": 0, "nlpd": 0, "nlpd_misclassified": None, "ece": 0}


@pytest.mark.parametrize("labels", [[[0], [1]], [0], [0, 2], [-1, 0]])
def test_labels_that_do_not_fit_are_refused(labels):
    with pytest.raises(ValueError, match=r"expected .* given"):
        metrics.classification_scores(np.zeros((2, 2)), np.array(labels))


def test_spread_ignores_differences_between_classes():
    labels = np.array([0, 0, 1, 1, 2])
    images = np.array([10, 10, 200, 200, 7], np.uint8).reshape(5, 1, 1, 1)
    assert class_spreads(images, labels) == {0: 0, 1: 0}
    images[1] = 12
    assert class_spreads(images, labels) == pytest.approx({0: np.sqrt(2), 1: 0})


def test_a_temperature_of_two_takes_square_roots():
    tempered = metrics.apply_temperature(np.array([[np.log(0.9), np.log(0.1)], [0, -5000]]), 2)
    np.testing.assert_allclose(tempered, [np.log([0.75, 0.25]), [0, -2500]])
    for temperature in 0, -1, np.inf, np.nan:
        with pytest.raises(ValueError, match="positive, finite temperature"):
            metrics.apply_temperature(tempered, temperature)


@pytest.mark.parametrize("factor", [0.3, 1, 4, 40])
def test_the_fitted_temperature_undoes_a_scaling(factor):
    log_probs, labels = calibrated_predictions(5000)
    assert metrics.fit_temperature(factor * log_probs, labels) == pytest.approx(factor, rel=0.06)


@pytest.mark.parametrize("count", [1, 30])
@pytest.mark.parametrize("margin", [0.1, 2, 8, 500, np.inf])
def test_few_images_without_a_mistake_do_not_make_the_model_certain(count, margin):
    log_probs = np.tile([0.0, -margin, -margin], (count, 1))
    temperature = metrics.fit_temperature(log_probs, np.zeros(count, int))
    grid = np.exp(np.linspace(-4, 1, 5001))
    cost = count * np.log1p(2 * np.exp(-margin / grid)) + (np.log(grid) / 0.5) ** 2 / 2
    assert temperature == pytest.approx(grid[cost.argmin()], rel=1e-3)
    if margin < 8:
        assert np.exp(metrics.apply_temperature(log_probs, temperature)[0, 0]) < 0.98
    else:
        assert temperature == pytest.approx(1, abs=0.05)


def test_few_images_with_confident_mistakes_raise_the_temperature():
    """A tenth of them are wrong, which a margin of log 9 would say."""
    log_probs, labels = np.tile([0.0, -10.0], (30, 1)), np.arange(30) // 27
    assert 2.5 < metrics.fit_temperature(log_probs, labels) < 10 / np.log(9)


def test_a_proportion_has_clopper_and_pearsons_interval():
    assert diagnostics.proportion(5, 10) == pytest.approx((0.5, 0.1871, 0.8129), abs=1e-4)
    assert diagnostics.proportion(0, 30) == pytest.approx((0, 0, 1 - 0.025 ** (1 / 30)), abs=1e-4)


def test_recall_and_balanced_error_leave_out_a_class_without_images():
    labels, predicted = np.array([0] * 8 + [1] * 2), np.array([0] * 8 + [1, 2])
    seen = predicted == labels, labels, np.arange(10)
    assert [recall and recall.value for recall in diagnostics.recalls(*seen, 3)] == [1, 0.5, None]
    assert diagnostics.balanced_error(*seen).value == 0.25


def test_estimates_and_reliability_bins_agree_with_the_scores():
    log_probs, labels = calibrated_predictions(300)
    seen = outcomes(log_probs, labels)
    scores = metrics.classification_scores(log_probs, labels)
    estimated = {
        name: estimate.value for name, estimate in diagnostics.scores(seen, np.arange(300)).items()
    }
    assert estimated | {"ece": seen.ece} == pytest.approx(scores)
    bins = diagnostics.reliability(seen, np.arange(300))
    assert sum(one.size * (1 - one.accuracy.value) for one in bins) == pytest.approx(
        300 * scores["error"]
    )
    few = diagnostics.reliability(outcomes(log_probs[:27], labels[:27]), np.arange(27))
    assert len(few) <= 3 < len(bins) <= 7
    assert np.isnan(
        diagnostics.scores(outcomes(log_probs[:2], labels[:2]), np.arange(2))["nlpd"].low
    )


@pytest.mark.parametrize(("count", "shots"), [slow(20, 1), (40, 3), slow(300, 1)])
def test_intervals_cover_an_overconfident_models_true_scores(count, shots):
    def estimates(count, seed):
        log_probs, labels = (x.repeat(shots, 0) for x in calibrated_predictions(count, seed))
        seen = outcomes(metrics.apply_temperature(log_probs, 0.4), labels)
        groups = np.arange(count).repeat(shots)
        scores = diagnostics.scores(seen, groups)
        return (
            scores["error"],
            scores["nlpd"],
            diagnostics.balanced_error(seen.correct, labels, groups),
        )

    truth = np.array(estimates(100_000, 0))[:, 0]
    _, low, high = np.array([estimates(count, seed) for seed in range(1, 2001)]).transpose(2, 0, 1)
    coverage = ((low <= truth) & (truth <= high)).mean(axis=0)
    assert 0.93 <= coverage.min() <= coverage.max() < 0.995


@pytest.mark.parametrize(
    ("count", "shots", "max_error"), [(120, 1, 0.05), (300, 3, 0.05), (1000, 1, 0.02)]
)
def test_accepted_images_keep_the_promise_nine_times_in_ten(count, shots, max_error):
    """Confidence is uniform, and the error above a threshold t is 0.06 (1 - t)."""
    random, thresholds = np.random.default_rng(0), []
    for _ in range(2000):
        confidence = random.random(count)
        is_correct = random.random(count) > 0.12 * (1 - confidence)
        given = (x.repeat(shots) for x in (confidence, is_correct))
        thresholds.append(
            metrics.acceptance_threshold(*given, max_error, np.arange(count).repeat(shots))
        )
    assert np.mean(0.06 * (1 - np.array(thresholds)) <= max_error) >= 0.88
    assert np.isfinite(thresholds).mean() > 0.01


def test_too_few_examples_promise_nothing():
    found = [
        metrics.acceptance_threshold(np.linspace(0.5, 1, n), np.ones(n, bool), 0.02)
        for n in (113, 114)
    ]
    assert found == [np.inf, 0.5]


def test_the_auroc_counts_ties_as_halves():
    scores, is_positive = np.array([0.0, 1, 1, 2]), np.array([False, False, True, True])
    assert diagnostics.auroc(scores, is_positive) == 0.875


def test_a_hard_class_with_enough_labels_is_covered_too_and_no_set_is_empty():
    random, labels = np.random.default_rng(0), np.repeat([0, 1], [9000, 1000])
    margin = random.normal(np.where(labels, 0.5, -4), 1.5)
    log_probs = metrics.apply_temperature(np.stack([0 * margin, margin], axis=1), 1)
    nll = -log_probs[np.arange(10_000), labels]
    sets = metrics.label_sets(log_probs[1::2], nll[::2], 0.9, labels=labels[::2])
    assert sets.any(axis=1).all()
    assert sets[labels[1::2] == 1, 1].mean() == pytest.approx(0.9, abs=0.04)


def test_a_calibrated_models_ece_is_rarely_above_its_noise_floor():
    def is_above(seed, temperature=1):
        log_probs, labels = calibrated_predictions(300, seed)
        seen = outcomes(metrics.apply_temperature(log_probs, temperature), labels)
        return seen.ece > diagnostics.ece_if_calibrated(seen)

    assert np.mean([is_above(seed) for seed in range(200)]) == pytest.approx(0.05, abs=0.04)
    assert is_above(0, temperature=0.3)


def test_the_kernel_distance_by_hand():
    # Within the sets k is 1 and 27; between them it is 1, 1, 8 and 27.
    distance = metrics.kernel_distance(np.array([[0], [1]]), np.array([[1], [2]]))
    assert distance == pytest.approx(1 + 27 - 2 * 37 / 4)


def test_a_dropped_mode_costs_recall_and_a_false_one_precision():
    one, other, far = np.random.default_rng(0).normal(size=(3, 700, 2))
    both = np.concatenate([other, far + 100])
    assert metrics.precision_and_recall(both, one) == pytest.approx((1, 0.5), abs=0.04)
    assert metrics.precision_and_recall(one, both) == pytest.approx((0.5, 1), abs=0.04)
    with pytest.raises(ValueError, match="at least 4 rows"):
        metrics.precision_and_recall(one, other[:3])


def test_entropy_is_epistemic_where_draws_disagree_and_aleatoric_where_each_is_unsure():
    logits = np.array([[[50.0, 0], [0, 0]], [[0, 50], [0, 0]]])
    np.testing.assert_allclose(metrics.split_entropy(logits), np.log(2) * np.eye(2), atol=1e-12)


def test_the_conformal_quantile_counts_the_new_score():
    scores = np.arange(19.0, 0, -1)
    found = [metrics.conformal_quantile(scores, level) for level in (0.5, 0.9, 0.95, 0.96)]
    assert found == [10, 18, 19, np.inf]


def test_label_sets_cover_as_stated_however_overconfident_the_model():
    log_probs, labels = calibrated_predictions(20_000)
    log_probs, true = metrics.apply_temperature(log_probs, 0.2), (np.arange(20_000), labels)
    sets = metrics.label_sets(log_probs, -log_probs[true][:5000], 0.9)
    assert sets[true][5000:].mean() == pytest.approx(0.9, abs=0.015)


def test_a_batch_takes_one_image_from_each_uncertain_cluster():
    cluster = np.arange(40) // 10
    features = np.eye(4)[cluster] + 0.01 * np.random.default_rng(0).normal(size=(40, 4))
    first = np.array([0.5, 0.6, 0.7, 0.999])[cluster]
    batch = metrics.select_batch(np.log(np.stack([first, 1 - first], 1)), features, 3)
    assert cluster[batch].tolist() == [0, 1, 2]
    log_probs = np.log(np.stack([first, 1 - first], 1))
    assert cluster[metrics.select_batch(log_probs, features, 1, labelled=features[:1])] == 1


def test_a_batch_takes_a_small_cluster_of_a_large_pool_before_any_lone_image():
    cluster = np.repeat(range(13), [3000, 2000, 12, *[1] * 10])
    features = np.eye(64)[cluster] + 0.01 * np.random.default_rng(0).normal(size=(5022, 64))
    assert cluster[metrics.select_batch(None, features, 3)].tolist() == [0, 1, 2]
    assert len({*metrics.select_batch(None, features[-600:], 600)}) == 600


def test_rejecting_the_least_confident_images():
    probs = np.array([[0.9, 0.1], [0.6, 0.4], [0.2, 0.8], [0.3, 0.7]])
    errors = diagnostics.rejection_errors(outcomes(np.log(probs), np.array([0, 1, 0, 1])))
    np.testing.assert_allclose(errors, [1 / 2, 1 / 3, 1 / 2, 0])


def test_probabilities_are_refused_in_place_of_their_logarithms():
    probs = np.full((2, 2), 0.5)
    with pytest.raises(ValueError, match="expected log probabilities"):
        metrics.label_sets(probs, [0.1])
    with pytest.raises(ValueError, match="expected log probabilities"):
        metrics.select_batch(probs, probs, 1)
