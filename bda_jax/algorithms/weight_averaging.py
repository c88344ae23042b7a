"""A moving average of a model's weights, and the classifier's around any algorithm's step."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from bda_jax._core.parallel import Tree
from bda_jax.interfaces import Algorithm, Batch, Learner, Metrics, Step, TrainState


def require_decay(decay: float) -> None:
    if not 0 <= decay < 1:
        raise ValueError(f"the weight average's decay must be in [0, 1), given {decay}")


def start_average(trained: Learner) -> Learner:
    """Return a learner that is an average of `trained`, and keeps that as its `optimizer_state`."""
    # Copies, since a step cannot donate one buffer twice.
    params, state = jax.tree.map(jnp.copy, trained[:2])
    return Learner(params, state, trained)


def moved_towards(average: Tree, trained: Tree, decay: float, steps: Step) -> Tree:
    """Return d a + (1 - d) w, for an average a and weights w, with d = min(decay, t / (t + 9)).

    d is small after few `steps` t, so that a short run forgets its initial weights.
    """
    rate = 1 - jnp.minimum(decay, steps / (steps + 9))

    def averaged(old: Array, new: Array) -> Array:
        is_float = jnp.issubdtype(new.dtype, jnp.inexact)
        return old + rate.astype(new.dtype) * (new - old) if is_float else new

    return jax.tree.map(averaged, average, trained)


def with_weight_averaging(algorithm: Algorithm, decay: float) -> Algorithm:
    """Wrap `algorithm` so that it predicts with a moving average of the classifier's weights.

    Each step sets a <- d a + (1 - d) w, for weights w and their average a.

    After t steps d = min(decay, t / (t + 9)), so that a short run forgets its initial weights.
    Batch statistics are averaged too. The state's `classifier` is the average, and its
    `optimizer_state` is the `Learner` that is trained.
    """
    require_decay(decay)

    def init(key: PRNGKeyArray, batch: Batch) -> TrainState:
        state = algorithm.init(key, batch)
        return state._replace(classifier=start_average(state.classifier))

    def step(key: PRNGKeyArray, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        averages, trained = state.classifier[:2], state.classifier.optimizer_state
        state, metrics = algorithm.step(key, state._replace(classifier=trained), batch)
        params, model_state = moved_towards(averages, state.classifier[:2], decay, state.step)
        return state._replace(classifier=Learner(params, model_state, state.classifier)), metrics

    return algorithm._replace(init=init, step=step)
