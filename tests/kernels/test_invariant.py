"""The invariant kernel, and its ranges learned by the marginal likelihood."""

import jax
import numpy as np
import pytest
from scipy import optimize

from bda_jax import gp, kernels
from bda_jax.gp.invariances import OrbitFeatures, _best_log_evidence

IMAGES = np.random.RandomState(0).rand(3, 5, 5, 1).astype(np.float32)


def test_it_is_the_mean_over_both_orbits_and_composes():
    base, still = (
        kernels.RBF(lengthscale=2.0),
        dict.fromkeys(["zoom", "stretch", "shear", "shift"], 1e-7),
    )
    # Three points in plus or minus 135 degrees are -90, 0 and 90.
    kernel = kernels.Invariant(base, rotation=0.75 * np.pi, num_samples=3, **still)
    orbit = np.concatenate([np.rot90(IMAGES, turns, (1, 2)) for turns in (-1, 0, 1)])
    expected = base(orbit, orbit).reshape(3, 3, 3, 3).mean((0, 2))
    np.testing.assert_allclose(
        (2.0 * kernel + base).gram(IMAGES), 2 * expected + base.gram(IMAGES), 1e-4
    )
    np.testing.assert_allclose(kernel.diag(IMAGES), np.diag(expected), 1e-4)
    # With the whole orbit as inducing inputs, the sparse GP is the exact one.
    labels = np.arange(3)
    bound = jax.jit(gp.CollapsedGP(kernel, orbit, num_classes=3).elbo)(IMAGES, labels)
    exact = gp.ExactGP(kernel, num_classes=3).log_marginal_likelihood
    assert bound == pytest.approx(float(jax.jit(exact)(IMAGES, labels)), abs=0.02)


def test_the_grids_fast_features_give_the_kernels_own_qff():
    tick = kernels.TICK(kernels.RBF(), kernels.RBF(), 2)
    grid = kernels.InducingGrid(IMAGES[:, :2, :2].reshape(3, 4), np.array([[0.0, 0], [3, 2]]))

    @jax.jit
    def both(kernel):
        rows, kuf = OrbitFeatures(kernel, grid, 0.0)(IMAGES), kernel.kuf(grid, IMAGES)
        return rows @ rows.T, kuf.T @ jax.numpy.linalg.solve(kernel.kuu(grid), kuf)

    np.testing.assert_allclose(*both(kernels.Invariant(tick)), rtol=1e-4)


def test_the_rotation_widens_only_if_the_labels_ignore_it():
    """A blob's class is either its distance from the centre, or its direction."""
    angles, is_far = np.linspace(0, 2 * np.pi, 48, endpoint=False), np.arange(48) % 2
    centres = (1.5 + 1.5 * is_far) * np.exp(1j * angles)
    pixels = np.arange(-4, 5)[:, None] + 1j * np.arange(-4, 5)
    images = np.exp(-(abs(pixels - centres[:, None, None]) ** 2) / 2)[..., None].astype(np.float32)
    kernel = kernels.Invariant(kernels.RBF(lengthscale=1.5), shear=0, num_samples=32)
    model = gp.CollapsedGP(kernel, images, num_classes=2)

    @jax.jit
    def learn(labels):
        return gp.learn_invariances(model, images, labels).kernel.ranges

    assert learn(is_far)["rotation"] > np.deg2rad(120)
    assert learn(np.arange(48) // 6 % 2)["rotation"] < np.deg2rad(30)
    assert learn(is_far)["shear"] < 1e-9


def test_the_search_scores_by_the_exact_evidence_at_its_best_scale_and_noise():
    random = np.random.RandomState(0)
    phi = random.randn(30, 4).astype(np.float32)
    y = (phi @ random.randn(4, 2) + random.randn(30, 2)).astype(np.float32)
    phi, y = phi - phi.mean(0), y - y.mean(0)

    @jax.jit
    def evidence(log_variances):
        scale, noise = jax.numpy.exp(log_variances)
        return gp.ExactGP(kernels.Linear(scale), noise).log_marginal_likelihood(phi, y)

    best = -optimize.minimize(lambda x: -float(evidence(x)), [0, 0], method="Nelder-Mead").fun
    constant = -y.size / 2 * np.log(2 * np.pi * np.e)
    # Its ridges are a grid, so it may fall a little short.
    assert best - 0.3 < _best_log_evidence(phi, y) + constant < best + 1e-3


def test_ranges_of_zero_leave_the_kernel_as_it_is_and_stay_zero():
    base = kernels.RBF(lengthscale=2.0)
    kernel = kernels.Invariant(base, rotation=0, zoom=0, stretch=0, shear=0, shift=0, num_samples=2)
    total, gradient = jax.jit(jax.value_and_grad(lambda k: k(IMAGES, IMAGES).sum()))(kernel)
    assert total == pytest.approx(float(base(IMAGES, IMAGES).sum()), 1e-4)
    assert not gradient.log_ranges.any()
