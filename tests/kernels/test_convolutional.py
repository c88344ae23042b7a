import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from bda_jax import kernels
from tests.kernels.support import (
    CORRELATIONS,
    QUICK_COMPILE,
    Polynomial,
    assert_close,
    build_gpflow_case,
    each_gpflow_case,
    equations,
    jaxprs_in,
    loop_patches,
    run,
    uniform,
)
from tests.marks import slow


def everything(kernel, z, x, y):
    return {
        "k": kernel(x, y),
        "diag": kernel.diag(x),
        "kuu": kernel.kuu(z),
        "kuf": kernel.kuf(z, x),
    }


def small_tick(base=None, **options):
    """A kernel for images [N, 4, 5, 1], with inducing locations exactly on patch positions."""
    weights = uniform(5, 3, 3) - 0.2
    kernel = kernels.TICK(
        base or kernels.RBF(1.3, 0.8),
        kernels.Matern32(0.9, 2.0),
        (2, 3),
        weights=weights,
        **options,
    )
    return kernel, kernels.InducingPatches(uniform(6, 3, 6), [[0, 0], [1, 2], [2, 1]])


@each_gpflow_case
def test_values_and_gradients_match_gpflow(float64, case):
    def sum_of_squares(given):
        values = everything(*build_gpflow_case(case, given), given["x"], given["y"])
        return sum(jnp.sum(value**2) for value in values.values()), values

    given = {name: np.array(case["given"][name]) for name in case["gradients"]}
    gradients, values = run(jax.grad(sum_of_squares, has_aux=True), given)
    for expected, actual in ((case["gradients"], gradients), (case["expected"], values)):
        for name, value in actual.items():
            np.testing.assert_allclose(value, expected[name], rtol=0, atol=1e-6, err_msg=name)


def test_the_first_patch_of_a_counting_image():
    patches = kernels.PatchGeometry((2, 2)).extract(np.arange(16).reshape(1, 4, 4, 1))
    assert patches.shape == (1, 9, 4)
    assert patches[0, :2].tolist() == [[0, 1, 4, 5], [1, 2, 5, 6]]


def test_same_padding_is_a_convolutions():
    image, filters = np.float32(uniform(0, 1, 6, 7, 2)), np.float32(uniform(1, 2, 3, 2, 1))
    geometry = kernels.PatchGeometry((2, 3), strides=(2, 1), padding="SAME", dilation=(1, 2))
    expected = jax.lax.conv_general_dilated(
        image, filters, (2, 1), "SAME", None, (1, 2), ("NHWC", "HWIO", "NHWC")
    )
    assert geometry.grid_shape((6, 7)) == expected.shape[1:3]
    assert_close(run(geometry.extract, image)[0] @ filters.ravel(), expected.ravel(), 1e-6)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        (kernels.RBF, {"patch_shape": (2, 3)}),
        (kernels.Matern12, {"patch_shape": (3, 2), "strides": (2, 3), "padding": ((1, 0), (2, 1))}),
        (kernels.Matern52, {"patch_shape": (2, 2), "strides": (1, 2), "dilation": (3, 2)}),
    ],
)
def test_colour_images_agree_with_explicit_loops(float64, kind, layout):
    x, y = uniform(0, 3, 5, 6, 3), uniform(1, 2, 5, 6, 3)
    grid = kernels.PatchGeometry(**layout).grid_shape((5, 6))
    size = 3 * np.prod(layout["patch_shape"])
    weights, lengthscale = uniform(2, *grid) - 0.3, 1 + uniform(3, size)
    points = list(zip(uniform(4, 4, size), 4 * uniform(5, 4, 2), strict=True))

    def covariance(a, b):
        patch = 1.7 * CORRELATIONS[kind](np.linalg.norm((a[0] - b[0]) / lengthscale))
        return patch * CORRELATIONS[kernels.Matern32](np.linalg.norm(a[1] - b[1]) / 2.5)

    xs, ys = ([loop_patches(image, **layout) for image in images] for images in (x, y))
    response = {
        "k": np.array([[[[covariance(a, b) for b in v] for v in ys] for a in u] for u in xs]),
        "diag": np.array([[covariance(a, a) for a in u] for u in xs]),
        "kuu": np.array([[covariance(a, b) for b in points] for a in points]),
        "kuf": np.array([[[covariance(a, b) for b in u] for u in xs] for a in points]),
    }
    w = weights.ravel() / weights.size
    summed = {
        "k": np.einsum("npmq,p,q->nm", response["k"], w, w),
        "diag": np.array([w @ [[covariance(a, b) for b in u] for a in u] @ w for u in xs]),
        "kuu": response["kuu"],
        "kuf": response["kuf"] @ w,
    }
    base, location = kind(1.7, lengthscale), kernels.Matern32(lengthscale=2.5)
    z = kernels.InducingPatches(*map(np.array, zip(*points, strict=True)))
    tick = kernels.TICK(base, location, weights=weights, **layout)
    assert_close(run(everything, tick, z, x, y), summed)
    layer = kernels.PatchResponse(base, location=location, **layout)
    assert_close(run(everything, layer, z, x, y), response)


