"""Predictions that average an image with its mirror image, composed around any algorithm."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from bda_jax.interfaces import Algorithm, Images, TrainState


def with_flip_averaging(
    algorithm: Algorithm, flip_probs: Callable[[TrainState], Float[ArrayLike, "*K"]] | None = None
) -> Algorithm:
    """`algorithm`, predicting in proportion to (1 - f_k) p(k | x) + f_k p(k | x mirrored).

    Training does not change, and a prediction takes twice the work.

    Args:
        flip_probs: f_k, how often training mirrors class k, given the state; a half by default.
    """

    def predict(key: PRNGKeyArray, state: TrainState, images: Images) -> Float[Array, "B K"]:
        f = 0.5 if flip_probs is None else flip_probs(state)
        own, mirrored = (algorithm.predict(key, state, x) for x in (images, images[:, :, ::-1]))
        return jax.nn.log_softmax(jnp.logaddexp(jnp.log(1 - f) + own, jnp.log(f) + mirrored))

    return algorithm._replace(predict=predict)
