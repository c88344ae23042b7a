"""A kernel whose functions change little under affine warps (van der Wilk et al., 2018)."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from bda_jax._core.checks import require_at_least
from bda_jax.augmentations.resampling import affine_points, resample, rotation
from bda_jax.kernels.base import Kernel, check_no_noise
from bda_jax.kernels.distances import matmul
from bda_jax.kernels.patches import as_images
from bda_jax.kernels.pytree import from_log, static, to_log

_NAMES = "rotation", "zoom", "stretch", "shear", "shift"
LOG_ZERO = -1e3


class Invariant(Kernel):
    """A kernel averaged over affine warps of both images, so that its GP nearly ignores them.

    The kernel of f(x) = E_t g(t(x)), where g has `kernel`: k(x, y) = E_t E_u kernel(t(x), u(y)).

    t is an affine warp of an image, each of whose amounts is uniform within plus or minus its
    trainable range. The mean is over `num_samples` fixed points of a Latin hypercube, so this is
    a kernel in its own right, and not an estimate of one. The inducing variables are those of g.
    `kuf` costs `num_samples` times `kernel`'s, and the other methods the square of that.
    With fewer than 8 samples the six amounts are correlated, and their ranges are hard to learn.
    A range of 0 turns its warp off for good.

    Args:
        rotation: In radians. It counts up to pi.
        zoom: The logarithm of a factor on both axes; `stretch` is that of opposite factors.
        shift: A fraction of the image's side, on each axis.
    """

    kernel: Kernel
    log_ranges: Float[Array, " 5"]
    num_samples: int = static()

    def __init__(
        self,
        kernel: Kernel,
        *,
        rotation: ArrayLike = 0.3,
        zoom: ArrayLike = 0.1,
        stretch: ArrayLike = 0.1,
        shear: ArrayLike = 0.1,
        shift: ArrayLike = 0.05,
        num_samples: int = 8,
    ) -> None:
        require_at_least(2, num_samples=num_samples)
        if not kernel._is_single_output:
            raise ValueError("expected a kernel with one output per input, given one per patch")
        check_no_noise(kernel)
        self.kernel, self.num_samples = kernel, int(num_samples)
        ranges = rotation, zoom, stretch, shear, shift
        self.log_ranges = jnp.stack(
            [
                LOG_ZERO if isinstance(value, int | float) and value == 0 else to_log(name, value)
                for name, value in zip(_NAMES, ranges, strict=True)
            ]
        )

    @property
    def ranges(self) -> dict[str, Float[Array, ""]]:
        """By the names of the constructor's arguments."""
        values = from_log(self.log_ranges)
        return dict(zip(_NAMES, values.at[0].min(jnp.pi), strict=True))

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Float[Array, "N N2"]:
        return self._expectation(lambda a: self._expectation(lambda b: self.kernel(a, b), y), x)

    def diag(self, x: ArrayLike) -> Float[Array, " N"]:
        def of_one(image: Array) -> Array:
            orbit = jax.vmap(self._warped, (None, 0))(image, _design(self.num_samples))
            return self.kernel.gram(orbit).mean()

        return jax.lax.map(of_one, as_images(x))

    def kuu(self, z: Any) -> Array:
        return self.kernel.kuu(z)

    def kuf(self, z: Any, x: ArrayLike) -> Float[Array, "M N"]:
        return self._expectation(lambda warped: self.kernel.kuf(z, warped), x)

    def _expectation(self, function: Callable[[Array], Array], x: ArrayLike) -> Array:
        """E_t function(t(x)), for images `x`."""
        warp = functools.partial(jax.vmap(self._warped, (0, None)), as_images(x))
        # Recomputed for a gradient, whose memory would otherwise grow with the number of warps.
        at_point = jax.checkpoint(lambda point: function(warp(point)))
        return jax.lax.map(at_point, _design(self.num_samples)).mean(0)

    def _warped(self, image: Array, point: Float[Array | np.ndarray, " 6"]) -> Array:
        *ranges, shift = self.ranges.values()
        angle, zoom, stretch, shear = jnp.stack(ranges) * point[:4]
        squeeze = jnp.array([[jnp.exp(zoom + stretch), 0], [shear, jnp.exp(zoom - stretch)]])
        pixels = shift * point[4:] * jnp.array(image.shape[:2])
        return resample(image, affine_points(image, matmul(rotation(angle), squeeze), pixels))

    @property
    def _is_convolutional(self) -> bool:
        return True

    @property
    def _parts(self) -> tuple[Kernel, ...]:
        return (self.kernel,)


@functools.cache
def _design(count: int) -> Float[np.ndarray, "S 6"]:
    """The least correlated of some Latin hypercubes in [-1, 1]^6. Saved models rely on it."""
    order = np.random.RandomState(0).rand(2000, count, 6).argsort(axis=1, kind="stable")
    cubes = 2 * order + 1 - count
    correlations = np.square(cubes.swapaxes(1, 2) @ cubes, dtype=float).sum(axis=(1, 2))
    return (cubes[correlations.argmin()] / count).astype(np.float32)
