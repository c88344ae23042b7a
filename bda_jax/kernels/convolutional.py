"""Kernels on images, built from a GP g on patches.

All of them take `patch_shape`, `strides`, `padding` and `dilation` as `PatchGeometry` does.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from bda_jax.kernels import image_pairs, patch_sums
from bda_jax.kernels.base import Kernel, check_no_noise, check_vector_kernel
from bda_jax.kernels.patches import (
    InducingGrid,
    InducingPatches,
    Padding,
    PairLike,
    PatchGeometry,
    as_images,
)
from bda_jax.kernels.pytree import ArrayOrList, as_float, static


class PatchKernel(Kernel):
    """A kernel made from g, with Cov(g(a, p), g(b, q)) = base(a, b) location(p, q).

    The inducing variables are values of g.
    """

    base: Kernel
    location: Kernel | None
    geometry: PatchGeometry = static()

    def __init__(self, base: Kernel, location: Kernel | None, geometry: PatchGeometry) -> None:
        check_vector_kernel("base", base)
        check_no_noise(base)
        if location is not None:
            check_vector_kernel("location", location)
            check_no_noise(location)
        self.base = base
        self.location = location
        self.geometry = geometry

    def kuu(self, z: InducingPatches) -> Float[Array, "M M"]:
        """base(z, z') location(l, l')."""
        self._check_inducing(z)
        covariance = self.base(z.patches, z.patches)
        if self.location is None or z.locations is None:
            return covariance
        return covariance * self.location(z.locations, z.locations)

    def _check_inducing(self, z: Any, x: Array | None = None) -> None:
        if not isinstance(z, InducingPatches):
            raise ValueError(f"expected InducingPatches, given {type(z).__name__}")
        if self.location is not None and z.locations is None:
            raise ValueError(
                f"expected inducing locations of shape {(len(z.patches), 2)} for the location "
                "kernel, given None"
            )
        self._check_patches(z.patches, x)

    def _check_patches(self, patches: Float[Array, "M D"], x: Array | None = None) -> None:
        count, size = patches.shape
        pixels = math.prod(self.geometry.patch_shape)
        if size % pixels or (x is not None and size != pixels * x.shape[3]):
            expected = f"{pixels} * C" if x is None else pixels * x.shape[3]
            raise ValueError(
                f"expected inducing patches of shape ({count}, {expected}) for patch_shape "
                f"{self.geometry.patch_shape}, given {patches.shape}"
            )

    @property
    def _is_convolutional(self) -> bool:
        return True


class SummedPatchKernel(PatchKernel):
    """The kernel of f(x) = (1/P) sum_p w_p g(x[p], p).

    `tile_size` is the number of patch covariances held at once (one image's, at the least). By
    default it suits the back end.
    """

    weights: Float[Array, "rows cols"] | None
    tile_size: int | None = static()

    def __init__(
        self,
        base: Kernel,
        location: Kernel | None,
        weights: ArrayOrList | None,
        geometry: PatchGeometry,
        tile_size: int | None,
    ) -> None:
        super().__init__(base, location, geometry)
        self.weights = None if weights is None else as_float(weights)
        self.tile_size = tile_size
        if self.weights is not None and self.weights.ndim != 2:
            raise ValueError(f"expected weights [rows, cols], given shape {self.weights.shape}")
        if tile_size is not None and not (isinstance(tile_size, int) and tile_size > 0):
            raise ValueError(f"expected a positive integer tile_size or None, given {tile_size!r}")

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Float[Array, "N N2"]:
        x, y = _as_image_pair(x, y)
        return image_pairs.cross_covariance(self._summand(x), x, y, self._summand(y).weights)

    def gram(self, x: ArrayLike) -> Float[Array, "N N"]:
        x = as_images(x)
        return image_pairs.gram(self._summand(x), x)

    def diag(self, x: ArrayLike) -> Float[Array, " N"]:
        x = as_images(x)
        return patch_sums.variances(self._summand(x), x)

    def kuf(self, z: InducingPatches, x: ArrayLike) -> Float[Array, "M N"]:
        x = as_images(x)
        self._check_inducing(z, x)
        return patch_sums.inducing_covariance(self._summand(x), z, x)

    def _responses(
        self, z: InducingPatches, alpha: Float[Array, "M K"], x: ArrayLike
    ) -> Float[Array, "N rows cols K"]:
        """sum_m alpha_m Cov(g(z_m), g(x[p])), at each patch."""
        x = as_images(x)
        self._check_inducing(z, x)
        maps = patch_sums.responses(self._summand(x), z, alpha, x)
        return maps.reshape(len(x), *self.geometry.grid_shape(x.shape[1:3]), alpha.shape[1])

    def _as_inducing(
        self, x: ArrayLike, alpha: Float[Array, "N K"]
    ) -> tuple[InducingPatches, Float[Array, "M K"]]:
        """sum_n alpha_n f(x_n) as a combination of g at all the images' patches."""
        x = as_images(x)
        summand = self._summand(x)
        locations = jnp.tile(summand.locations(x), (len(x), 1))
        z = InducingPatches(_all_patches(self.geometry.extract(x)), locations)
        return z, _all_patches(summand.weights[:, None] * alpha[:, None])

    def _summand(self, x: Array) -> patch_sums.Summand:
        grid = self.geometry.grid_shape(x.shape[1:3])
        weights = jnp.ones(grid, x.dtype) if self.weights is None else self.weights
        if weights.shape != grid:
            raise ValueError(
                f"expected weights of shape {grid}, one per patch of images {x.shape}, "
                f"given {weights.shape}"
            )
        weights = weights.ravel().astype(jnp.result_type(weights, jnp.float32)) / weights.size
        return patch_sums.Summand(self.base, self.location, weights, self.geometry, self.tile_size)


class PatchSum(SummedPatchKernel):
    """A convolutional kernel that averages `base` over all pairs of two images' patches.

    k(x, y) = (1/P^2) sum_pq base(x[p], y[q]), for P patches. It ignores where a patch is.

    Examples:
        Moving a dot within an image does not change its covariances.

        >>> import jax.numpy as jnp
        >>> from bda_jax import kernels
        >>> dots = jnp.zeros((2, 6, 6, 1)).at[0, 1, 1].set(1).at[1, 4, 3].set(1)
        >>> gram = kernels.PatchSum(kernels.RBF(), patch_shape=2).gram(dots)
        >>> print(jnp.allclose(gram[0, 1], gram[0, 0]))
        True
    """

    def __init__(
        self,
        base: Kernel,
        patch_shape: PairLike,
        strides: PairLike = 1,
        *,
        padding: Padding = "VALID",
        dilation: PairLike = 1,
        tile_size: int | None = None,
    ) -> None:
        geometry = PatchGeometry(patch_shape, strides, padding, dilation)
        super().__init__(base, None, None, geometry, tile_size)


class WeightedPatchSum(SummedPatchKernel):
    """A convolutional kernel with a trainable weight for each patch's location.

    k(x, y) = (1/P^2) sum_pq w_p w_q base(x[p], y[q]), for P patches. `weights` has the shape [rows,
    cols] of the grid of patches.

    Examples:
        >>> import jax.numpy as jnp
        >>> from bda_jax import kernels
        >>> weights = jnp.ones((4, 4))  # A 6x6 image has 4x4 patches of 3x3 pixels.
        >>> kernel = kernels.WeightedPatchSum(kernels.RBF(), patch_shape=3, weights=weights)
        >>> kernel.diag(jnp.zeros((2, 6, 6, 1))).shape
        (2,)
    """

    def __init__(
        self,
        base: Kernel,
        patch_shape: PairLike,
        strides: PairLike = 1,
        *,
        weights: ArrayOrList,
        padding: Padding = "VALID",
        dilation: PairLike = 1,
        tile_size: int | None = None,
    ) -> None:
        geometry = PatchGeometry(patch_shape, strides, padding, dilation)
        super().__init__(base, None, weights, geometry, tile_size)


class TICK(SummedPatchKernel):
    """A convolutional kernel that compares both the content and the locations of patches.

    k(x, y) = (1/P^2) sum_pq w_p w_q base(x[p], y[q]) location(p, q).

    The translation insensitive convolutional kernel (Dutordoir et al., 2020). A location is the
    (row, column) of a patch's top-left pixel. Without `weights`, all are fixed at 1. Its inducing
    set is `InducingPatches` or an `InducingGrid`.

    Examples:
        Moving a dot within an image lowers its covariance with the original.

        >>> import jax.numpy as jnp
        >>> from bda_jax import kernels
        >>> dots = jnp.zeros((2, 6, 6, 1)).at[0, 1, 1].set(1).at[1, 4, 3].set(1)
        >>> gram = kernels.TICK(kernels.RBF(), kernels.Matern32(), patch_shape=2).gram(dots)
        >>> print(gram[0, 1] < gram.diagonal().min())
        True
    """

    def __init__(
        self,
        base: Kernel,
        location: Kernel,
        patch_shape: PairLike,
        strides: PairLike = 1,
        *,
        weights: ArrayOrList | None = None,
        padding: Padding = "VALID",
        dilation: PairLike = 1,
        tile_size: int | None = None,
    ) -> None:
        check_vector_kernel("location", location)
        geometry = PatchGeometry(patch_shape, strides, padding, dilation)
        super().__init__(base, location, weights, geometry, tile_size)

    def kuu(self, z: InducingPatches | InducingGrid) -> Float[Array, "M M"]:
        return jnp.kron(*self._kuu_factors(z)) if isinstance(z, InducingGrid) else super().kuu(z)

    def kuf(self, z: InducingPatches | InducingGrid, x: ArrayLike) -> Float[Array, "M N"]:
        if not isinstance(z, InducingGrid):
            return super().kuf(z, x)
        return jax.lax.collapse(self._grid_covariance(z, x), 1).T

    def _kuu_factors(self, z: InducingGrid) -> tuple[Float[Array, "M M"], Float[Array, "G G"]]:
        assert self.location is not None
        self._check_patches(z.patches)
        return self.base(z.patches, z.patches), self.location(z.locations, z.locations)

    def _grid_covariance(self, z: InducingGrid, x: ArrayLike) -> Float[Array, "N M G"]:
        x = as_images(x)
        self._check_patches(z.patches, x)
        return patch_sums.grid_covariance(self._summand(x), z, x)

    def _responses(
        self, z: InducingPatches | InducingGrid, alpha: Float[Array, "M K"], x: ArrayLike
    ) -> Float[Array, "N rows cols K"]:
        if not isinstance(z, InducingGrid):
            return super()._responses(z, alpha, x)
        x = as_images(x)
        self._check_patches(z.patches, x)
        by_patch = alpha.reshape(len(z.patches), len(z.locations), -1)
        maps = patch_sums.grid_responses(self._summand(x), z, by_patch, x)
        return maps.reshape(len(x), *self.geometry.grid_shape(x.shape[1:3]), alpha.shape[1])


class PatchResponse(PatchKernel):
    """A convolutional kernel with one output for each patch.

    k(x, y)[n, p, m, q] = base(x_n[p], y_m[q]) location(p, q). For N images of P patches, `diag` is
    [N, P], and for M inducing patches `kuf` is [M, N, P].

    The kernel of a deep model's hidden layer. The location kernel is optional.
    """

    def __init__(
        self,
        base: Kernel,
        patch_shape: PairLike,
        strides: PairLike = 1,
        *,
        location: Kernel | None = None,
        padding: Padding = "VALID",
        dilation: PairLike = 1,
    ) -> None:
        super().__init__(base, location, PatchGeometry(patch_shape, strides, padding, dilation))

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Float[Array, "N P N2 P"]:
        x, y = _as_image_pair(x, y)
        left, right = self.geometry.extract(x), self.geometry.extract(y)
        covariance = self.base(_all_patches(left), _all_patches(right))
        covariance = covariance.reshape(*left.shape[:2], *right.shape[:2])
        if self.location is None:
            return covariance
        return covariance * self.location(self._locations(x), self._locations(y))[:, None]

    def diag(self, x: ArrayLike) -> Float[Array, "N P"]:
        x = as_images(x)
        patches = self.geometry.extract(x)
        variances = self.base.diag(_all_patches(patches)).reshape(patches.shape[:2])
        if self.location is None:
            return variances
        return variances * self.location.diag(self._locations(x))

    def kuf(self, z: InducingPatches, x: ArrayLike) -> Float[Array, "M N P"]:
        x = as_images(x)
        self._check_inducing(z, x)
        patches = self.geometry.extract(x)
        covariance = self.base._against(z.patches)(_all_patches(patches))
        covariance = covariance.reshape(len(z.patches), *patches.shape[:2])
        if self.location is None or z.locations is None:
            return covariance
        return covariance * self.location(z.locations, self._locations(x))[:, None]

    def _locations(self, x: Array) -> Float[Array, "P 2"]:
        return jnp.asarray(self.geometry.locations(x.shape[1:3]), x.dtype)

    @property
    def _is_single_output(self) -> bool:
        return False


def _all_patches(patches: Float[Array, "N P D"]) -> Float[Array, "N*P D"]:
    return patches.reshape(-1, patches.shape[2])


def _as_image_pair(x: ArrayLike, y: ArrayLike) -> tuple[Array, Array]:
    x, y = as_images(x), as_images(y)
    if x.shape[3] != y.shape[3]:
        raise ValueError(
            f"expected both inputs to have {x.shape[3]} channels, given {x.shape} and {y.shape}"
        )
    return x, y
