"""What the page shows, as JSON's types, and the table that it downloads."""

import collections
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from launch.label_page import draws, stopping
from launch.label_page.models import Models
from launch.label_page.snapshot import Snapshot
from launch.label_page.store import NO_CLASS, SKIPPED, Mark
from launch.report import pictures
from launch.runtime.console import UserError

Json = dict[str, Any]

_MOST_TILES = 900
_OF_SUGGESTIONS = "next", "grid"
"""The views whose guesses follow each label. The others show those of the download."""


def tiles(models: Models, now: Snapshot, rows: Iterable[int], view: str) -> list[Json]:
    """A random draw has no guess, which could sway the labels that the model is scored by."""
    guesses, found = now.latest if view in _OF_SUGGESTIONS else now.final, []
    for row in itertools.islice(rows, _MOST_TILES):
        tile: Json = {"row": row, "name": models.ids[row], "label": now.label(row)}
        if view == "check":
            tile["isRandom"] = True
        elif view != "labelled":
            tile["guess"], tile["confidence"] = now.guess(guesses, row)
        found.append(tile)
    return found


def _suspects(now: Snapshot) -> list[int]:
    """A label that a person has looked into stays settled."""
    if now.verdict is None or now.full is None:
        return []
    marks = {row: now.marks.get(now.files[row]) for row in now.verdict.suspects}
    return [
        row
        for row, mark in marks.items()
        if mark and mark.has_class and mark.first is None and mark.label != now.full.at(row)[0]
    ]


def _rows(models: Models, now: Snapshot, view: str, of_class: str | None = None) -> list[int]:
    match view:
        case "next" | "grid":
            return now.open(models.suggested)
        case "check":
            return draws.upcoming(now)
        case "review":
            return now.outlook.to_check.tolist() if now.outlook else []
        case "suspects":
            return _suspects(now)
        case "unfamiliar":
            return now.open(now.verdict.unfamiliar) if now.verdict else []
        case "predicted":
            surest_first = now.open(np.argsort(-now.final.log_probs.max(axis=1)))
            return [row for row in surest_first if now.guess(now.final, row)[0] == of_class]
        case "labelled" if of_class is not None:
            rows = (row for row in models.in_order if row not in now.faults)
            return [row for row in rows if now.label(row) == of_class]
    return []


def view(models: Models, now: Snapshot, name: str, of_class: str | None = None) -> list[Json]:
    if name == "unreadable":
        return [{"name": cause} for cause in sorted(now.faults.values())]
    return tiles(models, now, _rows(models, now, name, of_class), name)


def _offered(models: Models, now: Snapshot) -> list[str]:
    """The views that have something to show."""
    has_guesses = len(now.final.log_probs) > 0 and now.is_open.any()
    shows = {
        name: _rows(models, now, name) for name in ("check", "review", "suspects", "unfamiliar")
    }
    others = {"next": True, "grid": has_guesses, "predicted": has_guesses}
    others |= {"labelled": bool(now.marks), "unreadable": bool(now.faults)}
    return [name for name, has_some in (shows | others).items() if has_some]


def _advice(models: Models, now: Snapshot, num_random: int) -> Json:
    """The next step towards the target, which is always one that can be taken."""
    if not now.is_open.any():
        return {"step": "finished"}
    if outlook := now.outlook:
        if not outlook.num_needed:
            return {"step": "stop"}
        trade = {"count": len(outlook.to_check), "remaining": outlook.after_check.value}
        return {"step": "check", "needed": outlook.num_needed, **trade}
    if not models.can_fit:
        return {"step": "classes"}
    if num_random < stopping.FEWEST_RANDOM:
        return {
            "step": "draw",
            "count": min(stopping.FEWEST_RANDOM - num_random, int(now.is_open.sum())),
        }
    used = {mark.label for mark in now.marks.values()}
    unused = [name for name in now.classes if name not in used]
    return {"step": "class", "name": unused[0]} if now.knows_names and unused else {"step": "wait"}


