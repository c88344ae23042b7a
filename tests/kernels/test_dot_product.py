import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bda_jax import kernels
from tests.kernels.support import assert_close, run, uniform


def test_linear_and_polynomial_values_follow_the_formula(float64):
    x, y = uniform(0, 4, 3) - 0.5, uniform(1, 5, 3) - 0.5
    for kernel, formula in [
        (kernels.Linear(2.0), lambda p: 2 * p),
        (kernels.Polynomial(3, 2.0, 0.5), lambda p: (2 * p + 0.5) ** 3),
        (kernels.Polynomial(2, offset=0), lambda p: p**2),
    ]:
        expected = formula(x @ y.T), formula(np.sum(x * x, axis=1))
        assert_close(run(lambda k: (k(x, y), k.diag(x)), kernel), expected)


@pytest.mark.parametrize("order", [0, 1, 2])
def test_the_arc_cosine_kernel_is_a_wide_layers_covariance(float64, order):
    x = np.array([[0.8], [-0.5], [0.0], [-3.0]])
    # Over a weight and a bias: the angle by quadrature, and the radius's moment in closed form.
    angles = np.linspace(0, 2 * np.pi, 200_000, endpoint=False)
    inputs = 0.5**0.5 * x * np.cos(angles) + 0.3**0.5 * np.sin(angles)
    units = (inputs > 0) * inputs**order
    expected = 1.5 * 2 * [1, 2, 8][order] * units @ units.T / len(angles)
    actual = run(lambda k: (k(x, x), k.diag(x)), kernels.ArcCosine(order, 1.5, 0.5, 0.3))
    assert_close(actual, (expected, np.diagonal(expected)), 2e-5 if order == 0 else 1e-8)


@pytest.mark.parametrize("order", [0, 1, 2])
def test_arc_cosine_gradients_are_right_at_equal_inputs_and_finite_at_zero(float64, order):
    def total(x):
        return jnp.sum(jnp.sin(kernels.ArcCosine(order, bias_variance=0)(x, x)))

    x, direction = uniform(0, 3, 4) - 0.5, uniform(1, 3, 4)
    points = x + 1e-6 * np.array([-1, 0, 1])[:, None, None] * direction
    values, gradients = run(jax.vmap(jax.value_and_grad(total)), points)
    assert_close(np.sum(gradients[1] * direction), (values[2] - values[0]) / 2e-6, 1e-7)
    assert np.isfinite(run(jax.grad(total), np.float32(x * [[0], [1], [1]]))).all()


@pytest.mark.parametrize("trainable", [False, True])
def test_a_mapped_patch_kernel_is_the_kernel_of_the_mapped_patches(float64, trainable):
    x, points = uniform(0, 3, 2, 3, 4), uniform(1, 2, 4)

    def mapped(matrix):
        kernel = kernels.PatchSum(kernels.Mapped(kernels.RBF(), matrix, trainable=trainable), 1)
        z = kernels.InducingPatches(points)
        return kernel(x, x), kernel.diag(x), kernel.kuu(z), kernel.kuf(z, x)

    def by_hand(matrix):
        kernel, maps = kernels.PatchSum(kernels.RBF(), 1), x @ matrix.T
        z = kernels.InducingPatches(points @ matrix.T)
        return kernel(maps, maps), kernel.diag(maps), kernel.kuu(z), kernel.kuf(z, maps)

    def gradient_and_values(function):
        def total(matrix):
            values = function(matrix)
            return sum(value.sum() for value in values), values

        return run(jax.grad(total, has_aux=True), uniform(2, 2, 4))

    gradient, values = gradient_and_values(by_hand)
    assert_close(gradient_and_values(mapped), (trainable * gradient, values))


def test_whitening_is_the_inverse_root_of_the_regularised_covariance(float64):
    points = 5 + uniform(0, 50, 3) @ uniform(1, 3, 3)
    covariance = np.cov(points.T, bias=True)
    matrix = np.array(run(kernels.whitening, points))
    assert_close(matrix, matrix.T)
    regularised = covariance + 0.01 * np.trace(covariance) / 3 * np.eye(3)
    assert_close(matrix @ regularised @ matrix, np.eye(3))
    assert_close(run(kernels.whitening, np.full((7, 3), 0.1)), np.eye(3))
    assert np.isfinite(run(lambda p: kernels.whitening(p, 0.0), points[:2])).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.Polynomial(0), "degree.*at least 1, given 0"),
        (lambda: kernels.Polynomial(offset=-1.0), "positive offset"),
        (lambda: kernels.ArcCosine(3), "order 0, 1 or 2, given 3"),
        (lambda: kernels.Mapped(kernels.RBF(), np.ones(3)), r"\[E, D\], given shape \(3,\)"),
        (lambda: kernels.Mapped(kernels.RBF(), np.eye(3)).diag(np.eye(2)), "3 dimensions.*given 2"),
        (lambda: kernels.Mapped(kernels.PatchSum(kernels.RBF(), 1), np.eye(3)), "on vectors"),
        (lambda: kernels.whitening(np.ones((1, 3))), "at least 2 points, given 1"),
        (lambda: kernels.whitening(np.eye(3), -1.0), "ridge of zero or more"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_homogeneous_kernel_scales_with_its_inputs_and_is_finite_at_zero(float64):
    x, y = uniform(0, 4, 3) - 0.5, uniform(1, 5, 3) - 0.5
    of_x, of_y = np.linalg.norm(x, axis=1), np.linalg.norm(y, axis=1)
    expected = np.outer(of_x, of_y) * np.exp(x @ y.T / np.outer(of_x, of_y) - 1)
    kernel = kernels.Homogeneous(kernels.RBF())
    summed = kernels.PatchSum(kernel, 1)
    actual = (
        kernel(3 * x, y),
        kernel.diag(x),
        summed.kuf(kernels.InducingPatches(x), y[:, None, None]),
    )
    assert_close(actual, (3 * expected, of_x**2, expected), 1e-6)
    assert np.isfinite(run(jax.grad(lambda x: kernel(x, x).sum()), x * [[0], [1], [1], [1]])).all()
