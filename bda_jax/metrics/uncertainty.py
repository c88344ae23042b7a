"""What a prediction's uncertainty is made of, and sets of labels with a stated coverage."""

import math

import numpy as np
import scipy
from jaxtyping import ArrayLike, Bool, Float, Int

from bda_jax._core.groups import groups_per_class, numbered, shares
from bda_jax.metrics.scores import checked

_DRAWS = 64
_OWN_QUANTILE = 2


def as_log_probs(given: ArrayLike) -> Float[np.ndarray, "..."]:
    """Refuses probabilities and logits, which would give a wrong answer in silence."""
    log_probs = np.asarray(given, np.float64)
    if np.any(log_probs > 1e-3):
        raise ValueError(f"expected log probabilities, given a value of {log_probs.max():.3g}")
    return log_probs


def split_entropy(
    logits: Float[ArrayLike, "S N K"],
) -> tuple[Float[np.ndarray, " N"], Float[np.ndarray, " N"]]:
    """Split the predictive entropy into its epistemic and aleatoric parts, in nats.

    That entropy is H[E p], over S draws of p = softmax(logits).

    The aleatoric part is E H[p]. The rest is the mutual information between the label and the draw.
    """
    logits = np.asarray(logits, np.float64)
    if logits.ndim != 3:
        raise ValueError(f"expected logits [S, N, K], given shape {logits.shape}")
    probs = scipy.special.softmax(logits, axis=2)
    aleatoric = scipy.special.entr(probs).sum(axis=2).mean(axis=0)
    return np.maximum(scipy.special.entr(probs.mean(axis=0)).sum(axis=1) - aleatoric, 0), aleatoric


def epistemic_fraction(
    mean: Float[np.ndarray, "N K"], variance: Float[np.ndarray, "N K"]
) -> Float[np.ndarray, " N"]:
    """For Gaussian logits. Every image gets the same draws, so its batch does not matter."""
    noise = np.random.RandomState(0).normal(size=(_DRAWS // 2, 1, mean.shape[1]))
    noise = np.concatenate([noise, -noise]) / np.sqrt(np.mean(noise**2, axis=0))
    epistemic, aleatoric = split_entropy(mean + np.sqrt(np.maximum(variance, 0)) * noise)
    return epistemic / np.maximum(epistemic + aleatoric, np.finfo(float).tiny)


def conformal_quantile(
    scores: Float[ArrayLike, " N"], coverage: float, groups: ArrayLike | None = None
) -> float:
    """Return the ceil((N + 1) coverage)-th smallest score, or infinity if there are too few.

    A new score that is exchangeable with these is no larger, with probability `coverage` or more.
    With `groups`, each has a total weight of 1, and that holds for a new group (Lee et al., 2023).
    """
    if not 0 < coverage < 1:
        raise ValueError(f"expected a coverage between 0 and 1, given {coverage}")
    values = np.asarray(scores, np.float64)
    weights, order = shares(numbered(groups, len(values))), np.argsort(values)
    rank = np.searchsorted(weights[order].cumsum(), (weights.sum() + 1) * coverage - 1e-7)
    return float(values[order[rank]]) if rank < len(values) else math.inf


def label_sets(
    log_probs: Float[ArrayLike, "N K"],
    held_out_nll: Float[ArrayLike, " M"],
    coverage: float = 0.9,
    *,
    labels: Int[ArrayLike, " M"] | None = None,
    groups: ArrayLike | None = None,
) -> Bool[np.ndarray, "N K"]:
    """Return which classes are in each image's conformal prediction set.

    A set has the likeliest class, and every class whose -log p is within the `conformal_quantile`
    of the held-out images' values.

    Sets hold the true class for `coverage` of the images, on average over images and not for each
    one. They are smallest if a held-out image whose top class was right is given a score of 0.

    Args:
        labels: The held-out images'. A class with 2 / (1 - coverage) groups of them gets a quantile
            of its own, and so that coverage by itself. The other classes share one.

    Examples:
        >>> import numpy as np
        >>> from bda_jax import metrics
        >>> held_out_nll = -np.log(np.linspace(0.3, 1, 19))  # Of held-out images' true classes.
        >>> metrics.label_sets(np.log([[0.5, 0.4, 0.1]]), held_out_nll).tolist()
        [[True, True, False]]
    """
    nll = -as_log_probs(log_probs)
    limits = label_set_limits(held_out_nll, nll.shape[1], coverage, labels, groups)
    return (nll <= limits) | (nll == nll.min(axis=1, keepdims=True))


def label_set_limits(
    held_out_nll: Float[ArrayLike, " M"],
    num_classes: int,
    coverage: float,
    labels: Int[ArrayLike, " M"] | None,
    groups: ArrayLike | None,
) -> Float[np.ndarray, " K"]:
    """The largest -log p with which each class is in one of the `label_sets`."""
    scores = np.asarray(held_out_nll)
    numbers = numbered(groups, len(scores))
    limits = np.full(num_classes, conformal_quantile(scores, coverage, numbers))
    if labels is not None:
        labels, needed = np.asarray(labels), round(_OWN_QUANTILE / (1 - coverage))
        for k in np.flatnonzero(groups_per_class(labels, numbers, num_classes) >= needed):
            limits[k] = conformal_quantile(scores[labels == k], coverage, numbers[labels == k])
    return limits


def label_suspicion(
    log_probs: Float[ArrayLike, "N K"], labels: Int[ArrayLike, " N"]
) -> Float[np.ndarray, " N"]:
    """1 - p(label), from predictions that were made without the image's own label."""
    log_probs, labels = checked(log_probs, labels)
    return 0.0 - np.expm1(
        scipy.special.log_softmax(log_probs, axis=1)[np.arange(len(labels)), labels]
    )
