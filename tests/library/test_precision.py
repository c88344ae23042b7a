"""Products whose rounding would be amplified ask an accelerator for full precision."""

import jax
import jax.numpy as jnp
import numpy as np

from bda_jax import gp, kernels, nets

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).uniform(size=(6, 5, 5, 3)).astype(np.float32)


def assert_full_precision(function, *arguments):
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert [line for line in products if "HIGHEST" not in line or "bf16" in line] == []


def test_the_whitening_stem_and_its_gradient():
    stem = nets.WhiteningStem(dtype=jnp.bfloat16)
    variables = jax.jit(stem.init)(KEY, IMAGES)
    both = jax.value_and_grad(lambda images: stem.apply(variables, images).sum())
    for dtype in jnp.float32, jnp.bfloat16:
        assert_full_precision(both, jnp.asarray(IMAGES, dtype))


def test_an_exact_gps_predictions_for_left_out_groups():
    def held_out(inputs, targets):
        posterior = gp.ExactGP(kernels.RBF()).condition(inputs, targets)
        return posterior.leave_one_out(np.arange(6) // 2)

    assert_full_precision(held_out, IMAGES[:, 0, 0], IMAGES[:, 1, 1])


def test_an_invariant_kernels_warps():
    assert_full_precision(lambda x: kernels.Invariant(kernels.RBF())(x, x), IMAGES)
