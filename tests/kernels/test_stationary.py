import dataclasses
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from bda_jax import kernels
from tests.kernels.support import CORRELATIONS, Polynomial, assert_close, run, uniform

each_stationary = pytest.mark.parametrize("kind", CORRELATIONS)


@each_stationary
@pytest.mark.parametrize("lengthscale", [0.7, [0.5, 1.0, 2.0]])
def test_values_follow_the_formula(float64, kind, lengthscale):
    x, y = uniform(0, 4, 3), uniform(1, 5, 3)
    kernel = kind(variance=1.5, lengthscale=lengthscale)
    distances = np.linalg.norm((x[:, None] - y) / lengthscale, axis=2)
    expected = 1.5 * CORRELATIONS[kind](distances)
    actual = run(lambda k: (k(x, y), k.kuf(x, y), k.diag(x), k.evaluate(x[0], y[1])), kernel)
    assert_close(actual, (expected, expected, np.full(4, 1.5), expected[0, 1]))
    assert_close((kernel.variance, kernel.lengthscale), (1.5, np.array(lengthscale)))


@pytest.mark.parametrize(
    ("kind", "curvature"), [(kernels.RBF, 1), (kernels.Matern32, 3), (kernels.Matern52, 5 / 3)]
)
def test_derivatives_at_zero_distance_are_right_in_float32(kind, curvature):
    vector, image = kind(2.0, 0.5), kernels.PatchSum(kind(2.0, 0.5), (1, 3))
    point = jnp.array([0.3, -1.2, 0.8])
    z = kernels.InducingPatches(jnp.stack([point, point + 1]))

    def both_paths(a):
        on_image = image.kuf(z, a.reshape(1, 1, 3, 1))[0, 0]
        return jnp.stack([vector.evaluate(a, point), on_image])

    gradient, hessian = run(
        lambda a: (jax.jacrev(both_paths)(a), jax.hessian(both_paths)(a)), point
    )
    assert_close(gradient, np.zeros((2, 3)), 1e-5)
    # Matern 3/2's curvature has a cusp, so rounding in the patch path's distances shows as a root.
    assert_close(hessian[0], -8 * curvature * np.eye(3), 1e-6)
    assert_close(hessian[1], -8 * curvature * np.eye(3), 2e-3 if curvature == 3 else 1e-5)


def test_matern52_has_its_fourth_derivative_at_zero_distance(float64):
    def derivative(t):
        return kernels.Matern52().evaluate(t[None], jnp.zeros(1))

    for _ in range(4):
        derivative = jax.grad(derivative)
    assert_close(run(derivative, 0.0), 25.0)


@each_stationary
def test_identical_inputs_give_the_variance_and_finite_gradients(kind):
    x = np.float32(uniform(0, 3, 25) * 255)[[0, 0, 1, 2]]

    def total(kernel, x):
        return kernel(x, x).sum(), kernel(x, x)

    gradients, matrix = run(jax.grad(total, (0, 1), has_aux=True), kind(), x)
    np.testing.assert_array_equal(matrix[:2, :2], np.ones((2, 2)))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


@each_stationary
def test_float32_is_accurate_far_from_the_origin(kind):
    x = np.float32(1000 + uniform(0, 5, 4))
    expected = CORRELATIONS[kind](np.linalg.norm(np.float64(x)[:, None] - x, axis=2))
    images, z = x.reshape(5, 2, 2, 1), kernels.InducingPatches(x)
    actual = run(lambda k: (k(x, x), kernels.PatchSum(k, 2).kuf(z, images)), kind())
    assert_close(actual, (expected, expected), 2e-6)


@pytest.mark.parametrize("parent", [kernels.Stationary, kernels.RBF])
def test_a_users_correlation_holds_in_a_patch_kernel(parent):
    class Exponential(parent):
        def correlation(self, squared_distance):
            return jnp.exp(-jnp.sqrt(squared_distance))

    x = np.float32(uniform(0, 3, 6, 6, 1))
    mine, shipped = (kernels.PatchSum(kind(), 3) for kind in (Exponential, kernels.Matern12))
    assert_close(*run(lambda *both: [(k.diag(x), k(x, x)) for k in both], mine, shipped), 1e-3)


