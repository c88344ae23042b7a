"""A sparse GP's sums over its training set: on every device of every host, and resumable."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from tqdm import tqdm

from bda_jax.heads.fit import Inputs
from launch.runtime import devices, heap, hosts, stops
from launch.runtime.batches import ahead
from launch.runtime.console import UserError, notice
from launch.training.stepper import require_memory
from launch.workdir import logbook, trees
from launch.workdir.folder import Workdir
from launch.workdir.record import Record
from launch.workdir.reference import Progress


def _resumed(workdir: Workdir, start: Progress) -> Progress:
    try:
        saved = trees.read(workdir.sums_file)
    except FileNotFoundError:
        return start
    except UserError as error:
        notice(f"Starting again. {error}")
        return start
    before, now = (jax.tree.map(np.shape, jax.tree.leaves(x.sums)) for x in (saved, start))
    if (saved.fingerprint, before) != (start.fingerprint, now):
        return start
    notice(f"Resuming from step {saved.step}.")
    return saved


class _DeviceSums:
    """Each device's own running sums, which are only added together when the total is asked for."""

    def __init__(self, function: Callable[..., Any]) -> None:
        def add(sums: Any, counts: Array, model: Any, x: Any, y: Any) -> Any:
            new = function(model, x, y)
            return jax.tree.map(lambda old, part: jnp.where(counts, old, 0) + part, sums, new)

        reduce = functools.partial(jax.lax.psum, axis_name=devices.AXIS)
        self._add = jax.pmap(add, in_axes=(0, 0, None, 0, 0), donate_argnums=0)
        self._reduce = jax.pmap(reduce, devices.AXIS, donate_argnums=0)
        self._is_first = devices.own(np.arange(jax.device_count())) == 0
        self._sums: Any = None
        self._is_total = True

    def lower(self, shapes: Any, model: Any, x: Any, y: Any) -> Any:
        each = jax.tree.map(lambda s: s.update(shape=(len(self._is_first), *s.shape)), shapes)
        return self._add.lower(each, self._is_first, devices.replicated_shapes(model), x, y)

    def start_from(self, total: Any) -> None:
        each = jax.tree.map(lambda x: np.broadcast_to(x, (len(self._is_first), *x.shape)), total)
        self._sums, self._is_total = devices.shard(each), True

    def add(self, model: Any, x: Any, y: Any) -> None:
        # Every device has a copy of a total, and only one of those may count.
        counts = self._is_first | (not self._is_total)
        self._sums, self._is_total = self._add(self._sums, counts, model, x, y), False
        jax.block_until_ready(self._sums)

    def total(self) -> Any:
        """Return the sum over all devices. Every process must call it."""
        if not self._is_total:
            self._sums, self._is_total = self._reduce(self._sums), True
        return jax.tree.map(
            lambda leaf: np.array(leaf.addressable_data(0)).reshape(leaf.shape[1:]), self._sums
        )


def total(
    record: Record,
    workdir: Workdir | None,
    function: Callable[..., Any],
    model: Any,
    inputs: Inputs,
    labels: np.ndarray,
) -> tuple[Any, Any]:
    """Given its first two arguments, a `heads.sparse.Total`. Every process must call it."""
    config, size = record.choice.config, record.choice.config.batch_size
    writer, sums = workdir if devices.is_writer() else None, _DeviceSums(function)

    def batch(step: int) -> tuple[np.ndarray, np.ndarray]:
        rows = devices.own(devices.deal(np.arange(len(labels))[step * size :][:size], size))
        x = inputs[rows.ravel() % len(labels)]
        x = jax.tree.map(lambda part: part.reshape(*rows.shape, *part.shape[1:]), x)
        return x, np.where(rows < 0, -1, labels[rows])

    first = batch(0)
    shapes = jax.eval_shape(function, model, first[0][0], first[1][0])
    if not hosts.several():  # Across processes, `pmap` cannot be lowered on shapes alone.
        require_memory(sums.lower(shapes, model, *first), record.task)
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    start = Progress(record.data.fingerprint, 0, model, zeros)
    start = _resumed(writer, start) if writer else start
    step, steps = hosts.exchange(start.step)[0], record.schedule_steps
    model, so_far = hosts.from_writer(start[2:])
    model = devices.replicate(model)
    sums.start_from(so_far)
    del start, zeros, so_far
    if writer:
        logbook.rewind(writer, step)
    with (
        stops.deferred() if workdir else contextlib.nullcontext(),
        tqdm(total=steps, initial=step, unit="batch", delay=2, disable=None) as bar,
    ):
        for x, y in ahead(map(batch, range(step, steps))):
            sums.add(model, x, y)
            step += 1
            bar.update()
            status, seen = stops.status(), {"images_seen": min(step * size, len(labels))}
            if writer and step % config.log_every == 0 and step < steps:
                logbook.append(writer, step, seen)
            if workdir and (status or step % config.checkpoint_every == 0):
                saved = Progress(record.data.fingerprint, step, model, sums.total())
                if writer:
                    trees.write(writer.sums_file, saved)
                del saved
                hosts.exchange()  # The next collective must not wait for a writer that failed.
            if status:
                notice(f"Stopped and saved at step {step}. The same command resumes.")
                raise SystemExit(status)
    whole = jax.device_get(model), sums.total()
    del sums
    heap.trim()
    # The solve is one device's work.
    return jax.device_put(whole)
