import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from bda_jax import Authenticator, Batch, Classifier, Generator, algorithms, warps
from tests import tiny

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 2000)
INDIFFERENT = Classifier(
    lambda key, images: (jnp.zeros(()), {}),
    lambda params, state, keys, images, mask, train: (jnp.zeros((1, len(images), 2)), state),
    lambda params: jnp.zeros(()),
)


def only(params, name, share):
    """Every range all but nil, but for one at `share` of the prior's, and no mirror images."""
    shares = np.where(np.array(list(warps._PRIOR)) == name, share, 1e-9)
    return warps.Warps(jnp.log(3 * shares), params.by_class, params.flip - 9)


def draw(generator, params, image):
    batch = Batch.of(np.tile(image, (len(KEYS), 1, 1, 1)), np.ones(len(KEYS), int))
    images, label_probs, *_ = jax.jit(generator.apply)(params, {}, KEYS, 0 * batch.labels, batch)
    assert (label_probs.argmax(axis=1) == 1).all()
    return np.asarray(images)


def test_samples_have_the_ranges_that_are_reported():
    generator = warps.warp_generator(2, deformed_share=1)
    params, _ = generator.init(KEY, None)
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


@pytest.mark.parametrize("ratio", [1, 3])
def test_the_score_functions_gradient_is_that_of_the_expected_loss(ratio):
    """Pixels are N(mean, 1) and cost softplus(pixel), whose slope averages 1/2 at mean 0."""

    def pixels(mean, keys):
        return jax.lax.stop_gradient(mean) + jax.vmap(jax.random.normal)(keys)

    def apply(mean, state, keys, labels, batch):
        images = pixels(mean, keys).reshape(-1, 1, 1, 1)
        return images, jax.nn.one_hot(labels, 2), 0.2 * mean, state

    def log_prob(mean, keys, labels, batch):
        return jax.scipy.stats.norm.logpdf(pixels(mean, keys), mean)

    generator = Generator(lambda key, batch: (jnp.zeros(()), {}), apply, log_prob=log_prob)
    authenticator = Authenticator(
        lambda key, images, labels: (jnp.zeros(()), {}),
        lambda params, state, keys, images, labels, mask: (-images.ravel(), state),
    )
    algorithm = algorithms.gmcem(
        INDIFFERENT,
        generator,
        authenticator,
        num_train=10,
        num_classes=2,
        synthetic_ratio=ratio,
        generator_optimizer=optax.sgd(1.0),
    )
    batch = Batch.of(np.zeros((10_000, 1, 1, 1), np.float32), np.zeros(10_000, int))
    state, _ = jax.jit(algorithm.step)(KEY, algorithm.init(KEY, batch), batch)
    assert float(state.generator.params) == pytest.approx(-(0.5 + 0.2), abs=0.03)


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
        synthetic_ratio=3,
        generator_optimizer=optax.adam(0.02),
        authenticator_optimizer=optax.adam(0.02),
    )
    batch, step = Batch.of(images, labels), jax.jit(algorithm.step)
    state = algorithm.init(KEY, batch)
    for _ in range(200):
        state, _ = jax.block_until_ready(step(KEY, state, batch))
    either, left_only = warps.learned_ranges(state.generator.params, 1)["flip"]
    assert 35 < either < 65
    assert left_only < 5


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="shares in"):
        warps.warp_generator(2, deformed_share=2)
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
