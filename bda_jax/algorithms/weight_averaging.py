"""A moving average of the classifier's weights, composed around any algorithm's step."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from bda_jax.interfaces import Algorithm, Batch, Learner, Metrics, TrainState


def with_weight_averaging(algorithm: Algorithm, decay: float) -> Algorithm:
    """`algorithm`, predicting with a <- d a + (1 - d) w, for weights w and their average a.

    After t steps d = min(decay, t / (t + 9)), so that a short run forgets its initial weights.
    Batch statistics are averaged too. The state's `classifier` is the average, and its
    `optimizer_state` is the `Learner` that is trained.
    """
    if not 0 <= decay < 1:
        raise ValueError(f"the weight average's decay must be in [0, 1), given {decay}")

    def init(key: PRNGKeyArray, batch: Batch) -> TrainState:
        state = algorithm.init(key, batch)
        # Copies, since a step cannot donate one buffer twice.
        params, model_state = jax.tree.map(jnp.copy, state.classifier[:2])
        return state._replace(classifier=Learner(params, model_state, state.classifier))

    def step(key: PRNGKeyArray, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        averages, trained = state.classifier[:2], state.classifier.optimizer_state
        state, metrics = algorithm.step(key, state._replace(classifier=trained), batch)
        rate = 1 - jnp.minimum(decay, state.step / (state.step + 9))

        def averaged(old: Array, new: Array) -> Array:
            is_float = jnp.issubdtype(new.dtype, jnp.inexact)
            return old + rate.astype(new.dtype) * (new - old) if is_float else new

        params, model_state = jax.tree.map(averaged, averages, state.classifier[:2])
        return state._replace(classifier=Learner(params, model_state, state.classifier)), metrics

    return algorithm._replace(init=init, step=step)
