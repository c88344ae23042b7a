"""Squared Euclidean distances: an exact form, and a fast one for inner loops."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` in full precision, which is not the default for float32 on an accelerator."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def centre_of(y: Float[Array, "M D"]) -> Float[Array, " D"]:
    """An origin near the points. It changes no distance, but less cancels in expanded squares."""
    return lax.stop_gradient(y.sum(0) / max(len(y), 1))


def left_factor(x: Float[Array, "N D"]) -> Float[Array, "N D+2"]:
    """Rows (x, |x|^2, 1), so that `left_factor(x) @ right_factor(y)` is |x - y|^2."""
    norms = jnp.sum(x * x, axis=1, keepdims=True)
    return jnp.concatenate([x, norms, jnp.ones_like(norms)], axis=1)


def right_factor(y: Float[Array, "M D"]) -> Float[Array, "D+2 M"]:
    """Columns (-2y, 1, |y|^2)."""
    norms = jnp.sum(y * y, axis=1, keepdims=True)
    return jnp.concatenate([-2 * y, jnp.ones_like(norms), norms], axis=1).T


@jax.custom_jvp
def squared_distances(x: Float[Array, "N D"], y: Float[Array, "M D"]) -> Float[Array, "N M"]:
    """|x_n - y_m|^2 from differences: zero for equal points, and accurate for close ones.

    The derivative is a matrix product, so no [N, M, D] tensor is built in either direction.
    """

    def add_dimension(total: Array, columns: tuple[Array, Array]) -> tuple[Array, None]:
        return total + jnp.square(columns[0][:, None] - columns[1]), None

    first = jnp.square(x[:, :1] - y[:, 0])
    return lax.scan(add_dimension, first, (x.T[1:], y.T[1:]), unroll=12)[0]


@squared_distances.defjvp
def _squared_distances_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    def expanded(x: Array, y: Array) -> Array:
        centre = centre_of(y)
        return matmul(left_factor(x - centre), right_factor(y - centre))

    return squared_distances(*primals), jax.jvp(expanded, primals, tangents)[1]
