"""The part of the E-step that draws missing labels, composed around any algorithm's step."""

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from bda_jax._core.checks import require_fraction
from bda_jax._core.parallel import batch_mean, fold_keys, image_keys
from bda_jax.algorithms import learning, synthesis
from bda_jax.algorithms.learning import Stream
from bda_jax.interfaces import Algorithm, Batch, Metrics, TrainState

_MOMENTUM = 0.98
_TEMPERATURE = 0.25
_POOL_POWER = 0.8
_LEAST_CONFIDENCE = 0.8
"""A floor under the labelled images' confidence, so that an untrained classifier labels nothing."""


def with_missing_labels(
    algorithm: Algorithm,
    *,
    num_classes: int,
    class_frequencies: Float[ArrayLike, " K"] | None = None,
    threshold: float = 0.55,
    axis_name: str | None = None,
) -> Algorithm:
    """Wrap `algorithm` so that it also learns from unlabelled images, which have the label -1.

    With p(t | x) from the classifier and m(t) its running mean over unlabelled images,

        q(t | x) is proportional to p(t | x) f(t) / m(t),   f = m^0.8 class_frequencies^0.2.

    f estimates the pool's own class frequencies. Its pull towards `class_frequencies` stops one
    class from absorbing the others. The label is drawn from q, sharpened to a temperature of 1/4.
    The image then takes part in the step like any other, if

        max_t q(t | x) - 1/K > threshold (c - 1/K),

    where c is the mean of max_t p(t | x) on the batch's labelled images. The threshold is relative
    to c since mixing and label smoothing lower every confidence, and to 1/K so that a guess between
    two classes does not pass.

    A classifier learns little from its own labels unless the step transforms the images. m is kept
    with the classifier's optimiser state.

    Args:
        class_frequencies: A first guess at the unlabelled images'; uniform by default.
    """
    require_fraction(threshold=threshold)
    log_prior = jax.nn.log_softmax(synthesis.label_logits(num_classes, class_frequencies))

    def init(key: PRNGKeyArray, batch: Batch) -> TrainState:
        return learning.keeping(algorithm.init(key, batch), jnp.exp(log_prior))

    def step(key: PRNGKeyArray, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        state, mean_probs = learning.kept(state)
        own = jax.random.fold_in(key, state.step)
        keys = fold_keys(image_keys(own, len(batch.labels), axis_name), Stream.MISSING_LABEL)
        is_missing = batch.mask & (batch.labels == -1)

        log_p = algorithm.predict(own, state, batch.images)
        probs = jnp.exp(log_p).T
        latest = batch_mean(probs, jnp.broadcast_to(is_missing, probs.shape), axis_name)
        mean_probs = _MOMENTUM * mean_probs + (1 - _MOMENTUM) * latest
        mean_probs /= mean_probs.sum()
        log_ratio = (1 - _POOL_POWER) * (log_prior - jnp.log(mean_probs + 1e-8))
        log_q = jax.nn.log_softmax(log_p + log_ratio)
        drawn = jax.vmap(jax.random.categorical)(keys, log_q / _TEMPERATURE)

        confidence = batch_mean(probs.max(axis=0), batch.labelled().mask, axis_name)
        confidence = jnp.maximum(confidence, _LEAST_CONFIDENCE)
        chance = 1 / num_classes
        is_sure = jnp.exp(log_q.max(axis=1)) - chance > threshold * (confidence - chance)
        labels = jnp.where(is_missing & is_sure, drawn.astype(batch.labels.dtype), batch.labels)
        state, metrics = algorithm.step(key, state, batch._replace(labels=labels))
        metrics |= {
            "unlabelled_used": batch_mean(is_sure.astype(confidence.dtype), is_missing, axis_name)
        }
        return learning.keeping(state, mean_probs), metrics

    return algorithm._replace(init=init, step=step)
