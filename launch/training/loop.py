"""The training loop, for any `Algorithm`."""

import collections
import math
import time
from collections.abc import Mapping
from typing import Any

import jax

from bda_jax import TrainState
from bda_jax.interfaces import Metrics
from launch.runtime import devices, heap
from launch.runtime.console import UserError
from launch.training.stepper import Stepper
from launch.workdir import checkpoints
from launch.workdir.checkpoints import Snapshot

Figures = dict[str, float | None]

_STEPS_PER_TRIM = 20


def finite(figures: Mapping[str, Any], steps: range) -> Figures:
    """Return the figures as floats, once they are ready, unless `steps` have diverged."""
    floats = {k: None if v is None else float(v) for k, v in jax.device_get(figures).items()}
    for name, value in floats.items():
        if value is not None and not math.isfinite(value):
            when = "At" if len(steps) == 1 else "By"
            raise UserError(f"{when} step {steps.stop}, {name} is {value}. {checkpoints.DIVERGED}")
    return floats


class Monitor:
    """What watches the loop. This one, for a run in memory, does nothing."""

    def wants_pause(self, state: TrainState, steps: range) -> bool:
        """Whether the loop should wait for the devices after these steps, and call `pause`."""
        return False

    def pause(self, latest: Snapshot, steps: range, figures: Figures) -> None:
        """Look at the run while the clock of `train_seconds` stands still."""

    def should_stop(self) -> bool:
        """Asked at the start, and after each pause."""
        return False


def train(stepper: Stepper, start: Snapshot, last_step: int, monitor: Monitor) -> Snapshot:
    """Train from `start`, whose state is on the devices, to `last_step` or the monitor's stop."""
    state, step, train_seconds = start.state, int(start.state.step), start.train_seconds
    origin = time.perf_counter() - (start.wall_seconds or 0)
    in_flight: collections.deque[tuple[Metrics, range]] = collections.deque()
    most_in_flight = devices.dispatches_in_flight()
    latest, paused_at = start, step
    is_stopped, resumed = monitor.should_stop(), time.perf_counter()
    while step < last_step and not is_stopped:
        steps = stepper.next_steps(step)
        state, metrics = stepper(state, steps)
        step = steps.stop
        in_flight.append((metrics, steps))
        if len(in_flight) == most_in_flight:
            losses = finite(*in_flight.popleft())
        if step % _STEPS_PER_TRIM == 1 and not devices.has_accelerator():
            heap.trim()
        if not monitor.wants_pause(state, steps) and step < last_step:
            continue

        jax.block_until_ready(state)
        seconds = time.perf_counter() - resumed
        train_seconds += seconds
        while in_flight:
            losses = finite(*in_flight.popleft())
        latest = Snapshot(state, train_seconds, time.perf_counter() - origin)
        monitor.pause(latest, steps, {"step_seconds": seconds / (step - paused_at)} | losses)
        is_stopped = monitor.should_stop()
        paused_at, resumed = step, time.perf_counter()
    return latest
