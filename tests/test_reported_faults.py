"""Faults that users of similar software have met, where no other test rules them out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bda_jax import TrainState, metrics
from bda_jax._core import losses
from launch import configs
from launch.training.compiled import Compiled
from tests import tiny

KEY = jax.random.key(0)


def test_at_weight_zero_no_gradient_comes_from_synthetic_labels():
    """The samples still count in the batch statistics here, but their labels must not."""
    generator = tiny.generator()

    @jax.jit
    def update(weight, shift):
        def mislabel(*arguments):
            images, label_probs, *rest = generator.apply(*arguments)
            return images, jnp.roll(label_probs, shift, axis=1), *rest

        algorithm = tiny.algorithm(
            "gmcem",
            generator=generator._replace(apply=mislabel),
            synthetic_weight=lambda step: weight,
        )
        state, _ = algorithm.step(KEY, algorithm.init(KEY, batch), batch)
        return jnp.concatenate([x.ravel() for x in jax.tree.leaves(state.classifier.params)])

    batch = tiny.batch(6)
    np.testing.assert_array_equal(update(0.0, 0), update(0.0, 1))
    assert np.abs(update(0.5, 0) - update(0.5, 1)).max() > 1e-3


@pytest.mark.parametrize("method", ["gmcem", "acgan"])
def test_a_whole_step_stays_finite_at_logits_of_100(method):
    algorithm, batch = tiny.algorithm(method), tiny.batch(6)
    state, step = algorithm.init(KEY, batch), jax.jit(algorithm.step)
    for sign in 1, -1:
        for learner in filter(None, (state.classifier, state.authenticator)):
            last = learner.params["Dense_1"]
            last["bias"] = sign * jnp.float32([100, -100, 100, -100])[: len(last["bias"])]
        new_state, metrics = step(KEY, state, batch)
        assert max(metrics.values()) > 10
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((new_state, metrics)))


@pytest.mark.parametrize("num_classes", [2, 3, 100])
def test_predicted_rows_sum_to_one(num_classes):
    logits = np.random.default_rng(0).normal(0, 30, (8, 4, num_classes))
    log_probs = jax.jit(losses.predictive_log_probs)(logits)
    np.testing.assert_allclose(np.exp(log_probs).sum(axis=1), np.ones(4), rtol=1e-5)


def test_the_last_two_of_ten_images_count_with_batches_of_four():
    class Guesser(configs.Config):
        def make_algorithm(self, task):
            def predict(key, state, images):
                return jnp.log(jnp.tile(jnp.array([0.9, 0.1]), (len(images), 1)))

            return tiny.algorithm("plain")._replace(predict=predict, features=None)

    task = configs.Task(
        image_shape=tiny.SHAPE, class_counts=(1, 1), schedule_steps=1, dtype="f4", axis_name=None
    )
    model = Compiled(Guesser(batch_size=1), task)  # It scores four batches' worth at a time.
    log_probs = model.log_probs(TrainState(0, None), np.zeros((10, *tiny.SHAPE), np.uint8))
    scores = metrics.classification_scores(log_probs, np.int32([0] * 8 + [1] * 2))
    assert scores["error"] == 0.2
    assert scores["nlpd"] == pytest.approx(-0.8 * np.log(0.9) - 0.2 * np.log(0.1))
