"""From labels as saved (numbers, text or one-hot) to class indices."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from launch.data import limits, numerals
from launch.data.arrays import Raw, split_called, words_of
from launch.runtime.command import suggestion
from launch.runtime.console import UserError, notice

_MISSING = re.compile(r"|-+|\?+|n/?a|nan|null|#n/a|#[\w/]+[!?]", re.IGNORECASE)
_LIST = re.compile(r"""(\{.*)?\[(['"].*['"]|\d+), ?['"\d].*\]\}?""")
_NO_LABEL = re.compile(r"\b(no|non|not|without|missing) ?label(s|l?ed)?\b")
_UNLABELLED = re.compile(r"\bun ?(labell?ed|label|annotated)")
_OF_A_POOL = re.compile(r"(image|img|photo|picture|file|sample|data|dataset|set|pool)s?|yet")
_MOST_PLAIN_NUMBER = 10

NORMAL_NAMES = "good", "normal", "ok"
UNLABELLED = "unlabelled"
"""What a table may give in place of a label."""
FOR_AMOUNTS = "--config=pretrained_regression, or ImageRegressor, predicts amounts."


class Classes(NamedTuple):
    """The classes that occur in a split: their labels as saved, their names, and each image's."""

    labels: tuple[str, ...]
    names: tuple[str, ...]
    of_image: Int[np.ndarray, " N"]


def tidy(name: str) -> str:
    """Normalise spaces and Unicode. macOS stores an accent apart from its letter."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def names_pool(folder: str) -> bool:
    """Whether a folder's name says that its images have no label, as _unlabeled and no_label do.

    A name such as bottle_without_label is a class, and labeled_and_unlabeled holds everything.
    """
    text = " ".join(words_of(folder))
    if _UNLABELLED.search(text):
        return "label" not in _UNLABELLED.sub("", text)
    others = _NO_LABEL.sub("", text)
    return others != text and all(
        _OF_A_POOL.fullmatch(x) or split_called(x) for x in others.split()
    )


def means_unlabelled(label: str) -> bool:
    """Whether a table's label is only the word unlabelled, in some spelling."""
    return _UNLABELLED.fullmatch(" ".join(words_of(label))) is not None


def as_text(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "S":
        array = np.char.decode(array, errors="backslashreplace")
    return np.array([tidy(text) for text in array.astype(str).ravel().tolist()], str)


def plain(label: str) -> str:
    """A spreadsheet or pandas may write the class 1 as 1.0, and NumPy as 1.000e+00."""
    if re.fullmatch(r"-?\d(\.\d+)?[eE]\+0?\d", label) and float(label).is_integer():
        return str(int(float(label)))
    return re.sub(r"^(-?\d+)[.,]00?$", r"\1", label)


def as_groups(values: np.ndarray | list[str]) -> np.ndarray:
    texts = as_text(np.asarray(values))
    return np.array(["" if _MISSING.fullmatch(text) else plain(text) for text in texts])


def _spelling_key(label: str) -> str:
    """A key that is equal for two spellings of one label. The letters a and A are two classes."""
    label = unicodedata.normalize("NFKC", label)
    if re.fullmatch(r"\d+|\d{1,3}([ ,']\d{3})+", label):
        return re.sub(r"^0+|\D", "", label)
    return label.casefold() if len(label) > 1 else label


def check_written(lines: dict[str, int], table: Path, may_combine: bool) -> None:
    """Refuse a table's labels that are missing, several or misspelt, by their first `lines`."""
    spellings: dict[str, str] = {}
    for label in sorted(lines, key=lines.__getitem__):
        where, words = f"{table}, line {lines[label]}", re.split(r"[\s,;|]+", label)
        if "\n" in label or "\r" in label:
            raise UserError(f"{where}: the label runs over several lines.")
        # Beside +, a lone - or ? is a class.
        if _MISSING.fullmatch(label) and not (len(label) == 1 and "+" in lines):
            raise UserError(f"{where}: the label is missing ({label!r}). Give it, or drop the row.")
        several = f"{where}: {label!r} is several labels, and an image can have one."
        if _LIST.fullmatch(label):
            raise UserError(several)
        if len({*words}) > 1 and all(word in lines for word in words):
            if not may_combine:
                raise UserError(f"{several} Set config.label_column to make each mixture a class.")
            notice(f"{where}: {label!r} is a class of its own, and not several labels.")
        first = spellings.setdefault(_spelling_key(tidy(label)), label)
        if tidy(first) != tidy(label):
            cause = f"{tidy(label)!r} is {tidy(first)!r} on line {lines[first]}"
            raise UserError(f"{where}: {cause}. Spell them alike.")


def _checked(raw: Raw) -> Shaped[np.ndarray, " N"]:
    """A whole number or a string for each image."""
    labels = raw.labels
    if labels.dtype.kind not in "buifSU":
        raise UserError(f"{raw.where}: expected numbers or text as labels, given {labels.dtype}.")
    # PCam saves its labels as [N, 1, 1, 1], and MATLAB as [1, N].
    labels = labels.squeeze()
    if len(raw.images) == 1:
        labels = labels[None]
    if labels.ndim == 2 and labels.dtype.kind in "buif":
        one_hot = np.isin(labels, (0, 1)).all(axis=1) & (labels.sum(axis=1) == 1)
        if not one_hot.all():
            raise UserError(f"{raw.where}: the label of image {one_hot.argmin()} is not one-hot.")
        labels = labels.argmax(axis=1)
    if labels.shape != (len(raw.images),):
        raise UserError(
            f"{raw.where}: expected a label for each of {len(raw.images)} images, "
            f"given labels of shape {raw.labels.shape}."
        )
    if labels.dtype.kind in "SU":
        labels = as_text(labels)
        if (blank := labels == "").any():
            raise UserError(f"{raw.where}: the label of image {blank.argmax()} is empty.")
        return labels
    if not (whole := np.isfinite(labels) & (labels == np.round(labels.astype(float)))).all():
        row = whole.argmin()
        remedy = f" {FOR_AMOUNTS}" if np.isfinite(labels[row]) else ""
        raise UserError(
            f"{raw.where}: the label of image {row}, {labels[row]}, is not a class.{remedy}"
        )
    return labels.astype(np.int64)


def find_classes(raw: Raw, class_names: Sequence[str] | None) -> Classes:
    values, places = np.unique(_checked(raw), return_inverse=True)
    if len(values) > limits.MOST_CLASSES:
        raise UserError(
            f"{raw.where} has {len(values):,} classes, and the limit is {limits.MOST_CLASSES:,}."
        )
    if values.dtype.kind == "U" and all(re.fullmatch(r"-?\d{1,18}", value) for value in values):
        # Folders called 2 and 10 come in the order of the numbers.
        order = np.argsort([int(value) for value in values], kind="stable")
        values, places = values[order], np.argsort(order)[places]
    labels = tuple(str(value) for value in values)
    if class_names is None or values.dtype.kind == "U":
        return Classes(labels, labels, places)
    if values[0] < 0 or values[-1] >= len(class_names):
        raise UserError(
            f"{raw.where}: labels run from {values[0]} to {values[-1]}, but the "
            f"{len(class_names)} class_names stand for 0 to {len(class_names) - 1}."
        )
    names = tuple(str(class_names[value]) for value in values)
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise UserError(f"{raw.where}: two classes are both called {twice!r}.")
    return Classes(labels, names, places)


def look_like_amounts(classes: Classes) -> bool:
    """Whether the classes' names seem to be amounts, such as ages, and not just their numbers.

    Numbered classes count up from 0 or 1, and are of like sizes.
    """
    if len(classes.names) < 3 or not all(map(numerals.is_number, classes.names)):
        return False
    if not all(re.fullmatch(r"-?\d{1,18}", name) for name in classes.names):
        return True
    numbers, sizes = sorted(map(int, classes.names)), np.bincount(classes.of_image)
    counts_up = numbers[0] in (0, 1) and numbers[-1] - numbers[0] == len(numbers) - 1
    is_numbering = counts_up and sizes.max() <= 2 * sizes.min()
    return max(map(abs, numbers)) > _MOST_PLAIN_NUMBER and not is_numbering


def numbered_like(
    raw: Raw, class_names: Sequence[str] | None, names: Sequence[str], labels: Sequence[str]
) -> Int[np.ndarray, " N"]:
    """Each image's index among the training classes, which have these `names` and `labels`."""
    found = find_classes(raw, class_names)
    # Names decide where both sides have them; a bare number means what it meant in training.
    if raw.labels.dtype.kind in "SU":
        by_number = set(found.labels) <= set(labels) - set(names) and not set(labels) & set(names)
    else:
        by_number = class_names is None or (names == labels and not set(found.names) <= set(names))
    given, known = (found.labels, labels) if by_number else (found.names, names)
    places = {name: place for place, name in enumerate(known)}
    if unknown := [name for name in given if name not in places]:
        raise UserError(
            f"{raw.where} has the class {unknown[0]!r}, which has no training image."
            + suggestion(unknown[0], known)
        )
    return np.array([places[name] for name in given], np.int32)[found.of_image]
