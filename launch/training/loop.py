"""The training loop, for any `Algorithm`: steps, logs, validation scores and checkpoints."""

import collections
import contextlib
import itertools
import math
import sys
import time
from collections.abc import Mapping
from typing import Any

import jax
from tqdm import tqdm

from bda_jax._core.groups import shares
from bda_jax.interfaces import Metrics
from bda_jax.metrics import classification_scores, fit_temperature
from launch.data.examples import Dataset
from launch.runtime import devices, heap, hosts, stops
from launch.runtime.console import UserError, notice
from launch.training.model import Model
from launch.training.sample_watch import SampleWatch
from launch.training.stepper import Stepper
from launch.workdir import checkpoints
from launch.workdir.checkpoints import Checkpoint
from launch.workdir.folder import Workdir
from launch.workdir.logbook import Logbook

_DISPATCHES_PER_POLL = 10
"""How often several processes ask each other about signals, for which the devices must wait."""
_STEPS_PER_TRIM = 20


def finite(figures: Mapping[str, Any], steps: range) -> dict[str, float | None]:
    """The figures as floats, once they are ready, unless `steps` have diverged."""
    floats = {k: None if v is None else float(v) for k, v in jax.device_get(figures).items()}
    for name, value in floats.items():
        if value is not None and not math.isfinite(value):
            when = "At" if len(steps) == 1 else "By"
            raise UserError(f"{when} step {steps.stop}, {name} is {value}. {checkpoints.DIVERGED}")
    return floats


def train(
    model: Model, stepper: Stepper, data: Dataset, start: Checkpoint, workdir: Workdir
) -> Checkpoint:
    """Train from `start`, whose state is on the devices, to `config.steps`."""
    config, writes = model.config, devices.is_writer()
    state, step, train_seconds = start.state, int(start.state.step), start.train_seconds
    origin, temperature = time.perf_counter() - (start.wall_seconds or 0), None
    watch = SampleWatch(model, data, workdir) if model.algorithm.sample else None
    in_flight: collections.deque[tuple[Metrics, range]] = collections.deque()
    most_in_flight = devices.dispatches_in_flight()
    polls = itertools.cycle(range(_DISPATCHES_PER_POLL if hosts.several() else 1))
    val = data.unseen(data.val)
    shown: dict[str, str] = {}

    def is_due(interval: int) -> bool:
        return step % interval == 0 or step == config.steps

    def save(checkpoint: Checkpoint) -> None:
        saver.save(checkpoint)
        # On a CPU the save shares the step's cores, and its copy would add to the step's memory.
        if not devices.has_accelerator():
            saver.wait()

    def is_told_to_stop() -> bool:
        if next(polls):
            return False
        if hosts.several():
            jax.block_until_ready(state)
        return bool(stops.status())

    with (
        stops.deferred(),
        contextlib.closing(Logbook(workdir, step)) as logbook,
        checkpoints.Saver(workdir.checkpoints) as saver,
        tqdm(
            total=config.steps,
            initial=step,
            unit="step",
            dynamic_ncols=True,
            mininterval=0.2 if sys.stderr.isatty() else 15,
            disable=not writes,
        ) as bar,
    ):
        latest, paused_at, saved_at = start, step, step
        status, resumed = stops.status(), time.perf_counter()
        while step < config.steps and not status:
            steps = stepper.next_steps(step)
            state, metrics = stepper(state, steps)
            step = steps.stop
            in_flight.append((metrics, steps))
            if len(in_flight) == most_in_flight:
                losses = finite(*in_flight.popleft())
            with contextlib.suppress(OSError):  # As in `notice`.
                bar.update(len(steps))

            if step % _STEPS_PER_TRIM == 1 and not devices.has_accelerator():
                heap.trim()
            evaluating = is_due(config.eval_every)
            logging = evaluating or is_due(config.log_every)
            saving = is_due(config.checkpoint_every)
            if not (logging or saving or is_told_to_stop()):
                continue

            jax.block_until_ready(state)
            seconds = time.perf_counter() - resumed
            train_seconds += seconds
            while in_flight:
                losses = finite(*in_flight.popleft())
            if evaluating or saving:
                heap.trim()
            figures = {"step_seconds": seconds / (step - paused_at)} | losses
            if evaluating and len(val):
                log_probs = model.log_probs(state, val.images)
                scores = classification_scores(log_probs, val.labels)
                figures |= finite({f"val_{k}": score for k, score in scores.items()}, steps)
                shown["val_error"] = f"{scores['error']:.2%}"
                if step == config.steps and config.calibrate:
                    temperature = fit_temperature(log_probs, val.labels, shares(val.groups))
            if evaluating and watch:
                figures |= watch.look(state, step)
            latest = Checkpoint(state, train_seconds, time.perf_counter() - origin, temperature)
            saver.raise_if_failed()
            if logging and writes:
                times = {"train_seconds": train_seconds, "wall_seconds": latest.wall_seconds}
                logbook.write(step, figures | times)
                if loss := figures.get("classifier_loss"):
                    shown["loss"] = f"{loss:.3f}"
                bar.set_postfix(shown, refresh=False)
            if saving and writes:
                save(latest)
                saved_at = step
            if evaluating or saving:
                heap.trim()
            status = stops.status()
            paused_at, resumed = step, time.perf_counter()

        if writes and saved_at != step:
            save(latest)
        saver.wait()
        # If the writer could not save, the others end here with its error.
        if status := stops.status():
            saved = " and saved" if step else ""
            notice(f"Stopped{saved} at step {step}. The same command resumes.")
            raise SystemExit(status)
    return latest
