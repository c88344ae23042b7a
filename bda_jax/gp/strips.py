"""Large symmetric and triangular matrices, held as strips of columns from the diagonal down.

That halves both the memory and the arithmetic, and XLA has no routine that does.
"""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from bda_jax.gp import linalg
from bda_jax.kernels.distances import matmul
from bda_jax.kernels.tiles import even_strips

Strips: TypeAlias = list[Any]

_MIN_WIDTH, _MOST_STRIPS = 512, 12


def gram(features: Float[Array, "N F"]) -> Strips:
    """features^T features."""
    columns = features.T
    bounds = even_strips(len(columns), _MIN_WIDTH, _MOST_STRIPS)
    return [matmul(columns[start:], features[:, start:stop]) for start, stop in bounds]


def cholesky(matrix: Strips, scale: ArrayLike) -> Strips:
    """The lower factor L of I + scale * matrix, for a Gram matrix.

    Rounding leaves a Gram matrix indefinite by up to about sqrt(F) eps of its own diagonal, which a
    large scale would show, so a little more is added; and more again to a block that fails.
    """
    factor: Strips = []
    for strip in matrix:
        factor.append(jax.block_until_ready(_next_strip(factor, strip, scale)))
    return factor


@jax.jit
def _next_strip(factor: Strips, strip: Array, scale: ArrayLike) -> Array:
    """Called outside `jit`, one at a time. As one program, all would hold their temporaries."""
    (height, width), size = strip.shape, len(factor[0] if factor else strip)
    diagonal = 1 + 1.5 * size**0.5 * jnp.finfo(strip.dtype).eps * scale * jnp.diagonal(strip)
    strip = strip * scale
    for earlier in factor:
        strip -= matmul(earlier[-height:], earlier[-height:][:width].T)
    corner = linalg.cholesky(linalg.with_jitter(strip[:width], diagonal))
    below = lax.linalg.triangular_solve(corner, strip[width:], lower=True, transpose_a=True)
    return jnp.concatenate([corner, below])


def solve(factor: Strips, right: Float[Array, "F N"]) -> Float[Array, "F N"]:
    """L^-1 right."""
    solved = []
    for strip in factor:
        width = strip.shape[1]
        solved.append(_solve_corner(strip, right[:width], transposed=False))
        right = right[width:] - matmul(strip, solved[-1])[width:]
    return jnp.concatenate(solved)


def solve_transposed(factor: Strips, right: Float[Array, "F N"]) -> Float[Array, "F N"]:
    """L^-T right."""
    solved = right[:0]
    for strip in reversed(factor):
        height, width = strip.shape
        # Padding the small operand spares a copy of the strip without its corner.
        known = matmul(jnp.pad(solved, ((width, 0), (0, 0))).T, strip).T
        own = _solve_corner(strip, right[-height:][:width] - known, transposed=True)
        solved = jnp.concatenate([own, solved])
    return solved


def _solve_corner(strip: Array, right: Array, transposed: bool) -> Array:
    corner = strip[: strip.shape[1]]
    return lax.linalg.triangular_solve(
        corner, right, left_side=True, lower=True, transpose_a=transposed
    )


def log_determinant(factor: Strips) -> Float[Array, ""]:
    """log |L L^T|."""
    return 2 * jnp.log(jnp.concatenate([jnp.diagonal(strip) for strip in factor])).sum()
