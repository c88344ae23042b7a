"""The labels and the models at one moment, so that all of a reply agrees."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping

import numpy as np
from jaxtyping import Bool

from launch.label_page import stopping
from launch.label_page.stopping import Evidence, Outlook
from launch.label_page.store import ASKED_ALONE, SKIPPED, Mark, Marks
from launch.label_page.verdict import Guesses, Verdict


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """Guesses have the classes' present names, whatever those were at their fit.

    Attributes:
        files: Each row's id in `marks`.
        target: The most wrong labels that the user accepts in the download.
        knows_names: Whether the quick model can guess a class that has no label.
    """

    files: list[str]
    faults: Mapping[int, str]
    marks: Marks
    classes: tuple[str, ...]
    quick: Guesses
    verdict: Verdict | None
    target: int
    knows_names: bool

    def is_like(self, other: "Snapshot") -> bool:
        """Each of the parts is replaced whole when it changes."""
        parts = "faults", "marks", "classes", "quick", "verdict"
        is_same = all(getattr(self, part) is getattr(other, part) for part in parts)
        return is_same and self.target == other.target

    def label(self, row: int) -> str | None:
        mark = self.marks.get(self.files[row])
        return mark and mark.label

    @functools.cached_property
    def is_open(self) -> Bool[np.ndarray, " N"]:
        """Whether an image can be read, and waits for a person's decision."""
        is_open = np.array([file not in self.marks for file in self.files])
        is_open[[*self.faults]] = False
        return is_open

    def open(self, rows: Iterable[int]) -> list[int]:
        return [int(row) for row in rows if self.is_open[row]]

    @property
    def is_current(self) -> bool:
        """Whether the full fit has every label."""
        return self.verdict is not None and self.verdict.guesses.marks is self.marks

    @functools.cached_property
    def full(self) -> Guesses | None:
        """The last full fit's guesses, unless it lacks a class that the quick model can name."""
        if self.verdict is None:
            return None
        full = self.verdict.guesses.renamed(self.marks, self.classes)
        lacks_names = self.knows_names and len(full.classes) < len(self.classes)
        return None if lacks_names or not full.classes else full

    @functools.cached_property
    def latest(self) -> Guesses:
        """The guesses that know most labels."""
        if self.is_current and self.full:
            return self.full
        return self.quick.renamed(self.marks, self.classes)

    @property
    def final(self) -> Guesses:
        """The guesses of the download."""
        return self.full or self.latest

    def guess(self, guesses: Guesses, row: int) -> tuple[str | None, float | None]:
        """The quick model only repeats a label that it was given, so that is no guess."""
        if guesses is not self.full and self.files[row] in (guesses.marks or ()):
            return None, None
        return guesses.at(row)

    @functools.cached_property
    def outlook(self) -> Outlook | None:
        """What the download's guesses are worth, once a full fit has enough random labels."""
        if self.verdict is None or self.full is None:
            return None
        places = self.full.log_probs.argmax(axis=1)
        second_opinion = self.verdict.second_opinion.renamed(self.marks, self.classes).log_probs
        guesses = np.array(self.full.classes, object)[places]
        marks = [self.marks.get(file, Mark(SKIPPED, "chosen")) for file in self.files]
        labels, how, firsts = np.array(marks, object).T
        is_scored = (labels != SKIPPED) & np.isin(how, ASKED_ALONE)
        is_scored[[*self.faults]] = False
        evidence = Evidence(
            confidence=np.exp(second_opinion[np.arange(len(places)), places]),
            is_open=self.is_open,
            is_scored=is_scored,
            is_random=how == "random",
            is_wrong=guesses != labels,
            was_wrong=guesses != np.where(firsts.astype(bool), firsts, labels),
            groups=self.verdict.groups,
        )
        return stopping.outlook(evidence, self.target)
