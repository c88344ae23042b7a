"""Scores of predictions, computed with NumPy in float64."""

from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

_NUM_BINS = 15


class Outcomes(NamedTuple):
    """For each image: -log p(y | x), whether y is the top class, its probability and its bin."""

    nll: Float[np.ndarray, " N"]
    correct: Bool[np.ndarray, " N"]
    confidence: Float[np.ndarray, " N"]
    bins: Int[np.ndarray, " N"]

    @property
    def ece(self) -> float:
        gaps = np.bincount(self.bins, weights=self.correct - self.confidence)
        return float(np.abs(gaps).sum() / len(self.bins))


def confidence_bins(confidence: Float[np.ndarray, " N"], count: int) -> Int[np.ndarray, " N"]:
    return np.digitize(confidence, np.linspace(0, 1, count + 1)[1:-1], right=True)


def checked(
    log_probs: Float[ArrayLike, "N K"], labels: Int[ArrayLike, " N"]
) -> tuple[Float[np.ndarray, "N K"], Int[np.ndarray, " N"]]:
    log_probs, labels = np.asarray(log_probs, np.float64), np.asarray(labels)
    if log_probs.ndim != 2 or labels.shape != log_probs.shape[:1] or labels.size == 0:
        raise ValueError(
            "expected log_probs [N, K] and labels [N] with N > 0, "
            f"given {log_probs.shape} and {labels.shape}"
        )
    if labels.min() < 0 or labels.max() >= log_probs.shape[1]:
        raise ValueError(
            f"expected labels from 0 to {log_probs.shape[1] - 1}, "
            f"given {labels.min()} to {labels.max()}"
        )
    return log_probs, labels


def outcomes(log_probs: Float[ArrayLike, "N K"], labels: Int[ArrayLike, " N"]) -> Outcomes:
    log_probs, labels = checked(log_probs, labels)
    confidence = np.exp(log_probs.max(axis=1))
    return Outcomes(
        nll=-log_probs[np.arange(len(labels)), labels],
        correct=log_probs.argmax(axis=1) == labels,
        confidence=confidence,
        bins=confidence_bins(confidence, _NUM_BINS),
    )


def classification_scores(
    log_probs: Float[ArrayLike, "N K"], labels: Int[ArrayLike, " N"]
) -> dict[str, float | None]:
    """Return the error, negative log likelihood and calibration error of log probabilities.

    Returns:
        `error`, a fraction; `nlpd` = -(1/N) sum_n log p(y_n | x_n); `nlpd_misclassified`, that
        mean over the mistakes, or None without any; and `ece` = sum_b (N_b / N) |accuracy_b -
        confidence_b|, over 15 equal bins of the top probability.

    Examples:
        >>> import numpy as np
        >>> from bda_jax import metrics
        >>> log_probs = np.log([[0.9, 0.1], [0.6, 0.4]])
        >>> scores = metrics.classification_scores(log_probs, np.array([0, 1]))
        >>> scores["error"], round(scores["nlpd"], 2)
        (0.5, 0.51)
    """
    per_image = outcomes(log_probs, labels)
    nll, correct = per_image.nll, per_image.correct
    return {
        "error": float(np.mean(~correct)),
        "nlpd": float(nll.mean()),
        "nlpd_misclassified": None if correct.all() else float(nll[~correct].mean()),
        "ece": per_image.ece,
    }
