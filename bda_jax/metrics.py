"""Scores of predictions and of samples, computed with NumPy in float64."""

import numpy as np
from jaxtyping import ArrayLike, Float, Int, Real

__all__ = ["classification_scores", "within_class_spread"]


def classification_scores(
    log_probs: Float[ArrayLike, "N K"], labels: Int[ArrayLike, " N"], *, num_bins: int = 15
) -> dict[str, float | None]:
    """Score predictive log probabilities.

    Returns:
        `error`, a fraction; `nlpd` = -(1/N) sum_n log p(y_n | x_n); `nlpd_misclassified`, that
        mean over the mistakes, or None without any; and `ece` = sum_b (N_b / N) |accuracy_b -
        confidence_b|, over `num_bins` equal bins of the top probability.
    """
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
    surprise = -log_probs[np.arange(len(labels)), labels]
    correct = log_probs.argmax(axis=1) == labels
    confidence = np.exp(log_probs.max(axis=1))
    bins = np.digitize(confidence, np.linspace(0, 1, num_bins + 1)[1:-1], right=True)
    return {
        "error": float(np.mean(~correct)),
        "nlpd": float(surprise.mean()),
        "nlpd_misclassified": None if correct.all() else float(surprise[~correct].mean()),
        "ece": float(np.abs(np.bincount(bins, weights=correct - confidence)).sum() / len(labels)),
    }


def within_class_spread(images: Real[ArrayLike, "N H W C"], labels: Int[ArrayLike, " N"]) -> float:
    """Each pixel's standard deviation within a class, averaged over pixels and classes.

    A generator with one image per class scores 0. Classes with a single image are left out.
    """
    images, labels = np.asarray(images), np.asarray(labels)
    classes, counts = np.unique(labels, return_counts=True)
    spreads = [
        images[labels == label].std(axis=0, ddof=1, dtype=np.float64).mean()
        for label in classes[counts > 1]
    ]
    return float(np.mean(spreads)) if spreads else 0.0
