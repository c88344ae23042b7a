"""The weights of a sum of kernels, by the marginal likelihood of the labels."""

import numpy as np
from jaxtyping import Float

from bda_jax.heads.exact import solved
from bda_jax.heads.fit import Labelling

_UPDATES = 6
"""Stopping early regularises: with few labels, the evidence's very maximum predicts worse."""
_INITIAL_NOISE, _LEAST_NOISE = 0.05, 0.01


def maximise_evidence(
    terms: Float[np.ndarray, "N N J"], starts: Float[np.ndarray, "*S J"], labelling: Labelling
) -> tuple[Float[np.ndarray, " J"], float]:
    """`fitted_weights` for a classifier's centred one-hot labels."""
    target_variance = (labelling.num_classes - 1) / labelling.num_classes**2
    return fitted_weights(terms, starts, labelling.targets, target_variance=target_variance)


def fitted_weights(
    terms: Float[np.ndarray, "N N J"],
    starts: Float[np.ndarray, "*S J"],
    targets: Float[np.ndarray, "N K"],
    *,
    target_variance: float = 1.0,
    least_noise: float = _LEAST_NOISE,
    constant: float = 0.0,
) -> tuple[Float[np.ndarray, " J"], float]:
    """The terms' weights and the noise variance, from the best of some `starts`.

    A start is the terms' fractions of the variance, and a term that starts at 0 stays there.
    For C = sum_j w_j K_j, with the noise as one term, each of MacKay's (1992) updates multiplies
    w_j by tr(alpha^T K_j alpha) / (K tr(C^-1 K_j)), the ratio of its gradient's two parts.

    Args:
        least_noise: As a fraction of `target_variance`.
        constant: A fixed covariance of every pair, likewise.
    """
    count, num_outputs = targets.shape
    targets = targets / target_variance**0.5
    variances = np.append(np.trace(terms) / count - terms.mean((0, 1), np.float64) + 1e-4, 1)
    each = np.dstack([terms, np.eye(count, dtype=np.float32)]) / np.float32(variances)
    each = each.reshape(count * count, -1)

    def ascended(start: np.ndarray) -> tuple[float, np.ndarray]:
        weights = np.append(start, _INITIAL_NOISE).astype(np.float32)
        for _ in range(_UPDATES):
            covariance = (each @ weights).reshape(count, count) + constant
            _, alpha, precision, evidence = solved(covariance, targets)
            # Rounding can take either sum below zero for a term that hardly varies.
            gain, cost = (
                np.maximum(part.ravel() @ each, 1e-3)
                for part in (alpha @ alpha.T / num_outputs, precision)
            )
            weights *= gain / cost
            weights[-1] = max(weights[-1], least_noise)
        return float(evidence), weights

    _, weights = max(map(ascended, np.atleast_2d(starts)), key=lambda found: found[0])
    weights = np.maximum(target_variance * weights / variances, 1e-12).astype(np.float32)
    return weights[:-1], float(weights[-1])
