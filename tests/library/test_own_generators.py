"""Generators that are frozen, have a loss of their own, or are costly to sample."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from bda_jax import Generator, algorithms
from tests import tiny

KEY = jax.random.key(0)


def mean_image(calls):
    """It learns the images' mean grey level, and samples outside JAX, noting each call."""

    def paint(level, labels):
        calls.append((float(level), len(labels)))
        return np.float32(level + labels[:, None, None, None] * np.ones(tiny.SHAPE))

    def apply(level, state, keys, labels, real):
        shape = jax.ShapeDtypeStruct(real.images.shape, jnp.float32)
        images = jax.pure_callback(paint, shape, level, labels)
        return images, jax.nn.one_hot(labels, tiny.CLASSES), jnp.zeros(()), state

    def loss(level, state, keys, real):
        return jnp.square(real.images.mean(axis=(1, 2, 3)) - level) / 2

    return Generator(lambda key, real: (jnp.ones(()), {}), apply, loss=loss, needs_images=False)


def train(generator, steps, **options):
    algorithm, batch = tiny.algorithm("gmcem", generator=generator, **options), tiny.batch(8)
    state, step = algorithm.init(KEY, batch), jax.jit(algorithm.step)
    for _ in range(steps):
        state, metrics = step(KEY, state, batch)
    return jax.device_get((state, metrics))


def test_an_own_loss_sees_the_whole_batch_and_its_sampler_is_never_differentiated():
    calls = []
    state, metrics = train(mean_image(calls), 1, synthetic_ratio=1 / 4)
    assert calls == [(1, 2)]
    assert state.generator.params == pytest.approx(1 - 0.1 * (1 - tiny.batch(8).images.mean()))
    assert "authenticator_loss" not in metrics
    assert not jax.tree.leaves(state.authenticator)


def test_samples_come_from_the_weights_average_and_only_once_they_have_a_weight():
    calls, mean = [], float(tiny.batch(8).images.mean())
    state, _ = train(mean_image(calls), 3, synthetic_delay=2, generator_averaging=0.5)
    trained = average = 1
    averages = []
    for step in 1, 2, 3:
        trained -= 0.1 * (trained - mean)
        average += (1 - step / (step + 9)) * (trained - average)
        averages.append(average)
    assert calls == [(pytest.approx(averages[1]), 8)]
    assert state.generator.params == pytest.approx(averages[2])
    assert state.generator.optimizer_state.params == pytest.approx(trained)


@pytest.mark.slow
def test_a_delay_gives_the_update_of_samples_without_weight(float64):
    delayed, _ = train(tiny.generator(), 3, synthetic_delay=2, real_statistics=True)
    weight = optax.piecewise_constant_schedule(1e-30, {2: 0.5e30})
    weightless, _ = train(tiny.generator(), 3, synthetic_weight=weight, real_statistics=True)
    tiny.assert_close(delayed, weightless, 1e-5)


def test_a_frozen_generator_has_no_optimiser_and_no_all_reduce():
    generator = mean_image([])._replace(
        init=lambda key, real: ({"weights": jnp.ones(1234)}, {}),
        apply=lambda params, state, keys, labels, real: (
            real.images * params["weights"][0],
            jax.nn.one_hot(real.labels, tiny.CLASSES),
            jnp.zeros(()),
            state,
        ),
        is_frozen=True,
    )
    algorithm = algorithms.gmcem(
        tiny.classifier(), generator, num_train=8, num_classes=tiny.CLASSES, axis_name="devices"
    )
    state = algorithm.init(KEY, batch := tiny.batch(8))
    assert not jax.tree.leaves(state.generator.optimizer_state)
    step = jax.make_jaxpr(
        lambda state: algorithm.step(KEY, state, batch), axis_env=[("devices", 2)]
    )
    jaxpr = step(state).jaxpr
    (weights,) = (variable for variable in jaxpr.invars if variable.aval.shape == (1234,))
    assert [variable for variable in jaxpr.outvars if variable.aval.shape == (1234,)] == [weights]


def test_a_buffer_is_filled_when_it_is_first_needed_and_then_now_and_then():
    calls = []
    options = {"num_classes": tiny.CLASSES, "per_class": 4, "refill_every": 3}
    generator = algorithms.with_sample_buffer(mean_image(calls), **options)
    state, _ = train(generator, 6, synthetic_delay=2)
    assert [count for _, count in calls] == [8] * 4  # Twelve images, at the third and sixth steps.
    assert calls[0][0] > calls[2][0]

    labels = jnp.arange(8) % tiny.CLASSES
    inputs = jax.random.split(KEY, 8), labels, tiny.batch(8)
    images, label_probs, _, _ = generator.apply(*state.generator[:2], *inputs)
    np.testing.assert_allclose(images[:, 0, 0, 0], calls[2][0] + labels, rtol=1e-6)
    np.testing.assert_array_equal(label_probs.argmax(axis=1), labels)


@pytest.mark.parametrize(("spread", "penalty"), [(0.0, 2.0), (0.1, 1.53), (3.0, 0.0)])
def test_mode_seeking_penalises_samples_that_are_alike(spread, penalty):
    def apply(spread, state, keys, labels, real):
        noise = jax.vmap(lambda key: jax.random.normal(key, (30, 30, 1)))(keys)
        return spread * noise, jax.nn.one_hot(labels, tiny.CLASSES), jnp.zeros(()), state

    generator = algorithms.with_mode_seeking(Generator(None, apply), 2.0)
    real = tiny.batch(8, (30, 30, 1))
    inputs = {}, jax.random.split(KEY, 8), real.labels, real._replace(images=0 * real.images + 1)
    # At 0.1, that is 2 (1 - 0.1 sqrt(2) / (0.6 sqrt(1.01))).
    assert generator.apply(spread, *inputs)[2].mean() == pytest.approx(penalty, abs=0.02)


def test_what_cannot_work_is_refused():
    options = {"num_classes": tiny.CLASSES, "per_class": 4, "refill_every": 3}
    with pytest.raises(ValueError, match="has its own loss, or is frozen"):
        algorithms.with_sample_buffer(tiny.generator(), **options)
    with pytest.raises(ValueError, match="a generator from noise"):
        algorithms.with_sample_buffer(mean_image([])._replace(needs_images=True), **options)
    with pytest.raises(ValueError, match="generator_averaging is for"):
        tiny.algorithm("gmcem", generator_averaging=0.9)