def test_images_are_flattened_and_integers_do_not_wrap():
    images = np.uint8(uniform(0, 3, 2, 2, 1) * 255)
    flat, kernel = np.float32(images).reshape(3, 4), kernels.RBF(lengthscale=100.0)
    np.testing.assert_array_equal(kernel(images, images), kernel(flat, flat))


def test_sums_products_and_multiples(float64):
    x, y, z = uniform(0, 4, 3), uniform(1, 2, 3), uniform(2, 3, 3)

    def both_sides(a, b, c):
        mixed = np.float64(0.5) * (a + b) * c + a * 2
        three = a + b + c
        actual = mixed(x, y), mixed.diag(x), three.kuf((y, z, y), x), (a * c).kuu(z)
        return actual, (
            0.5 * (a(x, y) + b(x, y)) * c(x, y) + 2 * a(x, y),
            jnp.diagonal(mixed(x, x)),
            jnp.concatenate([a(y, x), b(z, x), c(y, x)]),
            a(z, z) * c(z, z),
        )

    assert_close(*run(both_sides, kernels.RBF(), kernels.Matern12(2.0), Polynomial(jnp.ones(()))))


def test_a_users_stationary_kernel_keeps_the_constructor():
    class Cauchy(kernels.Stationary):
        def correlation(self, squared_distance):
            return 1 / (1 + squared_distance)

    value = run(lambda k: k(jnp.zeros((1, 1)), jnp.ones((1, 1))), Cauchy(3.0, lengthscale=0.5))
    assert_close(value, np.array([[0.6]]), 1e-6)


@pytest.mark.parametrize("direction", [-1.0, 1.0])
def test_any_update_leaves_values_positive_and_finite(direction):
    kernel = 2.0 * kernels.Matern32(lengthscale=[1.0, 2.0])
    kernel = optax.apply_updates(kernel, jax.tree.map(lambda _: direction * 1e4, kernel))
    for value in (kernel.scale, kernel.kernel.variance, kernel.kernel.lengthscale):
        assert np.all(value > 0) and np.isfinite(value).all()
    assert np.isfinite(run(lambda k, x: k(x, x), kernel, uniform(0, 3, 2))).all()


def test_kernels_are_immutable_pytrees_of_strong_floats():
    kernel = kernels.TICK(kernels.RBF(2), kernels.Matern32(), 2, weights=[[1, 2]])
    leaves = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(kernel)}
    assert list(leaves) == [
        ".base.log_variance",
        ".base.log_lengthscale",
        ".location.log_variance",
        ".location.log_lengthscale",
        ".weights",
    ]
    assert all(leaf.dtype == jnp.float32 and not leaf.weak_type for leaf in leaves.values())
    assert_close(pickle.loads(pickle.dumps(jax.jit(lambda k: k)(kernel))), kernel, 0)
    for name in ("weights", "new_attribute"):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(kernel, name, None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.RBF(variance=0.0), "positive variance, given 0.0"),
        (lambda: kernels.RBF(lengthscale=[1.0, np.nan]), "positive lengthscale"),
        (lambda: kernels.RBF(variance=[1.0, 2.0]), r"a scalar, given shape \(2,\)"),
        (lambda: -1 * kernels.RBF(), "positive scale, given -1"),
        (lambda: kernels.RBF()(np.ones(3), np.ones(3)), r"\[N, D\].*given shape \(3,\)"),
        (lambda: kernels.RBF()(np.ones((2, 3)), np.ones((2, 4))), r"3 dimensions.*\(2, 4\)"),
        (lambda: kernels.RBF(1, [1, 2]).diag(np.ones((2, 3))), r"or 3 for.*given shape \(2,\)"),
        (lambda: kernels.RBF().kuu(kernels.InducingPatches(np.ones((2, 3)))), "array of points"),
        (lambda: (kernels.RBF() + kernels.RBF()).kuu(np.ones((2, 3))), "tuple of 2.*ndarray"),
        (lambda: kernels.RBF().replace(variance=2.0), "log_variance.*given {'variance'}"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_importing_kernels_loads_nothing_heavy():
    heavy = ("orbax", "tensorflow", "matplotlib", "launch", "bda_jax.gp")
    code = f"import sys, bda_jax.kernels; print([m for m in sys.modules if m.startswith({heavy})])"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2])
    assert output.strip() == b"[]"
