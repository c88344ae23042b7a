"""What users of GPflow and scikit-learn expect, held to scikit-learn's values."""

import copy

import jax
import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

from bda_jax import gp, kernels
from tests.kernels.support import CORRELATIONS, assert_close, run, uniform

X, Y = 4 * uniform(0, 6, 3) - 2, 4 * uniform(1, 4, 3) - 2
# Ours, and scikit-learn's with the columns that it is given.
CASES = {
    "constant": (lambda: kernels.Constant(0.3), sk.ConstantKernel(0.3), [0]),
    "white": (lambda: kernels.White(0.3), sk.WhiteKernel(0.3), [0]),
    "periodic": (
        lambda: kernels.Periodic(kernels.RBF(1.5, 0.4, active_dims=1), 0.9),
        1.5 * sk.ExpSineSquared(0.8, 0.9),
        [1],
    ),
    "active": (
        lambda: kernels.Matern32(1.0, [0.5, 2.0], active_dims=[-1, 0]) + 0.7,
        sk.Matern([0.5, 2.0], nu=1.5) + 0.7,
        [2, 0],
    ),
    "polynomial": (
        lambda: np.float64(2) + kernels.Polynomial(2, offset=0.25, active_dims=slice(1, 3)),
        2 + sk.DotProduct(0.5) ** 2,
        [1, 2],
    ),
    "noise inside": (
        lambda: kernels.Mapped(2 * (kernels.White() * kernels.Linear()), np.eye(3)[:2]),
        2 * sk.WhiteKernel() * sk.DotProduct(0),
        [0, 1],
    ),
}
each_case = pytest.mark.parametrize("case", CASES)


@each_case
def test_values_are_scikit_learns(float64, case):
    make, theirs, columns = CASES[case]
    x, y = X[:, columns], Y[:, columns]
    actual = run(lambda k: (k(X, Y), k(X, X), k.gram(X), k.diag(X)), make())
    assert_close(actual, (theirs(x, y), theirs(x, x), theirs(x), theirs.diag(x)))


@each_case
def test_joint_covariances_are_positive_semidefinite_after_any_update(float64, case):
    kernel, random = CASES[case][0](), np.random.default_rng(0)
    z = (Y, Y) if hasattr(kernel, "terms") else Y
    parts = jax.jit(lambda k: (k.kuu(z), k.kuf(z, X), k.gram(X)))
    for _ in range(10):
        kuu, kuf, gram = parts(jax.tree.map(lambda x: x + random.normal(size=x.shape), kernel))
        joint = np.block([[kuu, kuf], [kuf.T, gram]])
        assert_close(joint, joint.T)
        assert np.linalg.eigvalsh(joint).min() > -1e-10


def test_noise_reaches_the_inducing_variables():
    kernel = kernels.White(0.5) * kernels.RBF()
    both = run(lambda k: [k.kuu(Y), kernels.Mapped(k, np.eye(3)).kuu(Y)], kernel)
    assert_close(both, [0.5 * np.eye(4)] * 2, 1e-6)


def test_an_exact_gp_on_a_sum_is_scikit_learns(float64):
    x, new, y = X[:, :1], Y[:, :1], np.sin(X[:, 0])
    ours = sum([kernels.Periodic(kernels.RBF(), 3.0), kernels.White(0.2), 0.5])
    theirs = sk.ExpSineSquared(2.0, 3.0) + sk.WhiteKernel(0.2) + 0.5
    fitted = GaussianProcessRegressor(theirs, alpha=0.1, optimizer=None).fit(x, y)
    mean, variance = run(lambda k: gp.ExactGP(k, 0.1).condition(x, y).predict(new), ours)
    assert_close((mean[:, 0], variance[:, 0] ** 0.5), fitted.predict(new, return_std=True), 1e-5)


@pytest.mark.parametrize("kind", CORRELATIONS)
def test_each_dimension_has_its_period_and_lengthscale(float64, kind):
    period, lengthscale = np.array([0.7, 1.0, 3.0]), np.array([0.5, 1.0, 2.0])
    r = np.linalg.norm(np.sin(np.pi * (X[:, None] - Y) / period) / lengthscale, axis=2)
    kernel = kernels.Periodic(kind(1.5, lengthscale), period)
    assert_close(run(lambda k: k(X, Y), kernel), 1.5 * CORRELATIONS[kind](r))


@pytest.mark.parametrize("kind", [kernels.RBF, kernels.Linear])
def test_active_dimensions_hold_in_a_patch_kernel(float64, kind):
    def values(kernel, x):
        """Each of these has a fast path of its own."""
        gradient = jax.grad(lambda k: k.diag(x).sum())(kernel)
        return kernel(x, x), kernel.kuf(kernels.InducingPatches(x[0, 0]), x), gradient

    x = uniform(0, 2, 2, 3, 4)
    some, whole = (kernels.PatchSum(kind(active_dims=dims), 1) for dims in ([3, 1], None))
    assert_close(*run(lambda a, b: (values(a, x), values(b, x[..., [3, 1]])), some, whole), 1e-7)


def test_sums_are_flat_and_zero_adds_nothing():
    a, b = kernels.RBF(), kernels.Linear()
    assert sum([a]) is a and a + 0.0 is a
    assert sum([a, b + a]).terms == (a, b, a)
    assert [type(term) for term in (1 + a).terms] == [kernels.Constant, kernels.RBF]
    assert_close(run(jax.grad(lambda offset: (a + offset).diag(X).sum()), 2.0), 6.0, 1e-6)
    with pytest.raises(TypeError, match="unsupported operand"):
        a + None


@pytest.mark.parametrize("kind", [kernels.RBF, kernels.Polynomial])
def test_a_kernel_stored_without_active_dims_sees_them_all(kind):
    kernel = kind()
    stored = copy.copy(kernel)
    del vars(stored)["active_dims"]
    assert jax.tree.structure(stored) == jax.tree.structure(kernel)
    assert_close(stored.diag(X), kernel.diag(X), 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.RBF(active_dims=[3]).diag(X), r"among 3 dimensions, given \(3,\)"),
        (lambda: kernels.RBF(1, [1, 2, 3], active_dims=[0, 1]).diag(X), "one lengthscale, or 2"),
        (lambda: kernels.Linear(active_dims=[]), "to be integers"),
        (lambda: kernels.Linear(active_dims=[True, False]), "to be integers"),
        (lambda: kernels.Linear(active_dims=slice(1, None)), "a slice with an end"),
        (lambda: kernels.Linear(active_dims=slice(-2, 3)), "no negative bound"),
        (lambda: kernels.Periodic(kernels.Linear()), "Stationary base"),
        (lambda: kernels.Periodic(kernels.RBF(), [1, 2])(X, X), "one period, or 3"),
        (lambda: kernels.RBF() + -1.0, "positive variance"),
        (lambda: kernels.PatchSum(kernels.RBF() + kernels.White(), 1), "White to be added"),
        (lambda: kernels.TICK(kernels.RBF(), kernels.White(), 1), "White to be added"),
        (lambda: kernels.Invariant(kernels.Mapped(kernels.White(), X)), "White to be added"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()
