"""Anomalies from normal images alone: a GP's posterior variance at each patch."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from bda_jax._core.groups import Groups, numbered
from bda_jax.gp.exact import ExactGP, ExactPosterior
from bda_jax.gp.held_out import downdate
from bda_jax.heads.exact import solved
from bda_jax.heads.fit import Fit, HeldOut, Inputs, Support
from bda_jax.interfaces import Moments
from bda_jax.kernels import RBF
from bda_jax.kernels.distances import matmul
from bda_jax.kernels.rare_patches import distinct_weights, unit

_MOST_IMAGES = 64
_NOISE = 0.01
_PEAK_PATCHES = 2
_FEWEST_GROUPS = 8
"""With fewer, the median and the spread of the scores say too little to set an image aside."""
_OUTLIER_DEVIATIONS, _MAD_TO_DEVIATION = 3.5, 1.4826
"""The modified z score's usual limit (Iglewicz and Hoaglin, 1993)."""
_LARGEST_DEFECT = 0.25
"""As a fraction of an image's patches."""
_LEAST_DISTANCE = 1e-3
_LEAST_DEVIATION = 0.1
"""Of the log scores, so that in a very uniform set a slight difference makes no outlier."""


class AnomalyFit(Fit):
    """A fit of one class, whose latent variance is the mean of an image's 2 highest patches'.

    Attributes:
        owners: The training image of each of the posterior's patches.
        outliers: The training images that look defective, in rising order. The GP holds none of
            their patches. `held_out` still scores them, and a threshold must leave them out.
    """

    owners: Int[np.ndarray, " M"]
    outliers: Int[np.ndarray, " O"]

    def set_aside(self) -> Int[np.ndarray, " O"]:
        return self.outliers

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


class _Bank(NamedTuple):
    """Patches of norm 1, the image of each, and the total variance of all those images' patches."""

    patches: Float[np.ndarray, "M D"]
    owners: Int[np.ndarray, " M"]
    variance: float


