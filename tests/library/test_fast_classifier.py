"""The fast network, its optimiser, and predictions from both views."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import ndimage

from bda_jax import Batch, algorithms, nets, optimizers
from bda_jax.nets import pooling, whitening
from tests import tiny
from tests.marks import slow

KEY = jax.random.key(0)


def smooth_images(channels):
    noise = np.random.default_rng(0).normal(size=(40, 9, 12, channels))
    return 5 * ndimage.gaussian_filter(noise, (0, 0.6, 0.6, 0)).astype(np.float32)


@pytest.mark.parametrize(("channels", "components"), [slow(1, 4), (3, 12), (5, 16)])
def test_the_stem_whitens_the_images_that_it_was_given(channels, components):
    images = smooth_images(channels)
    maps, variables = nets.WhiteningStem().init_with_output(KEY, images)
    assert list(variables) == ["constants"]
    assert maps.shape == (40, 9, 12, 2 * components)
    # gelu(x) - gelu(-x) = x.
    rows = np.subtract(*np.split(maps, 2, axis=-1)).reshape(-1, components)
    np.testing.assert_allclose(rows.T @ rows / len(rows), np.eye(components), atol=5e-3)


def test_a_classifier_whitens_by_all_the_images_of_its_init():
    images = smooth_images(3)
    _, state = nets.as_classifier(nets.FastCNN(3, width=1)).init(KEY, images)
    (filters,) = jax.tree.leaves(state["constants"])
    expected = whitening._whitening_filters(images, 2, 16)
    np.testing.assert_allclose(abs(filters), abs(expected), atol=1e-2)


def test_grey_images_in_three_channels_and_flat_ones_stay_bounded():
    coloured = smooth_images(3)
    for images in smooth_images(1).repeat(3, axis=-1), np.zeros_like(coloured):
        variables = nets.WhiteningStem().init(KEY, images)
        assert abs(variables["constants"]["filters"]).max() < 60


@pytest.mark.parametrize("side", [(4, 6), (5, 3), (1, 1)])
def test_pooling_equals_xlas_with_ties_too(side):
    maps = np.random.default_rng(0).integers(-3, 0, (2, *side, 3)).astype(np.float32)

    def xlas(maps):
        padding = (0, 0), (0, side[0] % 2), (0, side[1] % 2), (0, 0)
        window = 1, 2, 2, 1
        return jax.lax.reduce_window(maps, -jnp.inf, jax.lax.max, window, window, padding)

    def with_gradient(pool):
        value, pullback = jax.vjp(pool, maps)
        return value, pullback(value)

    tiny.assert_close(with_gradient(pooling.max_pool), with_gradient(xlas), 0)


def test_muon_steps_along_the_orthogonalised_gradient_at_a_fixed_norm():
    random = np.random.default_rng(0)
    params = {"filters": random.normal(size=(3, 3, 4, 5)), "bias": np.ones(5)}
    params, optimizer = jax.tree.map(jnp.asarray, params), optimizers.muon(0.1, 0.01)
    u, _, vt = np.linalg.svd(random.normal(size=(36, 5)), full_matrices=False)
    gradient = (u * [500, 300, 200, 100, 50] @ vt).reshape(3, 3, 4, 5)
    gradients = {"filters": jnp.asarray(gradient), "bias": jnp.full(5, 7.0)}
    updates, _ = optimizer.update(gradients, optimizer.init(params), params)
    updated = optax.apply_updates(params, updates)

    rescaled = params["filters"] * np.sqrt(5) / np.linalg.norm(params["filters"].ravel())
    step = u.T @ (rescaled - updated["filters"]).reshape(36, 5) @ vt.T / 0.1
    np.testing.assert_allclose(step, np.diag(np.diag(step)), atol=1e-3)
    np.testing.assert_allclose(np.diag(step), 1, atol=0.35)
    np.testing.assert_allclose(updated["bias"], 0.99, rtol=1e-5)


def test_a_bank_of_zeros_keeps_its_update():
    zeros, keep = jnp.zeros((1, 1, 2, 2)), optimizers.keep_filter_norms()
    np.testing.assert_array_equal(keep.update(zeros + 3, keep.init(zeros), zeros)[0], zeros + 3)


def test_the_network_learns_grey_images_of_an_odd_size():
    (images, labels), (new_images, new_labels) = tiny.stripes(30, 0, 7), tiny.stripes(30, 1, 7)
    classifier = nets.as_classifier(nets.FastCNN(tiny.CLASSES, width=2))
    algorithm = algorithms.plain(classifier, optimizers.muon(0.05, 0.02), num_train=30)
    batch = Batch.of(images[..., None] / 127.5 - 1, labels)
    state, step = algorithm.init(KEY, batch), jax.jit(algorithm.step)
    stem = state.classifier.state["constants"]
    for _ in range(40):
        state, _ = step(KEY, state, batch)
    log_probs = jax.jit(algorithm.predict)(KEY, state, new_images[..., None] / 127.5 - 1)
    assert np.mean(log_probs.argmax(axis=1) == new_labels) > 0.9
    tiny.assert_close(state.classifier.state["constants"], stem, 0)


@pytest.mark.parametrize("flip_probs", [None, [0.0, 0.0, 0.0], [0.5, 0.0, 0.2]])
def test_flip_averaging_weighs_the_mirror_image_by_how_often_its_class_is_mirrored(flip_probs):
    inner, batch = tiny.algorithm("plain"), tiny.batch(4)
    state = inner.init(KEY, batch)
    averaged = algorithms.with_flip_averaging(
        inner, flip_probs and (lambda state: jnp.array(flip_probs))
    )
    own, mirrored = (
        np.exp(inner.predict(KEY, state, x)) for x in (batch.images, batch.images[:, :, ::-1])
    )
    weights = (own * np.array(flip_probs or 0.5)).sum(axis=1, keepdims=True)
    expected = (1 - weights) * own + weights * mirrored
    probs = np.exp(averaged.predict(KEY, state, batch.images))
    np.testing.assert_allclose(probs, expected, rtol=1e-5)
