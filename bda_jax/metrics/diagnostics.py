"""A closer look at predictions: 95% intervals, recall and reliability.

The intervals cover the draw of the scored images, not that of the training run.
"""

from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from bda_jax._core.groups import Groups, numbered
from bda_jax.metrics.scores import Outcomes, confidence_bins

_TAIL = 0.025
_SIMULATIONS = 400
_MAX_BINS = 15
_FEWEST_FOR_AN_INTERVAL = 5


class Estimate(NamedTuple):
    """A value and its interval, which is NaN where there are too few images for one."""

    value: float
    low: float
    high: float


class Bin(NamedTuple):
    size: int
    confidence: float
    accuracy: Estimate


def proportion(hits: float, count: float) -> Estimate:
    """hits / count with Clopper and Pearson's interval. Neither need be whole."""
    low = scipy.special.betaincinv(hits, count - hits + 1, _TAIL) if hits > 0 else 0
    high = scipy.special.betaincinv(hits + 1, count - hits, 1 - _TAIL) if hits < count else 1
    return Estimate(float(hits / count), float(low), float(high))


def _effective_count(weights: Float[np.ndarray, " N"], groups: Groups) -> float:
    """Kish's, as if a group's images were all right or all wrong."""
    return weights.sum() ** 2 / np.sum(np.bincount(groups, weights) ** 2)


def fraction(
    is_hit: Bool[np.ndarray, " N"], groups: Groups, weights: Float[np.ndarray, " N"] | None = None
) -> Estimate:
    """The weighted mean, with the interval of as many lone images as the groups are worth."""
    weights = np.ones(len(is_hit)) if weights is None else weights
    value, count = float(np.average(is_hit, weights=weights)), _effective_count(weights, groups)
    return proportion(value * count, count)._replace(value=value)


def _mean_loss(losses: Float[np.ndarray, " N"], groups: Groups) -> Estimate:
    """With the gamma interval of Fay and Feuer (1997), for a sum of rare, large terms.

    Its upper end allows for one more group, with as large a loss as could have been missed.
    """
    mean, totals = losses.mean(), np.bincount(numbered(groups, len(groups)), losses) / len(losses)
    if len(totals) < _FEWEST_FOR_AN_INTERVAL:
        return Estimate(mean, np.nan, np.nan)
    missed = max(totals.max(), np.log(len(totals)) / len(totals))

    def quantile(mean: float, variance: float, level: float) -> float:
        return (
            scipy.special.gammaincinv(mean**2 / variance, level) * variance / mean
            if variance > 0
            else mean
        )

    variance = np.sum(
        (totals - np.bincount(numbered(groups, len(groups))) * mean / len(losses)) ** 2
    )
    high = quantile(mean + missed, variance + missed**2, 1 - _TAIL)
    return Estimate(mean, quantile(mean, variance, _TAIL), high)


def scores(per_image: Outcomes, groups: Groups) -> dict[str, Estimate | None]:
    """The error and the NLPDs of `metrics.classification_scores`, with intervals."""
    wrong = ~per_image.correct
    return {
        "error": fraction(wrong, groups),
        "nlpd": _mean_loss(per_image.nll, groups),
        "nlpd_misclassified": _mean_loss(per_image.nll[wrong], groups[wrong])
        if wrong.any()
        else None,
    }


def ece_if_calibrated(per_image: Outcomes) -> float:
    """The ECE that 19 in 20 calibrated models with these confidences stay under, by simulation.

    The ECE is biased upwards by about this much, so no interval around it covers the truth.
    """
    random = np.random.default_rng(0)
    eces = [
        per_image._replace(correct=random.random(len(per_image.bins)) < per_image.confidence).ece
        for _ in range(_SIMULATIONS)
    ]
    return float(np.quantile(eces, 0.95))


def recalls(
    is_correct: Bool[np.ndarray, " N"], labels: Int[np.ndarray, " N"], groups: Groups, count: int
) -> list[Estimate | None]:
    """That of each of `count` classes; None for one without images."""
    members = (labels == k for k in range(count))
    return [fraction(is_correct[own], groups[own]) if own.any() else None for own in members]


def balanced_error(
    is_correct: Bool[np.ndarray, " N"], labels: Int[np.ndarray, " N"], groups: Groups
) -> Estimate:
    """1 - the mean recall of the classes that have images."""
    return fraction(~is_correct, groups, 1 / np.bincount(labels)[labels])


def auroc(scores: Float[np.ndarray, " N"], is_positive: Bool[np.ndarray, " N"]) -> float | None:
    """The probability that a positive outscores a negative; None unless there are both."""
    negatives, positives = np.sort(scores[~is_positive]), scores[is_positive]
    below = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(below.mean() / 2 / len(negatives)) if len(negatives) and len(positives) else None


def reliability(per_image: Outcomes, groups: Groups) -> list[Bin]:
    """The mean confidence and the accuracy in N^(1/3) equal bins of confidence, at most 15."""
    bins = confidence_bins(
        per_image.confidence, min(round(len(per_image.bins) ** (1 / 3)), _MAX_BINS)
    )
    members = [bins == number for number in np.unique(bins)]
    return [
        Bin(
            int(inside.sum()),
            per_image.confidence[inside].mean(),
            fraction(per_image.correct[inside], groups[inside]),
        )
        for inside in members
    ]


def rejection_errors(per_image: Outcomes) -> Float[np.ndarray, " N"]:
    """Entry n is the error on what is left once the n least confident images are rejected."""
    wrong = ~per_image.correct[np.argsort(-per_image.confidence, kind="stable")]
    return (np.cumsum(wrong) / np.arange(1, len(wrong) + 1))[::-1]