def test_covariances_are_symmetric_and_positive_semidefinite(float64):
    @jax.jit
    def matrices(kernel, z, x):
        kuf = kernel.kuf(z, x)
        return jnp.block([[kernel.kuu(z), kuf], [kuf.T, kernel(x, x)]]), kernel.diag(x)

    for seed in range(20):
        random = np.random.default_rng(seed)
        kernel, z = jax.tree.map(
            lambda leaf, random=random: leaf + random.normal(size=leaf.shape), small_tick()
        )
        joint, diagonal = matrices(kernel, z, uniform(seed, 6, 4, 5, 1).round(seed % 3))
        assert_close(joint, joint.T)
        assert_close(diagonal, np.diagonal(joint)[3:])
        assert np.linalg.eigvalsh(joint).min() > -1e-12


def test_the_diagonal_is_right_when_it_is_summed_in_strips(float64):
    x, weights = uniform(0, 2, 20, 23, 1), uniform(1, 19, 22) - 0.3
    kernel = kernels.TICK(kernels.RBF(), kernels.Matern52(1, 4), 2, weights=weights)
    assert_close(*run(lambda k: (k.diag(x), jnp.diagonal(k(x, x))), kernel))


def test_an_endless_location_lengthscale_and_unit_weights_give_the_simpler_kernels(float64):
    (tick, z), x = small_tick(), uniform(0, 3, 4, 5, 1)
    endless = tick.replace(location=kernels.Matern32(lengthscale=np.inf))
    weighted = kernels.WeightedPatchSum(tick.base, (2, 3), weights=tick.weights)
    pairs = [endless, weighted.replace(weights=jnp.ones((3, 3)))]
    simpler = [weighted, kernels.PatchSum(tick.base, (2, 3))]
    assert_close(*run(lambda: [[everything(k, z, x, x) for k in ks] for ks in (pairs, simpler)]))


def test_the_tile_size_changes_no_result(float64):
    def value_and_gradient(tile_size):
        def total(kernel, z, x):
            return sum(
                jnp.sum(jnp.sin(value)) for value in everything(kernel, z, x, x[:2]).values()
            )

        arguments = *small_tick(tile_size=tile_size), uniform(0, 7, 4, 5, 1)
        return run(jax.value_and_grad(total, (0, 1, 2)), *arguments)

    # 7 images do not fill whole tiles of 3 or of 4.
    assert_close(value_and_gradient(170), value_and_gradient(None))


@pytest.mark.parametrize("base", ["rbf", slow("own"), slow("active"), slow("periodic")])
def test_first_and_second_derivatives_match_finite_differences(float64, base):
    own = 0.5 * Polynomial(jnp.asarray(0.7)) * kernels.Matern52() + kernels.Matern32(1, np.ones(6))
    active = kernels.RBF(active_dims=[4, 1])
    bases = {"own": own, "active": active, "periodic": kernels.Periodic(active, 1.7) + 0.5}
    x = uniform(0, 2, 4, 5, 1)
    x[0, :3] = 0
    point, unravel = ravel_pytree((*small_tick(bases.get(base)), x))
    direction = uniform(1, len(point)) - 0.5

    def total(point):
        kernel, z, x = unravel(point)
        return jnp.sum(kernel.diag(x) ** 2) + jnp.sum(kernel.kuf(z, x) ** 2) + kernel(x, x)[0, 1]

    def derivatives(point):
        (value, gradient), (slope, curvature) = jax.jvp(
            jax.value_and_grad(total), (point,), (direction,)
        )
        return value, gradient, slope, curvature

    step = 1e-7
    points = point + step * np.array([[-1], [0], [1]]) * direction
    values, gradients, slopes, curvatures = run(jax.vmap(derivatives), points)
    assert_close(slopes[1], (values[2] - values[0]) / (2 * step), 1e-7)
    assert_close(slopes[1], gradients[1] @ direction)
    assert_close(curvatures[1], (gradients[2] - gradients[0]) / (2 * step), 1e-6)


