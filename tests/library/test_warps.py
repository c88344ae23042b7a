import dataclasses

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats

from bda_jax import (
    Authenticator,
    Batch,
    Classifier,
    Generator,
    algorithms,
    augmentations,
    nets,
    warps,
)
from bda_jax.algorithms.held_out_authentication import held_out_loss
from bda_jax.warps import distribution
from tests import tiny
from tests.marks import slow

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 2000)
ALL_MIXED = augmentations.with_mixing(None, 1.0)
INDIFFERENT = Classifier(
    lambda key, images: (jnp.zeros(()), {}),
    lambda params, state, keys, images, mask, train: (jnp.zeros((1, len(images), 2)), state),
    lambda params: jnp.zeros(()),
)


def only(params, name, share):
    """Every range all but nil, but for one at `share` of the prior's, and no mirror images."""
    shares = np.where(np.array(list(distribution.AMOUNTS)) == name, share, 1e-9)
    return warps.Warps(
        jnp.log(shares / distribution._INITIAL_SCALE), params.by_class, params.flip - 9
    )


def draw(generator, params, image, step=0):
    batch = Batch.of(np.tile(image, (len(KEYS), 1, 1, 1)), np.ones(len(KEYS), int))
    apply = jax.jit(generator.apply)
    images, label_probs, _, state = apply(params, {"step": step}, KEYS, 0 * batch.labels, batch)
    assert (label_probs.argmax(axis=1) == 1).all()
    assert state["step"] == step + 1
    return np.asarray(images)


def test_warps_can_start_at_their_prior():
    params, _ = warps.warp_generator(2, from_prior=True).init(jax.random.key(0), tiny.batch(2))
    np.testing.assert_allclose(params.log_scales, 0, atol=1e-6)
    np.testing.assert_allclose(params.flip_probs, 0.5, atol=1e-3)


def test_samples_have_the_ranges_that_are_reported():
    generator = warps.warp_generator(2, deformed_share=1)
    params, _ = generator.init(KEY, tiny.batch(1))
    image = np.full((21, 31, 3), -1, np.float32)
    image[10, 22] = 1

    np.testing.assert_allclose(draw(generator, only(params, None, 1), image) - image, 0, atol=1e-4)

    def places(params):
        weights = draw(generator, params, image)[..., 0] + 1
        grid = np.indices((21, 31)) - np.array([10, 15])[:, None, None]
        return np.einsum("nhw,dhw->dn", weights, grid) / weights.sum(axis=(1, 2))

    turning, shifting = only(params, "rotation", 0.5), only(params, "shift_down", 0.7)
    degrees = np.rad2deg(np.arctan2(*places(turning))).std()
    assert degrees == pytest.approx(float(warps.learned_ranges(turning, 3)["rotation"][1]), rel=0.1)
    per_cent = 100 * places(shifting)[0].std() / 26
    reported = float(warps.learned_ranges(shifting, 3)["shift_down"][1])
    assert per_cent == pytest.approx(reported, rel=0.1)

    flipping = warps.Warps(only(params, None, 1).shared, params.by_class, jnp.array([0, -0.25]))
    reported = float(warps.learned_ranges(flipping, 3)["flip"][1])
    assert 100 * (places(flipping)[1] < 0).mean() == pytest.approx(reported, abs=3)


def test_the_share_of_deformed_samples_follows_its_schedule():
    generator = warps.warp_generator(2, deformed_share=optax.linear_schedule(1, 0, 10))
    params = only(generator.init(KEY, tiny.batch(1))[0], "rotation", 1)
    image = np.random.default_rng(0).uniform(-1, 1, (9, 9, 1)).astype(np.float32)
    changed = abs(draw(generator, params, image, step=7) - image).max(axis=(1, 2, 3)) > 1e-3
    assert changed.mean() == pytest.approx(0.3, abs=0.04)


