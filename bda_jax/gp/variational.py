"""The whitened variational distribution q(v), its KL term and its conditional, on plain matrices.

The inducing variables are u = L v with L L^T = Kuu, so the prior is v ~ N(0, I). Throughout,
`whitened` is A = L^-1 Kuf.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from bda_jax.kernels.distances import matmul
from bda_jax.kernels.pytree import PyTree, as_float, from_log, to_log
from bda_jax.kernels.tiles import even_strips

# These two fix the shapes of saved parameters: changing them changes the workdir format.
_MAX_STRIPS = 8
_MIN_STRIP_WIDTH = 48


class WhitenedGaussian(PyTree):
    """The variational distribution of a sparse GP's whitened inducing variables.

    q(v_k) = N(mean[:, k], S_k S_k^T) for each of K outputs, with S_k lower triangular.

    S is stored as (I + T) diag(exp(log_scale)), with T strictly lower triangular. A column's scale
    then changes by factors, and an optimiser's noise in T shrinks with it. T is kept as strips of
    columns that start at the diagonal, so products and optimisers skip most of the zeros.
    """

    mean: Float[Array, "M K"]
    log_scale: Float[Array, "K M"]
    strips: tuple[Float[Array, "K columns rows"], ...]

    def __init__(self, mean: ArrayLike, factor: ArrayLike = 1.0) -> None:
        """Takes the factors S [K, M, M], of which the lower triangle is read, or s for S = s I."""
        self.mean = as_float(mean)
        if self.mean.ndim != 2:
            raise ValueError(f"expected a mean [M, K], given shape {self.mean.shape}")
        size, outputs = self.mean.shape
        if np.shape(factor) not in ((), (outputs, size, size)):
            raise ValueError(
                f"expected a scalar factor or one of shape {(outputs, size, size)}, "
                f"given {np.shape(factor)}"
            )
        dtype = self.mean.dtype
        if np.ndim(factor) == 0:
            self.log_scale = jnp.full((outputs, size), to_log("factor", factor), dtype)
            strips = [
                jnp.zeros((outputs, stop - start, size - start), dtype)
                for start, stop in _strip_bounds(size)
            ]
        else:
            factor = jnp.asarray(factor, dtype)
            scale = jnp.diagonal(factor, axis1=1, axis2=2)
            self.log_scale = jnp.log(jnp.abs(scale))
            columns = jnp.triu(factor.mT / scale[..., None], 1)
            strips = [columns[:, start:stop, start:] for start, stop in _strip_bounds(size)]
        self.strips = tuple(strips)

    @property
    def factor(self) -> Float[Array, "K M M"]:
        """S, as dense matrices."""
        size = len(self.mean)
        rows = [
            jnp.pad(strip, ((0, 0), (0, 0), (start, 0))) for start, _, strip in self._unit_strips()
        ]
        return jnp.concatenate(rows, axis=1).mT * from_log(self.log_scale).reshape(-1, 1, size)

    def kl(self) -> Float[Array, ""]:
        """KL(q || N(0, I)) = (|mean|^2 + |S|^2 - M K) / 2 - log det S."""
        norms = [jnp.sum(strip**2, axis=2) for _, _, strip in self._unit_strips()]
        squares = from_log(self.log_scale) ** 2 * jnp.concatenate(norms, axis=1)
        return jnp.sum((self.mean.T**2 + squares - 1) / 2 - self.log_scale)

    def marginals(
        self, whitened: Float[Array, "M N"], prior_variance: Float[Array, " N"]
    ) -> tuple[Float[Array, "N K"], Float[Array, "N K"]]:
        """The mean A^T m_k and the variance diag(Kff - A^T A + A^T S_k S_k^T A)."""
        return self._conditional()(whitened, prior_variance)

    def _conditional(self) -> Callable[[Array, Array], tuple[Array, Array]]:
        """`marginals`, with the work that depends on q alone done once, ahead of a loop."""
        scale, outputs = from_log(self.log_scale), self.mean.shape[1]
        strips = [
            (start, (scale[:, start:stop, None] * strip).reshape(-1, strip.shape[2]))
            for start, stop, strip in self._unit_strips()
        ]

        def marginals(whitened: Array, prior_variance: Array) -> tuple[Array, Array]:
            variance = jnp.maximum(prior_variance - jnp.sum(whitened**2, axis=0), 0)
            for start, strip in strips:
                # Nothing cancels in a sum of squares, so this product needs no extra precision.
                projected = strip @ whitened[start:]
                projected = projected.reshape(outputs, len(strip) // outputs, whitened.shape[1])
                variance += jnp.sum(jnp.square(projected), axis=1)
            return matmul(whitened.T, self.mean), variance.T

        return marginals

    def joint(
        self, whitened: Float[Array, "M N"], prior_covariance: Float[Array, "N N"]
    ) -> tuple[Float[Array, "N K"], Float[Array, "K N N"]]:
        """The mean A^T m_k and the covariance Kff - A^T A + A^T S_k S_k^T A."""
        projected = matmul(self.factor.mT, whitened)
        residual = prior_covariance - matmul(whitened.T, whitened)
        return matmul(whitened.T, self.mean), residual + matmul(projected.mT, projected)

    def transform(self, noise: Float[Array, "M K"]) -> Float[Array, "M K"]:
        """m_k + S_k noise_k: a draw from q, given standard normal noise."""
        scaled, draw = from_log(self.log_scale) * noise.T, jnp.asarray(self.mean)
        for start, stop, strip in self._unit_strips():
            draw = draw.at[start:].add(matmul(scaled[:, None, start:stop], strip)[:, 0].T)
        return draw

    def _unit_strips(self) -> list[tuple[int, int, Array]]:
        """Each strip's first and last column, and its part of (I + T)^T."""
        result = []
        for (start, stop), strip in zip(_strip_bounds(len(self.mean)), self.strips, strict=True):
            column, row = jnp.ogrid[: strip.shape[1], : strip.shape[2]]
            result.append((start, stop, jnp.where(row > column, strip, row == column)))
        return result


def _strip_bounds(size: int) -> list[tuple[int, int]]:
    return even_strips(size, _MIN_STRIP_WIDTH, _MAX_STRIPS)
