"""The device count changes no result."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from bda_jax import (
    Batch,
    Classifier,
    Partners,
    algorithms,
    augmentations,
    gp,
    kernels,
    nets,
    optimizers,
    warps,
)
from bda_jax.algorithms import outside_samples
from bda_jax.nets import convolution
from tests import tiny
from tests.marks import slow

MIXING = augmentations.with_mixing(None, 0.7)
WARPS = {"generator": warps.warp_generator(tiny.CLASSES), "augmentation": MIXING}
TURNS = WARPS | {"generator": warps.warp_generator(tiny.CLASSES, turns=True)}
pytestmark = pytest.mark.usefixtures("eight_devices")
AXIS = "devices"


def with_companions(batch):
    partners = Partners(batch.images[:, ::-1], -batch.images, jnp.ones_like(batch.labels))
    synthetic = batch._replace(images=batch.images[:, :, ::-1], labels=batch.ids % 2)
    return batch._replace(partners=partners, synthetic=synthetic)


def padded(batch, count):
    """Padding that would show wherever it leaked."""
    extra = -len(batch.labels) % count
    filler = Batch(
        jnp.full((extra, *batch.images.shape[1:]), 0.9),
        jnp.ones(extra, int),
        jnp.zeros(extra, bool),
        jnp.zeros(extra, int),
    )
    if batch.partners is not None:
        filler = with_companions(filler)
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), batch, filler)


def under_pmap(step, count):
    mapped = jax.pmap(step, AXIS, in_axes=(None, None, 0), out_axes=None)
    return lambda key, state, batch: mapped(
        key, state, jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), batch)
    )


def under_shard_map(step, count):
    mesh = Mesh(np.array(jax.devices()[:count]), (AXIS,))
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=(P(), P(), P(AXIS)), out_specs=P()))


def assert_same_update(make, count, size, spreads=(under_pmap, under_shard_map), labelled=None):
    key, batch = jax.random.key(1), tiny.batch(size)
    batch = batch._replace(labels=batch.labels.at[labelled or size :].set(-1))
    alone, batch = make(None), with_companions(batch)
    state = tiny.widened(alone.init(key, batch))
    expected = jax.jit(alone.step)(key, state, batch)
    assert jax.tree.leaves(expected[0].classifier.params)[0].dtype == jnp.float64
    for spread in spreads:
        actual = spread(make(AXIS).step, count)(key, state, padded(batch, count))
        tiny.assert_close(actual, expected, 1e-11)
    return expected[1]


@pytest.mark.parametrize(
    ("method", "options", "size"),
    [
        ("gmcem", {"synthetic_ratio": 4, "real_statistics": True}, 5),  # A device is all padding.
        slow("gmcem", WARPS | {"synthetic_ratio": 3}, 10),
        slow("gmcem", WARPS | {"synthetic_weight": 1.0}, 5),
        slow("gmcem", {"synthetic_ratio": 1 / 4}, 10),  # Of devices of 3 images, one has no sample.
        ("gmcem", TURNS | {"synthetic_ratio": 1 / 2, "held_out_fraction": 0.5}, 10),
        slow("acgan", {}, 10),
        ("plain", {"augmentation": augmentations.with_mixing(augmentations.pmda(4), 0.7)}, 10),
    ],
)
def test_four_devices_give_one_devices_update(float64, method, options, size):
    assert_same_update(lambda axis: tiny.algorithm(method, axis, **options), 4, size)


@pytest.mark.slow
def test_recombined_outside_samples(float64, monkeypatch):
    monkeypatch.setattr(outside_samples, "_INITIAL_RATE", 0.3)  # So that the first step uses some.
    generator = warps.warp_generator(tiny.CLASSES, recombines=True)

    def make(axis):
        algorithm = tiny.algorithm("gmcem", axis, generator=generator, synthetic_weight=1.0)
        return algorithms.with_outside_samples(algorithm, synthetic_weight=1.0, axis_name=axis)

    assert 0 < assert_same_update(make, 4, 10)["synthetic_used"] < 1


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0, 1])
def test_a_buffer_of_a_frozen_generators_samples(float64, delay):
    def make(axis):
        generator = algorithms.with_sample_buffer(
            tiny.generator(axis)._replace(is_frozen=True),
            num_classes=tiny.CLASSES,
            per_class=5,
            refill_every=2,
            axis_name=axis,
        )
        return tiny.algorithm("gmcem", axis, generator=generator, synthetic_delay=delay)

    assert_same_update(make, 4, 10)


@pytest.mark.slow
def test_the_papers_batch_on_eight_devices(float64):
    assert_same_update(lambda axis: tiny.algorithm("gmcem", axis), 8, 100, [under_pmap])


@pytest.mark.slow
def test_the_fast_network_under_muon(float64):
    def make(axis):
        classifier = nets.as_classifier(nets.FastCNN(tiny.CLASSES, width=2), axis_name=axis)
        return algorithms.plain(classifier, optimizers.muon(0.1, 0.0), num_train=50, axis_name=axis)

    assert_same_update(make, 3, 10)


@pytest.mark.parametrize("form", [convolution.winograd_convolution, convolution.narrow_convolution])
def test_a_convolution_that_works_in_parts(float64, form):
    def make(axis):
        def apply(filters, state, keys, images, mask, train):
            maps = form(images.repeat(16, axis=1).repeat(16, axis=2), filters)
            return jnp.tanh(maps).mean(axis=(1, 2))[None], state

        filters = jnp.linspace(-1, 1, 27).reshape(3, 3, 1, 3)
        classifier = Classifier(lambda key, images: (filters, {}), apply, jnp.mean)
        return algorithms.plain(classifier, optax.sgd(0.1), num_train=50, axis_name=axis)

    assert_same_update(make, 2, 9)


def test_missing_labels_and_a_weight_average(float64):
    def make(axis):
        inner = tiny.algorithm("gmcem", axis, real_augmentation=augmentations.standard(flip=True))
        inner = algorithms.with_weight_averaging(inner, 0.9)
        return algorithms.with_missing_labels(inner, num_classes=3, threshold=0.23, axis_name=axis)

    assert 0 < assert_same_update(make, 4, 14, [under_pmap], labelled=3)["unlabelled_used"] < 1


def test_a_gp(float64):
    model = gp.as_classifier(lambda key, images: gp.SparseGP(kernels.RBF(4.0), images[:3], 3))

    def make(axis):
        return algorithms.plain(moved(model), optax.sgd(0.1), num_train=50, axis_name=axis)

    assert_same_update(make, 4, 10, [under_shard_map])


@pytest.mark.slow
def test_gmcem_with_a_gp(float64):
    model = gp.conv_gp_classifier(tiny.CLASSES, num_inducing=5, patch_shape=2)
    assert_same_update(lambda axis: tiny.algorithm("gmcem", axis, classifier=moved(model)), 4, 10)


@pytest.mark.slow
def test_a_deep_gp(float64):
    model = gp.conv_gp_classifier(
        tiny.CLASSES, depth=2, num_inducing=5, patch_shape=2, hidden_maps=2
    )

    def make(axis):
        return algorithms.plain(moved(model), optax.sgd(0.1), num_train=50, axis_name=axis)

    assert_same_update(make, 4, 10, [under_pmap])


def test_a_device_with_only_padding_has_finite_statistics_of_its_own():
    algorithm = tiny.algorithm("gmcem", AXIS, classifier=tiny.classifier(axis_name=None))
    key, batch = jax.random.key(1), tiny.batch(5)
    updated = under_pmap(algorithm.step, 4)(key, algorithm.init(key, batch), padded(batch, 4))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(updated))


@pytest.mark.parametrize("trainable", [False, True])
def test_only_a_trainable_backbone_moves_or_crosses_devices(trainable):
    weights = jnp.linspace(-1, 1, 1000 * 16).reshape(16, 1000)

    def backbone(weights, images):
        return jnp.tanh(images.reshape(-1, 16) @ weights)[:, ::100]

    classifier = nets.with_backbone(backbone, weights, tiny.classifier(AXIS), trainable=trainable)
    algorithm = algorithms.plain(classifier, optax.sgd(0.1), num_train=8, axis_name=AXIS)
    key, batch = jax.random.key(1), tiny.batch(8)
    state, step = algorithm.init(key, batch), jax.jit(under_pmap(algorithm.step, 4))
    lowered = step.lower(key, state, batch)
    sizes = re.findall(r"}\) : \(tensor<(\d+)xf32>\)", lowered.as_text())
    assert (max(map(int, sizes)) > weights.size) == trainable
    leaves = jax.tree.leaves(lowered.compile()(key, state, batch)[0].classifier)
    (after,) = [leaf for leaf in leaves if leaf.shape == weights.shape]
    assert np.array_equal(after, weights) != trainable


def moved(model):
    """Away from the prior, where many gradients vanish."""

    def init(key, images):
        params, state = model.init(key, images)
        random = np.random.default_rng(0)
        return jax.tree.map(lambda x: x + 0.05 * random.normal(size=x.shape), params), state

    return model._replace(init=init)