def test_a_mixed_sample_is_labelled_by_its_pixels_and_takes_none_from_padding():
    labels, mask = np.arange(2000) % 3, np.arange(2000) % 5 > 0
    label_probs = np.eye(3, dtype=np.float32)[labels]
    images = np.tile(label_probs[:, None, None], (1, 20, 30, 1))
    images[~mask] = np.nan
    batch = Batch.of(images, labels)._replace(mask=jnp.array(mask))
    mix = augmentations.with_mixing(None, 0.6).apply
    outputs = jax.jit(mix)(KEYS, batch, label_probs, jnp.int32(0), None)
    mixed, probs, partners = (x[mask] for x in outputs)
    assert mask[partners[partners >= 0]].all()
    assert (partners >= 0).mean() == pytest.approx(0.6, abs=0.04)
    np.testing.assert_allclose(mixed.mean(axis=(1, 2)), probs, atol=1e-5)
    assert (probs.argmax(axis=1) == labels[mask]).all()
    # A third of the partners are of the same class.
    assert (probs.max(axis=1) < 1).mean() == pytest.approx(0.6 * 2 / 3, abs=0.04)


def test_at_full_weight_the_classifier_is_trained_on_samples_only(float64):
    """The update is the one that a real batch of no weight gives."""
    classifier = nets.as_classifier(tiny.Net(tiny.CLASSES, regularised=False))
    states, batch = [], tiny.batch(6)
    for weight in 1.0, lambda step: 1.0:
        options = {"generator": warps.warp_generator(tiny.CLASSES), "augmentation": ALL_MIXED}
        algorithm = tiny.algorithm(
            "gmcem", classifier=classifier, synthetic_weight=weight, **options
        )
        state, metrics = jax.jit(algorithm.step)(KEY, algorithm.init(KEY, batch), batch)
        assert ("real_loss" in metrics) == callable(weight)
        states.append(state)
    tiny.assert_close(*states, 1e-6)


