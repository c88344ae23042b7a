"""Joint samples and sampled functions have the moments that `predict_joint` gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bda_jax import gp, kernels
from bda_jax.gp import random_features
from tests.kernels.support import Polynomial, assert_close, run, uniform
from tests.marks import slow

KEY = jax.random.key(0, impl="unsafe_rbg")  # It compiles in a fraction of the default's time.
X, TEST, Y = (np.float32(uniform(*a)) for a in [(0, 6, 3, 3, 1), (1, 3, 3, 3, 1), (2, 6, 2)])
POINTS, PATCHES, PLACES = (np.float32(uniform(*a)) for a in [(3, 2, 9), (4, 3, 4), (5, 3, 2)])
NOISES = np.linspace(0.02, 0.3, 6, dtype=np.float32)


def tick():
    return kernels.TICK(kernels.RBF(2.0, 0.6), kernels.Matern32(), 2, weights=[[2, 1], [-1, 3]])


def stacked():
    response = kernels.PatchResponse(kernels.RBF(), 2)
    return gp.Stacked(gp.WideLayer(response, kernels.InducingPatches(PATCHES)), kernels.RBF(1, 0.2))


KERNELS = {
    "rbf": lambda: (kernels.RBF(2.0, uniform(6, 9) + 0.7), POINTS),
    "matern12": lambda: (kernels.Matern12(), POINTS),
    "matern32": lambda: (kernels.Matern32(active_dims=[0, 4, 5]), POINTS),
    "matern52": lambda: (kernels.Matern52(), POINTS),
    "periodic": lambda: (kernels.Periodic(kernels.Matern32(1.0, 2.0), 1.3), POINTS),
    "polynomial": lambda: (kernels.Polynomial(2, 0.3, 0.5), POINTS),
    "step": lambda: (kernels.ArcCosine(0, 2.0, 3.0, 0.5), POINTS - 0.5),
    "relu": lambda: (kernels.ArcCosine(2, 2.0, 0.3, 0.5), POINTS - 0.5),
    "product": lambda: ((kernels.RBF() + kernels.White(0.5) + 1) * kernels.Linear(0.3), POINTS),
    "mapped": lambda: (kernels.Mapped(kernels.Homogeneous(kernels.RBF()), POINTS - 0.3), POINTS),
    "invariant": lambda: (kernels.Invariant(kernels.RBF(), rotation=2, num_samples=2), X[:2]),
    "stacked": lambda: (stacked(), PATCHES[:, :3]),
    "sum": lambda: (
        3 * tick() + kernels.White(0.5) + 0.7,
        (kernels.InducingGrid(PATCHES, PLACES), POINTS, POINTS[:1]),
    ),
    "patch_sum": lambda: (kernels.PatchSum(kernels.RBF(), 2), kernels.InducingPatches(PATCHES)),
}


@pytest.mark.parametrize("name", [name if name == "product" else slow(name) for name in KERNELS])
def test_random_features_have_the_kernels_covariances(name):
    def both(kernel, z):
        count = 1_000_000 if name == "relu" else 100_000  # Squared ReLUs have heavy tails.
        own = random_features.at_inputs(kernel, KEY, X, count, has_white=True)
        new = random_features.at_inputs(kernel, KEY, TEST, count)
        inducing = random_features.at_inducing(kernel, KEY, z, count)
        pairs = (own, own), (own, new), (inducing, inducing), (inducing, new)
        exact = kernel.gram(X), kernel(X, TEST), kernel.kuu(z), kernel.kuf(z, TEST)
        return [a @ b.T / count for a, b in pairs], exact

    assert_close(*run(both, *KERNELS[name]()), 0.025)


def exact():
    return gp.ExactGP(kernels.Matern52(2.0) + kernels.White(0.2), NOISES, mean=[5.0, -3.0])


def collapsed():
    return gp.CollapsedGP(kernels.RBF(2.0, 2.0), X[:4], NOISES, mean=5.0, jitter=0.3)


def on_a_grid():
    grid = kernels.InducingGrid(PATCHES, PLACES[:2])
    return gp.CollapsedGP(tick(), grid, 0.05, mean=lambda x: x[:, 0, 0, 0], jitter=0.3)


@pytest.mark.parametrize("make", [exact, slow(collapsed), slow(on_a_grid)])
def test_samples_and_sampled_functions_have_the_joint_moments(make):
    count = 20_000

    def draws(model):
        posterior = model.condition(X, Y)
        if make is collapsed:
            posterior = posterior.replace(scale=jnp.asarray(2.0))
        # Few features, since their number does not bias the first two moments.
        functions = jax.vmap(lambda key: posterior.sample_function(key, 4))
        values = jax.vmap(lambda f: f(TEST))(functions(jax.random.split(KEY, count)))
        return posterior.predict_joint(TEST), posterior.sample_joint(KEY, TEST, count), values

    (mean, covariances), joint, values = jax.device_get(run(draws, make()))
    # White is noise at each input, which a function does not have.
    for samples, white in (joint, 0), (values, 0.2 * (make is exact)):
        assert samples.shape == (count, 3, 2)
        expected = np.kron(covariances[0] - white * np.eye(3), np.eye(2))
        found, size = np.cov(samples.reshape(count, -1).T), expected.max()
        np.testing.assert_allclose(samples.mean(0), mean, atol=0.03 * size**0.5)
        np.testing.assert_allclose(found, expected, atol=0.05 * size)


@pytest.mark.slow
def test_a_sampled_function_is_one_function_with_the_right_gradient(float64):
    key, model = jax.random.key(0), gp.ExactGP(tick(), mean=2.0)
    function = run(lambda m: m.condition(np.float64(X), Y).sample_function(key, 64), model)
    x, direction = np.float64(TEST), uniform(7, *TEST.shape)
    evaluate = jax.jit(lambda function, x: function(x))
    assert_close(evaluate(function, x[::-1])[-1:], evaluate(function, x[:1]))
    ahead, behind = (evaluate(function, x + step * direction).sum() for step in (1e-6, -1e-6))
    gradient = run(jax.grad(lambda x: function(x).sum()), x)
    assert_close(np.sum(gradient * direction), (ahead - behind) / 2e-6, 1e-6)


def test_repeated_inputs_get_equal_samples_and_an_unknown_kernel_is_named():
    model = gp.ExactGP(Polynomial(jnp.ones(())))
    posterior = run(lambda model: model.condition(X, Y), model)
    samples = run(lambda posterior: posterior.sample_joint(KEY, TEST[[0, 0]], 3), posterior)
    assert samples.std(0).min() > 0.01
    assert_close(samples[:, 0], samples[:, 1], 0.005)
    with pytest.raises(ValueError, match="given Polynomial; sample_joint"):
        run(lambda posterior: posterior.sample_function(KEY), posterior)
