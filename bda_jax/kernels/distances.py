"""Squared Euclidean distances: an exact form, and a fast one for inner loops."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

# The rounding error in an expanded r^2 that is left uncorrected.
_TOLERANCE = 1e-3


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` in full precision, which is not the default for float32 on an accelerator."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def centre_of(y: Float[Array, "M D"]) -> Float[Array, " D"]:
    """The mean point. Subtracting it changes no distance, and reduces cancellation in r^2."""
    return lax.stop_gradient(y.sum(0) / max(len(y), 1))


def left_factor(x: Float[Array, "N D"]) -> Float[Array, "N D+2"]:
    """Rows (x, |x|^2, 1), so that `left_factor(x) @ right_factor(y)` is |x - y|^2."""
    norms = jnp.sum(x * x, axis=1, keepdims=True)
    return jnp.concatenate([x, norms, jnp.ones_like(norms)], axis=1)


def right_factor(y: Float[Array, "M D"]) -> Float[Array, "D+2 M"]:
    """Columns (-2y, 1, |y|^2)."""
    norms = jnp.sum(y * y, axis=1, keepdims=True)
    return jnp.concatenate([-2 * y, jnp.ones_like(norms), norms], axis=1).T


def without_rounding(
    left: Float[Array, "N F"], scale: ArrayLike = 1.0
) -> tuple[Float[Array, "N F"], Bool[Array, "N 1"]]:
    """A left factor whose product for equal points is at most zero, and the rows that it changed.

    A small lengthscale magnifies the product's rounding error to any size. Where a bound on that
    error matters, it is subtracted, which costs no pass over the product. The bound covers the
    worst measured case, a point with equal coordinates, where the error is linear in the dimension.
    `scale` is what the product will be multiplied by.
    """
    factor = (5 + left.shape[1] / 3) * jnp.finfo(left.dtype).eps
    error = factor * lax.stop_gradient(left[:, -2:-1])
    is_coarse = scale * error > _TOLERANCE
    return left.at[:, -2:-1].add(jnp.where(is_coarse, -error, 0)), is_coarse


@jax.custom_jvp
def non_negative(squared: Float[Array, "N M"], is_coarse: Bool[Array, "N 1"]) -> Array:
    """max(r^2, 0). Derivatives pass through at zero, which keeps the curvature there.

    In coarse rows they would be rounding noise, so they are zero, as first derivatives should be.
    """
    return jnp.maximum(squared, 0)


non_negative.defjvps(
    lambda tangent, value, _, is_coarse: jnp.where(is_coarse & (value == 0), 0, tangent), None
)


@jax.custom_jvp
def squared_distances(x: Float[Array, "N D"], y: Float[Array, "M D"]) -> Float[Array, "N M"]:
    """|x_n - y_m|^2 from differences: zero for equal points, and accurate for close ones.

    The derivative is a matrix product, so no [N, M, D] tensor is built in either direction.
    """

    def squares(a: Array, b: Array) -> Array:
        # XLA may fuse the product that made one side into the subtraction, and not round it.
        return jnp.where(a[:, None] == b, 0, jnp.square(a[:, None] - b))

    def add_dimension(total: Array, columns: tuple[Array, Array]) -> tuple[Array, None]:
        return total + squares(*columns), None

    first = squares(x[:, 0], y[:, 0])
    return lax.scan(add_dimension, first, (x.T[1:], y.T[1:]), unroll=12)[0]


@squared_distances.defjvp
def _squared_distances_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    def expanded(x: Array, y: Array) -> Array:
        centre = centre_of(y)
        return matmul(left_factor(x - centre), right_factor(y - centre))

    squared, (x, y) = squared_distances(*primals), primals
    _, is_coarse = without_rounding(left_factor(x - centre_of(y)))
    tangent = jax.jvp(expanded, primals, tangents)[1]
    return squared, jnp.where(is_coarse & (squared == 0), 0, tangent)
