"""The training loop. It knows an `Algorithm`, and nothing of what is inside."""

import collections
import contextlib
import functools
import math
import signal
import sys
import time
from collections.abc import Iterator

import jax
from tqdm import tqdm

from bda_jax.interfaces import Metrics
from launch import checkpoints, devices
from launch.checkpoints import Checkpoint
from launch.console import UserError, notice
from launch.data import feed
from launch.data.splits import Dataset
from launch.logbook import Logbook
from launch.model import Model
from launch.sample_watch import SampleWatch
from launch.workdir import Workdir

_DISPATCHES_AHEAD = 2
"""How far the host may run ahead of the devices: they never idle, and the bar stays true."""


@contextlib.contextmanager
def _deferred_stop() -> Iterator[list[int]]:
    """Collect the first SIGINT or SIGTERM, so that the loop can save. A second acts as usual."""
    received: list[int] = []

    def defer(number: int, frame: object) -> None:
        received.append(number)
        signal.signal(number, usual[number])

    stops: tuple[int, ...] = signal.SIGINT, signal.SIGTERM
    usual = {number: signal.signal(number, defer) for number in stops}
    try:
        yield received
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


def _finite(metrics: Metrics, step: int) -> dict[str, float | None]:
    figures = {name: float(value) for name, value in jax.device_get(metrics).items()}
    for name, value in figures.items():
        if not math.isfinite(value):
            raise UserError(f"At step {step}, {name} is {value}. {checkpoints.DIVERGED}")
    return dict(figures)


def train(model: Model, data: Dataset, start: Checkpoint, workdir: Workdir) -> Checkpoint:
    """Train from `start` to `config.steps`, with logs and checkpoints on the way."""
    config = model.config
    step, train_seconds = int(start.state.step), start.train_seconds
    state = devices.replicate(start.state)
    batches = feed.choose(data.train, config.batch_size, config.seed)
    compiled = functools.cache(functools.partial(model.compile_steps, batches))
    watch = SampleWatch(model, data.train, workdir.samples) if model.algorithm.sample else None
    in_flight: collections.deque[Metrics] = collections.deque(maxlen=_DISPATCHES_AHEAD)
    shown: dict[str, str] = {}

    def is_due(interval: int) -> bool:
        return step % interval == 0 or step == config.steps

    def next_steps() -> range:
        """A whole dispatch where one fits before the next pause, so that two lengths compile."""
        intervals = config.log_every, config.eval_every, config.checkpoint_every, config.steps
        free = min(interval - step % interval for interval in intervals)
        count = devices.steps_per_dispatch()
        return range(step, step + (count if free >= count else 1))

    with (
        contextlib.closing(Logbook(workdir, step)) as logbook,
        tqdm(
            total=config.steps,
            initial=step,
            unit="step",
            dynamic_ncols=True,
            mininterval=0.2 if sys.stderr.isatty() else 15,
        ) as bar,
        _deferred_stop() as stop_signals,
    ):
        paused_at, resumed = step, None
        while step < config.steps:
            steps = next_steps()
            try:
                state, metrics = compiled(len(steps))(state, batches.shared, batches.inputs(steps))
            except ValueError as error:  # Models check their shapes when the step is traced.
                raise UserError(f"The config's model does not fit this data: {error}.") from None
            # The first call returns once it has compiled, and compiling is not training.
            resumed = resumed or time.perf_counter()
            step = steps.stop
            in_flight.append(metrics)
            if len(in_flight) == _DISPATCHES_AHEAD:
                jax.block_until_ready(in_flight[0])
            bar.update(len(steps))

            stopping = bool(stop_signals) and step < config.steps
            evaluating = is_due(config.eval_every)
            logging = evaluating or is_due(config.log_every)
            saving = stopping or is_due(config.checkpoint_every)
            if not (logging or saving):
                continue

            jax.block_until_ready(state)
            seconds = time.perf_counter() - resumed
            train_seconds += seconds
            figures = {"step_seconds": seconds / (step - paused_at)} | _finite(metrics, step)
            if evaluating and len(data.val.labels):
                scores = model.scores(state, data.val)
                figures |= {f"val_{name}": score for name, score in scores.items()}
                shown["val_error"] = f"{scores['error']:.2%}"
            if evaluating and watch:
                figures |= watch.look(state, step)
            if logging:
                logbook.write(step, figures)
                if loss := figures.get("classifier_loss"):
                    shown["loss"] = f"{loss:.3f}"
                bar.set_postfix(shown, refresh=False)
            if saving:
                checkpoints.save(workdir.checkpoints, Checkpoint(state, train_seconds))
            if stopping:
                notice(f"Stopped and saved at step {step}. The same command resumes.")
                raise SystemExit(128 + stop_signals[0])
            paused_at, resumed = step, time.perf_counter()
    return Checkpoint(state, train_seconds)
