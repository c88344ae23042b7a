"""A patch sum and a TICK whose patch kernel is linear, for amounts that add up over an image.

With a linear patch kernel, the sum over all pairs of two images' patches is an inner product of
each image's own sums. So `TokenSums` reduces an image once, and no pair costs more on a finer grid.
"""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from bda_jax.kernels.distances import matmul
from bda_jax.kernels.pytree import PyTree, as_float, from_log
from bda_jax.kernels.tokens import AnyTokens, KernelOnTokens, standardised, token_statistics

_REGIONS = 4
"""Along each side."""
_CLASS_ROW, _WHOLE_ROW, _REGION_ROWS = slice(0, 1), slice(1, 2), slice(2, None)
_TERMS = _CLASS_ROW, _WHOLE_ROW, _REGION_ROWS


def _windows(side: int) -> Float[np.ndarray, "R P"]:
    """Each patch's weight in the whole image's mean, and then in each region's Gaussian window.

    The windows' products sum to about an RBF between places, whose lengthscale is one region.
    """
    places = (np.arange(side) + 0.5) / side * _REGIONS
    bumps = np.exp(-((places - np.arange(_REGIONS)[:, None] - 0.5) ** 2))
    bumps /= np.linalg.norm(bumps, axis=0)
    return np.vstack([np.ones(side**2), np.kron(bumps, bumps)]).astype(np.float32) / side**2


class TokenSums(PyTree):
    """From tokens [N, L, T, D] to the inputs [N, L, 18, D] of a `TokenSumKernel`.

    Tokens are standardised by the statistics of `reference`. A layer's rows are its class token at
    a norm of 1, its mean patch token, and its patch tokens' sums under 4 x 4 overlapping windows.
    """

    centre: Float[Array, "L T D"]
    scale: Float[Array, "L T D"]

    def __init__(self, reference: AnyTokens) -> None:
        self.centre, self.scale = token_statistics(reference)

    @property
    def side(self) -> int:
        """Of the tokens' grid."""
        return math.isqrt(self.centre.shape[1] - 1)

    def _parts(self, x: AnyTokens) -> tuple[Float[Array, "N L 1 D"], Float[Array, "N L P D"]]:
        x = standardised(x, self.centre, self.scale)
        first, patches = x[:, :, :1], x[:, :, 1:] / math.sqrt(x.shape[3])
        return first * jax.lax.rsqrt(jnp.sum(first**2, axis=3, keepdims=True) + 1e-6), patches

    def __call__(self, x: AnyTokens) -> Float[Array, "N L R D"]:
        class_tokens, patches = self._parts(x)
        sums = jnp.einsum("rp,nlpd->nlrd", _windows(self.side), patches, precision="highest")
        return jnp.concatenate([class_tokens, sums], axis=2)

    def by_patch(
        self, x: AnyTokens, directions: Float[ArrayLike, "N L R D"]
    ) -> Float[Array, "N side side"]:
        """Each patch's part of the inner product of its image's sums with its `directions`."""
        _, patches = self._parts(x)
        products = matmul(jnp.asarray(directions)[:, :, 1:], patches.mT)
        parts = jnp.sum(_windows(self.side) * products, axis=(1, 2))
        return parts.reshape(-1, self.side, self.side)


class TokenSumKernel(KernelOnTokens):
    """A constant, and for each layer an RBF on the class token, a patch sum and a TICK.

    Its inputs are `TokenSums`. The RBF is exp(a.b - 1), and the other two are inner products. The
    weights [L, 3] start at 1.
    """

    log_weights: Float[Array, "L 3"]
    log_constant: Float[Array, ""]

    def __init__(self, num_layers: int, constant: float = 1.0) -> None:
        self.log_weights = np.zeros((num_layers, len(_TERMS)), np.float32)  # type: ignore[assignment]
        self.log_constant = np.log(np.float32(constant))

    @property
    def weights(self) -> Float[Array, "L 3"]:
        return from_log(self.log_weights)

    def weighted(self, weights: Float[np.ndarray, " J"]) -> Self:
        """With these weights, in the order of `term_covariances`."""
        return self.replace(log_weights=np.log(weights).reshape(self.log_weights.shape))

    def term_covariances(self, x: Any, y: Any) -> Float[Array, "N N2 J"]:
        """The covariance under each term, without its weight, layer by layer."""
        return _terms("nld,mld->nml", x, y)

    def __call__(self, x: Any, y: Any) -> Float[Array, "N N2"]:
        return self._total(self.term_covariances(x, y))

    def diag(self, x: Any) -> Float[Array, " N"]:
        return self._total(_terms("nld,nld->nl", x, x))

    def _total(self, terms: Array) -> Array:
        return jnp.sum(terms * self.weights.ravel(), axis=-1) + from_log(self.log_constant)

    def directions(self, z: Any, alpha: Float[ArrayLike, "M B"]) -> Float[Array, "B L R D"]:
        """The v for which the linear terms of k(x, z) alpha are the inner product of x and v."""
        sums = jnp.tensordot(alpha, as_float(z), (0, 0), precision="highest")
        rows = np.arange(sums.shape[2])
        return sums * (self.weights[:, rows.clip(max=2)] * (rows > 0))[..., None]

    def embedded(self, x: Any) -> Float[ArrayLike, "N E"]:
        """The class and the mean patch tokens, scaled by their terms' weights, as one vector."""
        scales = x.__array_namespace__().exp(self.log_weights[:, :2, None] / 2)
        return (x[:, :, :2] * scales).reshape(len(x), -1)


def _terms(subscripts: str, x: Any, y: Any) -> Array:
    """Every term of every layer on the last axis, for the pairs that `subscripts` names."""

    def products(rows: slice) -> Array:
        a, b = (jax.lax.collapse(as_float(each)[:, :, rows], 2) for each in (x, y))
        return jnp.einsum(subscripts, a, b, precision="highest")

    of_class, *linear = map(products, _TERMS)
    terms = jnp.stack([jnp.exp(of_class - 1), *linear], axis=-1)
    return terms.reshape(*terms.shape[:-2], -1)