def test_reverse_over_reverse_equals_forward_over_reverse(float64):
    (kernel, _), x = small_tick(), uniform(0, 2, 4, 5, 1)
    point, unravel = ravel_pytree(kernel)
    gradient = jax.grad(lambda point: jnp.sum(unravel(point).diag(x) ** 2))
    assert_close(*run(lambda p: (jax.jacrev(gradient)(p), jax.jacfwd(gradient)(p)), point))


@pytest.mark.parametrize("kind", [kernels.Matern12, slow(kernels.Matern32)])
def test_coincident_patches_and_locations_have_finite_gradients(kind):
    x = np.zeros((2, 4, 5, 1), np.float32)
    x[0, 1, 2] = 1
    geometry = kernels.PatchGeometry((2, 3))
    z = kernels.InducingPatches(geometry.extract(x)[0], geometry.locations((4, 5)))

    def total(kernel, z, x):
        return sum(value.sum() for value in everything(kernel, z, x, x).values())

    gradients = run(jax.grad(total, (0, 1, 2)), kernels.TICK(kind(), kind(), (2, 3)), z, x)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert np.abs(gradients[2]).max() > 0.01


def test_a_sum_takes_one_inducing_set_per_term(float64):
    (tick, z), rbf = small_tick(), kernels.RBF(0.5, 2.0)
    x, points = uniform(0, 3, 4, 5, 1), uniform(1, 2, 20)

    def both_sides():
        a, b = everything(tick, z, x, x), everything(rbf, points, x, x)
        expected = {
            "k": 2 * a["k"] + b["k"],
            "diag": 2 * a["diag"] + b["diag"],
            "kuu": jax.scipy.linalg.block_diag(2 * a["kuu"], b["kuu"]),
            "kuf": jnp.concatenate([2 * a["kuf"], b["kuf"]]),
        }
        actual = everything(2 * tick + rbf, (z, points), x, x), (tick * rbf)(x, x)
        return actual, (expected, a["k"] * b["k"])

    assert_close(*run(both_sides))


@pytest.mark.parametrize("tile_size", [1, 400], ids=["7 tiles", "4 tiles, padded"])
def test_the_gram_matrix_and_its_gradient_equal_a_dense_sum(float64, tile_size):
    def dense(kernel, x):
        between = kernels.PatchResponse(kernel.base, (2, 3), location=kernel.location)(x, x)
        return jnp.einsum("npmq,p,q->nm", between, *[kernel.weights.ravel() / 9] * 2)

    def gradient_and_matrix(function):
        def total(kernel, x):
            matrix = function(kernel, x)
            return jnp.sum(matrix * uniform(1, 7, 7)), matrix

        arguments = small_tick(tile_size=tile_size)[0], uniform(0, 7, 4, 5, 1)
        return run(jax.grad(total, (0, 1), has_aux=True), *arguments)

    gradient, matrix = gradient_and_matrix(lambda kernel, x: kernel.gram(x))
    np.testing.assert_array_equal(matrix, matrix.T)
    assert_close((gradient, matrix), gradient_and_matrix(dense))


def test_a_combinations_gram_matrix_takes_about_half_the_products():
    def products(jaxpr):
        return sum(
            (e.primitive.name == "dot_general")
            + e.params.get("length", 1) * sum(map(products, jaxprs_in(e)))
            for e in jaxpr.eqns
        )

    (tick, _), x = small_tick(tile_size=1), uniform(0, 21, 4, 5, 1)
    kernel = (2 * tick + kernels.RBF()) * tick
    assert_close(*run(lambda k: (k.gram(x), k(x, x)), kernel), 1e-6)
    half, whole = (
        products(jax.make_jaxpr(jax.grad(total))(kernel))
        for total in (lambda k: k.gram(x).sum(), lambda k: k(x, x).sum())
    )
    assert 0.5 * whole < half < 0.55 * whole


