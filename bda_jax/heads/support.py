"""Where a `token_gp` sees the evidence for a class, and which training images it leans on."""

from typing import Any

import jax
import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from bda_jax.gp import ExactPosterior, SparsePosterior
from bda_jax.gp.held_out import downdate
from bda_jax.heads.batches import covariance, in_tiles
from bda_jax.heads.fit import Fit
from bda_jax.heads.pool import SelfTrained
from bda_jax.heads.text import WithPriorMean
from bda_jax.kernels.tokens import AnyTokens

_by_patch = jax.jit(lambda kernel, x, z: kernel.by_patch(x, z))


def _residual(fit: Fit) -> Any:
    return fit.posterior.residual if isinstance(fit.posterior, WithPriorMean) else fit.posterior


def uses_pool(fit: Fit) -> bool:
    return isinstance(_residual(fit), SelfTrained)


def labelled_posterior(fit: Fit) -> Any:
    """The posterior given the labels alone, without a pool or a prior mean."""
    return _residual(fit).labelled if uses_pool(fit) else _residual(fit)


def solved_without(
    posterior: ExactPosterior, b: Float[np.ndarray, "M B"], is_absent: Bool[np.ndarray, "B M"]
) -> Float[np.ndarray, "M B"]:
    """C^-1 b, with each column's absent examples left out."""
    solved = scipy.linalg.cho_solve((posterior.factor, True), b)
    for at in np.flatnonzero(is_absent.any(axis=1)):
        root = downdate(posterior.factor, is_absent[at])
        solved[:, at] -= root @ (root.T @ b[:, at])
    return solved


def example_weights(
    fit: Fit, x: AnyTokens, is_absent: Bool[np.ndarray, "B N"]
) -> Float[np.ndarray, "B N"]:
    """Return C^-1 k, the weight of each of an exact posterior's targets in the mean at `x`."""
    posterior = labelled_posterior(fit)
    between = in_tiles(covariance, posterior.prior.kernel, posterior.inputs, x)
    return solved_without(posterior, between, is_absent).T


def support_maps(
    fit: Fit,
    x: AnyTokens,
    classes: Int[np.ndarray, " B"],
    is_absent: Bool[np.ndarray, "B N"],
    shape: tuple[int, int],
) -> Float[np.ndarray, "B h w"]:
    """Each patch's part of the labelled examples' latent mean for a class, spread around its place.

    A map's sum is that mean, less the part of the class tokens, which have no place. An exact GP
    leaves out the examples that are absent.
    """
    if isinstance(posterior := labelled_posterior(fit), SparsePosterior):
        kernel, z = posterior.features.kernel, posterior.features.inducing
        alpha = np.asarray(posterior.features.inverses[0]).T @ np.asarray(posterior.weights)
        alpha = alpha[:, classes]
    else:
        kernel, z = posterior.prior.kernel, posterior.inputs
        alpha = solved_without(posterior, np.asarray(posterior.targets)[:, classes], is_absent)
    parts, places = jax.device_get(_by_patch(kernel, x, z))

    def spread(axis: int) -> Float[np.ndarray, "B P _"]:
        gaps = (np.arange(shape[axis]) + 0.5) / shape[axis] - places[..., axis, None]
        bumps = np.exp(-2 * (gaps / np.maximum(places[..., 2:], 1.5 / shape[axis])) ** 2)
        return bumps / bumps.sum(axis=2, keepdims=True)

    return spread(0).mT @ (np.einsum("bpn,nb->bp", parts, alpha)[..., None] * spread(1))
