import numpy as np
import pytest

from bda_jax import metrics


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
    assert metrics.within_class_spread(images, labels) == 0
    images[1] = 12
    assert metrics.within_class_spread(images, labels) == pytest.approx(np.sqrt(2) / 2)
