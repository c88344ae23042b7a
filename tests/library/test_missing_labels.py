"""What is composed around an algorithm's step: missing labels, weight averages and smoothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bda_jax import Algorithm, Batch, Learner, TrainState, algorithms
from tests import tiny

KEY = jax.random.key(0)


def drawn_labels(probs, labels, steps=1, **options):
    """What the inner step is given, when each image's pixels are its class probabilities."""
    inner = Algorithm(
        init=lambda key, batch: TrainState(jnp.int32(0), Learner({}, {}, ())),
        step=lambda key, state, batch: (
            state,
            dict(zip("abcdefg", 1.0 * batch.labels, strict=False)),
        ),
        predict=lambda key, state, images: jnp.log(images[:, 0, 0]),
        objective=None,
    )
    algorithm = algorithms.with_missing_labels(inner, num_classes=2, **options)
    batch = Batch.of(np.array([[[[p, 1 - p]]] for p in probs]), labels)
    state, step = algorithm.init(KEY, batch), jax.jit(algorithm.step)
    for _ in range(steps):
        state, metrics = step(KEY, state, batch)
    *given, used = map(float, metrics.values())
    return given, used


@pytest.mark.parametrize(
    ("labelled", "expected"),
    [(0.99, [0, 1, -1, -1]), (0.85, [0, 1, 0, 1]), (0.5, [0, 1, 0, 1])],
)
def test_a_label_is_drawn_if_it_is_nearly_as_sure_as_the_given_ones(labelled, expected):
    probs = [labelled, 0.95, 0.05, 0.85, 0.15, 0.6, 0.4]
    labels, used = drawn_labels(probs, [1] + [-1] * 6, threshold=0.8)
    assert labels == [1, *expected, -1, -1]  # A given label stands, whatever the classifier says.
    assert used == pytest.approx(sum(label >= 0 for label in expected) / 6)


def test_a_guess_between_two_classes_is_not_used():
    assert drawn_labels([0.5, 0.55, 0.45], [0, -1, -1]) == ([0, -1, -1], 0)


def test_a_class_that_takes_more_than_its_frequency_gives_images_back():
    probs, labels = [0.99, 0.9999, 0.9999, 0.9999, 0.92], [0, -1, -1, -1, -1]

    def last_label(**options):
        return drawn_labels(probs, labels, threshold=0.8, **options)[0][-1]

    assert last_label() == 0
    assert last_label(steps=300) == -1
    assert last_label(steps=300, class_frequencies=np.array([0.98, 0.02])) == 0


def test_a_skewed_pool_keeps_its_common_class():
    labels, _ = drawn_labels([0.99, *[0.97] * 5, 0.03], [0] + [-1] * 6, steps=300, threshold=0.8)
    assert labels == [0] * 6 + [1]


def test_the_average_follows_the_weights_and_leaves_training_alone():
    inner, batch = tiny.algorithm("plain"), tiny.batch(6)
    averaging = algorithms.with_weight_averaging(inner, 0.15)
    trained, state = inner.init(KEY, batch), averaging.init(KEY, batch)
    average, steps = trained.classifier[:2], [jax.jit(x.step) for x in (inner, averaging)]
    for decay in 0.1, 0.15, 0.15:
        trained, state = steps[0](KEY, trained, batch)[0], steps[1](KEY, state, batch)[0]
        new = trained.classifier[:2]
        average = jax.tree.map(lambda a, w, d=decay: d * a + (1 - d) * w, average, new)
    tiny.assert_close(state.classifier, Learner(*average, trained.classifier), 1e-5)


@pytest.mark.parametrize("method", ["plain", "gmcem", "acgan"])
def test_fully_smoothed_targets_ignore_the_labels(method):
    algorithm, batch = tiny.algorithm(method, label_smoothing=1.0), tiny.batch(6)
    state = algorithm.init(KEY, batch)
    loss = jax.jit(lambda batch: algorithm.step(KEY, state, batch)[1]["real_loss"])
    assert loss(batch) == loss(batch._replace(labels=batch.labels[::-1])) >= np.log(tiny.CLASSES)
