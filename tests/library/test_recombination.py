"""The warps' operations, which take parts and colours from other images."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.special import logit

from bda_jax import Batch, Classifier, Partners, algorithms, warps
from bda_jax.warps import transformations
from bda_jax.warps.distribution import OPERATIONS

KEY, COUNT = jax.random.key(0), 1500
GENERATOR = warps.warp_generator(2, recombines=True, retoned_share=0)
APPLY = jax.jit(GENERATOR.apply)


def coloured(colour, count=COUNT):
    return jnp.broadcast_to(jnp.array(colour, jnp.float32), (count, 8, 10, 3))


def red_among_green_and_blue(count=COUNT):
    """Red images of class 0, whose class also has green ones. The blue ones are of class 1."""
    labels = jnp.zeros(count, int)
    partners = Partners(coloured([0, 1, 0], count), coloured([0, 0, 1], count), labels + 1)
    return Batch.of(coloured([1, 0, 0], count), labels)._replace(partners=partners)


def with_probabilities(**probs):
    params, _ = GENERATOR.init(KEY, red_among_green_and_blue(1))
    wanted = logit(jnp.array([probs.get(name, 1e-9) for name in OPERATIONS]))
    return dataclasses.replace(params, shared_operations=wanted - params.operation_logits[0])


def mean_colours(params):
    batch, keys = red_among_green_and_blue(), jax.random.split(KEY, COUNT)
    images, label_probs, _, _ = APPLY(params, {"step": 0}, keys, batch.labels, batch)
    return np.asarray(images.mean(axis=(1, 2))), np.asarray(label_probs)


def test_a_recombined_sample_keeps_its_label_and_a_mixed_one_shares_it():
    params = with_probabilities(recombine=0.4, mix=0.5)
    colours, label_probs = mean_colours(params)
    np.testing.assert_allclose(colours.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(label_probs[:, 1], colours[:, 2], atol=1e-5)
    is_recombined, is_mixed = (colours[:, 1:] > 0).T
    assert not (is_recombined & is_mixed).any()
    assert colours[is_recombined, 1].mean() == pytest.approx(0.5, abs=0.04)
    # Mixing is offered to the 60% that recombining leaves. The smallest rectangles hold no pixel.
    assert is_mixed.mean() == pytest.approx(0.6 * 0.5, abs=0.05)
    assert is_recombined.mean() == pytest.approx(0.4 * (1 - 0.6 * 0.5), abs=0.04)
    assert warps.learned_ranges(params, 3)["recombine"][0] == pytest.approx(40, rel=1e-3)


def test_no_sample_is_mixed_outside_training():
    batch, params = red_among_green_and_blue(50), with_probabilities(mix=0.9)
    inputs = jax.random.split(KEY, 50), batch.labels, batch
    images, label_probs, _, _ = jax.jit(GENERATOR.apply_trained)(params, {"step": 0}, *inputs)
    assert (label_probs[:, 0] == 1).all()
    np.testing.assert_allclose(images, batch.images, atol=1e-5)


def test_colours_come_from_any_image_and_leave_the_label():
    colours, label_probs = mean_colours(with_probabilities(recombine=0.5, recolour=0.8))
    assert (label_probs[:, 0] == 1).all()
    is_recoloured = colours[:, 2] > 1e-4
    assert is_recoloured.mean() == pytest.approx(0.5 * 0.8, abs=0.04)
    assert colours[is_recoloured, 2].mean() == pytest.approx(0.5, abs=0.04)


def test_recolouring_matches_the_other_images_mean_and_nearly_its_deviation():
    image, other = np.random.default_rng(0).uniform(-1, 1, (2, 30, 30, 3)).astype(np.float32)
    other = other * [0.3, 0.4, 0.5] + [0.2, -0.1, 0]
    recoloured = transformations._recolour(jnp.asarray(image), jnp.asarray(other), jnp.ones(()))
    np.testing.assert_allclose(recoloured.mean(axis=(0, 1)), other.mean(axis=(0, 1)), atol=1e-5)
    np.testing.assert_allclose(recoloured.std(axis=(0, 1)), other.std(axis=(0, 1)), atol=0.04)


def test_a_batch_without_partners_is_refused():
    batch = red_among_green_and_blue(2)._replace(partners=None)
    with pytest.raises(ValueError, match="needs batches with `partners`"):
        jax.eval_shape(
            GENERATOR.apply, *GENERATOR.init(KEY, batch), jax.random.split(KEY), batch.labels, batch
        )


@pytest.mark.slow
def test_an_accelerators_form_gives_the_same_samples(monkeypatch):
    images = jax.random.uniform(KEY, (3, 40, 8, 10, 3), minval=-1)
    labels, generator = jnp.arange(40) % 2, warps.warp_generator(2, recombines=True)
    batch = Batch.of(images[0], labels)._replace(partners=Partners(*images[1:], 1 - labels))
    inputs = *generator.init(KEY, batch), jax.random.split(KEY, 40), labels, batch
    in_turn = jax.jit(generator.apply)(*inputs)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, cpu, default: default(*x))
    at_once = jax.jit(lambda *inputs: generator.apply(*inputs))(*inputs)
    # Rounding may move a pixel to the next level, and equalising then moves it further.
    assert np.mean(abs(in_turn[0] - at_once[0]) > 1e-4) < 1e-3
    np.testing.assert_allclose(in_turn[1], at_once[1], atol=1e-6)


@pytest.mark.slow
def test_only_the_class_that_recombining_spoils_learns_to_refuse_it():
    def classify(params, state, keys, images, mask, train):
        """Red is class 0. Both green and blue are class 1."""
        redness = images[..., 0].mean(axis=(1, 2))
        return jnp.stack([6 * (redness - 0.5), 0 * redness], axis=1)[None], state

    judge = Classifier(lambda key, images: (jnp.zeros(()), {}), classify, lambda _: jnp.zeros(()))
    labels = jnp.arange(128) % 2
    images = jnp.where(labels[:, None, None, None], coloured([0, 0, 1], 1), coloured([1, 0, 0], 1))
    batch = Batch.of(images, labels)
    batch = batch._replace(partners=Partners(coloured([0, 1, 0], 128), images, labels))
    algorithm = algorithms.gmcem(
        judge, GENERATOR, num_train=128, num_classes=2, generator_optimizer=optax.adam(0.1)
    )
    state, step = algorithm.init(KEY, batch), jax.jit(algorithm.step)
    for _ in range(150):
        state, _ = step(KEY, state, batch)
    spoiled, unharmed = warps.learned_ranges(state.generator.params, 3)["recombine"]
    assert spoiled < 15
    assert unharmed > 3 * spoiled
