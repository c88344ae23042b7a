"""The convolutional kernels on a pretrained network's tokens, each of which is a 1x1 patch."""

import math
from collections.abc import Callable
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from bda_jax.kernels.base import Kernel
from bda_jax.kernels.distances import matmul
from bda_jax.kernels.pytree import PyTree, as_float, from_log

_TILE = 16
_LAST_LAYER = _CLASS_TOKEN = 4.0
_LEAST_SPREAD = 1e-3
"""A fraction of the largest value, below which a feature's spread may be rounding alone."""


class ImageTokens(PyTree):
    """What a frozen network makes of N images. Indexing takes those rows of every part.

    Attributes:
        pooled: Each layer's class token, and then its patch tokens pooled to a square grid.
        patches: Each image's most distinct patches, unpooled, at an early and a late layer.
        places: Their rows and columns, as fractions of the image's sides.
        embedding: By a model of images and text.
        patch_weights: Each patch's at each depth, once a kernel has `prepared` the tokens.
    """

    pooled: Float[ArrayLike, "N L T D"]
    patches: Float[ArrayLike, "N C 2 D"] | None = None
    places: Float[ArrayLike, "N C 2"] | None = None
    embedding: Float[ArrayLike, "N E"] | None = None
    patch_weights: Float[ArrayLike, "N C 2"] | None = None

    def __len__(self) -> int:
        return np.shape(self.pooled)[0]

    def __getitem__(self, rows: Any) -> Self:
        return jax.tree.map(lambda part: part[rows], self)


AnyTokens: TypeAlias = ImageTokens | ArrayLike
"""An array [N, L, T, D] stands for the pooled tokens alone."""


def pooled_of(tokens: AnyTokens) -> Any:
    """Return the pooled tokens [N, L, T, D]."""
    return tokens.pooled if isinstance(tokens, ImageTokens) else tokens


def token_statistics(reference: AnyTokens) -> tuple[Any, Any]:
    """Return the centre and the scale [L, T, D] that standardise tokens like `reference`."""
    x: Any = pooled_of(reference)
    # NumPy's statistics spare a compilation for each number of images.
    x = np.float32(x) if isinstance(x, np.ndarray) else as_float(x)
    xp = x.__array_namespace__()
    if x.ndim != 4 or x.shape[2] < 2 or math.isqrt(x.shape[2] - 1) ** 2 != x.shape[2] - 1:
        raise ValueError(f"expected tokens [N, L, 1 + side^2, D], given shape {x.shape}")

    def by_kind(statistic: Callable[..., Array]) -> Array:
        """One value for the class token, and one that all patches share."""
        values = [statistic(part, (0, 2)) for part in (x[:, :, :1], x[:, :, 1:])]
        return xp.stack(values, axis=1)[:, np.arange(x.shape[2]).clip(max=1)]

    return by_kind(xp.mean), 1 / (by_kind(xp.std) + _LEAST_SPREAD * xp.abs(x).max() + 1e-12)


def standardised(x: AnyTokens, centre: ArrayLike, scale: ArrayLike) -> Float[Array, "N L T D"]:
    """Apply `token_statistics`, which get no gradient."""
    x, shape = as_float(pooled_of(x)), jnp.shape(centre)
    if x.shape[1:] != shape:
        raise ValueError(f"expected tokens of shape (N, *{shape}), given {x.shape}")
    return (x - jax.lax.stop_gradient(centre)) * jax.lax.stop_gradient(scale)


class KernelOnTokens(Kernel):
    """The base of kernels whose inputs may be `ImageTokens`, and not only arrays."""

    def __call__(self, x: AnyTokens, y: AnyTokens) -> Float[Array, "N N2"]:
        raise NotImplementedError

    def gram(self, x: AnyTokens) -> Float[Array, "N N"]:
        return self(x, x)

    def kuf(self, z: AnyTokens, x: AnyTokens) -> Float[Array, "M N"]:
        return self(z, x)

    def prepared(self, x: AnyTokens) -> AnyTokens:
        """Return inputs with the same covariances, on which the work for each image is done."""
        return x


