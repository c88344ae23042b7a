"""What the page shows, as JSON's types, and the table that it downloads."""

import collections
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from bda_jax.metrics.decisions import groups_needed
from launch.label_page.models import Guesses, Models
from launch.label_page.store import Mark
from launch.report import pictures
from launch.runtime.console import UserError

RANDOM_EVERY = 4
"""Of the images that are shown one at a time, every fourth is drawn at random."""
_DRAWS, _MOST_TILES = 12, 900


def _guess(guesses: Guesses, row: int) -> tuple[str | None, float | None]:
    if row >= len(guesses.log_probs):
        return None, None
    log_probs = guesses.log_probs[row]
    return guesses.classes[log_probs.argmax()], float(np.exp(log_probs.max()))


def tiles(models: Models, rows: Iterable[int], is_random: bool = False) -> list[dict[str, Any]]:
    """A random draw has no guess, which could sway the labels that the model is scored by."""
    guesses, marks, found = models.guesses, models.store.marks, []
    for row in itertools.islice(map(int, rows), _MOST_TILES):
        guess, confidence = _guess(guesses, row)
        mark = None if is_random else marks.get(models.files[row])
        tile = {"row": row, "name": models.ids[row], "isRandom": is_random}
        tile |= {"label": mark.label} if mark else {}
        if guess in models.store.classes and not is_random:
            tile |= {"guess": guess, "confidence": confidence}
        found.append(tile)
    return found


def _open(models: Models, rows: Iterable[int]) -> list[int]:
    marks, faults = models.store.marks, models.pool.faults
    return [row for row in rows if row not in faults and models.files[row] not in marks]


def draws(models: Models) -> tuple[dict[str, Mark], list[int]]:
    """The chosen labels that the draws have reached, as random ones, and the next rows to ask for.

    A guess that was confirmed in a grid is asked for again.
    """
    marks, reached, rows = models.store.marks, {}, []
    for row, file in enumerate(models.files):
        if row in models.pool.faults:
            continue
        if (mark := marks.get(file)) is None or (mark.how == "grid" and mark.label):
            rows.append(row)
        elif not rows and mark.how == "chosen" and mark.label:
            reached[file] = Mark(mark.label, "random")
        if len(rows) == _DRAWS:
            break
    return reached, rows


def state(models: Models) -> dict[str, Any]:
    store, verdict, result = models.store, models.verdict, models.result
    counts = collections.Counter(mark.label for mark in store.marks.values())
    unlabelled = _open(models, range(len(models.files)))
    accepted = verdict.is_accepted[unlabelled].mean() if verdict and unlabelled else None
    return {
        "classes": [{"name": name, "count": counts[name]} for name in store.classes],
        "total": len(models.files) - len(models.pool.faults),
        "left": len(unlabelled),
        "skipped": counts[""],
        "random": sum(x.how == "random" and bool(x.label) for x in store.marks.values()),
        "absent": sum(bool(mark.label) for mark in store.absent.values()),
        "unreadable": len(models.pool.faults),
        "encoded": None if models.is_encoded else len(models.pool.vectors) / len(models.files),
        "suggested": tiles(models, _open(models, models.suggested)),
        "draws": tiles(models, draws(models)[1], is_random=True),
        "randomEvery": RANDOM_EVERY,
        "isGuessing": models.quick.marks is not store.marks,
        "isFitting": models.is_fitting,
        "hasVerdict": verdict is not None,
        "isCurrent": bool(verdict and verdict.guesses.marks is store.marks),
        "error": {name: result.get(name) for name in ("error", "error_interval", "num_examples")},
        "accepted": accepted,
        "maxError": models.max_error,
        "needed": groups_needed(models.max_error),
        "problem": models.problem,
    }


def view(models: Models, name: str, of_class: str | None) -> list[dict[str, Any]]:
    marks, guesses, verdict = models.store.marks, models.guesses, models.verdict
    unsure_first = _open(models, np.argsort(guesses.log_probs.max(axis=1)).tolist())
    if name == "unreadable":
        return [{"name": cause} for cause in sorted(models.pool.faults.values())]
    if name == "grid":
        return tiles(models, _open(models, models.suggested))
    if name == "predicted":
        return tiles(models, (x for x in unsure_first[::-1] if _guess(guesses, x)[0] == of_class))
    if name == "labelled":
        own = {file for file, mark in marks.items() if mark.label == of_class}
        return tiles(models, (row for row in models.in_order if models.files[row] in own))
    if verdict is None:
        return []
    if name == "suspects":
        found = [x | {"guess": verdict.suspects[x["row"]]} for x in tiles(models, verdict.suspects)]
        return [
            x | {"confidence": None} for x in found if x.get("label") not in (None, "", x["guess"])
        ]
    if name == "unfamiliar":
        return tiles(models, _open(models, verdict.unfamiliar.tolist()))
    return tiles(models, (row for row in unsure_first if not verdict.is_accepted[row]))


def why(models: Models, row: int) -> dict[str, Any]:
    """Where the full fit sees its guess in the image, and the labelled images that it leans on."""
    if (verdict := models.verdict) is None:
        raise UserError("This needs the full fit: label two classes, and pause.")
    predictor, guess = (
        verdict.predictor,
        verdict.suspects.get(row) or _guess(verdict.guesses, row)[0],
    )
    label = np.array([predictor.class_names.index(guess)])
    (values,), (nearest,) = predictor.explain(models.pool.pixels([row]), label)
    overlay = predictor.overlay(models.pool.picture(row, 256), values)
    digests = predictor.reference.digests[nearest[nearest >= 0]]
    rows = [verdict.row_of_digest[x] for x in digests if x in verdict.row_of_digest]
    return {"guess": guess, "map": pictures.enlarged(overlay), "nearest": tiles(models, rows)}


def table(models: Models) -> dict[str, list[Any]]:
    """Every image's label and its source. Only the full fit of every label accepts a guess."""
    guesses, verdict, lines = models.guesses, models.verdict, []
    for row in models.in_order:
        (guess, confidence), mark = _guess(guesses, row), models.store.marks.get(models.files[row])
        line: tuple[Any, ...] = None, "none", None, "review"
        if row in models.pool.faults:
            line = None, "unreadable", None, None
        elif mark:
            line = mark.label, "person" if mark.label else "skipped", None, None
        elif guess in models.store.classes:
            is_accepted = verdict and verdict.guesses is guesses and verdict.is_accepted[row]
            line = guess, "model", confidence, "accept" if is_accepted else "review"
        lines.append((models.ids[row], *line))
    headings = "file", "label", "source", "confidence", "decision"
    return dict(zip(headings, map(list, zip(*lines, strict=True)), strict=True))
