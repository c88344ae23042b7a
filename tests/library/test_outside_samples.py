import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bda_jax import Algorithm, Batch, Learner, Partners, TrainState, algorithms
from bda_jax.algorithms.outside_samples import label_posterior, random_label_rate

KEY, CLASSES, COUNT = jax.random.key(0), 5, 4000


def spoiled(labels, rate):
    random = np.random.default_rng(1)
    is_random = random.uniform(size=len(labels)) < rate
    return jnp.where(is_random, random.integers(CLASSES, size=len(labels)), labels)


@pytest.mark.parametrize("rate", [0.0, 0.4, 1.0])
def test_em_finds_the_rate_of_random_labels_with_an_imperfect_classifier(rate):
    log_probs = jax.nn.log_softmax(3 * jax.random.normal(KEY, (COUNT, CLASSES)))
    true = jax.random.categorical(jax.random.key(1), log_probs)
    assert 0.6 < np.mean(log_probs.argmax(axis=1) == true) < 0.8
    found = random_label_rate(log_probs, spoiled(true, rate), jnp.ones(COUNT, bool))
    assert found == pytest.approx(rate, abs=0.04)


def test_em_finds_no_random_labels_among_two_classes_that_overlap():
    labels = jax.random.bernoulli(KEY, 0.3, (COUNT,)).astype(int)
    log_probs = jnp.tile(jnp.log(jnp.array([0.7, 0.3])), (COUNT, 1))
    assert random_label_rate(log_probs, labels, jnp.ones(COUNT, bool)) < 0.1


@pytest.mark.parametrize("count", [0, 1])
def test_a_batch_with_hardly_a_sample_hardly_moves_the_rate(count):
    log_probs, labels = jnp.log(jnp.array([[0.99, 0.01]] * 4)), jnp.zeros(4, int)
    rate = random_label_rate(log_probs, labels, jnp.arange(4) < count, start=0.9)
    assert rate == pytest.approx(0.9, abs=0.01)


def test_the_posterior_is_bayes_rule():
    posterior = label_posterior(jnp.log(jnp.array([[0.1, 0.9]])), jnp.array([0]), jnp.array(0.4))
    np.testing.assert_allclose(posterior[0], np.array([0.1 * 0.8, 0.9 * 0.2]) / 0.26, rtol=1e-5)


def recorder():
    """It reads an image's class from its pixel, and its state keeps the last batch."""

    def predict(key, state, images):
        return jax.nn.log_softmax(14 * jax.nn.one_hot(images[:, 0, 0, 0].astype(int), CLASSES))

    def step(key, state, batch):
        return state._replace(step=state.step + 1, generator=Learner(batch, {}, ())), {}

    return Algorithm(
        lambda key, batch: TrainState(jnp.int32(0), Learner({}, {}, ())), step, predict, None
    )


def test_samples_take_their_weight_of_the_batch_and_those_with_wrong_labels_are_left_out():
    def images(classes, mark):
        return (classes + mark).astype(jnp.float32).reshape(-1, 1, 1, 1)

    given = jnp.arange(COUNT) % CLASSES
    true = spoiled(given, 0.4)
    samples = Batch.of(images(true, 0.5), given, COUNT)._replace(mask=given != 0)
    partners = Partners(images(given, 0.25), images(given, 0.25), given)
    real = Batch.of(images(given, 0), given)._replace(partners=partners, synthetic=samples)
    algorithm = algorithms.with_outside_samples(recorder(), synthetic_weight=0.6)
    state, step = algorithm.init(KEY, real), jax.jit(algorithm.step)
    for _ in range(40):
        state, metrics = step(KEY, state._replace(generator=None), real)

    batch = jax.device_get(state.generator.params)
    is_sample = batch.images.ravel() % 1 == 0.5
    np.testing.assert_array_equal(is_sample, batch.ids >= COUNT)
    assert not is_sample[given == 0].any()
    assert is_sample[given != 0].mean() == pytest.approx(0.6, abs=0.03)
    assert metrics["synthetic_used"] == pytest.approx(is_sample.mean())
    assert metrics["random_label_rate"] == pytest.approx(0.4, abs=0.03)
    np.testing.assert_array_equal(batch.labels, batch.images.ravel().astype(int))
    np.testing.assert_array_equal(batch.labels, batch.partners.same_class.ravel().astype(int))


def test_a_batch_without_samples_is_refused():
    algorithm, batch = algorithms.with_outside_samples(recorder()), Batch.of(np.ones((1,) * 4), [0])
    with pytest.raises(ValueError, match="`synthetic` samples"):
        algorithm.step(KEY, algorithm.init(KEY, batch), batch)
