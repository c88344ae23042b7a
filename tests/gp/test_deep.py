import jax
import numpy as np
import pytest

from bda_jax import gp, kernels
from bda_jax.gp import layers, linalg
from tests.kernels.support import assert_close, run, uniform
from tests.marks import slow

KEY = jax.random.key(0)


def hidden_layer(full_covariance=False):
    """One channel to two maps, by 2x2 patches."""
    q = gp.WhitenedGaussian(uniform(0, 3, 2), uniform(1, 2, 3, 3) / 2)
    kernel = kernels.PatchResponse(kernels.RBF(0.5, 0.9), 2, location=kernels.RBF(1.0, 3.0))
    inducing = kernels.InducingPatches(uniform(2, 3, 4), uniform(3, 3, 2))
    return gp.ConvLayer(kernel, inducing, 2, q=q, full_covariance=full_covariance)


def test_a_hidden_layer_is_a_sparse_gp_on_patches_plus_the_centre_pixel(float64):
    def results(x):
        layer = hidden_layer()
        matrices = layer.kernel.kuu(layer.inducing), layer.kernel.kuf(layer.inducing, x)[:, 1]
        prior = layer.kernel(x, x)[1, :, 1]
        return (
            *matrices,
            prior,
            layer.q.mean,
            layer.q.factor,
            layer.predict(x),
            layer.predict_joint(x),
        )

    x = uniform(4, 2, 3, 4, 1)
    kuu, kuf, kff, q_mean, factor, marginal, joint = jax.device_get(run(results, x))
    whitened = np.linalg.solve(np.linalg.cholesky(kuu * (1 + 1e-4 * np.eye(3))), kuf)
    mean = (whitened.T @ q_mean).reshape(2, 3, 2) + x[1, 1:, 1:] * [1, 0]
    covariance = kff + whitened.T @ (factor @ factor.mT - np.eye(3)) @ whitened
    variance = np.diagonal(covariance, axis1=1, axis2=2).T.reshape(2, 3, 2)
    assert_close([value[1] for value in (*marginal, *joint)], [mean, variance, mean, covariance])


def test_a_hidden_layer_too_large_to_keep_is_recomputed_in_tiles(float64, monkeypatch):
    def gradient_and_memory():
        def total(layer, x):
            return sum(jax.numpy.sin(moment).sum() for moment in layer.predict(x))

        compiled = jax.jit(jax.grad(total, (0, 1))).lower(layer, x).compile()
        return compiled(layer, x), compiled.memory_analysis().temp_size_in_bytes

    layer, x = hidden_layer(), uniform(4, 31, 9, 9, 1)
    kept, kept_bytes = gradient_and_memory()
    monkeypatch.setattr(layers, "_KEPT_ENTRIES", 800)
    monkeypatch.setattr(layers, "_CPU_TILE_SIZE", 800)
    recomputed, recomputed_bytes = gradient_and_memory()
    assert_close(recomputed, kept)
    assert recomputed_bytes < kept_bytes / 2


def test_whitening_in_blocks_has_a_solves_first_and_second_derivatives(float64):
    points, kuf = uniform(0, 260, 3), uniform(1, 260, 2)

    def derivatives(whiten):
        def total(scale):
            kuu = kernels.RBF(1.0, scale)(points, points) + np.eye(260)
            return jax.numpy.sin(whiten(kuu, scale * kuf)).sum()

        return run(lambda scale: jax.jvp(jax.grad(total), (scale,), (1.0,)), 0.3)

    def solve(kuu, kuf):
        return jax.scipy.linalg.solve_triangular(jax.numpy.linalg.cholesky(kuu), kuf, lower=True)

    in_blocks = derivatives(lambda kuu, kuf: linalg.whiten_with(linalg.whitener(kuu), kuf))
    assert_close(in_blocks, derivatives(solve))


def test_a_hidden_layers_float32_gradient_survives_close_inducing_patches(float64):
    x = uniform(0, 2, 12, 12, 1)
    q = gp.WhitenedGaussian(uniform(1, 128, 1) - 0.5, 0.5)
    inducing = kernels.InducingPatches(uniform(2, 128, 4))
    layer = gp.ConvLayer(kernels.PatchResponse(kernels.RBF(1.0, 1.5), 2), inducing, 1, q=q)
    gradient = jax.jit(jax.grad(lambda layer, x: sum((m**2).sum() for m in layer.predict(x))))
    exact = gradient(layer, x).inducing.patches
    rounded = gradient(*jax.tree.map(lambda leaf: leaf.astype("f"), (layer, x))).inducing.patches
    assert rounded.dtype == np.float32
    assert np.linalg.norm(rounded - exact) < 1e-2 * np.linalg.norm(exact)


def test_channels_beyond_the_maps_are_averaged():
    inducing = kernels.InducingPatches(np.ones((1, 27)))
    layer = gp.ConvLayer(kernels.PatchResponse(kernels.RBF(), 3, dilation=2), inducing, 2)
    x = uniform(0, 1, 5, 5, 3)
    red, green, blue = x[0, 2, 2]
    assert_close(run(layer.mean_function, x).ravel(), np.array([(red + blue) / 2, green]), 1e-6)


