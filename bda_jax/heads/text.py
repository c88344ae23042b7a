"""Class names as a GP's first labels, through a model of images and text such as SigLIP.

An image's embedding rides along with its tokens, as further ones after the last.
"""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from bda_jax.kernels import Kernel
from bda_jax.kernels.distances import matmul
from bda_jax.kernels.pytree import PyTree, as_float, from_log

_TEMPERATURE = 5.0
"""Softened probabilities keep the order of the less likely classes."""
_EMBEDDING_SHARE = 1.0
"""The embedding's weight at the start, as a multiple of all the tokens'."""


def with_embeddings(
    tokens: Float[Array, "B L T D"], embeddings: Float[Array, "B E"]
) -> Float[Array, "B L _ D"]:
    """What `token_gp` takes beside `class_directions`."""
    count, layers, _, width = tokens.shape
    padded = jnp.pad(embeddings, ((0, 0), (0, -embeddings.shape[1] % (layers * width))))
    return jnp.concatenate([tokens, padded.reshape(count, layers, -1, width)], axis=2)


def parted(x: Any, size: int) -> tuple[Any, Any]:
    """The tokens, and the embeddings of that size."""
    extra = -(-size // (x.shape[1] * x.shape[3]))
    return x[:, :, :-extra], x[:, :, -extra:].reshape(len(x), -1)[:, :size].astype(np.float32)


def zero_shot(x: Any, directions: Float[ArrayLike, "K E"]) -> Float[ArrayLike, "N K"]:
    """The probabilities from the names alone, minus 1/K. NumPy's arrays stay NumPy's."""
    logits = parted(x, np.shape(directions)[1])[1] @ directions.T  # type: ignore[union-attr]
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


class EmbeddingKernel(Kernel):
    """A kernel on tokens, plus exp(a.b - 1) on the embeddings, centred and of norm 1."""

    tokens: Any
    centre: Float[ArrayLike, " E"]
    log_weight: Float[ArrayLike, ""]

    @classmethod
    def of(cls, reference: Float[np.ndarray, "N L T D"], size: int, kind: Any) -> Self:
        tokens, embeddings = parted(reference, size)
        return cls(kind(tokens), embeddings.mean(axis=0), np.float32(0))

    @property
    def prior_weights(self) -> Float[np.ndarray, "S J"]:
        starts = np.atleast_2d(self.tokens.prior_weights)
        return np.insert(starts, starts.shape[1], _EMBEDDING_SHARE, 1) / (1 + _EMBEDDING_SHARE)

    def weighted(self, weights: Float[np.ndarray, " J"]) -> Self:
        return self.replace(
            tokens=self.tokens.weighted(weights[:-1]), log_weight=np.log(weights[-1])
        )

    def _parts_of(self, x: Any) -> tuple[Any, Any]:
        tokens, embeddings = parted(x, np.size(self.centre))
        centred = embeddings - self.centre
        return tokens, centred / ((centred**2).sum(axis=1, keepdims=True) + 1e-9) ** 0.5

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Float[Array, "N N2"]:
        (x, a), (y, b) = (self._parts_of(as_float(z)) for z in (x, y))
        return self.tokens(x, y) + from_log(self.log_weight) * jnp.exp(matmul(a, b.T) - 1)

    def diag(self, x: ArrayLike) -> Float[Array, " N"]:
        x, a = self._parts_of(as_float(x))
        return self.tokens.diag(x) + from_log(self.log_weight) * jnp.exp(jnp.sum(a**2, axis=1) - 1)

    def term_covariances(self, x: ArrayLike, y: ArrayLike) -> Float[Array, "N N2 J"]:
        (x, a), (y, b) = (self._parts_of(as_float(z)) for z in (x, y))
        return jnp.dstack([self.tokens.term_covariances(x, y), jnp.exp(matmul(a, b.T) - 1)])

    def by_patch(self, x: ArrayLike, y: ArrayLike) -> tuple[Array, Array]:
        return self.tokens.by_patch(*(self._parts_of(as_float(z))[0] for z in (x, y)))

    def class_tokens(self, x: Any) -> Float[ArrayLike, "N D"]:
        tokens, embeddings = self._parts_of(x)
        both = [self.tokens.class_tokens(tokens), embeddings]
        return embeddings.__array_namespace__().concat(both, axis=1) * 0.5**0.5


class WithPriorMean(PyTree):
    """A posterior of what `weight` times the `zero_shot` scores leave of the targets."""

    residual: Any
    directions: Float[ArrayLike, "K E"]
    weight: Float[ArrayLike, ""]

    @property
    def prior(self) -> Any:
        return self.residual.prior

    def predict(self, x: ArrayLike) -> tuple[Float[Array, "N K"], Float[Array, "N K"]]:
        mean, variance = self.residual.predict(x)
        return mean + self.weight * zero_shot(as_float(x), self.directions), variance
