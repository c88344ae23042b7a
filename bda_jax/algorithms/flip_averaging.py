"""Predictions that average an image with its mirror image, composed around any algorithm."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from bda_jax.interfaces import Algorithm, Images, TrainState


def with_flip_averaging(
    algorithm: Algorithm, flip_probs: Callable[[TrainState], Float[ArrayLike, "*K"]] | None = None
) -> Algorithm:
    """Wrap `algorithm` so that it predicts from both an image and its mirror image.

    It predicts (1 - w) p(k | x) + w p(k | x mirrored), with w = sum_k f_k p(k | x).

    So an image of a class that training never mirrors keeps its own prediction. Training does not
    change, and a prediction takes twice the work.

    Args:
        flip_probs: f_k, how often training mirrors class k, given the state; a half by default.
    """

    def predict(key: PRNGKeyArray, state: TrainState, images: Images) -> Float[Array, "B K"]:
        f = 0.5 if flip_probs is None else flip_probs(state)
        own, mirrored = (algorithm.predict(key, state, x) for x in (images, images[:, :, ::-1]))
        w = jnp.sum(f * jnp.exp(own), axis=1, keepdims=True)
        return jnp.logaddexp(jnp.log1p(-w) + own, jnp.log(w) + mirrored)

    return algorithm._replace(predict=predict)
