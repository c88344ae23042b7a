"""What a person has said of the images. A change is on disk before its method returns.

labels.csv has the labels, and labelling/state.json what that table cannot hold. An image is named
by its id, which is its path from the images' folder.
"""

import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from launch.data import labels, page_labels, places
from launch.data.table_writing import write_table
from launch.runtime.console import UserError, notice
from launch.runtime.storage import replacing, write_json
from launch.workdir.folder import Workdir

_MOST_UNDONE = 100


class Mark(NamedTuple):
    """`label` is "" for a skip. `how` is random, chosen, or grid for a guess confirmed in bulk."""

    label: str
    how: str


class Change(NamedTuple):
    """What one action replaced: each image's mark, or None, and the classes."""

    marks: dict[str, Any]
    classes: tuple[str, ...]


class Store:
    """The marks of the images in `folder`.

    Attributes:
        marks: By id. It and `classes` are replaced whole, so any thread may read them.
        absent: The marks of images that are not in the folder now.
        groups: A number for each image that has a group, as text. No patient's name is stored.
        group_column: The heading by which the source gives those, if the user has named one.
    """

    def __init__(self, workdir: Workdir, folder: Path) -> None:
        self._workdir, self._folder = workdir, folder
        self.marks: dict[str, Mark] = {}
        self.absent: dict[str, Mark] = {}
        self.groups: dict[str, str] = {}
        self.classes: tuple[str, ...] = ()
        self.history: list[Change] = []
        self.group_column = ""
        self._digests: dict[str, str] = {}
        saved = page_labels.folders_of(workdir.labels_file)
        self._read()
        self._follow((saved or page_labels.Folders(folder, folder))._replace(present=folder))
        self.classes = self._with_used(self.classes, self.marks | self.absent)

    def _read(self) -> None:
        in_grids = set()
        if (path := self._workdir.labelling_file).exists():
            try:
                state = json.loads(path.read_bytes())
                self.classes, self.groups = tuple(state["classes"]), dict(state["groups"])
                self.history = [Change(dict(x), tuple(names)) for x, names in state["history"]]
                self._digests, in_grids = dict(state["skipped"]), set(state["in_grids"])
                self.group_column = state["group_column"]
            except (ValueError, KeyError, TypeError) as error:
                raise UserError(
                    f"{path} is damaged: {error!r}. Remove it: the labels stay."
                ) from None
        self.marks = dict.fromkeys(self._digests, Mark("", "chosen"))
        table = self._workdir.labels_file
        for row in page_labels.read(table) if table.exists() else ():
            name = page_labels.id_of(row.file, self._folder)
            is_from_grid = row.selection == "chosen" and name in in_grids
            self.marks[name] = Mark(row.label, "grid" if is_from_grid else row.selection)
            self._digests[name] = row.digest
            if row.group:
                self.groups[name] = row.group

    def _follow(self, folders: page_labels.Folders) -> None:
        """Give each marked image its present id, and set aside those that are gone."""
        folder, digests = self._folder, self._digests
        found = page_labels.followed(digests, folders)
        ids = dict(found)
        for name in digests.keys() - found.keys():
            # Another image may have taken its name.
            ids[name] = f".absent/{digests[name]}/{name}" if (folder / name).exists() else name
        if moved := sum(name != now for name, now in found.items()):
            notice(f"{moved:,} marked image(s) have another path now, and keep their marks.")
        absent = {name: mark for name, mark in self.marks.items() if name not in found}
        page_labels.announce_absent([name for name in absent if absent[name].label], folder)

        def renamed(by_id: Mapping[str, Any]) -> dict[str, Any]:
            unmarked = {name: value for name, value in by_id.items() if name not in ids}
            return unmarked | {ids[name]: value for name, value in by_id.items() if name in ids}

        self.marks = renamed({name: self.marks[name] for name in found})
        self.absent, self.groups = renamed(absent), renamed(self.groups)
        self.history = [change._replace(marks=renamed(change.marks)) for change in self.history]
        self._digests = renamed({name: digests[name] for name in absent})
        self._digests |= {name: page_labels.digest_of(folder / name) for name in self.marks}

    def take_groups(self, given: Mapping[str, str], replaces: bool) -> None:
        """Number the groups that the source gives. Unless it `replaces` them, earlier ones stay.

        Only a marked image is followed through a renaming, so the source speaks for all others.
        """
        stay = {*self.marks, *self.absent} if given else set(self.groups)
        kept = {} if replaces else {x: group for x, group in self.groups.items() if x in stay}
        # A new image joins the group that the others of its patient have.
        as_kept = {group: ("kept", kept[name]) for name, group in given.items() if name in kept}
        keys = {name: ("kept", group) for name, group in kept.items()}
        for name, group in given.items():
            keys.setdefault(name, as_kept.get(group, ("given", group)))
        numbers = dict(zip(dict.fromkeys(keys.values()), itertools.count()))
        self.groups = {name: str(numbers[key]) for name, key in keys.items()}

    @staticmethod
    def _with_used(classes: tuple[str, ...], marks: dict[str, Mark]) -> tuple[str, ...]:
        return *classes, *sorted({mark.label for mark in marks.values()} - {"", *classes})

    def _write_labels(self, marks: dict[str, Mark]) -> None:
        # In a fixed order, so that an undo gives the very data of the fit before.
        names = sorted(name for name, mark in marks.items() if mark.label)
        if not names:
            self._workdir.labels_file.unlink(missing_ok=True)
            return
        columns = {
            "file": names,
            "label": [marks[name].label for name in names],
            "selection": ["random" if marks[x].how == "random" else "chosen" for x in names],
        }
        if self.groups:
            columns["group"] = [self.groups.get(name, "") for name in names]
        columns["digest"] = [self._digests[name] for name in names]
        with replacing(self._workdir.labels_file) as table:
            write_table(table, columns)

    def _save(
        self, changes: dict[str, Any], classes: tuple[str, ...], history: list[Change]
    ) -> None:
        changed = self.marks | self.absent | changes
        marks = {name: Mark(*mark) for name, mark in changed.items() if mark}
        for name in marks.keys() - self.marks.keys() - self.absent.keys():
            self._digests[name] = page_labels.digest_of(self._folder / name)
        classes = self._with_used(classes, marks)
        state = {
            "folder": {
                "absolute": str(self._folder),
                "relative": places.relative(str(self._folder), self._workdir.path),
            },
            "classes": classes,
            "absent": sorted(marks.keys() & self.absent.keys()),
            "skipped": {name: self._digests[name] for name in marks if not marks[name].label},
            "in_grids": [name for name, mark in marks.items() if mark.how == "grid"],
            "groups": self.groups,
            "group_column": self.group_column,
            "history": history,
        }
        write_json(self._workdir.labelling_file, state)
        self._write_labels(marks)
        present = {name: mark for name, mark in marks.items() if name not in self.absent}
        self.absent = {name: mark for name, mark in marks.items() if name in self.absent}
        self.classes, self.marks, self.history = classes, present, history

    def _change(self, changes: dict[str, Mark], classes: tuple[str, ...]) -> None:
        marks = self.marks | self.absent
        before = Change({name: marks.get(name) for name in changes}, self.classes)
        self._save(changes, classes, [*self.history, before][-_MOST_UNDONE:])

    def _with_class(self, name: str, classes: tuple[str, ...]) -> tuple[str, ...]:
        """A name that the reader of labels.csv would refuse or change is refused now."""
        refusal = UserError(
            f"{name!r} cannot name a class: a table would take it for a missing label, a number, "
            "a list, or another class spelt differently."
        )
        if name in ("", "-1") or name != labels.plain(labels.tidy(name)) or not name.isprintable():
            raise refusal
        try:
            lines = dict.fromkeys([*classes, name], 0)
            labels.check_written(lines, self._workdir.labels_file, may_combine=True)
        except UserError:
            raise refusal from None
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
        drawn = [name for name in marks if name in self.marks and self.marks[name].how == "random"]
        still_random = {name: Mark(marks[name].label, "random") for name in drawn}
        self._change(marks | still_random, self.classes)

    def rename(self, old: str | None, new: str) -> None:
        """Without `old` it adds a class, and if `new` is one already it merges the two."""
        if old is not None and old not in self.classes:
            raise UserError(f"There is no class {old!r} any more.")
        others = tuple(name for name in self.classes if name != old)
        classes = self._with_class(new := labels.tidy(new), others)
        if old is not None and new not in others:
            classes = tuple(new if name == old else name for name in self.classes)
        marks = self.marks | self.absent
        self._change({x: Mark(new, marks[x].how) for x in marks if marks[x].label == old}, classes)

    def undo(self) -> dict[str, Mark]:
        """Take back the last change, and return the marks that it had made."""
        if not self.history:
            raise UserError("There is nothing to undo.")
        before = self.history[-1]
        undone = {name: self.marks[name] for name in before.marks if name in self.marks}
        self._save(before.marks, before.classes, self.history[:-1])
        return undone