@pytest.mark.parametrize("shape", [(32, 32, 3), (28, 41, 1), (1, 3, 2)])
def test_the_outline_authenticator_ignores_the_border_and_the_brightness(shape):
    module, batch = nets.OutlineAuthenticator(tiny.CLASSES), tiny.batch(3, shape)
    authenticate = jax.jit(lambda images: module.init_with_output(KEY, images, batch.labels)[0])
    changed = np.array(batch.images) + 0.2
    changed[:, : shape[0] // 10] = 0
    np.testing.assert_allclose(authenticate(changed), authenticate(batch.images), atol=1e-5)
    assert not np.allclose(
        authenticate(batch.images[:, :, ::-1]), authenticate(batch.images), atol=1e-3
    )


def gaussian_levels(side):
    """Each image is one grey level, drawn from N(mean, 1), with a regulariser of 0.2 mean."""

    def levels(mean, keys):
        return mean + jax.vmap(jax.random.normal)(keys)

    def apply(mean, state, keys, labels, batch):
        images = levels(mean, keys)[:, None, None, None] * jnp.ones((side, side, 1))
        return images, jax.nn.one_hot(batch.labels, 2), 0.2 * mean, state

    def log_prob(mean, state, keys, labels, batch):
        return jax.scipy.stats.norm.logpdf(jax.lax.stop_gradient(levels(mean, keys)), mean)

    return Generator(lambda key, batch: (jnp.zeros(()), {}), apply, log_prob=log_prob)


@pytest.mark.parametrize(
    ("ratio", "options"),
    [
        (1, {}),
        (1, {"augmentation": ALL_MIXED}),
        (3, {"augmentation": ALL_MIXED}),
        (1, {"estimator": "pathwise"}),
        (1 / 2, {"estimator": "pathwise"}),
    ],
)
def test_the_generators_gradient_is_that_of_the_expected_loss(ratio, options):
    """l_C is 30 plus the mean pixel, of slope 1 however samples are mixed; l_A's averages 1/2."""

    def classify(params, state, keys, images, mask, train):
        grey = images.mean(axis=(1, 2, 3))
        return jnp.stack([0 * grey, 30 + grey], axis=1)[None], state

    authenticator = Authenticator(
        lambda key, images, labels: (jnp.zeros(()), {}),
        lambda params, state, keys, images, labels, mask: (-images[:, 0, 0, 0], state),
    )
    algorithm = algorithms.gmcem(
        INDIFFERENT._replace(apply=classify),
        gaussian_levels(side=4),
        authenticator,
        num_train=10,
        num_classes=2,
        synthetic_ratio=ratio,
        authenticity_weight=0.4,
        generator_optimizer=optax.sgd(1.0),
        **options,
    )
    batch = Batch.of(np.zeros((300, 4, 4, 1), np.float32), np.zeros(300, int))
    state = algorithm.init(KEY, batch)
    step = jax.jit(lambda key: algorithm.step(key, state, batch)[0].generator.params)
    slope = -np.mean([step(key) for key in KEYS[:100]])
    assert slope == pytest.approx(1 + 0.4 * 0.5 + 0.2, abs=0.035)


def test_it_learns_which_class_may_be_mirrored():
    """Class 0 is bright on either side, and class 1 on the left only."""
    images = np.full((64, 4, 4, 1), -1, np.float32)
    labels, on_right = np.arange(64) % 2, np.arange(64) % 4 == 0
    images[on_right, :, 2:] = images[~on_right, :, :2] = 1
    linear = Authenticator(
        lambda key, images, labels: (jnp.zeros((2, 16)), {}),
        lambda params, state, keys, images, labels, mask: (
            jnp.sum(params[labels] * (1 + images.reshape(-1, 16)), axis=1),
            state,
        ),
    )
    algorithm = algorithms.gmcem(
        INDIFFERENT,
        warps.warp_generator(2),
        linear,
        num_train=64,
        num_classes=2,
        synthetic_weight=1.0,
        generator_optimizer=optax.adam(0.02),
        authenticator_optimizer=optax.adam(0.02),
    )
    batch, step = Batch.of(images, labels), jax.jit(algorithm.step)
    state = algorithm.init(KEY, batch)
    for _ in range(200):
        state, _ = jax.block_until_ready(step(KEY, state, batch))
    either, left_only = warps.learned_ranges(state.generator.params, 1)["flip"]
    assert either > 35
    assert left_only < 5


def test_turned_samples_have_the_rotation_that_is_reported():
    generator = warps.warp_generator(2, deformed_share=1, turns=True)
    params, _ = generator.init(KEY, tiny.batch(1))
    params = dataclasses.replace(only(params, "rotation", 1), turn=params.turn + 0.3)
    image = np.full((21, 21, 1), -1, np.float32)
    image[10, 17] = 1
    weights = draw(generator, params, image)[..., 0] + 1
    angles = np.arctan2(*np.einsum("nhw,dhw->dn", weights, np.indices((21, 21)) - 10))
    reported = float(warps.learned_ranges(params, 1)["rotation"][1])
    assert reported > 60
    assert np.rad2deg(angles).std() == pytest.approx(reported, rel=0.05)


@pytest.mark.parametrize(("largest", "low", "high"), [(np.pi, 90, 110), slow(0.1, 0, 20)])
def test_it_learns_whether_images_have_a_way_up(largest, low, high):
    """Each image is a spot on a circle, at an angle of up to `largest` either way."""
    angles = np.linspace(-largest, largest, 128, endpoint=False)[:, None, None]
    rows, columns = np.indices((9, 9)) - 4
    spots = np.exp(
        -np.square(rows - 2.5 * np.cos(angles)) - np.square(columns - 2.5 * np.sin(angles))
    )

    def by_side(params, state, keys, images, labels, mask):
        weights = images[..., 0] - images.min(axis=(1, 2))[..., None] + 1e-3
        centres = jnp.einsum("nhw,dhw->nd", weights, np.stack([rows, columns]))
        return centres / weights.sum(axis=(1, 2))[:, None] @ params[1:] + params[0], state

    algorithm = algorithms.gmcem(
        INDIFFERENT,
        warps.warp_generator(2, turns=True),
        Authenticator(lambda key, images, labels: (jnp.zeros(3), {}), by_side),
        num_train=128,
        num_classes=2,
        synthetic_weight=1.0,
        held_out_fraction=0.5,
        generator_optimizer=optax.adam(0.02),
        authenticator_optimizer=optax.adam(0.02),
    )
    batch, step = Batch.of(2 * spots[..., None] - 1, np.zeros(128, int)), jax.jit(algorithm.step)
    state = algorithm.init(KEY, batch)
    for _ in range(300):
        state, _ = jax.block_until_ready(step(KEY, state, batch))
    assert low < warps.learned_ranges(state.generator.params, 1)["rotation"][0] < high


def test_the_authenticator_never_learns_from_held_out_images():
    algorithm = tiny.algorithm("gmcem", generator=warps.warp_generator(3), held_out_fraction=0.5)
    batch, step = tiny.batch(12), jax.jit(lambda *inputs: algorithm.step(*inputs)[0].authenticator)
    state = algorithm.init(KEY, batch)

    def unseen_rows(key):
        def learned(images):
            updated = step(key, state, batch._replace(images=images))
            return jax.flatten_util.ravel_pytree(updated)[0]

        usual = learned(batch.images)
        return [r for r in range(12) if np.array_equal(learned(batch.images.at[r].mul(-1)), usual)]

    assert len(unseen_rows(KEYS[0])) == 6
    assert unseen_rows(KEYS[0]) == unseen_rows(KEYS[1])


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (-40, 25)])
def test_held_out_logits_are_calibrated_before_the_generator_pays_for_them(offset, scale):
    """For N(1/2, 1) against N(-1/2, 1), the log odds at x are x. Other rows play no part."""
    x = np.random.default_rng(0).normal(size=40_000) + np.repeat([0.5, -0.5], 20_000)
    is_real, held_out = np.arange(len(x)) < 20_000, np.arange(len(x)) % 2 == 0
    logits = jnp.where(held_out, offset + scale * x, 1e3)
    masks = jnp.stack([is_real, ~is_real]) & held_out
    found = held_out_loss(logits, masks, 0.5, None)(logits[20_000:])
    l_a = np.logaddexp(0, -x[20_000::2])
    np.testing.assert_allclose(found[::2], 2 * l_a - l_a.mean(), rtol=0.05, atol=0.05)
    np.testing.assert_allclose(found[1::2], l_a.mean(), atol=0.02)