def test_an_empty_batch_gives_empty_results():
    x = np.ones((2, 4, 5, 1))
    values = run(everything, *small_tick(), x[:0], x)
    assert [values[name].shape for name in ("k", "diag", "kuf")] == [(0, 2), (0,), (3, 0)]
    assert run(small_tick()[0].gram, x[:0]).shape == (0, 0)


@pytest.mark.parametrize(
    ("method", "count", "megabytes"),
    [slow("k", 100, 100), ("gram", 100, 100), ("diag", 1000, 50), ("kuf", 1000, 50)],
)
def test_the_gradients_memory_is_bounded_by_a_tile(method, count, megabytes):
    kernel = kernels.TICK(kernels.RBF(), kernels.Matern32(), 5, weights=np.ones((24, 24)))
    z = kernels.InducingPatches(np.ones((1000, 25)), np.ones((1000, 2)))
    x = jax.ShapeDtypeStruct((count, 28, 28, 1), jnp.float32)

    def total(k, z, x):
        return jnp.sum((k.gram(x) if method == "gram" else everything(k, z, x, x)[method]) ** 2)

    gradient = jax.grad(total, (0, 1, 2))
    memory = jax.jit(gradient).lower(kernel, z, x).compile(QUICK_COMPILE).memory_analysis()
    assert memory.temp_size_in_bytes < megabytes * 1e6


def test_every_product_asks_for_full_precision_and_accelerators_get_large_tiles():
    def total(kernel, z, x):
        return sum(value.sum() for value in everything(kernel, z, x, x[:2]).values())

    traced = jax.jit(jax.grad(total, (0, 1, 2))).trace(*small_tick(), uniform(0, 7, 4, 5, 1))
    products = [e for e in equations(traced.jaxpr) if e.primitive.name == "dot_general"]
    assert {e.params["precision"] for e in products} == {(jax.lax.Precision.HIGHEST,) * 2}
    for platform in ("cpu", "cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("tensor<7x9x9xf32>" in text) == (platform != "cpu")


IMAGES = np.ones((2, 4, 5, 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k, z: k.diag(IMAGES[..., 0]), r"\[N, H, W, C\], given shape \(2, 4, 5\)"),
        (lambda k, z: k.diag(np.ones((2, 5, 5, 1))), r"weights of shape \(4, 3\).*given \(3, 3\)"),
        (lambda k, z: k.diag(np.ones((2, 1, 5, 1))), r"at least \(2, 3\).*given \(1, 5\)"),
        (lambda k, z: k(IMAGES, np.ones((2, 4, 5, 3))), r"1 channels.*\(2, 4, 5, 3\)"),
        (lambda k, z: k.kuf(z, np.ones((2, 4, 5, 3))), r"\(3, 18\).*given \(3, 6\)"),
        (lambda k, z: k.kuu(z.patches), "expected InducingPatches, given"),
        (lambda k, z: k.kuu(z.replace(locations=None)), r"locations of shape \(3, 2\)"),
        (lambda k, z: (k * kernels.RBF()).kuu(z), "product of image kernels"),
        (lambda k, z: (k * k).kuf(z, IMAGES), "product of image kernels"),
        (lambda k, z: (k + k).kuu((z,)), "tuple of 2 inducing sets.*given 1"),
        (lambda k, z: (k + kernels.PatchResponse(k.base, 2)).diag(IMAGES), r"\(2,\), \(2, 12\)"),
        (lambda k, z: kernels.PatchSum(k, 2), "kernel on vectors.*given TICK"),
        (lambda k, z: kernels.PatchSum(k.base, (2, 0)), r"patch_shape.*given \(2, 0\)"),
        (lambda k, z: kernels.PatchSum(k.base, 2, padding="full"), "padding.*given 'full'"),
        (lambda k, z: kernels.InducingPatches(z.patches, z.patches), r"\(3, 2\), given \(3, 6\)"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call(*small_tick())
