"""What a person has said of the images. A change is on disk before its method returns.

labels.csv has the labels, and labelling/state.json what that table cannot hold.
"""

import json
from typing import Any, NamedTuple

from launch.data import labels, layouts
from launch.data.arrays import GUESSED
from launch.report.predictions import write_table
from launch.runtime.console import UserError
from launch.runtime.storage import replacing, write_json
from launch.workdir.folder import Workdir

_MOST_UNDONE = 100


class Mark(NamedTuple):
    """`label` is "" for a skip. `how` is random, chosen, or grid for a guess confirmed in bulk."""

    label: str
    how: str


class Store:
    """`marks`, by absolute path, and `classes` are replaced whole, so any thread may read them."""

    def __init__(self, workdir: Workdir) -> None:
        self._workdir = workdir
        self.marks: dict[str, Mark] = {}
        self.groups: dict[str, str] = {}
        self.classes: tuple[str, ...] = ()
        self.history: list[Any] = []
        in_grids = set()
        if (path := workdir.labelling_file).exists():
            try:
                state = json.loads(path.read_bytes())
                self.classes, self.history = tuple(state["classes"]), state["history"]
                self.marks = dict.fromkeys(state["skipped"], Mark("", "chosen"))
                self.groups, in_grids = state["groups"], set(state["in_grids"])
            except (ValueError, KeyError, TypeError) as error:
                raise UserError(
                    f"{path} is damaged: {error!r}. Remove it: the labels stay."
                ) from None
        if workdir.labels_file.exists():
            for entry in layouts.lone_table(workdir.labels_file, GUESSED).labelled():
                how = "grid" if (file := str(entry.image)) in in_grids else "chosen"
                how = how if entry.is_random is False else "random"
                self.marks[file] = Mark(str(entry.label), how)
                self.groups |= {file: entry.group} if entry.group else {}
        self.classes = self._with_used(self.classes, self.marks)

    @staticmethod
    def _with_used(classes: tuple[str, ...], marks: dict[str, Mark]) -> tuple[str, ...]:
        return *classes, *sorted({mark.label for mark in marks.values()} - {"", *classes})

    def _save(self, changes: dict[str, Any], classes: tuple[str, ...], history: list[Any]) -> None:
        marks = {file: Mark(*mark) for file, mark in (self.marks | changes).items() if mark}
        classes = self._with_used(classes, marks)
        state = {
            "classes": classes,
            "skipped": [file for file, mark in marks.items() if not mark.label],
            "in_grids": [file for file, mark in marks.items() if mark.how == "grid"],
            "groups": self.groups,
            "history": history,
        }
        write_json(self._workdir.labelling_file, state)
        # In a fixed order, so that an undo gives the very data of the fit before.
        if files := sorted(file for file, mark in marks.items() if mark.label):
            columns = {
                "file": files,
                "label": [marks[file].label for file in files],
                "selection": ["random" if marks[f].how == "random" else "chosen" for f in files],
            }
            columns |= {"group": [self.groups.get(f, "") for f in files]} if self.groups else {}
            with replacing(self._workdir.labels_file) as table:
                write_table(table, columns)
        else:
            self._workdir.labels_file.unlink(missing_ok=True)
        self.classes, self.marks, self.history = classes, marks, history

    def _change(self, changes: dict[str, Mark], classes: tuple[str, ...]) -> None:
        before = [{file: self.marks.get(file) for file in changes}, self.classes]
        self._save(changes, classes, [*self.history, before][-_MOST_UNDONE:])

    def _with_class(self, name: str, classes: tuple[str, ...]) -> tuple[str, ...]:
        """A name that the reader of labels.csv would refuse or change is refused now."""
        try:
            if (
                name in ("", "-1")
                or name != labels.plain(labels.tidy(name))
                or not name.isprintable()
            ):
                raise UserError("")
            labels.check_written(
                dict.fromkeys([*classes, name], 0), self._workdir.labels_file, True
            )
        except UserError:
            raise UserError(
                f"{name!r} cannot name a class: a table would take it for a missing label, a "
                "number, a list, or another class spelt differently."
            ) from None
        return classes if name in classes else (*classes, name)

    def start(self, marks: dict[str, Mark], names: list[str]) -> None:
        """Add existing labels and classes, which are not to be undone."""
        classes = self.classes
        for name in [*map(labels.tidy, names), *sorted({mark.label for mark in marks.values()})]:
            classes = self._with_class(name, classes)
        self._save(marks, classes, self.history)

    def mark(self, marks: dict[str, Mark]) -> None:
        """An image that was drawn at random stays so when its label is corrected."""
        if unknown := {mark.label for mark in marks.values()} - {"", *self.classes}:
            raise UserError(f"There is no class {min(unknown)!r} any more.")
        drawn = [file for file in marks if self.marks.get(file, Mark("", "")).how == "random"]
        self._change(
            marks | {file: Mark(marks[file].label, "random") for file in drawn}, self.classes
        )

    def rename(self, old: str | None, new: str) -> None:
        """Without `old` it adds a class, and if `new` is one already it merges the two."""
        if old is not None and old not in self.classes:
            raise UserError(f"There is no class {old!r} any more.")
        others = tuple(name for name in self.classes if name != old)
        classes = self._with_class(new := labels.tidy(new), others)
        if old is not None and new not in others:
            classes = tuple(new if name == old else name for name in self.classes)
        moved = {file: Mark(new, x.how) for file, x in self.marks.items() if x.label == old}
        self._change(moved, classes)

    def undo(self) -> dict[str, Mark]:
        """Returns the marks that it took back."""
        if not self.history:
            raise UserError("There is nothing to undo.")
        before, classes = self.history[-1]
        undone = {file: self.marks[file] for file in before if file in self.marks}
        self._save(before, tuple(classes), self.history[:-1])
        return undone
