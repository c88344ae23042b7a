"""The device count changes no result."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from bda_jax import Batch, algorithms, gp
from tests import tiny

AXIS = "devices"


def padded(batch, count):
    """Padding that would show wherever it leaked."""
    extra = -len(batch.labels) % count
    filler = Batch(
        jnp.full((extra, *batch.images.shape[1:]), 0.9),
        jnp.ones(extra, int),
        jnp.zeros(extra, bool),
        jnp.zeros(extra, int),
    )
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), batch, filler)


def under_pmap(step, count):
    mapped = jax.pmap(step, AXIS, in_axes=(None, None, 0), out_axes=None)
    return lambda key, state, batch: mapped(
        key, state, jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), batch)
    )


def under_shard_map(step, count):
    mesh = Mesh(np.array(jax.devices()[:count]), (AXIS,))
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=(P(), P(), P(AXIS)), out_specs=P()))


def assert_same_update(make, spread, count, size):
    key, batch = jax.random.key(1), tiny.batch(size)
    alone = make(None)
    state = tiny.widened(alone.init(key, batch))
    expected = jax.jit(alone.step)(key, state, batch)
    actual = spread(make(AXIS).step, count)(key, state, padded(batch, count))
    assert jax.tree.leaves(expected[0].classifier.params)[0].dtype == jnp.float64
    tiny.assert_close(actual, expected, 1e-11)


@pytest.mark.parametrize("spread", [under_pmap, under_shard_map])
@pytest.mark.parametrize(
    ("method", "options", "count", "size"),
    [
        ("gmcem", {}, 4, 10),
        (
            "gmcem",
            {"synthetic_ratio": 4, "real_statistics": True},
            4,
            5,
        ),  # One device is all padding.
        ("gmcem", {}, 8, 100),
        ("acgan", {}, 4, 10),
        ("pmda", {}, 4, 10),
    ],
)
def test_many_devices_give_one_devices_update(float64, spread, method, options, count, size):
    assert_same_update(lambda axis: tiny.algorithm(method, axis, **options), spread, count, size)


@pytest.mark.parametrize("spread", [under_pmap, under_shard_map])
def test_gmcem_with_a_gp(float64, spread):
    model = gp.conv_gp_classifier(tiny.CLASSES, tick=True, num_inducing=5, patch_shape=2)
    assert_same_update(
        lambda axis: tiny.algorithm("gmcem", axis, classifier=moved(model)), spread, 4, 10
    )


def test_a_deep_gp(float64):
    model = gp.conv_gp_classifier(
        tiny.CLASSES, tick=True, depth=2, num_inducing=5, patch_shape=2, hidden_maps=2
    )
    assert_same_update(
        lambda axis: algorithms.plain(moved(model), optax.sgd(0.1), num_train=50, axis_name=axis),
        under_pmap,
        4,
        10,
    )


def moved(model):
    """Away from the prior, where many gradients vanish."""

    def init(key, images):
        params, state = model.init(key, images)
        random = np.random.default_rng(0)
        return jax.tree.map(lambda x: x + 0.05 * random.normal(size=x.shape), params), state

    return model._replace(init=init)
