"""The sums over patches that every summed convolutional kernel is made of.

Each function has the weights w (already divided by P), a patch kernel and an optional location
kernel. What does not depend on the image is computed once, ahead of the loop over images.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from bda_jax.kernels.base import Kernel
from bda_jax.kernels.distances import centre_of, left_factor, matmul, right_factor
from bda_jax.kernels.patches import InducingPatches, PatchGeometry
from bda_jax.kernels.pytree import PyTree, static
from bda_jax.kernels.stationary import RBF
from bda_jax.kernels.tiles import even_strips, map_in_tiles, vary_together

# The upper triangle of a P x P block is covered by at most this many strips, of at least this many
# rows. More strips skip more of the lower triangle, but make smaller matrix products.
_MAX_STRIPS = 3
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

    def coefficients(self, images: Array, others: Array | None) -> Float[Array, "#M P"]:
        """w_p location(l_m, p), for locations l."""
        if self.location is None or others is None:
            return self.weights[None]
        return self.weights * self.location(others, self.locations(images))

    def sum_against(self, patches: Array, coefficients: Array, x: Array) -> Float[Array, "N M"]:
        """sum_p coefficients[m, p] base(patches[m], x_n[p])."""
        covariance = self.base._against(patches)

        def one_image(image: Array) -> Array:
            return jnp.sum(coefficients * covariance(self.patches(image)), axis=1)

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
    """Sums the upper triangle of each image's symmetric P x P block, in strips."""
    count = len(summand.weights)
    whole = summand.coefficients(x, summand.locations(x)) * summand.weights[:, None]
    folded = jnp.triu(whole) + jnp.triu(whole, 1)
    bounds = even_strips(count, _MIN_STRIP_ROWS, _MAX_STRIPS)
    strips = [(start, stop, folded[start:stop, start:]) for start, stop in bounds]

    def one_image(image: Array) -> Array:
        patches = summand.patches(image)
        sums = [
            jnp.sum(strip * summand.base._against(patches[start:stop])(patches[start:]))
            for start, stop, strip in strips
        ]
        return sum(sums[1:], sums[0])

    return map_in_tiles(one_image, x, count**2, summand.tile_size)


@functools.partial(_variances.defjvp, symbolic_zeros=True)
def _variances_jvp(primals: tuple[Summand, Array], tangents: Any) -> tuple[Array, Array]:
    """An image's variance is a scalar, so its whole gradient is small and is taken at once.

    The backward pass then has no P x P block to recompute.
    """
    summand, x = primals
    directions = jax.tree.leaves(tangents)
    is_moving = [not isinstance(direction, SymbolicZero) for direction in directions]
    location_values, as_location = ravel_pytree(summand.location)
    locations, slopes = None, []
    if summand.location is not None:
        # All images share this matrix, and its slope in each of the location kernel's values.
        grid = summand.locations(x)
        locations, slope = jax.linearize(lambda v: as_location(v)(grid, grid), location_values)
        basis = jnp.zeros_like(location_values) + jnp.eye(len(location_values), dtype=bool)
        slopes = [slope(direction) for direction in basis]

    def one_image(image: Array) -> tuple[Array, list[Array | None]]:
        value, (to_summand, to_locations, to_image) = jax.value_and_grad(_variance, (0, 1, 2))(
            summand, locations, image
        )
        if slopes:
            to_values = jnp.stack([jnp.sum(to_locations * slope) for slope in slopes])
            to_location = as_location(to_values.astype(location_values.dtype))
            to_summand = to_summand.replace(location=to_location)
        gradients = zip(jax.tree.leaves((to_summand, to_image)), is_moving, strict=True)
        return value, [gradient if moving else None for gradient, moving in gradients]

    values, gradients = map_in_tiles(one_image, x, len(summand.weights) ** 2, summand.tile_size)
    changes = [
        jnp.sum(gradient * direction, axis=tuple(range(1, gradient.ndim)))
        for gradient, direction in zip(gradients, directions, strict=True)
        if gradient is not None
    ]
    return values, sum(changes, jnp.zeros_like(values)).astype(values.dtype)


def _variance(summand: Summand, locations: Float[Array, "P P"] | None, image: Array) -> Array:
    base, patches, weights = summand.base, summand.patches(image), summand.weights
    if type(base) is RBF:
        points = base._scaled(patches - centre_of(patches))
        return base.variance * _rbf_form(points, weights, locations)
    return matmul(weights, matmul(_times(base._against(patches)(patches), locations), weights))


@jax.custom_jvp
def _rbf_form(points: Float[Array, "P D"], weights: Array, locations: Array | None) -> Array:
    """sum_pq w_p w_q exp(-|u_p - u_q|^2 / 2) L_pq, for a symmetric L."""
    return matmul(weights, matmul(_times(_rbf_block(points), locations), weights))


@_rbf_form.defjvp
def _rbf_form_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """By symmetry, one matrix product gives the value and its slopes in the points and weights."""
    (points, weights, locations), (d_points, d_weights, d_locations) = primals, tangents
    block = _rbf_block(points)
    weighted = jnp.concatenate([weights[:, None] * points, weights[:, None]], axis=1)
    sums = matmul(_times(block, locations), weighted)
    pull = weights[:, None] * (sums[:, :-1] - sums[:, -1:] * points)
    change = 2 * jnp.sum(pull * d_points) + 2 * jnp.sum(sums[:, -1] * d_weights)
    if locations is not None:
        change += jnp.sum(weights[:, None] * weights * block * d_locations)
    return jnp.sum(weights * sums[:, -1]), change


def _rbf_block(points: Float[Array, "P D"]) -> Float[Array, "P P"]:
    return jnp.exp(matmul(-0.5 * left_factor(points), right_factor(points)))


def _times(block: Array, locations: Array | None) -> Array:
    return block if locations is None else block * locations
