import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

from bda_jax import gp, kernels
from tests.kernels.support import Polynomial, assert_close, run, uniform


def test_flax_serialisation_restores_kernels_layers_and_optimiser_states():
    def build():
        kernel = kernels.PatchSum(kernels.RBF(), 2) + 2 * Polynomial(jnp.ones(()))
        model = gp.SparseGP(kernel, (kernels.InducingPatches(np.ones((3, 4))), np.ones((2, 9))))
        params = {"model": gp.DeepGP([model]), "likelihood": gp.Gaussian()}
        return params, optax.adam(0.1).init(params)

    fresh = run(build)
    trained = jax.tree.map(lambda leaf: np.asarray(leaf) + 1, fresh)
    restored = serialization.from_bytes(fresh, serialization.to_bytes(trained))
    assert jax.tree.structure(restored) == jax.tree.structure(trained)
    assert_close(restored, trained, 0)
    with pytest.raises(ValueError, match=r"Linear.*log_variance.*given.*log_lengthscale"):
        serialization.from_bytes(kernels.Linear(), serialization.to_bytes(kernels.RBF()))


def test_a_model_saved_without_a_mean_opens_and_a_fitted_mean_opens_in_the_unfitted_model():
    model = gp.ExactGP(kernels.RBF())
    former = {"kernel": serialization.to_state_dict(kernels.RBF(2.0)), "log_noise_variance": 0.5}
    restored = serialization.from_state_dict(model, former)
    assert restored.mean is None and restored.log_noise_variance == 0.5
    saved = serialization.to_bytes(gp.ExactGP(kernels.RBF(), mean=47.0))
    assert serialization.from_bytes(model, saved).mean == 47


def test_freezing_holds_the_named_leaves_of_a_bare_kernel():
    kernel = kernels.TICK(kernels.RBF(), kernels.Matern32(), 2, weights=[[1.0]])
    optimizer = kernels.freeze(optax.sgd(0.5), "base.log_lengthscale", "location")
    gradient = jax.tree.map(np.ones_like, kernel)
    updates, _ = run(optimizer.update, gradient, optimizer.init(kernel))
    assert [leaf.item() for leaf in jax.tree.leaves(updates)] == [-0.5, 0, 0, 0, -0.5]
    with pytest.raises(ValueError, match=r"base\.log_lengthscale.*given 'lengthscale'"):
        kernels.freeze(optax.sgd(0.5), "lengthscale").init(kernel)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_inputs_and_parameters_are_computed_in_float32(dtype):
    def results(x, lengthscale):
        kernel = kernels.TICK(kernels.RBF(1.0, lengthscale), kernels.Matern32(), 2)
        z = kernels.InducingPatches(x[0, :, :, 0], x[0, :, :2, 0] / 64)
        return kernel, z, kernel.diag(x), kernel.kuf(z, x), kernels.Linear()(x, x)

    given = np.floor(256 * uniform(0, 2, 3, 4, 1)), np.array(255)
    actual = run(results, *(value.astype(dtype) for value in given))
    assert {leaf.dtype for leaf in jax.tree.leaves(actual)} == {np.dtype("float32")}
    assert_close(actual, run(results, *map(np.float32, given)), 1e-6)
