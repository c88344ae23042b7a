"""2x2 max-pooling. On a CPU, the gradient of `nn.max_pool` is several times slower."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bda_jax.nets.convolution import Maps, NewMaps

_Cells = Float[Array, "B h 2 w 2 C"]


def _corners(cells: _Cells) -> list[Float[Array, "B h w C"]]:
    return [cells[:, :, row, :, column] for row in range(2) for column in range(2)]


@jax.custom_jvp
def _maxima(cells: _Cells) -> Float[Array, "B h w C"]:
    return functools.reduce(jnp.maximum, _corners(cells))


@_maxima.defjvp
def _follow_first_maximum(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    maxima = _maxima(*primals)
    a, b, c, _ = (corner == maxima for corner in _corners(*primals))
    # Without the barrier, XLA keeps the cells, and finds the winner again for each corner.
    winner = jax.lax.optimization_barrier(jnp.where(a, 0, jnp.where(b, 1, jnp.where(c, 2, 3))))
    is_winner = winner[:, :, None, :, None] == jnp.arange(4).reshape(2, 1, 2, 1)
    return maxima, jnp.where(is_winner, tangents[0], 0).sum(axis=(2, 4))


def max_pool(maps: Maps) -> NewMaps:
    """The maximum of each 2x2 cell. An odd side is rounded up."""
    count, height, width, channels = maps.shape
    padding = (0, 0), (0, height % 2), (0, width % 2), (0, 0)
    padded = jnp.pad(maps, padding, constant_values=-jnp.inf)
    return _maxima(padded.reshape(count, -(-height // 2), 2, -(-width // 2), 2, channels))
