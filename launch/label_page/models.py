"""The two threads behind the page, which never waits for them.

One keeps quick guesses and suggestions up with the labels. The other computes the tokens, and then
makes the run's full fit whenever the labeller pauses, or the labels have grown by half.
"""

import functools
import math
import threading
import time
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np

from bda_jax.metrics import copies
from launch.data import arrays, sources
from launch.data.examples import Examples
from launch.inference import suggestions
from launch.inference.pool import Pool
from launch.inference.predictor import Predictor
from launch.label_page import last_fit
from launch.label_page.snapshot import Snapshot
from launch.label_page.store import NO_CLASS, Marks, Store
from launch.label_page.verdict import Guesses, Verdict, numbered_labels
from launch.runs import run
from launch.runtime.console import UserError
from launch.workdir.folder import Workdir
from launch.workdir.own_data import Given

_SUGGESTED = 36
_PAUSE_SECONDS, _POLL_SECONDS = 4, 0.02
_GROWTH, _FEWEST_TO_GROW = 1.5, 40
_FITS_COMPILED = 20
"""Each fit maps some hundreds of compiled pieces, and Linux allows a process 65,530."""


class _Closed(Exception):
    pass


class Models:
    """The pool's rows are the random draws in turn, and `in_order` sorts them as in their folder.

    Attributes:
        files: Each row's id in the store.
        showing: The row on the screen, which new suggestions take as covered.
        earlier: What the last fit of an earlier sitting said of when to stop, if anything.
    """

    def __init__(
        self,
        pool: Pool,
        files: list[str],
        in_order: list[int],
        store: Store,
        workdir: Workdir,
        max_error: float,
    ) -> None:
        self.in_order, self.ids = in_order, arrays.ids_of(pool.images)
        self.pool, self.store, self.workdir, self.max_error = pool, store, workdir, max_error
        self.files = files
        self.quick, self.suggested, self.showing = Guesses(), np.zeros(0, int), -1
        self.verdict: Verdict | None = None
        self.earlier = last_fit.read(workdir)
        self._snapshot: Snapshot | None = None
        self.result: dict[str, Any] = {}
        self.problem, self.is_fitting, self.is_encoded = "", False, False
        self._fitted: Marks | None = None
        self._changed, self._is_closing, self._fits = time.monotonic(), False, 0
        self._threads = [
            threading.Thread(target=self._guarded, args=[loop], daemon=True)
            for loop in (self._keep_guessing, self._keep_fitting)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Wait until the saved model has every label."""
        self._is_closing = True
        for thread in self._threads:
            thread.join()

    def snapshot(self) -> Snapshot:
        """Return the labels and the models as they are now. It is the same until one changes."""
        store, pool = self.store, self.pool
        default_target = math.floor(self.max_error * (len(pool) - len(pool.faults)))
        with store.lock:
            now = Snapshot(
                files=self.files,
                faults=pool.faults,
                marks=store.marks,
                classes=store.classes,
                quick=self.quick,
                verdict=self.verdict,
                target=default_target if store.target is None else store.target,
                knows_names=pool.config.text_prior,
            )
            if self._snapshot is None or not self._snapshot.is_like(now):
                self._snapshot = now
            return self._snapshot

    @property
    def can_fit(self) -> bool:
        return len({mark.label for mark in self.store.marks.values() if mark.has_class}) > 1

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except _Closed:
            pass
        except Exception as error:
            self.problem = str(error) or repr(error)
            if not isinstance(error, UserError | OSError):
                raise

    def _keep_guessing(self) -> None:
        pool, directions_of = self.pool, functools.cache(self.pool.config.class_directions)
        vectors, groups = pool.vectors[:0], pool.groups
        while not self._is_closing:
            time.sleep(_POLL_SECONDS)
            with self.store.lock:
                marks, classes = self.store.marks, self.store.classes
            # While tokens arrive, it is enough to look again when there are a third more.
            if len(pool.vectors) > 1.3 * len(vectors) or pool.groups is not groups:
                groups, vectors = pool.groups, pool.vectors
                features = suggestions.standardised(vectors, pool.embedding_size)
            elif marks is self.quick.marks:
                continue
            self._changed, guesses = time.monotonic(), Guesses(marks, classes)
            if count := len(vectors):
                labels = numbered_labels(marks, self.files[:count], classes)
                scores = suggestions.zero_shot(
                    vectors, directions_of(classes) if classes[1:] else None
                )
                log_probs = suggestions.guessed(features, labels, len(classes), scores)
                is_done = np.array([file in marks for file in self.files[:count]])
                showing = np.flatnonzero(np.arange(count) == self.showing)
                is_done |= np.isin(np.arange(count), [*showing, *pool.faults])
                rows = suggestions.chosen(log_probs, features, groups[:count], is_done, _SUGGESTED)
                # The labeller may leave that image for another view, which must still offer it.
                self.suggested = np.append(rows, showing)
                guesses = guesses if log_probs is None else Guesses(marks, classes, log_probs)
            self.quick = guesses

    def _stop_if_needless(self, _: int) -> None:
        if self._is_closing and not self.can_fit:
            raise _Closed

    def _keep_fitting(self) -> None:
        self.pool.encode(self._stop_if_needless)
        self.is_encoded = True
        while not (self._is_closing and self._fitted is self.store.marks):
            time.sleep(_POLL_SECONDS)
            has_paused = self.quick.marks is self.store.marks
            has_paused &= time.monotonic() - self._changed > _PAUSE_SECONDS
            is_far_behind = len(self.store.marks) > max(
                _GROWTH * len(self._fitted or ()), _FEWEST_TO_GROW
            )
            is_due = has_paused or is_far_behind or self._is_closing
            if self._fitted is not self.store.marks and is_due:
                self._fitted, self.problem, self.is_fitting = self.store.marks, "", True
                self._guarded(self._fit)
                self.is_fitting = False

    @functools.cached_property
    def _examples(self) -> Examples:
        """The pool, once it is encoded."""
        root = sources.root_of(self.pool.config.unlabelled)
        return Examples.of(self.pool.prepared).named_after(self.pool.images, root)

    def _fit(self) -> None:
        marks, (chosen, like) = self.store.marks, self.pool.record[:2]
        if not self.can_fit:
            self.result, self.verdict, self.earlier = {}, None, None
            return remove_model(self.workdir)
        self._fits += 1
        if self._fits % _FITS_COMPILED == 0:
            jax.clear_caches()
        # In the folder's order, as `launch.train` would read them.
        foreign = {file for file, mark in marks.items() if mark.label == NO_CLASS}
        rows = [row for row in self.in_order if row not in self.pool.faults]
        rows = [row for row in rows if self.files[row] not in foreign]
        given = Given(pool=self._examples.take(np.array(rows, int)), form=like.form)
        # The labels are a person's work, and the model is not, whatever has become of its images.
        predictor, self.result = run.train(chosen, self.workdir, given, overwrite=True)
        self.take(self._verdict_of(cast(Predictor, predictor), marks))

    def _verdict_of(self, predictor: Predictor, marks: Marks) -> Verdict:
        pool, given = self.pool, self.store.groups
        patients = [int(given.get(file, -1 - row)) for row, file in enumerate(self.files)]
        groups = copies.joined(pool.groups, np.array(patients))
        features = suggestions.standardised(pool.vectors, pool.embedding_size)
        return Verdict.of(
            predictor, pool.prepared, features, groups, self.files, marks, self.max_error
        )

    def take(self, verdict: Verdict) -> None:
        """Show this full fit from now on, and after a restart."""
        self.verdict, self.earlier = verdict, None
        last_fit.write(self.workdir, self.snapshot())


def remove_model(workdir: Workdir) -> None:
    """It is not that of the labels and the settings, and nothing in it is a person's work."""
    for path in *workdir.final_files, workdir.manifest_file, workdir.model_file:
        path.unlink(missing_ok=True)
    last_fit.file_of(workdir).unlink(missing_ok=True)
