"""A sparse GP as a linear model: f(x) = phi(x)^T v + a residual, with v ~ N(0, I)."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bda_jax.gp.linalg import inverse_factor
from bda_jax.gp.responses import patch_responses
from bda_jax.gp.wide import WideLayer, unstacked
from bda_jax.kernels import TICK, InducingGrid, Kernel
from bda_jax.kernels.distances import matmul
from bda_jax.kernels.pytree import PyTree, as_float


class Features(PyTree):
    """phi(x) = L^-1 Kuf, with L L^T = Kuu, so that phi(x)^T phi(y) = Qff.

    `inverses` has L^-1, or for a grid its two Kronecker factors.
    """

    layers: list[WideLayer]
    kernel: Any
    inducing: Any
    inverses: list[Array]

    def __init__(self, kernel: Kernel, inducing: Any, jitter: float) -> None:
        self.layers, self.kernel = unstacked(kernel)
        self.inducing = inducing
        blocks = self.kernel._kuu_factors(inducing) if self._is_grid else [kernel.kuu(inducing)]
        self.inverses = [inverse_factor(block, jitter) for block in blocks]

    def __call__(self, x: Any) -> Float[Array, "N F"]:
        return self._of_maps(self._maps(x))

    def with_residual(self, x: Any) -> tuple[Float[Array, "N F"], Float[Array, " N"]]:
        """Also Kff - Qff, the variance that the inducing variables do not explain."""
        maps = self._maps(x)
        features = self._of_maps(maps)
        return features, jnp.maximum(self.kernel.diag(maps) - jnp.sum(features**2, axis=1), 0)

    def patch_responses(
        self, weights: Float[Array, "F K"], x: Any
    ) -> Float[Array, "N rows cols K"]:
        """The output layer's g at each of its patches, for v = weights."""
        alpha = matmul(self.inverses[0].T, weights.reshape(len(self.inverses[0]), -1))
        if self._is_grid:
            alpha = matmul(self.inverses[1].T, alpha.reshape(len(alpha), -1, weights.shape[1]))
        alpha = alpha.reshape(weights.shape)
        return patch_responses(self.kernel, self.inducing, alpha, self._maps(x), is_inducing=True)

    @property
    def _is_grid(self) -> bool:
        return isinstance(self.kernel, TICK) and isinstance(self.inducing, InducingGrid)

    def _maps(self, x: Any) -> Any:
        maps: Any = x if isinstance(x, PyTree) else as_float(x)
        for layer in self.layers:
            maps = layer(maps)
        return maps

    def _of_maps(self, maps: Any) -> Float[Array, "N F"]:
        if not self._is_grid:
            return matmul(self.inverses[0], self.kernel.kuf(self.inducing, maps)).T
        covariance = self.kernel._grid_covariance(self.inducing, maps)
        whitened = jnp.einsum(
            "nmg,hg,km->nkh", covariance, *self.inverses[::-1], precision="highest"
        )
        return jax.lax.collapse(whitened, 1)
