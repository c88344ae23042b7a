"""In float32, a small lengthscale magnifies the rounding in expanded squared distances."""

import jax
import numpy as np
import pytest

from bda_jax import kernels
from tests.kernels.support import assert_close, run, uniform
from tests.marks import slow

# Sparse images, so that many patches are equal and the others far apart.
IMAGES = np.float32(np.ceil(8 * uniform(0, 2, 7, 7, 1)) / 8.5 * (uniform(1, 2, 7, 7, 1) < 0.12))

# An optimising compiler fuses the patches' scaling into their subtraction, with other rounding.
OPTIMISED = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}


@pytest.mark.parametrize(
    ("base", "options"),
    [
        (lambda length: kernels.RBF(2.0, length), {}),
        slow(lambda length: kernels.Matern32(2.0, length * np.ones(9, "f")), OPTIMISED),
        slow(
            lambda length: kernels.Mapped(kernels.RBF(2.0, length), np.eye(9, dtype="f") + 0.3), {}
        ),
    ],
    ids=["rbf", "matern-ard", "mapped"],
)
def test_only_equal_patches_covary_and_only_the_variance_has_a_gradient(base, options):
    patches = np.array(run(kernels.PatchGeometry(3).extract, IMAGES))
    equal = 2.0 * np.all(patches[:, :, None, None] == patches, axis=-1)
    expected = {
        "k": equal.mean((1, 3)),
        "gram": equal.mean((1, 3)),
        "diag": np.diagonal(equal.mean((1, 3))),
        "kuu": equal[0, :, 0],
        "kuf": equal[0].mean(2),
        "per_patch": equal[0],
    }

    def total(base, z, x):
        kernel = kernels.PatchSum(base, 3)
        values = {"k": kernel(x, x), "gram": kernel.gram(x), "diag": kernel.diag(x)}
        values |= {"kuu": kernel.kuu(z), "kuf": kernel.kuf(z, x)}
        values["per_patch"] = kernels.PatchResponse(base, 3).kuf(z, x)
        return sum(value.mean() for value in values.values()), values

    differentiate = jax.jit(jax.grad(total, (0, 1, 2), has_aux=True), compiler_options=options)
    for length in (1e-3, 1e-6, 1e-30):
        gradients, values = differentiate(base(length), kernels.InducingPatches(patches[0]), IMAGES)
        assert_close(values, expected, 1e-6)
        to_variance, *others = jax.tree.leaves(gradients)
        assert_close(to_variance, sum(value.mean() for value in expected.values()), 1e-5)
        assert_close(others, [np.zeros(leaf.shape) for leaf in others], 1e-6)


@pytest.mark.parametrize("kind", [kernels.RBF, kernels.Matern52])
@pytest.mark.parametrize("size", [25, 250])
def test_at_every_lengthscale_entries_are_bounded_and_right_at_zero_distance(kind, size):
    # Equal coordinates round worst.
    points = np.float32(np.repeat(uniform(0, 200, 1), size, axis=1))
    z, images = kernels.InducingPatches(points), points[:, None, None]
    matrices = run(
        jax.vmap(lambda length: kernels.PatchResponse(kind(1.0, length), 1).kuf(z, images)[..., 0]),
        np.float32(np.logspace(-5, 1, 25)),
    )
    assert matrices.max() <= 1 + 1e-6
    assert np.diagonal(matrices, axis1=1, axis2=2).min() > 1 - 1e-3


def test_a_nan_pixel_is_not_clamped_away():
    images, kernel = IMAGES.copy(), kernels.PatchSum(kernels.RBF(), 3)
    images[1, 3, 3] = np.nan
    z = kernels.InducingPatches(np.ones((1, 9)))
    for values in jax.jit(lambda x: (kernel.kuf(z, x)[0], kernel.diag(x)))(images):
        assert np.isnan(values).tolist() == [False, True]
