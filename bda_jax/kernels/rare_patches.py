"""The weighted convolutional kernel, with weights that depend on the patch and not on its place."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from bda_jax.kernels.distances import matmul
from bda_jax.kernels.pytree import as_float, from_log, static
from bda_jax.kernels.tokens import AnyTokens, ImageTokens, KernelOnTokens, TokenKernel

_LOCALITY, _SELECTIVITY = 12.0, 40.0
_MOST_COMPARED = 1024
"""Patches in the density, so that its cost is linear in a large image's."""
_REFERENCES, _SKIPPED, _NEAREST = 24, 4, 12
"""The nearest references are skipped, since they may be the image itself or share its defect."""
_RARE = 8
_SHARE = 0.7
_FADE = 0.2
"""The lead in rarity over the ninth patch, in standard deviations, that earns a whole weight."""
_LEAST_VARIANCE = 1e-3
"""Of the unscaled term. It fades out for an image whose patches are all equally rare."""


def unit(x: ArrayLike) -> Float[Array, "... D"]:
    x = as_float(x)
    return x * jax.lax.rsqrt(jnp.sum(x**2, axis=-1, keepdims=True) + 1e-6)


def distinct_weights(tokens: Float[ArrayLike, "P D"], count: int) -> Float[Array, "C P"]:
    """Return weights that pick the most distinct patch from each of `count` fixed, random subsets.

    A patch's weight in its subset goes as density^-40, for the density sum_q exp(12 (cosine - 1))
    over the image's patches q. So one patch usually has all of it, and near a tie two share it: the
    weighted tokens are continuous in the image. With fewer patches than `count`, each is a subset.
    """
    x = unit(tokens)
    turns = np.random.RandomState(0).permutation(len(x))
    is_compared = turns < _MOST_COMPARED
    cosines = matmul(x, x[np.flatnonzero(is_compared)].T)
    own_term = np.where(is_compared, 0, 1).astype(np.float32)
    density = jnp.exp(_LOCALITY * (cosines - 1)).sum(axis=1) + own_term
    is_member = jnp.arange(min(count, len(x)))[:, None] == turns % count
    return jax.nn.softmax(jnp.where(is_member, -_SELECTIVITY * jnp.log(density), -1e30))


def farthest_points(tokens: Float[ArrayLike, "P D"], count: int) -> Int[Array, " C"]:
    """Rows, each the least like the mean and all before it, by the cosine (Gonzalez, 1985).

    Rounding can change the choice, which `distinct_weights` avoids.
    """

    def step(nearest: Array, turn: Array) -> tuple[Array, Array]:
        row = jnp.argmin(nearest)
        # If the rows run out, they come again in their order, and not as rounding has it.
        cosines = jnp.where(jnp.arange(len(x)) == row, 2 + turn, matmul(x, x[row]))
        return jnp.maximum(nearest, cosines), row

    x = unit(tokens)
    return jax.lax.scan(step, matmul(x, unit(x.mean(axis=0))), jnp.arange(count))[1]


@jax.jit
def _rarity(
    patches: Float[Array, "N C 2 D"], references: Float[ArrayLike, "R C D"]
) -> Float[Array, "N C"]:
    """1 minus the best cosine in a reference image, averaged over the 5th to 12th nearest."""
    cosines = matmul(unit(patches[:, :, 1]), jax.lax.collapse(unit(references), 0, 2).T)
    best = cosines.reshape(*cosines.shape[:2], _REFERENCES, -1).max(axis=3)
    return 1 - jax.lax.top_k(best, _NEAREST)[0][..., _SKIPPED:].mean(axis=2)


def _similarity(a: Array, b: Array) -> Array:
    return jnp.exp(2 * (matmul(a, b.mT) - 1))


def _variances(
    tokens: Float[Array, "2 N C D"], weights: Float[Array, "2 N C"]
) -> Float[Array, "2 N"]:
    pairs = _similarity(tokens, tokens) * weights[:, :, None] * weights[..., None]
    return pairs.sum((2, 3))


def _with_patches(tokens: AnyTokens) -> Any:
    if not isinstance(tokens, ImageTokens) or tokens.patches is None:
        raise ValueError("expected the ImageTokens of nets.image_tokens, given no distinct patches")
    return tokens