class TokenKernel(KernelOnTokens):
    """A weighted sum, over layers, of an RBF on the class token, a patch sum and a TICK.

    Inputs are [N, L, T, D], as `nets.token_features` gives them, or `ImageTokens`. Tokens are
    standardised by the statistics of `reference`, and scaled to a norm of 1. The kernel between two
    tokens is then exp(a.b - 1), an RBF of lengthscale 1, and that between locations is an RBF of
    one grid cell. The weights [L, 3] start at 1, and only they have a gradient.
    """

    centre: Float[Array, "L T D"]
    scale: Float[Array, "L T D"]
    log_weights: Float[Array, "L 3"]

    def __init__(self, reference: AnyTokens) -> None:
        self.centre, self.scale = token_statistics(reference)
        xp = self.centre.__array_namespace__()
        self.log_weights = xp.zeros((len(self.centre), 3), self.centre.dtype)

    @property
    def weights(self) -> Float[Array, "L 3"]:
        return from_log(self.log_weights)

    def __call__(self, x: AnyTokens, y: AnyTokens) -> Float[Array, "N N2"]:
        return self._each_row(lambda terms: jnp.sum(self.weights[..., None] * terms, (0, 1)), x, y)

    def diag(self, x: AnyTokens) -> Float[Array, " N"]:
        terms = jax.vmap(lambda a: _terms(a, a[:, None]))(self._normalised(x))
        return jnp.sum(self.weights * terms[..., 0], axis=(1, 2))

    def term_covariances(self, x: AnyTokens, y: AnyTokens) -> Float[Array, "N N2 J"]:
        """The covariance under each term, without its weight, layer by layer."""
        return self._each_row(lambda terms: jax.lax.collapse(terms, 0, 2).T, x, y)

    @property
    def prior_weights(self) -> Float[np.ndarray, " J"]:
        """Each term's fraction of the variance, before any label is seen."""
        weights = np.ones(self.log_weights.shape)
        weights[-1] *= _LAST_LAYER
        weights[:, 0] *= _CLASS_TOKEN
        return weights.ravel() / weights.sum()

    def weighted(self, weights: Float[np.ndarray, " J"]) -> Self:
        """With these weights, in the order of `term_covariances`."""
        return self.replace(log_weights=np.log(weights).reshape(self.log_weights.shape))

    def class_tokens(self, x: AnyTokens) -> Float[ArrayLike, "N D"]:
        """The last layer's, standardised and scaled to a norm of 1. NumPy's arrays stay NumPy's."""
        tokens = (pooled_of(x)[:, -1, 0] - self.centre[-1, 0]) * self.scale[-1, 0]
        return tokens / ((tokens**2).sum(axis=1, keepdims=True) + 1e-6) ** 0.5

    def by_patch(
        self, x: AnyTokens, y: AnyTokens
    ) -> tuple[Float[Array, "N P N2"], Float[Array, "N P 3"]]:
        """Each patch of `x`'s part of the covariance, which is all but the class tokens'.

        And its place: the row, the column and the side, as fractions of the image's.
        """

        def parts(a: Array) -> Array:
            pairs = jnp.stack(_pairs(a, others), axis=1).mean(axis=4) / (len(a[0]) - 1)
            return jnp.sum(self.weights[:, 1:, None, None] * pairs, axis=(0, 1))

        others, side = self._normalised(y).swapaxes(0, 1), math.isqrt(self.centre.shape[1] - 1)
        places = jnp.array([[i + 0.5, j + 0.5, 1] for i, j in np.ndindex(side, side)]) / side
        covariance = jax.lax.map(parts, self._normalised(x))
        return covariance, jnp.tile(places, (len(covariance), 1, 1))

    def _each_row(self, combine: Callable[[Array], Array], x: AnyTokens, y: AnyTokens) -> Array:
        """A few rows of `x` at a time, against all of `y`."""
        others = self._normalised(y).swapaxes(0, 1)
        return jax.lax.map(
            lambda a: combine(_terms(self._normalised(a[None])[0], others)),
            jnp.asarray(pooled_of(x)),
            batch_size=_TILE,
        )

    def _normalised(self, x: AnyTokens) -> Float[Array, "N L T D"]:
        x = standardised(x, self.centre, self.scale)
        return x * jax.lax.rsqrt(jnp.sum(x**2, axis=3, keepdims=True) + 1e-6)


def _pairs(a: Float[Array, "L T D"], others: Float[Array, "L N T D"]) -> tuple[Array, Array]:
    """The patch sum's summands [L, P, N, P], and the TICK's."""
    layers, count, tokens, width = others.shape
    cells = np.indices([math.isqrt(tokens - 1)] * 2).reshape(2, -1, 1)
    location = np.exp(-np.sum((cells - cells.swapaxes(1, 2)) ** 2, axis=0) / 2).astype(a.dtype)
    patches = others[:, :, 1:].reshape(layers, count * (tokens - 1), width)
    pairs = jnp.exp(matmul(a[:, 1:], patches.swapaxes(1, 2)) - 1)
    pairs = pairs.reshape(layers, tokens - 1, count, tokens - 1)
    return pairs, pairs * location[:, None]


def _terms(a: Float[Array, "L T D"], others: Float[Array, "L N T D"]) -> Float[Array, "L 3 N"]:
    of_class = jnp.exp(matmul(others[:, :, 0], a[:, 0, :, None])[..., 0] - 1)
    return jnp.stack([of_class, *(pairs.mean((1, 3)) for pairs in _pairs(a, others))], 1)
