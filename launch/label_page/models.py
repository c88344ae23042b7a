"""The two threads behind the page, which never waits for them.

One keeps quick guesses and suggestions up with the labels. The other computes the tokens, and then
makes the run's full fit whenever the labeller pauses.
"""

import dataclasses
import functools
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from launch.data import arrays, limits
from launch.data.examples import Pixels, digests_of
from launch.data.intensities import BYTES
from launch.inference import suggestions, uncertainty
from launch.inference.pool import Pool
from launch.inference.predictor import Predictor
from launch.label_page.store import Mark, Store
from launch.runs import run
from launch.runtime.console import UserError
from launch.workdir.folder import Workdir
from launch.workdir.own_data import Given

_SUGGESTED = 36
_PAUSE_SECONDS, _POLL_SECONDS = 4, 0.02
_FITS_COMPILED = 20
"""Each fit maps some hundreds of compiled pieces, and Linux allows a process 65,530."""

Marks = dict[str, Mark]


class Guesses(NamedTuple):
    """For the pool's first rows, given these `marks`. `log_probs` may have no rows."""

    marks: Marks | None = None
    classes: tuple[str, ...] = ()
    log_probs: Float[np.ndarray, "N K"] = np.zeros((0, 1))


class Verdict(NamedTuple):
    """What the full fit says. `suspects` has the class that it prefers, most suspect first."""

    guesses: Guesses
    is_accepted: Bool[np.ndarray, " N"]
    unfamiliar: Int[np.ndarray, " M"]
    suspects: dict[int, str]
    predictor: Predictor
    row_of_digest: dict[int, int]


class _Closed(Exception):
    pass


class Models:
    """The pool's rows are the random draws in turn, and `in_order` sorts them as in their folder.

    Attributes:
        files: Each row's id in the store.
        showing: The row on the screen, which new suggestions take as covered.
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
        self.result: dict[str, Any] = {}
        self.problem, self.is_fitting, self.is_encoded = "", False, False
        self._fitted: Marks | None = None
        self._changed, self._is_closing, self._fits = time.monotonic(), False, 0
        limits.check_prepared(len(pool), pool.record.data.image_shape, pool.config.unlabelled)
        self._pixels = np.zeros((len(pool), *pool.record.data.image_shape), np.uint8)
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

    @property
    def guesses(self) -> Guesses:
        """The full fit's, unless it is behind the labels, or lacks a class that a name finds."""
        full, store = self.verdict.guesses if self.verdict else Guesses(), self.store
        lacks_names = self.pool.config.text_prior and len(full.classes) < len(store.classes)
        return full if full.marks is store.marks and not lacks_names else self.quick

    @property
    def can_fit(self) -> bool:
        return len({mark.label for mark in self.store.marks.values()} - {""}) > 1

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
        vectors, groups = pool.vectors, pool.groups
        while not self._is_closing:
            time.sleep(_POLL_SECONDS)
            marks, classes = self.store.marks, self.store.classes
            # While tokens arrive, it is enough to look again when there are a third more.
            if len(pool.vectors) > 1.3 * len(vectors) or pool.groups is not groups:
                groups, vectors = pool.groups, pool.vectors
                features = suggestions.standardised(vectors, pool.embedding_size)
            elif marks is self.quick.marks:
                continue
            self._changed, guesses = time.monotonic(), Guesses(marks, classes)
            if count := len(vectors):
                own = [*map(marks.get, self.files[:count])]
                numbers = {name: k for k, name in enumerate(classes)}
                labels = np.array([numbers.get(mark.label, -1) if mark else -1 for mark in own])
                scores = suggestions.zero_shot(
                    vectors, directions_of(classes) if classes[1:] else None
                )
                log_probs = suggestions.guessed(features, labels, len(classes), scores)
                is_done = np.array([mark is not None for mark in own])
                is_done |= np.isin(np.arange(count), [self.showing, *pool.faults])
                self.suggested = suggestions.chosen(
                    log_probs, features, groups[:count], is_done, _SUGGESTED
                )
                guesses = guesses if log_probs is None else Guesses(marks, classes, log_probs)
            self.quick = guesses

    def _keep(self, rows: np.ndarray, pixels: Pixels) -> None:
        self._pixels[rows] = pixels
        if self._is_closing and not self.can_fit:
            raise _Closed

    def _keep_fitting(self) -> None:
        self.pool.encode(self._keep)
        self.is_encoded = True
        while not (self._is_closing and self._fitted is self.store.marks):
            time.sleep(_POLL_SECONDS)
            has_paused = self.quick.marks is self.store.marks
            has_paused &= time.monotonic() - self._changed > _PAUSE_SECONDS
            if self._fitted is not self.store.marks and (has_paused or self._is_closing):
                self._fitted, self.problem, self.is_fitting = self.store.marks, "", True
                self._guarded(self._fit)
                self.is_fitting = False

    def _fit(self) -> None:
        marks, (chosen, like) = self.store.marks, self.pool.record[:2]
        if not self.can_fit:
            self.result, self.verdict = {}, None
            return remove_model(self.workdir)
        self._fits += 1
        if self._fits % _FITS_COMPILED == 0:
            jax.clear_caches()
        # In the folder's order, as `launch.train` would read them.
        rows = [row for row in self.in_order if row not in self.pool.faults]
        pool: Any = self.pool.images
        if like.pixel_range == BYTES:  # Prepared pixels of another range would be scaled twice.
            pool = dataclasses.replace(pool, open=self._pixels.__getitem__)
        given = Given(pool=arrays.take(pool, rows), form=like.form)
        # The labels are a person's work, and the model is not, whatever has become of its images.
        predictor, self.result = run.train(chosen, self.workdir, given, overwrite=True)
        if not self._is_closing:
            self.verdict = self._judged(cast(Predictor, predictor), marks)

    def _judged(self, predictor: Predictor, marks: Marks) -> Verdict:
        reference, names = predictor.reference, predictor.class_names
        judged = predictor.judge(self._pixels)
        assert judged.novelty is not None
        row_of = {digest: row for row, digest in enumerate(digests_of(self._pixels))}
        examined = predictor.examined
        suspects = {
            row_of[digest]: names[examined.log_probs[at].argmax()]
            for at in examined.doubted
            if (digest := reference.digests[examined.rows[at]]) in row_of
        }
        order = np.argsort(-judged.novelty)
        return Verdict(
            Guesses(marks, names, judged.log_probs),
            uncertainty.accepted(judged, reference, self.max_error),
            order[judged.novelty[order] > (reference.novelty_threshold or np.inf)],
            suspects,
            predictor,
            row_of,
        )


def remove_model(workdir: Workdir) -> None:
    """It is not that of the labels and the settings, and nothing in it is a person's work."""
    for path in *workdir.final_files, workdir.manifest_file, workdir.model_file:
        path.unlink(missing_ok=True)