@jax.jit(static_argnums=2)
def _sample(image: Array, shuffled: Int[Array, " P"], count: int) -> tuple[Array, Array]:
    """Return up to `count` patches of norm 1, and the mean of all.

    Half are the most distinct. Those alone would leave plain surfaces unfamiliar, so the others are
    the first of the `shuffled` places.
    """
    x = unit(jax.lax.collapse(image, 0, 2))
    if count >= len(x):
        return x, x.mean(axis=0)
    distinct = unit(matmul(distinct_weights(x, count - count // 2), x))
    return jnp.concatenate([distinct, x[shuffled[: count // 2]]]), x.mean(axis=0)


def _bank(patches: Inputs, rows: Int[np.ndarray, " R"], groups: Groups, size: int) -> _Bank:
    """Return up to `size` patches, in equal numbers from up to 64 of those rows."""
    # One image of each group comes before any group's second.
    shuffled = np.random.RandomState(0).permutation(len(rows))
    numbers = groups[rows]
    by_group = shuffled[np.argsort(numbers[shuffled], kind="stable")]
    turn = np.arange(len(rows)) - np.searchsorted(numbers[by_group], numbers[by_group])
    held = rows[by_group[np.lexsort([shuffled, turn])][:_MOST_IMAGES]]
    each, found, random = math.ceil(size / len(held)), [], np.random.RandomState(0)
    for row in held[:, None]:
        image = patches[row][0]
        places = random.permutation(image.shape[0] * image.shape[1])
        found.append(jax.device_get(_sample(image, places, each)))
    chosen, means = map(np.array, zip(*found, strict=True))
    kept = chosen.swapaxes(0, 1).reshape(-1, chosen.shape[2])[:size]
    return _Bank(kept, np.resize(held, len(kept)), float(1 - np.sum(means.mean(axis=0) ** 2)))


def _outliers(
    patches: Inputs, bank: _Bank, groups: Groups, max_contamination: float
) -> Int[np.ndarray, " O"]:
    """Return the images that are usual but for a few patches, far from most groups' patches.

    A patch's distance is to its nearest in each other group. The nearest groups are skipped, since
    they may share its defect. An image that differs all over is another variant of a good part.
    """
    by_group = np.argsort(groups[bank.owners], kind="stable")
    held_groups, starts = np.unique(groups[bank.owners][by_group], return_index=True)
    skipped = int(max_contamination * len(held_groups))
    if len(held_groups) < _FEWEST_GROUPS or skipped == 0:
        return np.zeros(0, int)
    references = jax.device_put(bank.patches[by_group])
    peaks, bulks = np.empty((2, len(groups)))
    for row, group in enumerate(groups):
        cosines = np.asarray(_cosines(patches[np.array([row])][0], references))
        nearest = np.maximum.reduceat(cosines, starts, axis=1)[:, held_groups != group]
        distances = np.sort(1 - nearest, axis=1)[:, skipped]
        peaks[row] = np.sort(distances)[-_PEAK_PATCHES:].mean()
        bulks[row] = np.quantile(distances, 1 - _LARGEST_DEFECT)
    defective = np.flatnonzero(_is_far_above(peaks) & ~_is_far_above(bulks))
    return np.sort(defective[np.argsort(-peaks[defective])][: int(max_contamination * len(peaks))])


def _is_far_above(distances: Float[np.ndarray, " N"]) -> Bool[np.ndarray, " N"]:
    """Whether each log distance is an outlier, by its excess over the median."""
    scores = np.log(np.maximum(distances, _LEAST_DISTANCE))
    excess = scores - np.median(scores)
    deviation = max(_MAD_TO_DEVIATION * np.median(abs(excess)), _LEAST_DEVIATION)
    return excess > _OUTLIER_DEVIATIONS * deviation


@jax.jit
def _cosines(image: Array, references: Array) -> Float[Array, "P M"]:
    return matmul(unit(jax.lax.collapse(image, 0, 2)), references.T)


def anomaly_gp(
    patches: Inputs,
    *,
    groups: ArrayLike | None = None,
    num_patches: int = 2048,
    max_contamination: float = 0.25,
) -> AnomalyFit:
    """Fit an anomaly detector to the patch tokens of normal images.

    It is an exact GP on distinct and on random patches from each of up to 64 images.

    Tokens are scaled to a norm of 1, and the RBF's squared lengthscale is half their variance.

    Args:
        patches: [N, h, w, D], as `nets.patch_features` gives them.
        groups: Each image's. The held-out variance, an image's novelty, leaves out its whole group.
        num_patches: The most that the GP holds.
        max_contamination: The largest fraction of the images to set aside as `outliers`.
    """
    rows, numbers = np.arange(len(patches)), numbered(groups, len(patches))
    if len(rows) == 0 or np.ndim(patches[rows[:1]]) != 4:
        raise ValueError("expected the patch tokens [N, h, w, D] of at least one image")
    if not 0 <= max_contamination < 0.5:
        raise ValueError(f"expected a max_contamination in [0, 0.5), given {max_contamination}")
    bank = _bank(patches, rows, numbers, num_patches)
    outliers = _outliers(patches, bank, numbers, max_contamination)
    if len(outliers):
        bank = _bank(patches, np.delete(rows, outliers), numbers, num_patches)
    z, kernel = bank.patches, RBF(1.0, np.sqrt(max(bank.variance, 1e-2) / 2))
    zeros: Any = np.zeros((len(z), 1), np.float32)
    factor = solved(np.asarray(kernel(z, z)) + _NOISE * np.eye(len(z)), zeros).factor
    posterior = ExactPosterior(jax.device_get(ExactGP(kernel, _NOISE)), z, zeros, factor, zeros)
    fit = AnomalyFit(posterior, None, None, None, bank.owners, outliers)  # type: ignore[arg-type]
    maps = (fit.explained(patches[row][0], numbers == numbers[row])[0] for row in rows[:, None])
    novelty = np.array([_novelty(one) for one in maps])
    return fit.replace(left_out=HeldOut(rows, np.zeros((len(rows), 1), np.float32), novelty))
