"""Training batches on the devices."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, UInt8

from bda_jax import Batch, Partners
from launch.data import limits
from launch.data.arrays import Split
from launch.data.batch_rows import Plan, RowChooser, Rows
from launch.runtime import devices, hosts

_WINDOW = 1024
"""Steps whose row numbers go to the devices in one transfer."""


class Feed(NamedTuple):
    """Inside the compiled step, `batch(shared, own, step)` gives one device's batch.

    `shared` is on every device. `inputs(steps)` gives the `own` that serves a range of steps,
    split over devices.
    """

    shared: Any
    inputs: Callable[[range], Any]
    batch: Callable[[Any, Any, Int[Array, ""]], Batch]


def as_pixels(images: UInt8[ArrayLike, "N H W C"]) -> Float[Array, "N H W C"]:
    """In [-1, 1]."""
    return jnp.asarray(images).astype(jnp.float32) / 127.5 - 1


def as_batch(picked: Split, rows: Any) -> Batch:
    """The images picked by `rows`, with pixels in [-1, 1] and the padding masked."""
    images, rows = as_pixels(picked.images), jnp.asarray(rows)
    return Batch(images, jnp.asarray(picked.labels), rows != devices.PADDING, jnp.maximum(rows, 0))


def with_companions(picked: Any, rows: Rows) -> Batch:
    """`as_batch`, with the partners and the synthetic images. `picked` has a split for each."""
    batch = as_batch(picked.own, rows.own)
    if rows.same_class is not None:
        images = as_pixels(picked.same_class.images), as_pixels(picked.other.images)
        batch = batch._replace(partners=Partners(*images, jnp.maximum(picked.other.labels, 0)))
    if rows.synthetic is not None:
        batch = batch._replace(synthetic=as_batch(picked.synthetic, rows.synthetic))
    return batch


def _table(chooser: RowChooser, steps: range, batch_size: int) -> Rows:
    """Each local device's row numbers [D, T, B], with a step's at `step % len(steps)`."""
    return jax.tree.map(
        lambda rows: devices.own(devices.deal(np.roll(rows, steps.start, axis=0), batch_size)),
        chooser(steps),
    )


def _at_step(tree: Any, table: Rows, step: Int[Array, ""]) -> Any:
    return jax.tree.map(operator.itemgetter(step % len(table.own)), tree)


def resident(train: Split, plan: Plan) -> Feed:
    """The images stay on the devices, and only row numbers travel."""
    window, sent, chooser = range(0), None, RowChooser(train.labels, plan)

    def inputs(steps: range) -> Any:
        nonlocal window, sent
        if steps[0] not in window or steps[-1] not in window:
            window = range(steps.start, steps.start + _WINDOW)
            sent = devices.shard(_table(chooser, window, plan.batch_size))
        return sent

    def batch(shared: Split, table: Rows, step: Int[Array, ""]) -> Batch:
        rows = _at_step(table, table, step)
        return with_companions(jax.tree.map(shared.take, rows), rows)

    return Feed(devices.replicate(train), inputs, batch)


def streamed(train: Split, plan: Plan) -> Feed:
    """The host picks the batches, while the devices work on the ones before."""
    chooser = RowChooser(train.labels, plan)

    def inputs(steps: range) -> tuple[Any, Rows]:
        table = _table(chooser, steps, plan.batch_size)
        return devices.shard((jax.tree.map(train.take, table), table))

    def batch(shared: None, own: tuple[Any, Rows], step: Int[Array, ""]) -> Batch:
        return with_companions(*_at_step(own, own[1], step))

    return Feed(None, inputs, batch)


def choose(train: Split, plan: Plan) -> Feed:
    """Choose by size alone: the feeds round differently, and a resumed run may read otherwise."""
    size = train.images.nbytes
    if all(hosts.exchange(size <= devices.resident_bytes() and not limits.is_large(size))):
        return resident(train._replace(images=train.images[:]), plan)
    return streamed(train, plan)
