"""What the page's models have said of the pool, under the classes' names of that moment."""

import collections
from collections.abc import Sequence
from typing import NamedTuple, Self, cast

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from bda_jax._core.groups import Groups
from launch.data.examples import Pixels, digests_of
from launch.inference import suggestions, uncertainty
from launch.inference.predictor import Predictor
from launch.label_page.store import Marks
from launch.models.closed_form import ClosedForm


def numbered_labels(
    marks: Marks, files: Sequence[str], classes: Sequence[str]
) -> Int[np.ndarray, " N"]:
    """Return each file's place among the `classes`, or -1."""
    numbers = {name: k for k, name in enumerate(classes)}
    return np.array([numbers.get(marks[x].label, -1) if x in marks else -1 for x in files])


class Guesses(NamedTuple):
    """For the pool's first rows, given these `marks`. `log_probs` may have no rows."""

    marks: Marks | None = None
    classes: tuple[str, ...] = ()
    log_probs: Float[np.ndarray, "N K"] = np.zeros((0, 1))

    def at(self, row: int) -> tuple[str | None, float | None]:
        """Return the likeliest class and its probability, if the row has a guess."""
        if row >= len(self.log_probs):
            return None, None
        return self.classes[self.log_probs[row].argmax()], float(np.exp(self.log_probs[row].max()))

    def present_names(self, marks: Marks) -> list[str]:
        """Return for each class the label that most of its images have in `marks`.

        That follows any series of renamings, merges and undos.
        """
        votes = {name: collections.Counter({name: 0}) for name in self.classes}
        for file, then in (self.marks or {}).items():
            if then.label in votes and (now := marks.get(file)) and now.has_class:
                votes[then.label][now.label] += 1
        return [votes[name].most_common(1)[0][0] for name in self.classes]

    def renamed(self, marks: Marks, classes: tuple[str, ...]) -> "Guesses":
        """Return the guesses among those of the present `classes` that they know."""
        names = np.array(self.present_names(marks), object)
        known = tuple(name for name in dict.fromkeys(names) if name in classes)
        if not known or not len(self.log_probs):
            return Guesses(self.marks)
        if len(known) == len(names):
            return self._replace(classes=known)
        merged = [np.logaddexp.reduce(self.log_probs[:, names == name], axis=1) for name in known]
        return Guesses(self.marks, known, scipy.special.log_softmax(np.stack(merged, 1), axis=1))


class Verdict(NamedTuple):
    """What the full fit says.

    Attributes:
        guesses: That of a labelled image is held out, so none repeats the label that it was given.
        second_opinion: The quick model's on the same labels, held out likewise.
        groups: Of near copies and of patients.
        unfamiliar: Rows, the least familiar first.
        suspects: The rows whose labels it disputes, the most suspect first.
    """

    guesses: Guesses
    second_opinion: Guesses
    groups: Groups
    is_accepted: Bool[np.ndarray, " N"]
    unfamiliar: Int[np.ndarray, " U"]
    suspects: list[int]
    predictor: Predictor
    rows_of_digest: dict[int, list[int]]

    @classmethod
    def of(
        cls,
        predictor: Predictor,
        pixels: Pixels,
        features: Float[np.ndarray, "N D"],
        groups: Groups,
        files: Sequence[str],
        marks: Marks,
        max_error: float,
    ) -> Self:
        """`features` are the quick model's, and `files` has each row's id in `marks`."""
        reference, judged = predictor.reference, predictor.judge(pixels)
        assert judged.novelty is not None
        rows_of: dict[int, list[int]] = collections.defaultdict(list)
        for row, digest in enumerate(digests_of(pixels).tolist()):
            rows_of[digest].append(row)
        # An unlabelled copy of a labelled image is no training image, and keeps its guess.
        rows_of = {x: [r for r in rows if files[r] in marks] or rows for x, rows in rows_of.items()}

        def pool_rows(training_row: int) -> list[int]:
            return rows_of.get(int(reference.digests[training_row]), [])

        log_probs, examined = judged.log_probs.copy(), predictor.examined
        held_out = cast(ClosedForm, predictor.model).fit.held_out()
        for training_row, own in zip(held_out.rows, held_out.log_probs, strict=True):
            log_probs[pool_rows(training_row)] = own
        suspects = [row for at in examined.doubted for row in pool_rows(examined.rows[at])]
        names = predictor.class_names
        labels = numbered_labels(marks, files, names)
        quick = suggestions.guessed(features, labels, len(names), held_out_by=groups)
        order = np.argsort(-judged.novelty)
        return cls(
            Guesses(marks, names, log_probs),
            Guesses(marks, names, log_probs if quick is None else quick),
            groups,
            uncertainty.accepted(judged, reference, max_error),
            order[judged.novelty[order] > (reference.novelty_threshold or np.inf)],
            [*dict.fromkeys(suspects)],
            predictor,
            rows_of,
        )
