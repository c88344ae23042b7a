import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special

from bda_jax import gp, kernels
from bda_jax.gp import strips
from tests.kernels.support import assert_close, run, uniform

X, TEST, LABELS = uniform(0, 9, 4, 5, 2), uniform(1, 2, 4, 5, 2), np.arange(9) % 3
# Computed in float64 by GPflow 2.11.2's SGPR, with a jitter of 1e-12.
SGPR = json.loads(Path(__file__).with_name("gpflow_sgpr.json").read_text())


def tick_on_grid():
    base = kernels.Mapped(kernels.RBF(2.0, 1.3), uniform(2, 8, 8))
    kernel = kernels.TICK(base, kernels.Matern32(1.5, 2.0), 2, weights=uniform(3, 3, 4) + 0.2)
    grid = kernels.InducingGrid(uniform(4, 3, 8), 3 * uniform(5, 2, 2))
    return gp.CollapsedGP(kernel, grid, 0.05, num_classes=3, jitter=0.0)


def test_the_bound_its_gradient_and_predictions_equal_gpflows_sgpr(float64):
    x, y, z, test = (np.array(SGPR[name]) for name in ("x", "y", "z", "test"))

    def results(model):
        elbo, gradient = jax.value_and_grad(lambda model: model.elbo(x, y))(model)
        return elbo, gradient.inducing, *model.condition(x, y).predict(test)

    model = gp.CollapsedGP(kernels.Matern52(1.7, [0.6, 0.9]), z, 0.2, jitter=0.0)
    expected = [np.array(SGPR[name]) for name in ("elbo", "elbo_gradient_z", "mean", "variance")]
    assert_close(run(results, model), expected, 1e-7)


def test_a_grid_equals_a_sparse_gp_on_the_same_pairs_with_the_optimal_q(float64):
    def results(model):
        kernel, pairs, posterior = model.kernel, model.inducing.pairs(), model.condition(X, LABELS)
        (factor,) = posterior.factor
        covariance = jnp.linalg.inv(factor @ factor.T)
        q = gp.WhitenedGaussian(posterior.weights, jnp.stack([jnp.linalg.cholesky(covariance)] * 3))
        sparse = gp.SparseGP(kernel, pairs, 3, q=q, jitter=0.0)
        targets, noise = np.eye(3)[LABELS] - 1 / 3, gp.Gaussian(model.noise_variance)
        elbo = noise.expected_log_prob(jax.random.key(0), *sparse.predict(X), targets).sum()

        def figures(inducing, fitted, elbo):
            blocks = kernel.kuu(inducing), kernel.kuf(inducing, X)
            return blocks, fitted.predict(TEST), fitted.patch_responses(TEST), elbo

        ours = figures(model.inducing, posterior, model.elbo(X, LABELS))
        return ours, figures(pairs, sparse, elbo - sparse.kl())

    assert_close(*run(results, tick_on_grid()))


def test_leaving_one_out_equals_refitting_and_the_evidence_is_that_of_qff(float64):
    def results(model):
        posterior, refitted = model.condition(X, LABELS), model.condition(X[1:], LABELS[1:])
        rows = posterior.features(X)
        covariance = rows @ rows.T + model.noise_variance * jnp.eye(9)
        targets = np.eye(3)[LABELS].T - 1 / 3
        evidence = jax.scipy.stats.multivariate_normal.logpdf(targets, jnp.zeros(9), covariance)
        ours = posterior.leave_one_out(X[:1], LABELS[:1]), posterior.log_evidence
        return ours, (refitted.predict(X[:1]), evidence.sum())

    assert_close(*run(results, tick_on_grid()))


def test_the_softmax_fit_finds_the_mode_and_its_shared_precision(float64):
    x, test = 2 * uniform(0, 299, 2), uniform(1, 2, 2)
    y = (x.sum(1) + uniform(2, 299)).astype(int) % 3
    model = gp.CollapsedGP(kernels.RBF(9.0), 2 * uniform(3, 5, 2), num_classes=3, jitter=0.0)

    def results(model):
        posterior = model.condition_softmax(x, y)
        rows = posterior.features(x), posterior.features(test)
        with pytest.raises(ValueError, match="Gaussian likelihood"):
            posterior.leave_one_out(x, y)
        return posterior.weights, posterior.predict(test), rows

    weights, (mean, variance), (rows, test_rows) = jax.device_get(run(results, model))

    def mode(rows, y):
        def loss(flat):
            log_probs = scipy.special.log_softmax(rows @ flat.reshape(5, 3), axis=1)
            return flat @ flat / 2 - log_probs[np.arange(len(y)), y].sum()

        return scipy.optimize.minimize(loss, np.zeros(15), tol=1e-9).x.reshape(5, 3)

    assert_close(weights, mode(rows, y), 1e-4)
    probs = scipy.special.softmax(rows @ weights, axis=1)
    precision = np.eye(5) + rows.T @ (rows * (probs * (1 - probs)).sum(1, keepdims=True) / 2)
    explained = test_rows @ (np.eye(5) - np.linalg.inv(precision)) @ test_rows.T
    assert_close((mean, variance[:, 0]), (test_rows @ weights, 9 - np.diagonal(explained)))


