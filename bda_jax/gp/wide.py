"""Hidden layers of infinite width, as in convolutional kernel networks (Mairal, 2016).

Give a sparse GP layer W maps h_w(a) = phi(a)^T v_w, with whitened features phi and v_w from the
prior N(0, I). As W grows, mean_w (h_w(a) - h_w(b))^2 tends to |phi(a) - phi(b)|^2. To the next
layer's stationary kernel, infinitely many maps are thus the M entries of phi, with nothing to
sample.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from bda_jax._core.checks import require_at_least
from bda_jax.gp.linalg import DEFAULT_JITTER, inverse_factor
from bda_jax.kernels import InducingPatches, Kernel, PatchResponse
from bda_jax.kernels.distances import matmul
from bda_jax.kernels.patches import as_images
from bda_jax.kernels.pytree import PyTree, static
from bda_jax.kernels.tiles import map_in_tiles, vary_together


class WideLayer(PyTree):
    """A fixed hidden layer of a convolutional kernel network, which turns images into maps.

    Images to M maps: L^-1 k(z, x[p]) at each patch, with L L^T = Kzz, then pooled.

    Pooling takes every `pooling`-th position, under a Gaussian whose standard deviation is `blur`
    times that. `projection` is L^-1, which is computed once, so the layer is fixed: its leaves
    have no gradient.
    """

    kernel: PatchResponse
    inducing: InducingPatches
    projection: Float[Array, "E M"]
    pooling: int = static()
    blur: float = static()

    def __init__(
        self, kernel: PatchResponse, inducing: InducingPatches, pooling: int = 2, blur: float = 0.6
    ) -> None:
        if not isinstance(kernel, PatchResponse) or kernel.location is not None:
            raise ValueError("expected a PatchResponse kernel without a location kernel")
        if not blur > 0:
            raise ValueError(f"expected a positive blur, given {blur}")
        require_at_least(1, pooling=pooling)
        self.kernel, self.inducing = kernel, inducing
        self.projection = inverse_factor(kernel.kuu(inducing), DEFAULT_JITTER)
        self.pooling, self.blur = int(pooling), float(blur)

    def __call__(self, x: ArrayLike) -> Float[Array, "N rows cols E"]:
        layer, x = vary_together((jax.lax.stop_gradient(self), as_images(x)))
        self.kernel._check_inducing(self.inducing, x)
        geometry = self.kernel.geometry
        down, across = (self._weights(size, x.dtype) for size in geometry.grid_shape(x.shape[1:3]))
        covariance, size = layer.kernel.base._against(layer.inducing.patches), across.shape[1]

        def one_image(image: Array) -> Array:
            maps = covariance(geometry.extract(image[None])[0]).reshape(-1, size)
            maps = matmul(maps, across.T).reshape(-1, down.shape[1], len(across))
            maps = matmul(down, maps.transpose(1, 2, 0).reshape(down.shape[1], -1))
            maps = matmul(maps.reshape(len(down) * len(across), -1), layer.projection.T)
            return maps.reshape(len(down), len(across), -1)

        return map_in_tiles(one_image, x, len(self.inducing.patches) * size * down.shape[1], None)

    def _weights(self, size: int, dtype: Any) -> Float[Array, "pooled size"]:
        count = -(-size // self.pooling)
        centres = self.pooling * (np.arange(count) - (count - 1) / 2) + (size - 1) / 2
        exponents = ((np.arange(size) - centres[:, None]) / (self.blur * self.pooling)) ** 2 / 2
        weights = np.exp(exponents.min(1, keepdims=True) - exponents)
        return jnp.asarray(weights / weights.sum(1, keepdims=True), dtype)


class Stacked(Kernel):
    """A kernel applied to a fixed layer's output, k(x, y) = kernel(layer(x), layer(y)).

    Its inducing inputs belong to the layer's output.
    """

    layer: WideLayer
    kernel: Kernel

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Array:
        return self.kernel(self.layer(x), self.layer(y))

    def gram(self, x: ArrayLike) -> Array:
        return self.kernel.gram(self.layer(x))

    def diag(self, x: ArrayLike) -> Array:
        return self.kernel.diag(self.layer(x))

    def kuu(self, z: Any) -> Array:
        return self.kernel.kuu(z)

    def kuf(self, z: Any, x: ArrayLike) -> Array:
        return self.kernel.kuf(z, self.layer(x))

    @property
    def _is_convolutional(self) -> bool:
        return True

    @property
    def _parts(self) -> tuple[Kernel, ...]:
        return (self.kernel,)


def unstacked(kernel: Kernel) -> tuple[list[WideLayer], Kernel]:
    """The hidden layers, first to last, and the output layer's kernel."""
    layers = []
    while isinstance(kernel, Stacked):
        layers.append(kernel.layer)
        kernel = kernel.kernel
    return layers, kernel
