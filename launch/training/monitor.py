"""What a run in a workdir does between its steps: logs, validation scores and checkpoints.

Only the loop's thread gives the devices work, so every device and host has it in the same order.
The background reads what they give back, scores it and writes it, a step's log before its
checkpoint. Its errors are raised at a pause, which every host leaves by a `hosts.exchange`.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from bda_jax import TrainState
from bda_jax.metrics import classification_scores
from launch.data.examples import Dataset
from launch.runtime import devices, heap, hosts, stops
from launch.runtime.console import notice
from launch.training.compiled import Compiled
from launch.training.loop import Figures, Monitor, finite
from launch.training.progress import Progress
from launch.training.sample_watch import SampleWatch
from launch.workdir import checkpoints
from launch.workdir.checkpoints import Snapshot
from launch.workdir.folder import Workdir
from launch.workdir.logbook import Logbook

_DISPATCHES_PER_POLL = 10
"""How often several processes ask each other about signals, for which the devices must wait."""


class WorkdirMonitor(Monitor):
    """It watches a loop that starts from `step`, inside its `watching` block."""

    def __init__(self, compiled: Compiled, data: Dataset, workdir: Workdir, step: int) -> None:
        self._compiled, self._config = compiled, compiled.config
        self._val = data.unseen(data.val)
        self._samples = SampleWatch(compiled, data, workdir) if compiled.algorithm.sample else None
        self._logbook, self._saver = Logbook(workdir, step), checkpoints.Saver(workdir.checkpoints)
        self._polls = itertools.cycle(range(_DISPATCHES_PER_POLL if hosts.several() else 1))
        self._step = step
        self._unsaved: Snapshot | None = None
        self._progress = Progress(self._config, compiled.task, step)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Defer signals. At the end, save the last pause, and exit if a signal has come."""
        with stops.deferred(), contextlib.closing(self._logbook), self._saver, self._progress:
            yield
            self._save()
            self._saver.wait()
            # If the writer could not save, the others end here with its error.
            if status := stops.status():
                saved = " and saved" if self._step else ""
                notice(f"Stopped{saved} at step {self._step}. The same command resumes.")
                raise SystemExit(status)

    def _is_due(self, interval: int) -> bool:
        return self._step % interval == 0 or self._step == self._config.steps

    def wants_pause(self, state: TrainState, steps: range) -> bool:
        self._step, config = steps.stop, self._config
        self._progress.advance(len(steps))
        if any(map(self._is_due, (config.eval_every, config.log_every, config.checkpoint_every))):
            return True
        if next(self._polls):
            return False
        if hosts.several():
            jax.block_until_ready(state)
        return self.should_stop()

    def should_stop(self) -> bool:
        return bool(stops.status())

    def pause(self, latest: Snapshot, steps: range, figures: Figures) -> None:
        is_evaluating = self._is_due(self._config.eval_every)
        is_saving = self._is_due(self._config.checkpoint_every)
        if is_evaluating or is_saving:
            heap.trim()
        if is_saving:
            self._saver.wait()  # So that a slow disk does not pile up copies of the state.
        self._saver.raise_if_failed()
        if is_evaluating or self._is_due(self._config.log_every):
            self._progress.show(self._step, figures["step_seconds"])
            coming = self._start_evaluating(latest.state, steps) if is_evaluating else []
            times = {"train_seconds": latest.train_seconds, "wall_seconds": latest.wall_seconds}
            self._saver.submit(self._log, self._step, figures, coming, times)
        self._unsaved = latest
        if is_saving:
            self._save()
        if not devices.overlaps_with_host():
            self._saver.wait()
        if is_evaluating or is_saving:
            heap.trim()

    def _start_evaluating(self, state: TrainState, steps: range) -> list[Callable[[], Any]]:
        """Return functions that each wait for some figures."""
        coming: list[Callable[[], Any]] = []
        if len(self._val):
            log_probs = self._compiled.start_log_probs(state, self._val.images)
            coming.append(lambda: self._scores(log_probs(), steps))
        if self._samples:
            coming.append(self._samples.look(state, self._step))
        return coming

    def _scores(self, log_probs: Float[np.ndarray, "N K"], steps: range) -> Figures:
        scores = classification_scores(log_probs, self._val.labels)
        return finite({f"val_{name}": score for name, score in scores.items()}, steps)

    def _log(
        self, step: int, figures: Figures, coming: list[Callable[[], Any]], times: Figures
    ) -> None:
        for awaited in coming:
            figures = figures | awaited()
        if devices.is_writer():
            self._logbook.write(step, figures | times)
        if (error := figures.get("val_error")) is not None:
            self._progress.show_error(error)

    def _save(self) -> None:
        if self._unsaved and devices.is_writer():
            self._saver.save(self._unsaved)
            self._unsaved = None
