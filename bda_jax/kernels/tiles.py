"""Loops over a batch in tiles, so that memory is bounded forwards and backwards."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Tree = TypeVar("Tree")

# Entries in a tile. An accelerator needs many items to fill it. A CPU is fastest on one at a time,
# which stays in its cache and keeps each matrix product unbatched.
CPU_TILE_SIZE = 1
ACCELERATOR_TILE_SIZE = 2**26


def map_in_tiles(
    function: Callable[[Any], Any], batch: Any, entries_per_item: int, tile_size: int | None
) -> Any:
    """`jax.vmap(function)(batch)`, a tile at a time, each recomputed in the backward pass.

    A tile has as many items as fit in `tile_size` entries, and at least one. None picks the size
    for the back end that the computation is compiled for.
    """
    count = len(jax.tree.leaves(batch)[0])
    if count == 0:
        return jax.vmap(function)(batch)

    def items_per_tile(size: int) -> int:
        num_tiles = -(-count // max(size // max(entries_per_item, 1), 1))
        return -(-count // num_tiles)

    on_cpu = items_per_tile(tile_size or CPU_TILE_SIZE)
    elsewhere = items_per_tile(tile_size or ACCELERATOR_TILE_SIZE)
    if on_cpu == elsewhere:
        return _map(function, on_cpu, batch)
    return lax.platform_dependent(
        batch,
        cpu=functools.partial(_map, function, on_cpu),
        default=functools.partial(_map, function, elsewhere),
    )


def _map(function: Callable[[Any], Any], items_per_tile: int, batch: Any) -> Any:
    if items_per_tile == 1:
        return lax.map(jax.checkpoint(function, prevent_cse=False), batch)
    count = len(jax.tree.leaves(batch)[0])
    # Filling the last tile with repeats compiles one loop body, where a remainder would need two.
    indices = jnp.minimum(jnp.arange(count + -count % items_per_tile), count - 1)
    tiles = jax.tree.map(lambda leaf: leaf[indices.reshape(-1, items_per_tile)], batch)
    results = lax.map(jax.checkpoint(jax.vmap(function), prevent_cse=False), tiles)
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:count], results)


def vary_together(tree: Tree) -> Tree:
    """Under `shard_map`, marks each leaf as varying over every axis that any leaf varies over.

    A gradient to a replicated value is summed over devices at the place where the value meets a
    varying one. This moves that place ahead of a loop, or of a gradient taken for each image.
    """
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(tree)))

    def vary(leaf: Any) -> Any:
        missing = tuple(sorted(axes - _varying_axes(leaf), key=str))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(vary, tree)


def _varying_axes(leaf: Any) -> frozenset[Any]:
    return jax.typeof(leaf).manual_axis_type.varying
