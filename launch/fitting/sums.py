"""A sparse GP's sums over its training set: on every device of every host, and resumable."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from bda_jax.heads.fit import Inputs
from launch.runtime import devices, heap, hosts, stops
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
    writer = workdir if devices.is_writer() else None

    @functools.partial(
        jax.pmap,
        axis_name=devices.AXIS,
        in_axes=(None, None, 0, 0),
        out_axes=None,
        donate_argnums=0,
    )
    def add(sums: Any, model: Any, x: Any, y: Any) -> Any:
        return jax.tree.map(jnp.add, sums, jax.lax.psum(function(model, x, y), devices.AXIS))

    def batch(step: int) -> tuple[np.ndarray, np.ndarray]:
        rows = devices.own(devices.deal(np.arange(len(labels))[step * size :][:size], size))
        x = inputs[rows.ravel() % len(labels)]
        x = jax.tree.map(lambda part: part.reshape(*rows.shape, *part.shape[1:]), x)
        return x, np.where(rows < 0, -1, labels[rows])

    first = batch(0)
    shapes = jax.eval_shape(function, model, first[0][0], first[1][0])
    if not hosts.several():  # Across processes, `pmap` cannot be lowered on shapes alone.
        require_memory(add.lower(*devices.replicated_shapes((shapes, model)), *first), record.task)
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    start = Progress(record.data.fingerprint, 0, model, zeros)
    start = _resumed(writer, start) if writer else start
    step, steps = hosts.exchange(start.step)[0], record.schedule_steps
    model, sums = devices.replicate(hosts.from_writer(start[2:]))
    del start, zeros
    if writer:
        logbook.rewind(writer, step)
    with (
        stops.deferred() if workdir else contextlib.nullcontext(),
        tqdm(total=steps, initial=step, unit="batch", delay=2, disable=None) as bar,
    ):
        while step < steps:
            sums, step = jax.block_until_ready(add(sums, model, *batch(step))), step + 1
            bar.update()
            status, seen = stops.status(), {"images_seen": min(step * size, len(labels))}
            if writer and step % config.log_every == 0 and step < steps:
                logbook.append(writer, step, seen)
            if writer and (status or step % config.checkpoint_every == 0):
                trees.write(writer.sums_file, Progress(record.data.fingerprint, step, model, sums))
            if status:
                notice(f"Stopped and saved at step {step}. The same command resumes.")
                raise SystemExit(status)
    heap.trim()
    # The solve is one device's work.
    return jax.device_put(jax.device_get((model, sums)))
