"""3x3 convolutions by the minimal filtering algorithm F(4x4, 3x3) (Lavin and Gray, 2016)."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bda_jax.nets.narrow_convolution import in_parts

TILE = 4
_SPAN = TILE + 2
# With infinity, these six points round less than the usual 0, 1, -1, 2, -2.
_POINTS = (0, 1, -1, 0.5, -2)
_TILES_AT_ONCE = 512
"""Enough for efficient products, and few enough that their transforms stay in the cache."""


def _evaluation(terms: int) -> Float[np.ndarray, "6 terms"]:
    """From a polynomial's coefficients to its values at the points."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _transform(matrix: np.ndarray, tiles: Float[Array, "rows columns ..."]) -> Array:
    """`matrix @ tile @ matrix.T` for every tile, flattened, in one matrix product."""
    both_axes = jnp.asarray(np.kron(matrix, matrix), tiles.dtype)
    return both_axes @ tiles.reshape(both_axes.shape[1], -1)


def winograd_convolution(
    maps: Float[Array, "B H W C"], filters: Float[Array, "3 3 C C_out"], stride: int = 1
) -> Float[Array, "B H W C_out"]:
    """Y = A^T [(G g G^T) * (B^T d B)] A for each 6x6 input tile d and 4x4 output tile Y.

    That is 36 products for each pair of channels, in place of 144. Every part is linear, so the
    gradients make the same saving.
    """
    assert stride == 1
    count, height, width, channels = maps.shape
    weights = _transform(_evaluation(3), filters).reshape(_SPAN**2, channels, -1)
    at_once = max(_TILES_AT_ONCE // (-(-height // TILE) * -(-width // TILE)), 1)
    if jax.export.is_symbolic_dim(count) or count < 2 * at_once:
        return _convolve_tiles(weights, maps)
    outputs = jax.lax.map(partial(_convolve_tiles, weights), in_parts(maps, at_once))
    return outputs.reshape(-1, *outputs.shape[2:])[:count]


def _convolve_tiles(
    weights: Float[Array, "36 C C_out"], maps: Float[Array, "B H W C"]
) -> Float[Array, "B H W C_out"]:
    count, height, width, channels = maps.shape
    rows, columns = -(-height // TILE), -(-width // TILE)
    below, beside = (rows + 1) * TILE - height - 1, (columns + 1) * TILE - width - 1
    cells = jnp.pad(maps, ((0, 0), (1, below), (1, beside), (0, 0)))
    cells = cells.reshape(count, rows + 1, TILE, columns + 1, TILE, channels)
    cells = cells.transpose(2, 4, 0, 1, 3, 5)
    # A tile is a cell and the first two rows and columns of the next ones.
    tiles = jnp.concatenate([cells[:, :, :, :-1], cells[:2, :, :, 1:]], axis=0)
    tiles = jnp.concatenate([tiles[..., :-1, :], tiles[:, :2, ..., 1:, :]], axis=1)

    inputs = _transform(np.linalg.inv(_evaluation(_SPAN)).T, tiles).reshape(_SPAN**2, -1, channels)
    outputs = _transform(_evaluation(TILE).T, inputs @ weights)
    outputs = outputs.reshape(TILE, TILE, count, rows, columns, -1).transpose(2, 3, 0, 4, 1, 5)
    return outputs.reshape(count, rows * TILE, columns * TILE, -1)[:, :height, :width]
