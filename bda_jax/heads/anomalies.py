"""Anomalies from normal images alone: a GP's posterior variance at each patch."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from bda_jax._core.groups import numbered
from bda_jax.gp.exact import ExactGP, ExactPosterior
from bda_jax.gp.held_out import downdate
from bda_jax.heads.exact import solved
from bda_jax.heads.fit import Fit, HeldOut, Inputs, Support
from bda_jax.interfaces import Moments
from bda_jax.kernels import RBF
from bda_jax.kernels.rare_patches import farthest_points, unit

_MOST_IMAGES = 64
_NOISE = 0.01
_PEAK_PATCHES = 2


class AnomalyFit(Fit):
    """A fit of one class, whose latent variance is the mean of an image's 2 highest patches'.

    Attributes:
        owners: The training image of each of the posterior's patches.
    """

    owners: Int[np.ndarray, " M"]

    def maps(self, x: ArrayLike) -> Float[Array, "N h w"]:
        """The variance at each patch, from 0 for a familiar one to 1."""
        return jax.lax.map(lambda a: _at_patches(self.posterior, a)[0], jnp.asarray(x))

    def latent(self, x: ArrayLike) -> Moments:
        novelty = jax.vmap(_novelty)(self.maps(x))[:, None]
        return jnp.zeros_like(novelty), novelty

    def log_probs(self, x: ArrayLike) -> Float[Array, "N 1"]:
        return jnp.zeros((jnp.shape(x)[0], 1))

    @property
    def batch_size(self) -> int:
        return 1  # One image is many patches.

    @property
    def has_maps(self) -> bool:
        return True

    def support(
        self,
        x: Any,
        classes: Int[np.ndarray, " B"],
        is_absent: Bool[np.ndarray, "B N"],
        shape: tuple[int, int],
    ) -> Support:
        maps, weights = zip(*map(self.explained, x, is_absent), strict=True)
        return Support(np.stack(maps), np.stack(weights))

    def explained(
        self, image: Float[np.ndarray, "h w D"], is_absent: Bool[np.ndarray, " N"]
    ) -> tuple[Float[np.ndarray, "h w"], Float[np.ndarray, " N"]]:
        """One image's map without some training images, and each one's weight in explaining it."""
        variance, covariance = jax.device_get(_at_patches(self.posterior, image))
        factor, total = self.posterior.factor, covariance.sum(axis=1)
        root = downdate(factor, is_absent[self.owners])
        weights = scipy.linalg.cho_solve((factor, True), total) - root @ (root.T @ total)
        added = np.sum((root.T @ covariance) ** 2, axis=0).reshape(variance.shape)
        return variance + added, np.bincount(self.owners, weights, len(is_absent))


@jax.jit
def _at_patches(posterior: ExactPosterior, image: Array) -> tuple[Array, Array]:
    x = unit(jax.lax.collapse(image, 0, 2))
    variance = posterior.predict(x)[1].reshape(image.shape[:2])
    return variance, posterior.prior.kernel(posterior.inputs, x)


@jax.jit
def _novelty(variances: Float[ArrayLike, "h w"]) -> Float[Array, ""]:
    return jax.lax.top_k(jnp.ravel(variances), min(_PEAK_PATCHES, jnp.size(variances)))[0].mean()


@jax.jit(static_argnums=1)
def _distinct(image: Array, count: int) -> tuple[Array, Array]:
    """Some patches of norm 1, and the mean of all."""
    x = unit(jax.lax.collapse(image, 0, 2))
    return x[farthest_points(x, count)], x.mean(axis=0)


def anomaly_gp(
    patches: Inputs, *, groups: ArrayLike | None = None, num_patches: int = 2048
) -> AnomalyFit:
    """An exact GP on the most distinct patches of each of up to 64 normal images.

    Tokens are scaled to a norm of 1, and the RBF's squared lengthscale is half their variance.

    Args:
        patches: [N, h, w, D], as `nets.patch_features` gives them.
        groups: Each image's. The held-out variance, an image's novelty, leaves out its whole group.
        num_patches: The most that the GP holds.
    """
    rows, numbers = np.arange(len(patches)), numbered(groups, len(patches))
    if len(rows) == 0 or len(shape := np.shape(patches[rows[:1]])) != 4:
        raise ValueError("expected the patch tokens [N, h, w, D] of at least one image")
    # One image of each group comes before any group's second.
    shuffled = np.random.RandomState(0).permutation(rows)
    by_group = shuffled[np.argsort(numbers[shuffled], kind="stable")]
    turn = rows - np.searchsorted(numbers[by_group], numbers[by_group])
    held = by_group[np.lexsort([shuffled, turn])][:_MOST_IMAGES]
    # A power of 2 seldom changes in a refit, which then compiles nothing.
    each = min(1 << (num_patches // len(held)).bit_length(), shape[1] * shape[2])
    found: Any = jax.device_get([_distinct(patches[row][0], each) for row in held[:, None]])
    chosen, means = map(np.array, zip(*found, strict=True))
    z = chosen.swapaxes(0, 1).reshape(-1, shape[3])[:num_patches]
    kernel = RBF(1.0, np.sqrt(max(1 - np.sum(means.mean(axis=0) ** 2), 1e-2) / 2))
    zeros: Any = np.zeros((len(z), 1), np.float32)
    factor = solved(np.asarray(kernel(z, z)) + _NOISE * np.eye(len(z)), zeros).factor
    posterior = ExactPosterior(jax.device_get(ExactGP(kernel, _NOISE)), z, zeros, factor, zeros)
    fit = AnomalyFit(posterior, None, None, None, np.resize(held, len(z)))  # type: ignore[arg-type]
    maps = (fit.explained(patches[row][0], numbers == numbers[row])[0] for row in rows[:, None])
    novelty = np.array([_novelty(one) for one in maps])
    return fit.replace(left_out=HeldOut(rows, np.zeros((len(rows), 1), np.float32), novelty))
