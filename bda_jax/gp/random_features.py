"""Random features of the kernels, from which a function is drawn (Rahimi and Recht, 2007).

Features are F independent functions psi, each with E psi(x) psi(y) = k(x, y). So for weights
w ~ N(0, I / F), sum_f w_f psi_f has the kernel as its covariance. A key fixes the functions.
"""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from bda_jax._core.checks import require_at_least
from bda_jax.gp.sampling import standard_normal
from bda_jax.gp.wide import Stacked
from bda_jax.kernels import (
    RBF,
    ArcCosine,
    Constant,
    Homogeneous,
    InducingGrid,
    Invariant,
    Kernel,
    Linear,
    Mapped,
    Matern12,
    Matern32,
    Matern52,
    Periodic,
    Polynomial,
    Stationary,
    White,
)
from bda_jax.kernels.base import Product, Scaled, Sum, active, as_vectors
from bda_jax.kernels.convolutional import SummedPatchKernel
from bda_jax.kernels.distances import matmul
from bda_jax.kernels.homogeneous import polar
from bda_jax.kernels.patches import as_images
from bda_jax.kernels.pytree import as_float
from bda_jax.kernels.tiles import map_in_tiles

_DEGREES_OF_FREEDOM: dict[type, int | None] = {Matern12: 1, Matern32: 3, Matern52: 5, RBF: None}
"""Of the Student's t that is each kernel's spectral density. The RBF's is a Gaussian."""
_TILE_SIZE = 2**22


def prior_weights(key: PRNGKeyArray, count: int, outputs: int) -> Float[Array, "F K"]:
    require_at_least(1, num_features=count)
    return _normal(key, count, outputs) / math.sqrt(count)


def at_inputs(
    kernel: Kernel, key: PRNGKeyArray, x: ArrayLike, count: int, has_white: bool = False
) -> Float[Array, "N F"]:
    """Return `count` features of `kernel(x, y)`, or with `has_white` of `kernel.gram(x)`."""
    x = as_float(x)

    def of(part: Kernel, x: Array, key: PRNGKeyArray = key) -> Array:
        return at_inputs(part, key, x, count, has_white)

    if isinstance(kernel, Sum):
        keys = _signs_and_keys(key, len(kernel.terms), count)
        terms = [
            sign * of(term, x, own) for term, sign, own in zip(kernel.terms, *keys, strict=True)
        ]
        return functools.reduce(operator.add, terms)
    if isinstance(kernel, Product):
        pairs = zip(kernel.factors, jax.random.split(key, len(kernel.factors)), strict=True)
        return functools.reduce(operator.mul, [of(factor, x, own) for factor, own in pairs])
    if isinstance(kernel, Scaled):
        return jnp.sqrt(kernel.scale) * of(kernel.kernel, x)
    if isinstance(kernel, Mapped):
        return of(kernel.kernel, kernel.transform(x))
    if isinstance(kernel, Homogeneous):
        lengths, directions = polar(x)
        return lengths[:, None] * of(kernel.kernel, directions)
    if isinstance(kernel, Stacked):
        return of(kernel.kernel, kernel.layer(x))
    if isinstance(kernel, Invariant):
        return kernel._expectation(functools.partial(of, kernel.kernel), x)
    if isinstance(kernel, SummedPatchKernel):
        return _of_images(kernel, key, as_images(x), count)
    if type(kernel) is White:
        return has_white * jnp.sqrt(kernel.variance) * _normal(key, len(x), count)
    return _of_vectors(kernel, key, as_vectors(x), count)


def at_inducing(kernel: Kernel, key: PRNGKeyArray, z: Any, count: int) -> Float[Array, "M F"]:
    """Return the same features' inducing variables, whose covariances are Kuu and Kuf."""
    if isinstance(kernel, Sum):
        keys = _signs_and_keys(key, len(kernel.terms), count)
        parts = zip(kernel._with_inducing(z), *keys, strict=True)
        return jnp.vstack([sign * at_inducing(k, own, z, count) for (k, z), sign, own in parts])
    if isinstance(kernel, Scaled):
        return jnp.sqrt(kernel.scale) * at_inducing(kernel.kernel, key, z, count)
    if isinstance(kernel, Stacked | Invariant):
        return at_inducing(kernel.kernel, key, z, count)
    if isinstance(kernel, SummedPatchKernel):
        z = z.pairs() if isinstance(z, InducingGrid) else z
        return operator.mul(*at_patches(kernel, key, z.patches, z.locations, count))
    return at_inputs(kernel, key, z, count, has_white=True)


