"""The page's actions on the store. Each is applied once, and refused if it is stale."""

from collections.abc import Mapping
from typing import Any

from launch.label_page import draws
from launch.label_page.models import Models
from launch.label_page.store import NO_CLASS, SKIPPED, Author, Mark
from launch.runtime.console import UserError

Action = Mapping[str, Any]


def checked_row(models: Models, row: Any) -> int:
    if type(row) is not int or not 0 <= row < len(models.files) or row in models.pool.faults:
        raise UserError("That image cannot be read.")
    return row


def _described(label: str | None) -> str:
    return {None: "no label", SKIPPED: "a skip", NO_CLASS: "“none of these”"}.get(
        label, f"the label “{label}”"
    )


def _mark(models: Models, action: Action, author: Author) -> None:
    """`how` is that of a `Mark`, or review for a label given beside the model's dispute."""
    store, how, marks = models.store, action["how"], {}
    if how not in ("random", "chosen", "picked", "grid", "review"):
        raise ValueError(f"unknown way of labelling: {how!r}")
    for given in action["marks"]:
        row = checked_row(models, given["row"])
        old = store.marks.get(file := models.files[row])
        if (label := old and old.label) != given["was"]:
            raise UserError(
                f"{models.ids[row]} has {_described(label)} now, which stays. Another tab may "
                "have changed it."
            )
        if how == "review":
            marks[file] = Mark(str(given["label"]), "picked", first=label)
        else:
            marks[file] = Mark(str(given["label"]), how)
    reached = draws.reached(models.snapshot()) if how == "random" else []
    new_class = action.get("newClass")
    store.mark(marks, author, None if new_class is None else str(new_class))
    store.count_as_random(reached)


def _apply(models: Models, action: Action, author: Author) -> None:
    match action:
        case {"kind": "mark"}:
            _mark(models, action, author)
        case {"kind": "rename", "old": str() | None as old, "new": str(new)}:
            models.store.rename(old, new, author)
        case {"kind": "undo", "of": str(undone)}:
            models.store.undo(undone)
        case {"kind": "target", "target": int(target)} if target >= 0:
            models.store.set_target(target)
        case _:
            raise ValueError("unknown action")


class Ledger:
    """The outcome of each action, so that one whose reply was lost can be sent again."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._refusals: dict[str, str | None] = {}

    def apply(self, actions: list[Action], tab: str) -> dict[str, str]:
        """Apply the new ones in order, and return why any of the `actions` was refused, by id."""
        for action in actions:
            if action["id"] not in self._refusals:
                self._refusals[action["id"]] = self._refusal(action, Author(action["id"], tab))
        return {x["id"]: why for x in actions if (why := self._refusals[x["id"]]) is not None}

    def _refusal(self, action: Action, author: Author) -> str | None:
        try:
            _apply(self._models, action, author)
        except (UserError, OSError) as error:
            return str(error)
        except (KeyError, TypeError, ValueError) as error:
            return f"The server cannot read that action: {error!r}."
        return None
