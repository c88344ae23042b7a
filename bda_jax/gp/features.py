"""A sparse GP as a linear model: f(x) = phi(x)^T v + a residual, with v ~ N(0, I)."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from bda_jax.gp import random_features
from bda_jax.gp.linalg import DEFAULT_JITTER, inverse_factor
from bda_jax.gp.responses import patch_responses
from bda_jax.gp.sampling import standard_normal
from bda_jax.gp.wide import WideLayer, unstacked
from bda_jax.kernels import TICK, InducingGrid, Kernel
from bda_jax.kernels.distances import matmul
from bda_jax.kernels.pytree import PyTree, as_float, static


class Features(PyTree):
    """phi(x) = L^-1 Kuf, with L L^T = Kuu, so that phi(x)^T phi(y) = Qff.

    `inverses` has L^-1, or for a grid its two Kronecker factors.
    """

    layers: list[WideLayer]
    kernel: Any
    inducing: Any
    inverses: list[Array]
    jitter: float = static(default=DEFAULT_JITTER, kw_only=True)

    def __init__(self, kernel: Kernel, inducing: Any, jitter: float) -> None:
        self.layers, self.kernel = unstacked(kernel)
        self.inducing, self.jitter = inducing, jitter
        self.inverses = [inverse_factor(block, jitter) for block in self._kuu_factors()]

    def __call__(self, x: Any) -> Float[Array, "N F"]:
        return self._of_maps(self._maps(x))

    def with_residual(self, x: Any) -> tuple[Float[Array, "N F"], Float[Array, " N"]]:
        """Also Kff - Qff, the variance that the inducing variables do not explain."""
        maps = self._maps(x)
        features = self._of_maps(maps)
        return features, jnp.maximum(self.kernel.diag(maps) - jnp.sum(features**2, axis=1), 0)

    def residual_covariance(self, x: Any) -> Float[Array, "N N"]:
        """Kff - Qff."""
        maps = self._maps(x)
        features = self._of_maps(maps)
        return self.kernel.gram(maps) - matmul(features, features.T)

    def whitened_draw(
        self, key: PRNGKeyArray, noise_key: PRNGKeyArray, weights: Float[Array, "R K"]
    ) -> Float[Array, "F K"]:
        """L^-1 u, for the prior's draw with the random features of `key` and these weights."""
        z, count = self.inducing, len(weights)
        if self._is_grid:
            parts = random_features.at_patches(self.kernel, key, z.patches, z.locations, count)
        else:
            parts = (random_features.at_inducing(self.kernel, key, z, count),)  # type: ignore[assignment]
        keys, whitened = jax.random.split(noise_key, len(parts)), []
        for part, block, inverse, own in zip(
            parts, self._kuu_factors(), self.inverses, keys, strict=True
        ):
            # The jitter is noise on u, which L has and the features lack.
            deviations = jnp.sqrt(self.jitter * jnp.diagonal(block))[:, None]
            noise = deviations * standard_normal(own, part.shape, part.dtype)
            whitened.append(matmul(inverse, part + noise))
        if not self._is_grid:
            return matmul(whitened[0], weights)
        pairs = jnp.einsum("mr,gr,rk->mgk", *whitened, weights, precision="highest")
        return jax.lax.collapse(pairs, 0, 2)

    def residual_draw(
        self, key: PRNGKeyArray, weights: Float[Array, "R K"], whitened: Float[Array, "F K"], x: Any
    ) -> Float[Array, "N K"]:
        """That draw at `x`, less the part that `whitened` explains. It has covariance Kff - Qff."""
        maps = self._maps(x)
        draw = matmul(random_features.at_inputs(self.kernel, key, maps, len(weights)), weights)
        return draw - matmul(self._of_maps(maps), whitened)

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

    def _kuu_factors(self) -> list[Array]:
        if self._is_grid:
            return list(self.kernel._kuu_factors(self.inducing))
        return [self.kernel.kuu(self.inducing)]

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
