"""Laplace's approximation for softmax regression on fixed features, with weights ~ N(0, I).

The Hessian has K^2 blocks. Each example's diag(p) - p p^T is replaced by c I, for the mean c of its
K - 1 nonzero eigenvalues, so that one precision B = I + Phi^T diag(c) Phi serves all classes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bda_jax.gp import strips
from bda_jax.gp.optimisation import LBFGS, minimise
from bda_jax.gp.strips import Strips
from bda_jax.kernels.distances import matmul

_TYPICAL_CURVATURE = 0.01


class Laplace(NamedTuple):
    """`factor` is the Cholesky factor of B."""

    weights: Float[Array, "F K"]
    factor: Strips
    log_evidence: Float[Array, ""]


def curvature(logits: Float[Array, "N K"]) -> Float[Array, " N"]:
    """c = tr(diag(p) - p p^T) / (K - 1)."""
    probs = jax.nn.softmax(logits)
    return jnp.sum(probs * (1 - probs), axis=1) / (logits.shape[1] - 1)


def fit(rows: Float[Array, "N F"], labels: Float[Array, "N K"], steps: int) -> Laplace:
    """The mode by L-BFGS, preconditioned with Phi^T Phi, and the precision there."""
    guess = strips.cholesky(strips.gram(rows), _TYPICAL_CURVATURE)

    def loss(point: Array) -> Array:
        weights = strips.solve_transposed(guess, point)
        log_probs = jax.nn.log_softmax(matmul(rows, weights))
        return jnp.sum(weights**2) / 2 - jnp.sum(labels * log_probs)

    start = jnp.zeros((rows.shape[1], labels.shape[1]), rows.dtype)
    point, _ = minimise(loss, start, LBFGS, steps, tolerance=0.0)
    weights = strips.solve_transposed(guess, point)
    root = jnp.sqrt(curvature(matmul(rows, weights)))
    factor = strips.cholesky(strips.gram(root[:, None] * rows), 1.0)
    log_evidence = -loss(point) - (labels.shape[1] - 1) * strips.log_determinant(factor) / 2
    return Laplace(weights, factor, log_evidence)
