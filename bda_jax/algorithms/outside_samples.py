"""An outside generator's labelled samples, with the E-step that infers which labels are true."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bda_jax._core.checks import fraction_schedule
from bda_jax._core.parallel import batch_mean, device_mean, fold_keys, image_keys
from bda_jax.algorithms import learning
from bda_jax.algorithms.learning import Stream
from bda_jax.interfaces import (
    Algorithm,
    Batch,
    LabelProbs,
    Labels,
    Mask,
    Metrics,
    Scalar,
    TrainState,
)

_EM_ITERATIONS = 20
_FEWEST_LABELS = 16
_MOMENTUM = 0.9
_LEAST_RATE = 1e-3
_INITIAL_RATE = 0.99
"""A classifier that knows nothing leaves EM where it starts, and labels must earn their trust."""
_USABLE_RATES = 0.7, 0.95
"""Between these the samples' weight falls to 0: those left would only echo the classifier."""


def label_posterior(log_probs: Float[Array, "B K"], labels: Labels, rate: Scalar) -> LabelProbs:
    """Return q(t | x, y), proportional to p(t | x) ((1 - e) [t = y] + e / K).

    That is the true label t of an image whose given label y is uniformly random at the `rate` e.
    """
    num_classes = log_probs.shape[1]
    is_given = labels[:, None] == jnp.arange(num_classes)
    return jax.nn.softmax(log_probs + jnp.log((1 - rate) * is_given + rate / num_classes))


def _given_probs(log_probs: Float[Array, "B K"], labels: Labels) -> Float[Array, " B"]:
    return jnp.exp(jnp.take_along_axis(log_probs, labels[:, None], axis=1)[:, 0])


def random_label_rate(
    log_probs: Float[Array, "B K"],
    labels: Labels,
    mask: Mask,
    *,
    start: Scalar | float = 0.5,
    iterations: int = 500,
    axis_name: str | None = None,
) -> Scalar:
    """Return the e that maximises sum_n log((1 - e) p(y_n | x_n) + e / K), by EM from `start`."""
    given = _given_probs(log_probs, labels)
    if axis_name is not None:
        # One round trip between the devices, in place of one for each iteration.
        given, mask = jax.lax.all_gather((given, mask), axis_name, tiled=True)

    # Too few labels would say 0 or 1, so `start` stands in for those that are lacking.
    num_lacking = jnp.maximum(_FEWEST_LABELS - mask.sum(), 0)

    def improved(_: Any, rate: Scalar) -> Scalar:
        by_chance = rate / log_probs.shape[1]
        is_random = by_chance / (by_chance + (1 - rate) * given)
        num_random = jnp.sum(jnp.where(mask, is_random, 0)) + num_lacking * start
        return jnp.clip(num_random / (mask.sum() + num_lacking), _LEAST_RATE, 1 - _LEAST_RATE)

    first = jnp.zeros_like(given, shape=()) + start
    return device_mean(jax.lax.fori_loop(0, iterations, improved, first), axis_name)


def _replaced(batch: Batch, samples: Batch, is_replaced: Bool[Array, " B"]) -> Batch:
    """Return `batch` with those rows from `samples`."""

    def pick(is_chosen: Array, chosen: Array, other: Array) -> Array:
        return jnp.where(jnp.expand_dims(is_chosen, range(1, other.ndim)), chosen, other)

    images, labels, mask, ids = (
        pick(is_replaced, *pair) for pair in zip(samples[:4], batch[:4], strict=True)
    )
    partners = batch.partners
    if partners is not None:
        # A row's partner is of the real image's class, which a sample need not have.
        same_class = pick(labels == batch.labels, partners.same_class, images)
        partners = partners._replace(same_class=same_class)
    return Batch(images, labels, mask, ids, partners)


def with_outside_samples(
    algorithm: Algorithm,
    *,
    synthetic_weight: optax.ScalarOrSchedule = 0.75,
    axis_name: str | None = None,
) -> Algorithm:
    """Wrap `algorithm` so that it also learns from an outside generator's labelled images.

    Each step puts a fraction w of `batch.synthetic` in place of real images, so the expected loss
    is equation 12's two means,

        (1 - w) (1/N) sum_n l_C(y_n | x_n) + w (1/M) sum_m r_m l_C(y_m | x_m).

    A sample's label y_m is taken to be random at a rate e, which is the running mean of each
    batch's `random_label_rate` under the classifier. The E-step finds the posterior probability
    that y_m is not random, and r_m is that over its prior:

        r_m = p(y_m | x_m) / ((1 - e) p(y_m | x_m) + e / K).

    Doubtful samples are left out rather than relabelled, which would teach the classifier its own
    mistakes. w also falls to 0 as e rises from 0.7 to 0.95, so labels that say nothing about their
    images are never learned. e is kept with the classifier's optimiser state.

    Args:
        synthetic_weight: w, or a schedule of the step.
    """
    weight = fraction_schedule("synthetic_weight", synthetic_weight)

    def init(key: PRNGKeyArray, batch: Batch) -> TrainState:
        return learning.keeping(algorithm.init(key, batch), jnp.float32(_INITIAL_RATE))

    def step(key: PRNGKeyArray, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        if (samples := batch.synthetic) is None:
            raise ValueError("expected a batch with `synthetic` samples")
        state, rate = learning.kept(state)
        own = jax.random.fold_in(key, state.step)
        keys = fold_keys(image_keys(own, len(batch.labels), axis_name), Stream.OUTSIDE_SAMPLE)
        mask = samples.mask & batch.mask

        log_p = algorithm.predict(own, state, samples.images)
        latest = random_label_rate(
            log_p, samples.labels, mask, start=rate, iterations=_EM_ITERATIONS, axis_name=axis_name
        )
        rate += (1 - _MOMENTUM) * (latest.astype(rate.dtype) - rate)
        given = _given_probs(log_p, samples.labels)
        trust = given / ((1 - rate) * given + rate / log_p.shape[1])

        usable = jnp.interp(rate, jnp.array(_USABLE_RATES), jnp.array([1, 0]))
        uniform = jax.vmap(jax.random.uniform)(keys)
        is_used = mask & (uniform < weight(state.step) * usable * trust)
        state, metrics = algorithm.step(key, state, _replaced(batch, samples, is_used))
        used = batch_mean(is_used.astype(rate.dtype), batch.mask, axis_name)
        metrics |= {"random_label_rate": rate, "synthetic_used": used}
        return learning.keeping(state, rate), metrics

    return algorithm._replace(init=init, step=step)
