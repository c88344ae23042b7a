import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bda_jax import kernels, nets
from bda_jax.nets import convolution
from tests import tiny
from tests.marks import slow

KEY = jax.random.key(0)


def normal(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape)


def assert_same_function(rewritten, plain, maps, filters):
    def value_and_gradients(function):
        def run(maps, filters):
            value, pullback = jax.vjp(function, maps, filters)
            return value, pullback(jnp.sin(value))

        return jax.jit(run)(maps, filters)

    tiny.assert_close(value_and_gradients(rewritten), value_and_gradients(plain), 1e-10)


@pytest.mark.parametrize(
    "form",
    [convolution.patches_times_matrix, convolution.multiply_then_shift, convolution.convolve],
)
@pytest.mark.parametrize(
    ("side", "size", "stride"),
    [
        ((1, 1), 3, 1),
        ((2, 2), 3, 1),
        ((2, 2), 3, 2),
        ((5, 4), 2, 1),
        ((6, 7), 1, 2),
        ((7, 6), 5, 2),
        ((3, 8), 7, 2),
        ((8, 7), 2, 3),
    ],
)
def test_a_rewritten_convolution_equals_the_plain_one(float64, form, side, size, stride):
    assert_same_function(
        lambda maps, filters: form(maps, filters, stride),
        lambda maps, filters: convolution.plain_convolution(maps, filters, stride),
        normal(2, *side, 3),
        normal(size, size, 3, 2),
    )


@pytest.mark.parametrize("form", [convolution.winograd_convolution, convolution.narrow_convolution])
@pytest.mark.parametrize("shape", [(2, 4, 4), (2, 9, 6), (11, 45, 42)])  # The last is in parts.
def test_a_3x3_convolution_equals_the_plain_one(float64, form, shape):
    assert_same_function(
        form,
        lambda maps, filters: convolution.plain_convolution(maps, filters, 1),
        normal(*shape, 3),
        normal(3, 3, 3, 2),
    )


def test_winograds_convolution_rounds_little_in_float32():
    maps, filters = normal(2, 8, 8, 64).astype("f"), normal(3, 3, 64, 16).astype("f") / 24
    assert convolution._fastest_on_cpu(maps, filters, 1) is convolution.winograd_convolution
    exact = convolution.plain_convolution(maps, filters, 1)
    tiny.assert_close(convolution.convolve(maps, filters), exact, 5e-5)


@pytest.mark.parametrize(("side", "size"), [((1, 1), 5), ((4, 3), 5), ((3, 4), 3)])
def test_fused_upsampling_equals_upsampling_then_convolving(float64, side, size):
    assert_same_function(
        convolution.upsample_and_convolve,
        lambda maps, filters: convolution.plain_convolution(
            maps.repeat(2, axis=1).repeat(2, axis=2), filters, 1
        ),
        normal(2, *side, 3),
        normal(size, size, 3, 2),
    )


@pytest.mark.parametrize(("platform", "expected"), [("cpu", False), ("cuda", True), ("tpu", True)])
def test_accelerators_keep_their_own_convolution(platform, expected):
    traced = convolution.convolve.trace(normal(1, 2, 2, 8), normal(3, 3, 8, 8))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("stablehlo.convolution" in text) == expected


def shapes_of(module, *inputs):
    outputs, variables = jax.eval_shape(module.init_with_output, KEY, *inputs)
    return outputs, jax.tree.leaves(variables["params"])


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((28, 28, 1), jnp.bfloat16),
        ((9, 14, 2), None),
        slow((1, 1, 3), jnp.bfloat16),
        ((1, 1, 3), None),
    ],
)
def test_networks_take_any_image_shape(shape, dtype):
    images, labels = jnp.zeros((2, *shape)), jnp.zeros(2, int)
    cases = [
        (nets.ResNet18(7, dtype=dtype), (images,), (2, 7)),
        (nets.ResNet18(7, stem="cifar", dtype=dtype), (images,), (2, 7)),
        (nets.ResNetpa(7, num_blocks=2, dtype=dtype), (images,), (2, 7)),
        (nets.SmallCNN(7, dtype=dtype), (images,), (2, 7)),
        (nets.FastCNN(7, dtype=dtype), (images,), (2, 7)),
        (nets.FastGenerator(7, shape, dtype=dtype), (jnp.zeros((2, 9)), labels), images.shape),
        (nets.DropoutCNN(7, dtype=dtype), (images,), (2, 7)),
        (nets.PaperAuthenticator(dtype=dtype), (images,), (2,)),
        (nets.SmallAuthenticator(7, dtype=dtype), (images, labels), (2,)),
        (nets.PaperGenerator(7, shape, dtype=dtype), (jnp.zeros((2, 9)), labels), images.shape),
        (nets.SmallGenerator(7, shape, dtype=dtype), (jnp.zeros((2, 9)), labels), images.shape),
    ]
    for module, inputs, expected in cases:
        outputs, params = shapes_of(module, *inputs)
        assert (outputs.shape, outputs.dtype) == (expected, jnp.float32)
        assert {leaf.dtype for leaf in params} == {jnp.dtype("float32")}


@pytest.mark.parametrize(
    "network", ["DropoutCNN", "FastCNN", "ResNet18", "ResNetpa", "SmallCNN", "WideResNet"]
)
def test_a_network_declares_whether_it_has_batch_statistics(network):
    depth = {"ResNetpa": {"num_blocks": 1}, "WideResNet": {"depth": 10}}.get(network, {})
    classifier = nets.as_classifier(getattr(nets, network)(3, **depth))
    _, state = jax.eval_shape(classifier.init, KEY, jnp.zeros((1, 4, 4, 1)))
    assert classifier.has_batch_statistics == ("batch_stats" in state)


