"""Keys and means that give the same result however a batch is split over devices."""

import collections
import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from bda_jax.interfaces import Keys

Tree = TypeVar("Tree")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Frozen:
    """A part of a model's state that never changes, and so needs no all-reduce."""

    value: Any


def as_typed(key: PRNGKeyArray) -> PRNGKeyArray:
    """Takes `jax.random.PRNGKey`'s raw keys too."""
    is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    return key if is_typed else jax.random.wrap_key_data(key)


def index_keys(key: PRNGKeyArray, index: Int[Array, " B"]) -> Keys:
    """A key for each number in `index`."""
    return jax.vmap(jax.random.fold_in, (None, 0))(as_typed(key), index)


def global_rows(count: int, axis_name: str | None) -> Int[Array, " B"]:
    """The rows of this device's `count` images in the batch of all devices."""
    first = 0 if axis_name is None else jax.lax.axis_index(axis_name) * count
    return first + jnp.arange(count)


def image_keys(key: PRNGKeyArray, count: int, axis_name: str | None) -> Keys:
    """A key for each of this device's `count` images, from its place in the global batch."""
    return index_keys(key, global_rows(count, axis_name))


def fold_keys(keys: Keys, data: ArrayLike) -> Keys:
    """An independent stream for each image."""
    return jax.vmap(jax.random.fold_in, (0, None))(keys, data)


def device_mean(tree: Tree, axis_name: str | None) -> Tree:
    """The mean over devices of every floating-point leaf that is not `Frozen`.

    The leaves of one dtype are joined for one all-reduce, since each costs a round trip.
    """
    if axis_name is None:
        return tree
    leaves, structure = jax.tree.flatten(tree, is_leaf=lambda node: isinstance(node, Frozen))
    groups = collections.defaultdict(list)
    is_alone = jax.lax.axis_size(axis_name) == 1  # Then joining leaves would only copy them.
    for at, leaf in enumerate(leaves):
        if not isinstance(leaf, Frozen) and jnp.issubdtype(jnp.result_type(leaf), jnp.inexact):
            groups[at if is_alone else jnp.result_type(leaf)].append(at)
    for places in groups.values():
        joined, split = ravel_pytree([leaves[at] for at in places])
        for at, mean in zip(places, split(jax.lax.pmean(joined, axis_name)), strict=True):
            leaves[at] = mean
    return jax.tree.unflatten(structure, leaves)


def batch_mean(
    values: Float[Array, "..."], mask: Bool[Array, "*masks B"], axis_name: str | None
) -> Float[Array, "*masks"]:
    """The mean of `values` over the unmasked images of all devices, or 0 if there are none."""
    total, count = device_mean(
        (jnp.sum(jnp.where(mask, values, 0), axis=-1), jnp.sum(mask, axis=-1, dtype=values.dtype)),
        axis_name,
    )
    return total / jnp.where(count > 0, count, 1)


def total(tree: Tree, axis_name: str | None) -> Tree:
    """The sum over devices."""
    return tree if axis_name is None else jax.lax.psum(tree, axis_name)