def test_the_probability_of_a_flip_never_passes_a_half():
    params = warps.Warps(jnp.zeros(13), jnp.zeros((3, 13)), jnp.array([-100.0, 0.0, 100.0]))
    np.testing.assert_allclose(params.flip_probs, [0, 0.25, 0.5], atol=1e-6)


def test_the_regulariser_is_the_kl_divergence_from_the_prior_plus_shrinkage():
    random = np.random.default_rng(0)
    shared, by_class, flip = (0.3 * random.normal(size=shape) for shape in (13, (2, 13), 2))
    params = warps.Warps(*map(jnp.float32, (shared, by_class, flip)))
    generator = warps.warp_generator(2, entropy_weight=0.7, deformed_share=0, retoned_share=1)
    batch = Batch.of(np.zeros((2, 4, 4, 3), np.float32), [0, 1])
    found = jax.jit(generator.apply)(params, {"step": 0}, KEYS[:2], batch.labels, batch)[2]

    prior, used = scipy.stats.norm(), [0, 1, *range(7, 13)]  # The shifts and the tones.
    for k in range(2):
        normals = [scipy.stats.norm(scale=s) for s in 0.5 * np.exp(shared + by_class[k] / 2)[used]]
        ranges = sum(-q.entropy() - prior.logpdf(0) + q.var() / 2 for q in normals)
        p = float(warps.learned_ranges(params, 3)["flip"][k]) / 100
        flips = scipy.stats.entropy([p, 1 - p], [0.5, 0.5])
        expected = 0.7 * (ranges + flips / 2 + np.sum((by_class[k] / 2) ** 2))
        assert found[k] == pytest.approx(expected, rel=1e-4)


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match=r"deformed_share must be in \[0, 1\]"):
        warps.warp_generator(2, deformed_share=2)
    for bad in {"synthetic_ratio": 0.4}, {"synthetic_ratio": 1.5}, {"held_out_fraction": 1.0}:
        with pytest.raises(ValueError, match=next(iter(bad))):
            tiny.algorithm("gmcem", **bad)
    sgd = optax.sgd(0.1)
    with pytest.raises(ValueError, match="gradients"):
        algorithms.acgan(
            tiny.classifier(),
            warps.warp_generator(2),
            num_train=5,
            num_classes=2,
            discriminator_optimizer=sgd,
            generator_optimizer=sgd,
        )