def test_collinear_float32_features_factorise_under_a_tiny_ridge():
    rows = np.float32(1 + uniform(0, 500, 3) @ uniform(1, 3, 200))
    assert np.isfinite(jax.jit(lambda rows: strips.cholesky(strips.gram(rows), 1e6))(rows)).all()


def test_strips_equal_dense_factors_and_solves(float64, monkeypatch):
    monkeypatch.setattr(strips, "_MIN_WIDTH", 3)
    rows, right = uniform(0, 7, 11), uniform(1, 11, 2)

    def results(rows):
        factor = strips.cholesky(strips.gram(rows), 2.0)
        assert len(factor) == 3
        solved = strips.solve(factor, right), strips.solve_transposed(factor, right)
        return *solved, strips.log_determinant(factor)

    matrix = np.eye(11) + 2 * rows.T @ rows
    factor = np.linalg.cholesky(matrix)
    solved = np.linalg.solve(factor, right), np.linalg.solve(factor.T, right)
    assert_close(run(results, rows), (*solved, np.linalg.slogdet(matrix)[1]))


def test_a_wide_layer_pools_maps_whose_products_are_the_patch_kernel(float64):
    image, kernel = X[:1], kernels.PatchResponse(kernels.RBF(1.5, 0.8), 2)
    inducing = kernels.InducingPatches(kernel.geometry.extract(image)[0])
    unpooled, pooled = (gp.WideLayer(kernel, inducing, *how) for how in [(1, 0.01), (2, 0.5)])
    maps, coarse = run(lambda layers: [layer(image)[0] for layer in layers], [unpooled, pooled])
    assert_close(maps.reshape(12, 12) @ maps.reshape(12, 12).T, kernel.kuu(inducing), 1e-3)
    down, across = (
        scipy.special.softmax(-((np.arange(size) - np.array(centres)[:, None]) ** 2) / 2, axis=1)
        for size, centres in [(3, [0, 2]), (4, [0.5, 2.5])]
    )
    assert_close(coarse, np.einsum("ar,bc,rcm->abm", down, across, maps))


def test_a_stacked_kernel_is_its_output_kernel_on_the_layers_maps(float64):
    def results(key):
        layers = [gp.GridLayer(4, 2, whitening=0.1, num_maps=3), gp.GridLayer(3, 1)]
        deep = gp.tick_grid(key, X, layers, num_classes=3)
        maps, shallow = deep.kernel.layer, deep.replace(kernel=deep.kernel.kernel)
        assert maps(X).shape == (9, 2, 2, 3)

        def figures(model, x, test):
            kernel, posterior = model.kernel, model.condition(x, LABELS)
            blocks = kernel(x, test), kernel.gram(x), kernel.diag(x), kernel.kuf(model.inducing, x)
            return blocks, posterior.predict(test), posterior.patch_responses(test)

        return figures(deep, X, TEST), figures(shallow, maps(X), maps(TEST))

    assert_close(*run(results, jax.random.key(0)))


@pytest.mark.parametrize("whitening", [None, 0.1])
def test_a_layer_of_contrast_ignores_brightness_and_follows_gain(float64, whitening):
    def results(key):
        layers = [gp.GridLayer(4, 2, whitening=whitening, contrast=True), gp.GridLayer(3, 1)]
        maps = gp.tick_grid(key, X, layers).kernel.layer
        return maps(2 * TEST + 0.7), maps(TEST)

    changed, plain = run(results, jax.random.key(0))
    assert np.std(plain) > 0.1
    assert_close(changed, 2 * plain, 1e-4)


def test_mistakes_are_named():
    model = gp.CollapsedGP(kernels.RBF(), np.zeros((2, 1)))
    with pytest.raises(ValueError, match="expected num_classes"):
        model.condition_softmax(np.zeros((3, 1)), np.zeros(3))
    with pytest.raises(ValueError, match=r"expected targets of shape \(3,\)"):
        model.condition(np.zeros((3, 1)), np.zeros(4))
    with pytest.raises(ValueError, match="several values for contrast"):
        gp.tick_grid(jax.random.key(0), np.float32(X[..., :1]), [gp.GridLayer(3, 1, contrast=True)])
    with pytest.raises(ValueError, match="layer 1"):
        gp.tick_grid(jax.random.key(0), np.float32(X), [gp.GridLayer(3, 6)])