def test_the_papers_networks_have_their_known_sizes():
    def size(module, *inputs):
        return sum(leaf.size for leaf in shapes_of(module, *inputs)[1])

    images, labels = jnp.zeros((1, 32, 32, 3)), jnp.zeros(1, int)
    assert size(nets.ResNet18(1000), images) == 11_689_512
    block = 2 * 128 * 32 + 9 * 32 * 32 + 2 * (128 + 32 + 32)
    assert size(nets.ResNetpa(10), images) == 27 * 128 + 25 * block + 2 * 128 + 129 * 10
    dense = 10 * 100 + 101 * 1024 + 1025 * 8 * 8 * 128
    convolutions = 2 * 25 * 128 * 256 + 256 + 128 + 4 * 128 * 3 + 3
    generator = nets.PaperGenerator(10, (32, 32, 3))
    assert size(generator, jnp.zeros((1, 100)), labels) == dense + convolutions


def run_wrapped(classifier, images, train, mask=None):
    params, state = classifier.init(KEY, images)
    mask = jnp.ones(len(images), bool) if mask is None else mask
    keys = jax.random.split(KEY, len(images))
    return jax.jit(classifier.apply, static_argnums=5)(params, state, keys, images, mask, train)


def test_wrapped_batch_norm_is_flaxs_on_the_unmasked_images():
    module, images = nets.SmallCNN(3, width=4, dropout_rate=0), tiny.batch(6, (9, 9, 2)).images
    logits, state = run_wrapped(nets.as_classifier(module), images, True, jnp.arange(6) < 4)
    expected = jax.jit(
        lambda: module.apply(module.init(KEY, images), images[:4], True, mutable="batch_stats")
    )()
    tiny.assert_close((logits[0, :4], state), expected, 1e-5)


def test_bfloat16_stays_near_float32():
    images = tiny.batch(8, (9, 9, 3)).images
    full, half = (
        run_wrapped(nets.as_classifier(nets.SmallCNN(3, 8, dtype=dtype)), images, True)[0]
        for dtype in (jnp.float32, jnp.bfloat16)
    )
    assert 0 < np.abs(full - half).max() < 0.05 * np.abs(full).max()


def test_the_l2_penalty_leaves_a_gps_kernel_alone():
    params = {"kernel": kernels.RBF(2.0), "Dense_0": {"kernel": jnp.ones(3), "bias": jnp.ones(3)}}
    assert nets.as_classifier(nets.SmallCNN(3), l2_penalty=0.5).penalty(params) == 1.5


class Dropped(nn.Module):
    @nn.compact
    def __call__(self, images, train=False):
        inputs = images.reshape(len(images), -1) * self.param("gain", nn.initializers.ones, ())
        return jnp.concatenate([nn.Dropout(0.3)(inputs, not train) for _ in range(2)], axis=1)


def test_a_modules_own_name_for_the_training_flag_is_understood():
    class Training(nn.Module):
        @nn.compact
        def __call__(self, images, training=True):
            return Dropped()(images, training)

    class Deterministic(nn.Module):
        @nn.compact
        def __call__(self, images, deterministic=True):
            return Dropped()(images, not deterministic)

    for module in Training(), Deterministic():
        for train in False, True:
            logits, _ = run_wrapped(nets.as_classifier(module), jnp.ones((2, 5, 5, 1)), train)
            assert (logits == 0).any() == train


def test_wrapped_dropout_has_its_rate_and_independent_masks():
    images = jnp.ones((2, 101, 99, 1))
    kept = np.asarray(run_wrapped(nets.as_classifier(Dropped()), images, True)[0]).reshape(4, -1)
    np.testing.assert_allclose(np.unique(kept), [0, 1 / 0.7], rtol=1e-4)
    np.testing.assert_allclose(kept.mean(axis=1), 1, atol=0.03)
    np.testing.assert_allclose(np.corrcoef(kept), np.eye(4), atol=0.04)


def test_dropout_is_off_at_test_time_unless_samples_are_asked_for():
    images = jnp.ones((2, 5, 5, 1))
    off, _ = run_wrapped(nets.as_classifier(Dropped()), images, False)
    on, _ = run_wrapped(nets.as_classifier(Dropped(), dropout_samples=5), images, False)
    np.testing.assert_array_equal(off, np.ones((1, 2, 50)))
    assert on.shape == (5, 2, 50)
    assert len(np.unique(np.asarray(on[:, 0]), axis=0)) == 5


@pytest.mark.parametrize("rows", [12, 5], ids=["three windows an image", "not the batch"])
def test_dropout_and_batch_norm_take_another_leading_axis(rows):
    class Windows(nn.Module):
        @nn.compact
        def __call__(self, images, train=False):
            features = nn.Dense(rows * 8)(images.reshape(1, -1).mean(keepdims=True) + 1)
            features = nn.BatchNorm(not train)(features.reshape(rows, 8))
            kept = nn.Dropout(0.5)(jnp.exp(features), not train) > 0
            return jnp.broadcast_to(kept.ravel(), (len(images), rows * 8)).astype(float)

    classifier, batch, key = nets.as_classifier(Windows()), tiny.batch(4), jax.random.key(0)
    inputs = jax.random.split(key, 4), batch.images, batch.mask
    kept, _ = classifier.apply(*classifier.init(key, batch.images), *inputs, True)
    assert 0.25 < kept.mean() < 0.75
    assert len(np.unique(kept[0, 0].reshape(rows, 8), axis=0)) > rows // 2