class RarePatchKernel(KernelOnTokens):
    """A `TokenKernel`, plus a sum over each image's 8 rarest patches, at each of two depths.

    Inputs are those of `nets.image_tokens`. A patch is rare if most of 24
    images of `reference` have none like it. The term is sum_pq w_p w_q exp(-|a_p - b_q|^2), scaled
    to a variance of 1, where tokens are standardised and of norm 1. For a rarity of r standard
    deviations, w is exp(r). It fades to 0 as r nears the ninth rarest patch's, so the
    kernel is continuous. Only the terms' weights have a gradient.

    Attributes:
        is_continuous: If False, w does not fade.
    """

    tokens: TokenKernel
    references: Float[ArrayLike, "R C D"]
    spread: Float[ArrayLike, ""]
    centre: Float[ArrayLike, "2 D"]
    scale: Float[ArrayLike, "2 D"]
    log_weights: Float[ArrayLike, " 2"]
    is_continuous: bool = static()

    def __init__(self, reference: ImageTokens) -> None:
        patches = _with_patches(reference).patches
        rows = np.resize(np.random.RandomState(0).permutation(len(patches)), _REFERENCES)
        patches = patches[rows].astype(np.float32)
        self.tokens, self.references = TokenKernel(reference), patches[:, :, 1]
        self.spread = _rarity(patches, self.references).std() + 1e-3
        self.centre = patches.mean((0, 1))
        self.scale = 1 / (patches.std((0, 1)) + 1e-3 * abs(patches).max() + 1e-12)
        self.log_weights = np.zeros(2, np.float32)
        self.is_continuous = True

    def __call__(self, x: AnyTokens, y: AnyTokens) -> Float[Array, "N N2"]:
        rare = matmul(self._summands(x, y).sum(axis=1), from_log(self.log_weights))
        return self.tokens(x, y) + rare

    def diag(self, x: AnyTokens) -> Float[Array, " N"]:
        rare = _variances(*self._by_depth(x))
        return self.tokens.diag(x) + matmul(from_log(self.log_weights), rare)

    def term_covariances(self, x: AnyTokens, y: AnyTokens) -> Float[Array, "N N2 J"]:
        """Those of the `TokenKernel`, and then the two of rare patches."""
        pooled = self.tokens.term_covariances(x, y)
        return jnp.dstack([pooled, self._summands(x, y).sum(axis=1)])

    @property
    def prior_weights(self) -> Float[np.ndarray, "2 J"]:
        """Two starts: without rare patches, which in a cluttered scene are noise, and with them."""
        pooled = self.tokens.prior_weights
        return np.array([[*(1 - share) * pooled, share / 2, share / 2] for share in (0, _SHARE)])

    def weighted(self, weights: Float[np.ndarray, " J"]) -> Self:
        """With these weights, in the order of `term_covariances`."""
        tokens = self.tokens.weighted(weights[:-2])
        return self.replace(tokens=tokens, log_weights=np.log(weights[-2:]))

    def class_tokens(self, x: AnyTokens) -> Float[ArrayLike, "N D"]:
        """As `TokenKernel.class_tokens`."""
        return self.tokens.class_tokens(x)

    def by_patch(
        self, x: AnyTokens, y: AnyTokens
    ) -> tuple[Float[Array, "N P N2"], Float[Array, "N P 3"]]:
        """As `TokenKernel.by_patch`, and then the rare patches, with a side of 0."""
        pooled, cells = self.tokens.by_patch(x, y)
        rare = matmul(self._summands(x, y), from_log(self.log_weights))
        places = jnp.pad(as_float(self.prepared(x).places), ((0, 0), (0, 0), (0, 1)))
        return jnp.append(pooled, rare, axis=1), jnp.append(cells, places, axis=1)

    def prepared(self, x: AnyTokens) -> ImageTokens:
        """Return the tokens with only each image's rarest patches, and with their weights."""
        tokens = _with_patches(x)
        if tokens.patch_weights is not None:
            return tokens
        fixed, count = jax.lax.stop_gradient(self), tokens.patches.shape[1]
        rarity = _rarity(as_float(tokens.patches), fixed.references)
        rarity, rows = jax.lax.top_k(rarity, min(_RARE + 1, count))
        weights = jnp.exp((rarity - rarity[:, :1]) / fixed.spread)
        if self.is_continuous and count > _RARE:
            weights = weights * jnp.minimum(
                (rarity - rarity[:, _RARE:]) / (_FADE * fixed.spread), 1
            )
        weights, rows = weights[:, :_RARE], rows[:, :_RARE]
        patches = jnp.take_along_axis(tokens.patches, rows[..., None, None], axis=1)
        variances = _variances(self._normalised(patches), jnp.stack([weights, weights]))
        if self.is_continuous:
            variances = variances + _LEAST_VARIANCE
        return tokens.replace(
            patches=patches,
            places=jnp.take_along_axis(tokens.places, rows[..., None], axis=1),
            patch_weights=weights[..., None] * jax.lax.rsqrt(variances).T[:, None],
        )

    def _normalised(self, patches: Float[ArrayLike, "N C 2 D"]) -> Float[Array, "2 N C D"]:
        centre, scale = jax.lax.stop_gradient((self.centre, self.scale))
        return unit((as_float(patches) - centre) * scale).transpose(2, 0, 1, 3)

    def _by_depth(self, x: AnyTokens) -> tuple[Float[Array, "2 N C D"], Float[Array, "2 N C"]]:
        """Return the rarest patches, normalised, and their weights."""
        rarest: Any = self.prepared(x)
        return self._normalised(rarest.patches), as_float(rarest.patch_weights).transpose(2, 0, 1)

    def _summands(self, x: AnyTokens, y: AnyTokens) -> Float[Array, "N P N2 2"]:
        (a, of_a), (b, of_b) = self._by_depth(x), self._by_depth(y)
        pairs = _similarity(jax.lax.collapse(a, 1, 3), jax.lax.collapse(b, 1, 3))
        pairs = pairs.reshape(*of_a.shape, *of_b.shape[1:]) * of_b[:, None, None]
        return (pairs.sum(axis=4) * of_a[..., None]).transpose(1, 2, 3, 0)