def state(models: Models, now: Snapshot) -> Json:
    marks = [
        now.marks[x] for row, x in enumerate(now.files) if x in now.marks and row not in now.faults
    ]
    counts = collections.Counter(mark.label for mark in marks)
    num_random = sum(mark.how == "random" and mark.label != SKIPPED for mark in marks)
    return {
        "classes": [{"name": name, "count": counts[name]} for name in now.classes],
        "total": len(now.files) - len(now.faults),
        "left": int(now.is_open.sum()),
        "skipped": counts[SKIPPED],
        "foreign": counts[NO_CLASS],
        "random": num_random,
        "absent": sum(mark.has_class for mark in models.store.absent.values()),
        "unreadable": len(now.faults),
        "encoded": None if models.is_encoded else len(models.pool.vectors) / len(now.files),
        "suggested": view(models, now, "next"),
        "draws": view(models, now, "check"),
        "randomEvery": draws.RANDOM_EVERY,
        "offered": _offered(models, now),
        "isGuessing": now.quick.marks is not now.marks,
        "canFit": models.can_fit,
        "isFitting": models.is_fitting,
        "hasFit": now.verdict is not None and now.full is not None,
        "isCurrent": now.is_current,
        "outlook": now.outlook and now.outlook.figures(),
        "earlier": models.earlier,
        "target": now.target,
        "advice": _advice(models, now, num_random),
        "problem": models.problem,
    }


def history(models: Models, now: Snapshot, tab: str) -> list[Json]:
    """The changes that a tab may undo, the earliest first: its own, and earlier sittings'."""
    row_of = {file: row for row, file in enumerate(now.files) if row not in now.faults}
    marks: dict[str, Mark | None] = dict(now.marks)
    classes, found, authors = now.classes, [], {tab, ""}
    for change in reversed(models.store.history):
        former_classes = None if change.classes == classes else change.classes
        is_renaming = former_classes is not None and any(change.marks.values())
        rows = [row_of[file] for file in change.marks if file in row_of and not is_renaming]
        own = tiles(models, now, rows, "next")
        for tile in own:
            was, given = (x.get(now.files[tile["row"]]) for x in (change.marks, marks))
            tile |= {"was": was and was.label, "given": given and given.label}
            if given and given.how == "random":
                tile |= {"isRandom": True, "guess": None}
        if change.author.tab in authors:
            found.append({"id": change.author.action, "tiles": own, "classes": former_classes})
        else:  # An undo must not reach past another tab's work, into an earlier sitting's.
            authors = {tab}
        marks |= change.marks
        classes = classes if change.classes is None else change.classes
    return found[::-1]


def why(models: Models, now: Snapshot, row: int) -> Json:
    """Where the full fit sees its guess in the image, and the labelled images that it leans on."""
    if (verdict := now.verdict) is None:
        raise UserError("This needs the full fit: label two classes, and pause.")
    predictor, label = verdict.predictor, verdict.guesses.log_probs[[row]].argmax(axis=1)
    (values,), (nearest,) = predictor.explain(models.pool.pixels([row]), label)
    overlay = predictor.overlay(models.pool.picture(row, 256), values)
    digests = predictor.reference.digests[nearest[nearest >= 0]].tolist()
    rows = [verdict.rows_of_digest[x][0] for x in digests if x in verdict.rows_of_digest]
    return {
        "guess": verdict.guesses.present_names(now.marks)[label[0]],
        "map": pictures.enlarged(overlay),
        "nearest": tiles(models, now, rows, "labelled"),
    }


def table(models: Models, now: Snapshot) -> dict[str, list[Any]]:
    """Every image's label and its source. Only the full fit of every label accepts a guess."""
    verdict, lines = now.verdict if now.is_current and now.full else None, []
    for row in models.in_order:
        (guess, confidence), label = now.guess(now.final, row), now.label(row)
        line: tuple[Any, ...] = None, "none", None, "review"
        if row in now.faults:
            line = None, "unreadable", None, None
        elif label in (SKIPPED, NO_CLASS):
            line = None, "skipped" if label == SKIPPED else "no_class", None, None
        elif label is not None:
            line = label, "person", None, None
        elif guess is not None:
            is_accepted = verdict and verdict.is_accepted[row]
            line = guess, "model", confidence, "accept" if is_accepted else "review"
        lines.append((models.ids[row], *line))
    headings = "file", "label", "source", "confidence", "decision"
    return dict(zip(headings, map(list, zip(*lines, strict=True)), strict=True))
