"""From a model's scores to class probabilities, fitted to held-out predictions."""

from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Float, Int, Real

from bda_jax._core.groups import Groups, shares
from bda_jax.kernels.pytree import PyTree
from bda_jax.metrics.calibration import fit_temperature

USUAL_SCALE = 10.0
"""From a regression on one-hot labels to logits, before any image is held out."""
_THRESHOLD_QUANTILE = 0.99
_FEW, _BOOST_POWER = 30, 2 / 3
_MOST_COST = 0.01
_FLOOR_ROUNDS = 20


class ClassLink(PyTree):
    """p = (1 - floor) softmax(w z + (1 - w) log(frequencies)) + floor / K.

    For latent means m and their variance v, the logits are z = a factors (m + 1/K) + offsets. The
    weight w = min(1, variance_threshold / v)^max(2, r^2) is 1 for images like the training set's,
    and takes the probabilities of others towards the class frequencies. The range r of an image's
    means is near 1 for one-hot targets. Far from the data it can be ten times that, which would
    outweigh a fixed power.
    """

    log_scale: Float[ArrayLike, ""]
    variance_threshold: Float[ArrayLike, ""]
    log_frequencies: Float[ArrayLike, " K"]
    factors: Float[ArrayLike, "*K"] = 1.0
    offsets: Float[ArrayLike, "*K"] = 0.0
    floor: Float[ArrayLike, ""] = 0.0

    def __call__(self, mean: Any, variance: Any = None) -> Float[ArrayLike, "N K"]:
        """Log probabilities, as NumPy's array or JAX's, like `mean`."""
        xp = mean.__array_namespace__()
        logits = xp.exp(self.log_scale) * self.factors * (mean + 1 / mean.shape[-1]) + self.offsets
        if variance is not None:
            power = xp.maximum(2, xp.ptp(mean, axis=-1, keepdims=True) ** 2)
            excess = xp.mean(variance, axis=-1, keepdims=True) / self.variance_threshold
            weight = xp.maximum(excess, 1) ** -power
            logits = weight * logits + (1 - weight) * self.log_frequencies
        logits = logits - xp.max(logits, axis=-1, keepdims=True)
        log_probs = logits - xp.log(xp.sum(xp.exp(logits), axis=-1, keepdims=True))
        with np.errstate(divide="ignore"):
            uniform = xp.log(self.floor) - np.float32(np.log(mean.shape[-1]))
        return xp.logaddexp(xp.log1p(-self.floor) + log_probs, uniform)  # type: ignore[operator]


def boosts_of(class_counts: Real[np.ndarray, "... K"]) -> Float[np.ndarray, "... K"]:
    """(1 + 30 / n)^(2/3) for a class of n examples, since a model underrates a class of few."""
    return (1 + _FEW / np.maximum(class_counts, 1)) ** _BOOST_POWER


def fit_link(
    mean: Float[np.ndarray, "N K"],
    variance: Float[np.ndarray, "N K"] | None,
    labels: Int[np.ndarray, " N"],
    groups: Groups,
    class_counts: Int[np.ndarray, " K"],
    *,
    equal_recall: bool = False,
    scale: float | None = None,
) -> ClassLink:
    """The link for held-out moments, in which each group counts once.

    Rare classes get as much of their `boosts_of` as costs at most a point of held-out error.
    The floor is the most probable one after one imagined mistake that the scores did not foresee.
    So with G groups no probability is above about 1 - 1/G, which is all that they can show.

    Args:
        equal_recall: Give the whole boosts, and divide each probability by n + 30.
        scale: a, if a m are logits already. Then the boosts multiply the probabilities, and not the
            means. By default a is `USUAL_SCALE` over the fitted temperature.
    """
    counts, weights = np.maximum(class_counts, 1), shares(groups)
    frequencies, boosts = (counts / counts.sum()).astype(np.float32), boosts_of(counts)
    shifted = mean + 1 / len(counts)

    def error(power: float) -> float:
        scores = scale * mean + power * np.log(boosts) if scale else shifted * boosts**power
        return weights @ (scores.argmax(axis=1) != labels)

    allowed = np.inf if equal_recall else error(0) + _MOST_COST * weights.sum()
    boosts = boosts ** max(power for power in np.linspace(0, 1, 7) if error(power) <= allowed)
    boosts = (boosts / (boosts @ frequencies)).astype(np.float32)
    factors = np.ones_like(boosts) if scale else boosts
    offsets = np.log(boosts / factors / (counts + _FEW) ** equal_recall, dtype=np.float32)
    if scale is None:
        logits = USUAL_SCALE * factors * shifted
        scale = USUAL_SCALE / (fit_temperature(logits, labels, weights) if len(labels) else 1)
    threshold = np.inf
    if variance is not None and len(labels):
        threshold = max(np.quantile(variance.mean(axis=1), _THRESHOLD_QUANTILE), 1e-30)
    log_scale, log_frequencies = np.float32(np.log(scale)), np.log(frequencies)
    link = ClassLink(log_scale, np.float32(threshold), log_frequencies, factors, offsets)
    of_label = np.exp(np.asarray(link(mean))[np.arange(len(labels)), labels], dtype=float)
    imagined, floor = len(counts) / (len(counts) - 1), 0.0
    for _ in range(_FLOOR_ROUNDS):  # EM, for the mixture's weight.
        unforeseen = floor / np.maximum(floor + (1 - floor) * len(counts) * of_label, 1e-300)
        floor = (imagined + weights @ unforeseen) / (imagined + weights.sum() + 1)
    return link.replace(floor=np.float32(floor))
