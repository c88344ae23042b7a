"""Class names as a GP's first labels, through a model of images and text such as SigLIP."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from bda_jax.kernels.distances import matmul
from bda_jax.kernels.pytree import PyTree, as_float, from_log
from bda_jax.kernels.tokens import AnyTokens, ImageTokens, KernelOnTokens

_TEMPERATURE = 5.0
"""Softened probabilities keep the order of the less likely classes."""
_EMBEDDING_SHARE = 1.0
"""The embedding's weight at the start, as a multiple of all the tokens'."""


def embedding_of(tokens: AnyTokens) -> Any:
    """Return the embeddings [N, E] in float32."""
    if not isinstance(tokens, ImageTokens) or tokens.embedding is None:
        raise ValueError("expected ImageTokens with an embedding beside class_directions")
    return tokens.embedding.astype(np.float32)  # type: ignore[union-attr]


def zero_shot(
    embeddings: Float[ArrayLike, "N E"], directions: Float[ArrayLike, "K E"]
) -> Float[ArrayLike, "N K"]:
    """The probabilities from the names alone, minus 1/K. NumPy's arrays stay NumPy's."""
    logits: Any = embeddings @ directions.T  # type: ignore[union-attr,operator]
    odds = logits.__array_namespace__().exp(
        (logits - logits.max(axis=1, keepdims=True)) / _TEMPERATURE
    )
    return odds / odds.sum(axis=1, keepdims=True) - 1 / odds.shape[1]


def coefficient(
    scores: Float[np.ndarray, "N K"],
    targets: Float[np.ndarray, "N K"],
    precision: Float[np.ndarray, "N N"],
) -> float:
    """The scores' weight in the prior mean, under the prior variance that the evidence prefers.

    That is the generalised least squares estimate times 1 - 1 / z^2, for its z score, or else 0.
    """
    fit, information = (np.sum(scores * (precision @ x)) for x in (targets, scores))
    return float(fit / information - 1 / fit) if fit > 0 and fit**2 > information else 0.0


class EmbeddingKernel(KernelOnTokens):
    """A kernel on tokens, plus exp(a.b - 1) on the embeddings, centred and of norm 1."""

    tokens: Any
    centre: Float[ArrayLike, " E"]
    log_weight: Float[ArrayLike, ""]

    @classmethod
    def of(cls, reference: ImageTokens, on_tokens: KernelOnTokens) -> Self:
        """Return `on_tokens` with a term for the embeddings, centred on those of `reference`."""
        return cls(on_tokens, embedding_of(reference).mean(axis=0), np.float32(0))

    @property
    def prior_weights(self) -> Float[np.ndarray, "S J"]:
        starts = np.atleast_2d(self.tokens.prior_weights)
        return np.insert(starts, starts.shape[1], _EMBEDDING_SHARE, 1) / (1 + _EMBEDDING_SHARE)

    def weighted(self, weights: Float[np.ndarray, " J"]) -> Self:
        return self.replace(
            tokens=self.tokens.weighted(weights[:-1]), log_weight=np.log(weights[-1])
        )

    def prepared(self, x: AnyTokens) -> AnyTokens:
        return self.tokens.prepared(x)

    def __call__(self, x: AnyTokens, y: AnyTokens) -> Float[Array, "N N2"]:
        return self.tokens(x, y) + from_log(self.log_weight) * self._term(x, y)

    def diag(self, x: AnyTokens) -> Float[Array, " N"]:
        term = jnp.exp(jnp.sum(self._normalised(x) ** 2, axis=1) - 1)
        return self.tokens.diag(x) + from_log(self.log_weight) * term

    def term_covariances(self, x: AnyTokens, y: AnyTokens) -> Float[Array, "N N2 J"]:
        return jnp.dstack([self.tokens.term_covariances(x, y), self._term(x, y)])

    def by_patch(self, x: AnyTokens, y: AnyTokens) -> tuple[Array, Array]:
        return self.tokens.by_patch(x, y)

    def class_tokens(self, x: AnyTokens) -> Float[ArrayLike, "N D"]:
        embeddings = self._normalised(x)
        both = [self.tokens.class_tokens(x), embeddings]
        return embeddings.__array_namespace__().concat(both, axis=1) * 0.5**0.5

    def _normalised(self, x: AnyTokens) -> Any:
        centred = embedding_of(x) - self.centre
        return centred / ((centred**2).sum(axis=1, keepdims=True) + 1e-9) ** 0.5

    def _term(self, x: AnyTokens, y: AnyTokens) -> Float[Array, "N N2"]:
        a, b = as_float(self._normalised(x)), as_float(self._normalised(y))
        return jnp.exp(matmul(a, b.T) - 1)


class WithPriorMean(PyTree):
    """A posterior of what `weight` times the `zero_shot` scores leave of the targets."""

    residual: Any
    directions: Float[ArrayLike, "K E"]
    weight: Float[ArrayLike, ""]

    @property
    def prior(self) -> Any:
        return self.residual.prior

    def predict(self, x: AnyTokens) -> tuple[Float[Array, "N K"], Float[Array, "N K"]]:
        mean, variance = self.residual.predict(x)
        return mean + self.weight * zero_shot(embedding_of(x), self.directions), variance