@pytest.mark.parametrize("full_covariance", [False, True])
def test_hidden_samples_have_the_covariance_that_was_asked_for(full_covariance):
    def results(x):
        layer = hidden_layer(full_covariance)
        return layer.predict_joint(x), layer.sample(jax.random.split(KEY, (20_000, 2)), x)

    (mean, covariance), draws = jax.device_get(run(results, uniform(4, 2, 3, 3, 1)))
    assert np.triu(covariance, 1).max() > 0.1
    # Images and maps are independent either way.
    expected = jax.scipy.linalg.block_diag(*covariance.reshape(4, 4, 4))
    expected = expected if full_covariance else np.diag(np.diag(expected))
    assert_close(draws.mean(0), mean, 0.02)
    assert_close(np.cov(np.moveaxis(draws, -1, 2).reshape(20_000, 16).T), expected, 0.02)


def test_the_gap_between_the_two_elbos_is_the_covariance_between_patches():
    class Linear(kernels.Kernel):
        def evaluate(self, a, b):
            return a @ b

    def results(x, y):
        output = gp.SparseGP(kernels.PatchSum(Linear(), 1), kernels.InducingPatches(np.eye(2)))
        model = gp.DeepGP([hidden_layer(), output])
        marginal, full = (
            gp.elbo(m, gp.Gaussian(), KEY, x, y, num_paths=50_000)
            for m in (model, model.with_full_covariance())
        )
        return marginal - full, model.layers[0].predict_joint(x)[1]

    gap, covariance = run(results, np.zeros((1, 4, 4, 1)), np.ones(1))
    # The output is linear in each map's mean over 9 patches, and its weights are standard normal,
    # so the ELBO loses half the variance of those means. Marginal sampling misses most of it.
    expected = 0.5 * np.sum(covariance * (1 - np.eye(9))) / 9**2
    assert expected > 0.1
    np.testing.assert_allclose(gap, expected, rtol=0.05)


def test_dense_layers_stack_too():
    def results(x):
        first = gp.SparseGP(kernels.RBF(), x[:2], 3)
        model = gp.DeepGP([first, gp.SparseGP(kernels.RBF(2.0), uniform(1, 4, 3), 2)])
        return model.predict(jax.random.split(KEY, 5), x, num_paths=4), model.kl()

    # With q(u) at the prior, the output is the prior's whatever the hidden layer draws.
    expected = np.zeros((4, 5, 2)), np.full((4, 5, 2), 2.0), 0.0
    assert_close(run(results, uniform(0, 5, 2)), expected, 1e-5)


def test_inducing_patches_come_from_their_locations():
    images, geometry = np.float32(uniform(0, 1, 6, 7, 2)), kernels.PatchGeometry((2, 3), (2, 1))
    z = gp.choose_inducing_patches(KEY, images, geometry, 5)
    for patch, (row, column) in zip(z.patches, np.int32(z.locations), strict=True):
        np.testing.assert_array_equal(patch, images[0, row : row + 2, column : column + 3].ravel())
    assert_close(gp.choose_inducing_patches(KEY, images, geometry, 5), z, 0)


def trained_like(depth, **options):
    """A classifier's params, with every layer's q(u) moved off its start."""
    classifier = gp.conv_gp_classifier(
        3,
        depth=depth,
        **{"num_inducing": 4, "patch_shape": 3, "hidden_maps": 2} | options,
    )
    params, _ = classifier.init(KEY, IMAGES)
    return gp.DeepGP(
        [
            layer.replace(q=layer.q.replace(mean=np.float32(uniform(seed, *layer.q.mean.shape))))
            for seed, layer in enumerate(params.layers)
        ]
    )


IMAGES = np.float32(uniform(0, 3, 9, 9, 1))


@pytest.mark.parametrize(
    ("depth", "new_depth", "padding"), [(1, 2, "VALID"), slow(1, 3, "SAME"), slow(2, 3, "VALID")]
)
def test_a_warm_start_begins_at_the_shallower_models_function(depth, new_depth, padding):
    quiet = {"hidden_scale": 1e-5, "padding": padding}
    shallow, fresh = trained_like(depth, **quiet), trained_like(new_depth, **quiet)
    output = shallow.layers[-1]
    weights = np.float32(uniform(1, *output.kernel.weights.shape))
    if padding == "VALID":
        # The new layer crops the outermost patches away.
        weights = np.pad(weights[1:-1, 1:-1], 1)
    output = output.replace(kernel=output.kernel.replace(weights=weights))
    shallow = gp.DeepGP([*shallow.layers[:-1], output])

    deep = gp.warm_start(shallow, fresh)
    assert jax.tree.structure(deep) == jax.tree.structure(fresh)
    assert_close(deep.layers[: depth - 1], shallow.layers[:-1], 0)
    keys = jax.random.split(KEY, 3)
    assert_close(
        *run(lambda *models: [m.predict(keys, IMAGES) for m in models], deep, shallow), 1e-3
    )


@pytest.mark.parametrize(
    ("depth", "options", "message"),
    [
        (1, {}, "depth 2 or more.*given depth 1"),
        (3, {"num_inducing": [5, 4, 4]}, r"layer 1: .*inducing.patches \(5, 9\), given \(4, 9\)"),
        (3, {"strides": [1, 2, 1]}, r"layer 2: .*strides \(1, 1\).*given \(2, 2\)"),
        (3, {"num_inducing": [4, 4, 5]}, r"layer 3: .*\(5, 18\), given \(4, 18\)"),
    ],
)
def test_a_warm_start_that_does_not_fit_names_the_layer(depth, options, message):
    with pytest.raises(ValueError, match=message):
        gp.warm_start(trained_like(2), trained_like(depth, **options))
