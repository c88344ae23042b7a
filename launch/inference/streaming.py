"""Any number of images through a model, with two batches of them in memory at a time."""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import TypeVar

from launch.models.base import FEW_IMAGES, Model
from launch.runtime import console, devices
from launch.runtime.batches import ahead

Batch = TypeVar("Batch")
Scored = TypeVar("Scored")

_CPU_ROWS, _ACCELERATOR_ROWS = 256, 1024
_MOST_BYTES = 256 << 20
_MOST_CACHED = 5000
"""A source of more images adds no tokens to the cache, where they would push out a run's own."""


def batch_rows(model: Model, count: int) -> list[range]:
    """Divide `count` rows so that each is computed just as if the model were given them all."""
    wanted = _ACCELERATOR_ROWS if devices.has_accelerator() else _CPU_ROWS
    wanted = min(wanted, _MOST_BYTES // math.prod(model.record.data.image_shape))
    size = max(wanted // model.network.batch_size, 1) * model.network.batch_size
    # A few last rows join the others. Alone they would get another program, which rounds otherwise.
    starts = range(0, max(count - min(size, FEW_IMAGES), 1), size)
    return [*itertools.starmap(range, itertools.pairwise([*starts, count]))]


def streamed(
    model: Model,
    count: int,
    read: Callable[[range], Batch],
    score: Callable[[range, Batch], Scored],
    description: str = "Scoring",
) -> list[Scored]:
    """Return `score(rows, read(rows))` for each batch. The next is read while one is scored.

    `score` prints no notice, since every batch would repeat it.
    """
    batches, results = batch_rows(model, count), []
    keeping = model.encoder.transient if count > _MOST_CACHED else contextlib.nullcontext
    with console.progress(description, count) as bar:
        for rows, batch in zip(batches, ahead(map(read, batches)), strict=True):
            with console.muted(), keeping():
                results.append(score(rows, batch))
            bar.update(len(rows))
    return results