def at_patches(
    kernel: SummedPatchKernel, key: PRNGKeyArray, patches: Array, places: Array | None, count: int
) -> tuple[Float[Array, "M F"], Float[Array, "G F"]]:
    """Return the features of the patch kernel and of the location kernel, whose product is g's."""
    for_patches, for_places = jax.random.split(key)
    of_patches = at_inputs(kernel.base, for_patches, patches, count)
    if kernel.location is None or places is None:
        return of_patches, jnp.ones_like(of_patches[:1])
    return of_patches, at_inputs(kernel.location, for_places, places, count)


def _of_images(
    kernel: SummedPatchKernel, key: PRNGKeyArray, x: Array, count: int
) -> Float[Array, "N F"]:
    summand = kernel._summand(x)

    def of_image(image: Array) -> Array:
        factors = at_patches(kernel, key, summand.patches(image), summand.locations(x), count)
        return matmul(summand.weights, operator.mul(*factors))

    return map_in_tiles(of_image, x, len(summand.weights) * count, _TILE_SIZE)


def _of_vectors(
    kernel: Kernel, key: PRNGKeyArray, x: Float[Array, "N D"], count: int
) -> Float[Array, "N F"]:
    """A subclass may have another covariance, so only these classes themselves are known."""
    if type(kernel) is Constant:
        return jnp.full((len(x), count), jnp.sqrt(kernel.variance))
    if isinstance(kernel, Stationary) and type(kernel) in _DEGREES_OF_FREEDOM:
        return _fourier(kernel, key, kernel._scaled(x), count)
    if type(kernel) is Periodic and type(kernel.base) in _DEGREES_OF_FREEDOM:
        return _fourier(kernel.base, key, kernel._on_circles(x), count)
    if type(kernel) is Linear:
        return _affine(key, active(x, kernel.active_dims), count, kernel.variance, 0.0)
    if type(kernel) is Polynomial:
        x, variances = active(x, kernel.active_dims), (kernel.variance, kernel.offset)
        keys = jax.random.split(key, kernel.degree)
        return functools.reduce(operator.mul, [_affine(own, x, count, *variances) for own in keys])
    if type(kernel) is ArcCosine:
        variances = kernel.weight_variance, kernel.bias_variance
        activations = _affine(key, active(x, kernel.active_dims), count, *variances)
        units = jnp.where(activations > 0, activations**kernel.order, 0)
        return jnp.sqrt(2 * kernel.variance) * units
    raise ValueError(
        f"expected a kernel whose random features are known, given {type(kernel).__name__}; "
        "sample_joint draws from any kernel at given inputs"
    )


def _fourier(
    kernel: Stationary, key: PRNGKeyArray, x: Float[Array, "N D"], count: int
) -> Float[Array, "N F"]:
    """sqrt(2 variance) cos(omega . x + phase), for inputs in units of the lengthscale."""
    for_frequencies, for_scales, for_phases = jax.random.split(key, 3)
    frequencies = _normal(for_frequencies, x.shape[1], count)
    if (degrees := _DEGREES_OF_FREEDOM[type(kernel)]) is not None:
        frequencies /= jnp.sqrt(jnp.mean(_normal(for_scales, degrees, count) ** 2, axis=0))
    phases = jax.random.uniform(for_phases, (count,), jnp.float32, 0, 2 * math.pi)
    return jnp.sqrt(2 * kernel.variance) * jnp.cos(matmul(x, frequencies) + phases)


def _affine(
    key: PRNGKeyArray, x: Float[Array, "N D"], count: int, slope: ArrayLike, offset: ArrayLike
) -> Float[Array, "N F"]:
    """The features of slope * x . y + offset."""
    weights = _normal(key, x.shape[1] + 1, count)
    return jnp.sqrt(slope) * matmul(x, weights[1:]) + jnp.sqrt(offset) * weights[0]


def _signs_and_keys(key: PRNGKeyArray, terms: int, count: int) -> tuple[Array, Array]:
    """Random signs make the features of a sum's terms uncorrelated."""
    keys = jax.random.split(key, terms + 1)
    return jnp.sign(_normal(keys[0], terms, count)), keys[1:]


def _normal(key: PRNGKeyArray, *shape: int) -> Array:
    """Always in float32, so that a key gives one function for inputs of either precision."""
    return standard_normal(key, shape, jnp.float32)
