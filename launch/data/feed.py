"""Training batches on the devices. A step's batch depends on the seed and the step alone."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from bda_jax import Batch
from launch import devices
from launch.data.arrays import Split

_WINDOW = 1024
"""Steps whose row numbers go to the devices in one transfer."""


class Feed(NamedTuple):
    """Inside the compiled step, `batch(shared, own, step)` gives one device's batch.

    `shared` is on every device. `inputs(first_step)` yields each step's `own`, split over devices.
    """

    shared: Any
    inputs: Callable[[int], Iterator[Any]]
    batch: Callable[[Any, Any, Int[Array, ""]], Batch]


def as_batch(picked: Split, rows: Any) -> Batch:
    """The images picked by `rows`, with pixels in [-1, 1] and the padding masked."""
    images = jnp.asarray(picked.images).astype(jnp.float32) / 127.5 - 1
    rows = jnp.asarray(rows)
    return Batch(images, jnp.asarray(picked.labels), rows != devices.PADDING, jnp.maximum(rows, 0))


@functools.lru_cache(maxsize=2)
def epoch_order(seed: int, epoch: int, count: int) -> Int[np.ndarray, " N"]:
    return np.random.RandomState([seed, epoch]).permutation(count)


def rows_of(steps: range, batch_size: int, count: int, seed: int) -> Int[np.ndarray, "T B"]:
    """Batches cut from an endless line of shuffled epochs, so that no image is ever dropped."""
    first, stop = steps.start * batch_size, steps.stop * batch_size
    pieces = [
        epoch_order(seed, epoch, count)[max(first - epoch * count, 0) : stop - epoch * count]
        for epoch in range(first // count, (stop - 1) // count + 1)
    ]
    return np.concatenate(pieces).reshape(len(steps), batch_size)


def resident(train: Split, batch_size: int, seed: int) -> Feed:
    """The images stay on the devices, and only row numbers travel."""

    def inputs(first_step: int) -> Iterator[Array]:
        for start in itertools.count(first_step - first_step % _WINDOW, _WINDOW):
            rows = rows_of(range(start, start + _WINDOW), batch_size, len(train.labels), seed)
            table = devices.shard(devices.deal(rows, batch_size))
            yield from itertools.repeat(table, start + _WINDOW - max(start, first_step))

    def batch(shared: Split, table: Int[Array, "T B"], step: Int[Array, ""]) -> Batch:
        rows: Any = table[step % _WINDOW]
        return as_batch(shared.take(rows), rows)

    return Feed(devices.replicate(train), inputs, batch)


def streamed(train: Split, batch_size: int, seed: int) -> Feed:
    """The host picks each batch, while the devices work on the one before."""

    def inputs(first_step: int) -> Iterator[tuple[Split, np.ndarray]]:
        for step in itertools.count(first_step):
            rows = rows_of(range(step, step + 1), batch_size, len(train.labels), seed)[0]
            rows = devices.deal(rows, batch_size)
            yield devices.shard((train.take(rows), rows))

    return Feed(None, inputs, lambda shared, own, step: as_batch(*own))


def choose(train: Split, batch_size: int, seed: int) -> Feed:
    fits = train.images.nbytes <= devices.resident_bytes()
    return (resident if fits else streamed)(train, batch_size, seed)
