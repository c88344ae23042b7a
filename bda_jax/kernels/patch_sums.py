"""The sums over patches that every summed convolutional kernel is made of.

Each function has the weights w (already divided by P), a patch kernel and an optional location
kernel. What does not depend on the image is computed once, ahead of the loop over images.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from bda_jax.kernels.base import Kernel
from bda_jax.kernels.distances import matmul
from bda_jax.kernels.patches import InducingPatches, PatchGeometry
from bda_jax.kernels.pytree import PyTree, static
from bda_jax.kernels.tiles import map_in_tiles, vary_together

# The upper triangle of a P x P block is covered by at most this many strips, of at least this many
# rows. More strips skip more of the lower triangle, but make smaller matrix products.
_MAX_STRIPS = 4
_MIN_STRIP_ROWS = 128


class Summand(PyTree):
    """w_p w_q base(x[p], y[q]) location(p, q), apart from the images."""

    base: Kernel
    location: Kernel | None
    weights: Float[Array, " P"]
    geometry: PatchGeometry = static()
    tile_size: int | None = static()

    def patches(self, image: Float[Array, "H W C"]) -> Float[Array, "P D"]:
        return self.geometry.extract(image[None])[0]

    def locations(self, images: Float[Array, "N H W C"]) -> Float[Array, "P 2"]:
        return jnp.asarray(self.geometry.locations(images.shape[1:3]), self.weights.dtype)

    def coefficients(self, images: Array, others: Array | None) -> Float[Array, "P #M"]:
        """w_p location(p, l_m), for locations l."""
        if self.location is None or others is None:
            return self.weights[:, None]
        return self.weights[:, None] * self.location(self.locations(images), others)

    def sum_against(self, patches: Array, coefficients: Array, x: Array) -> Float[Array, "N M"]:
        """sum_p coefficients[p, m] base(x_n[p], patches[m])."""
        covariance = self.base._against(patches)

        def one_image(image: Array) -> Array:
            return jnp.sum(coefficients * covariance(self.patches(image)), axis=0)

        return map_in_tiles(one_image, x, len(self.weights) * len(patches), self.tile_size)


@jax.jit
def inducing_covariance(summand: Summand, z: InducingPatches, x: Array) -> Float[Array, "M N"]:
    """sum_p w_p base(z_m, x_n[p]) location(l_m, p)."""
    summand, z, x = vary_together((summand, z, x))
    return summand.sum_against(z.patches, summand.coefficients(x, z.locations), x).T


@jax.jit
def cross_covariance(
    summand: Summand, x: Array, y: Array, y_weights: Float[Array, " Q"]
) -> Float[Array, "N N2"]:
    """sum_pq w_p w_q base(x_n[p], y_m[q]) location(p, q)."""
    summand, x, y, y_weights = vary_together((summand, x, y, y_weights))
    coefficients = summand.coefficients(x, summand.locations(y))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def one_column(image: Array) -> Array:
        return matmul(summand.sum_against(summand.patches(image), coefficients, x), y_weights)

    return jax.lax.map(one_column, y).T


@jax.jit
def variances(summand: Summand, x: Array) -> Float[Array, " N"]:
    """sum_pq w_p w_q base(x_n[p], x_n[q]) location(p, q)."""
    return _variances(*vary_together((summand, x)))


@jax.custom_jvp
def _variances(summand: Summand, x: Array) -> Float[Array, " N"]:
    one_image = functools.partial(_variance, summand, _location_strips(summand, x))
    return map_in_tiles(one_image, x, len(summand.weights) ** 2, summand.tile_size)


@functools.partial(_variances.defjvp, symbolic_zeros=True)
def _variances_jvp(primals: tuple[Summand, Array], tangents: Any) -> tuple[Array, Array]:
    """An image's variance is a scalar, so its whole gradient is small and is taken at once.

    The backward pass then has no P x P block to recompute.
    """
    summand, x = primals
    location_values, to_location = ravel_pytree(summand.location)

    def strips_at(values: Array) -> list[Array | None]:
        return _location_strips(summand.replace(location=to_location(values)), x)

    strips = strips_at(location_values)
    # The strips are shared by all images, and so are their slopes in the location kernel's values.
    slopes = summand.location and [
        jax.jvp(strips_at, (location_values,), (direction,))[1]
        for direction in jnp.eye(len(location_values), dtype=location_values.dtype)
    ]

    def one_image(image: Array) -> tuple[Array, list[Array | None]]:
        value, (to_summand, to_strips, to_image) = jax.value_and_grad(_variance, (0, 1, 2))(
            summand, strips, image
        )
        if slopes:
            to_values = [sum(map(_inner_product, to_strips, slope)) for slope in slopes]
            to_summand = to_summand.replace(location=to_location(jnp.stack(to_values)))
        gradients = zip(jax.tree.leaves((to_summand, to_image)), is_moving, strict=True)
        return value, [gradient if moving else None for gradient, moving in gradients]

    directions = jax.tree.leaves(tangents)
    is_moving = [not isinstance(direction, SymbolicZero) for direction in directions]
    values, gradients = map_in_tiles(one_image, x, len(summand.weights) ** 2, summand.tile_size)
    changes = [
        jnp.sum(gradient * direction, axis=tuple(range(1, gradient.ndim)))
        for gradient, direction in zip(gradients, directions, strict=True)
        if gradient is not None
    ]
    return values, sum(changes, jnp.zeros_like(values)).astype(values.dtype)


def _variance(summand: Summand, location_strips: list[Array | None], image: Array) -> Array:
    """One image's variance from the upper triangle of its symmetric P x P block."""
    patches, weights = summand.patches(image), summand.weights
    total: Any = 0
    for (start, stop), location in zip(_strips(len(weights)), location_strips, strict=True):
        block = summand.base._against(patches[start:stop])(patches[start:])
        if location is not None:
            block = block * location
        # Entries outside the strip's own square stand for their mirror images too.
        counted = jnp.concatenate([weights[start:stop], 2 * weights[stop:]])
        total += matmul(counted, matmul(block, weights[start:stop]))
    return total


def _location_strips(summand: Summand, x: Array) -> list[Array | None]:
    grid, location = summand.locations(x), summand.location
    return [
        None if location is None else location(grid[start:], grid[start:stop])
        for start, stop in _strips(len(grid))
    ]


def _strips(num_patches: int) -> list[tuple[int, int]]:
    count = min(max(num_patches // _MIN_STRIP_ROWS, 1), _MAX_STRIPS)
    return list(itertools.pairwise(num_patches * i // count for i in range(count + 1)))


def _inner_product(a: Array, b: Array) -> Array:
    return jnp.sum(a * b)
