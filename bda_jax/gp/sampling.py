"""Reparameterised Gaussian draws, for the ELBO, a classifier's logits and a posterior's samples."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Key, PRNGKeyArray

from bda_jax._core.checks import require_at_least
from bda_jax.gp.linalg import cholesky
from bda_jax.kernels.distances import matmul


def antithetic_samples(
    key: PRNGKeyArray, mean: Float[Array, "*shape"], variance: Float[Array, "*shape"], count: int
) -> Float[Array, "S *shape"]:
    """Draws from N(mean, variance) in pairs of opposite noise: an integrand's odd part cancels."""
    if count < 1:
        raise ValueError(f"expected at least one sample, given {count}")
    half = standard_normal(key, ((count + 1) // 2, *mean.shape), mean.dtype)
    return mean + standard_deviation(variance) * jnp.concatenate([half, -half])[:count]


def joint_samples(
    key: PRNGKeyArray, mean: Float[Array, "N K"], covariance: Float[Array, "N N"], count: int
) -> Float[Array, "S N K"]:
    """Independent draws from N(mean_k, covariance), for each output k."""
    require_at_least(1, num_samples=count)
    noise = standard_normal(key, (count, *mean.shape), mean.dtype)
    return mean + matmul(cholesky(covariance), noise)


def standard_normal(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """`jax.random.normal`'s values. Drawn with short axes, they take XLA up to 30 s to compile."""
    return jax.random.normal(key, (math.prod(shape),), dtype).reshape(shape)


def standard_deviation(variance: Array) -> Array:
    """The square root, with a finite gradient at zero."""
    return jnp.sqrt(variance + jnp.finfo(variance.dtype).tiny ** 0.5)


def for_each_key(function: Callable[[PRNGKeyArray], Array], keys: Key[Array, "..."]) -> Array:
    for _ in range(keys.ndim):
        function = jax.vmap(function)
    return function(keys)


def check_keys(keys: Array, x: ArrayLike) -> None:
    count = jnp.shape(x)[:1]
    if not jnp.issubdtype(keys.dtype, jax.dtypes.prng_key) or keys.shape[-1:] != count:
        raise ValueError(
            f"expected a key for each input, as from jax.random.split(jax.random.key(0), {count}), "
            f"given {keys.dtype} of shape {keys.shape}"
        )
