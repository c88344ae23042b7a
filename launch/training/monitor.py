"""What a run in a workdir does between its steps: logs, validation scores and checkpoints."""

import contextlib
import itertools
from collections.abc import Iterator

import jax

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
        if is_evaluating:
            figures = figures | self._evaluated(latest.state, steps)
        self._saver.raise_if_failed()
        if devices.is_writer() and (is_evaluating or self._is_due(self._config.log_every)):
            self._log(latest, figures)
        self._unsaved = latest
        if is_saving:
            self._save()
        if is_evaluating or is_saving:
            heap.trim()

    def _evaluated(self, state: TrainState, steps: range) -> Figures:
        figures: Figures = {}
        if len(self._val):
            log_probs = self._compiled.log_probs(state, self._val.images)
            scores = classification_scores(log_probs, self._val.labels)
            figures |= finite({f"val_{name}": score for name, score in scores.items()}, steps)
        if self._samples:
            figures |= self._samples.look(state, self._step)
        return figures

    def _log(self, latest: Snapshot, figures: Figures) -> None:
        times = {"train_seconds": latest.train_seconds, "wall_seconds": latest.wall_seconds}
        self._logbook.write(self._step, figures | times)
        self._progress.show(self._step, figures)

    def _save(self) -> None:
        if self._unsaved and devices.is_writer():
            self._saver.save(self._unsaved)
            self._unsaved = None
            # On a CPU the save shares the step's cores, and its copy would add to their memory.
            if not devices.has_accelerator():
                self._saver.wait()
