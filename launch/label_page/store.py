"""What a person has said of the images. A change is on disk before its method returns.

labels.csv has the labels, and labelling/state.json what that table cannot hold. An image is named
by its id, which is its path from the images' folder.
"""

import itertools
import json
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from launch.data import labels, page_labels, places
from launch.data.table_writing import write_table
from launch.runtime.console import UserError, notice
from launch.runtime.storage import replacing, write_json
from launch.workdir.folder import Workdir

SKIPPED, NO_CLASS = "", "n/a"
"""Labels that no class can have. An image of no class is kept out of training."""
ASKED_ALONE = "random", "chosen"
_MOST_UNDONE = 100


class Mark(NamedTuple):
    """What a person has said of one image.

    Attributes:
        label: A class, `SKIPPED` or `NO_CLASS`.
        how: random or chosen, for an image that was asked for alone; picked, for one that the
            person picked out of several; or grid, for a guess that was confirmed in bulk.
        first: The label that it had when the person first looked into the model's dispute of it.
    """

    label: str
    how: str
    first: str | None = None

    @property
    def has_class(self) -> bool:
        return self.label not in (SKIPPED, NO_CLASS)


Marks = dict[str, Mark]


class Author(NamedTuple):
    """The id of an action, and that of the browser's tab which made it. Neither is saved."""

    action: str = ""
    tab: str = ""


_NOBODY = Author()


class Change(NamedTuple):
    """What one action replaced: each image's mark, or None, and the classes if it changed them."""

    marks: dict[str, Mark | None]
    classes: tuple[str, ...] | None
    author: Author

    @classmethod
    def read(cls, number: int, marks: dict[str, Any], classes: list[str] | None) -> Self:
        replaced = {name: mark and Mark(*mark) for name, mark in dict(marks).items()}
        return cls(replaced, None if classes is None else tuple(classes), Author(f"saved {number}"))


class Store:
    """The marks of the images in `folder`.

    Attributes:
        marks: By id. It and `classes` are replaced whole, so any thread may read them.
        absent: The marks of images that are not in the folder now.
        groups: A number for each image that has a group, as text. No patient's name is stored.
        group_column: The heading by which the source gives those, if the user has named one.
        target: The most wrong labels that the user accepts in the download, if they have said.
        lock: Held by a thread that changes the store, or needs its parts to agree.
    """

    def __init__(self, workdir: Workdir, folder: Path) -> None:
        self._workdir, self._folder = workdir, folder
        self.marks: Marks = {}
        self.absent: Marks = {}
        self.groups: dict[str, str] = {}
        self.classes: tuple[str, ...] = ()
        self.history: list[Change] = []
        self.group_column = ""
        self.target: int | None = None
        self.lock = threading.RLock()
        self._digests: dict[str, str] = {}
        saved = page_labels.folders_of(workdir.labels_file)
        self._read()
        self._follow((saved or page_labels.Folders(folder, folder))._replace(present=folder))
        self.classes = self._with_used(self.classes, self.marks | self.absent)

    def _read(self) -> None:
        ways, no_class, firsts = {}, {}, {}
        if (path := self._workdir.labelling_file).exists():
            try:
                state = json.loads(path.read_bytes())
                self.classes, self.groups = tuple(state["classes"]), dict(state["groups"])
                self.history = [Change.read(at, *x) for at, x in enumerate(state["history"])]
                self._digests = dict(state["skipped"])
                ways = dict.fromkeys(state["in_grids"], "grid")
                ways |= dict.fromkeys(state["picked"], "picked")
                self.group_column = state["group_column"]
                no_class = {x: Mark(NO_CLASS, how) for x, how in state["no_class"].items()}
                firsts, self.target = dict(state["first_labels"]), state["target"]
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise UserError(
                    f"{path} is damaged: {error!r}. Remove it: the labels stay."
                ) from None
        self.marks = {name: Mark(SKIPPED, ways.get(name, "chosen")) for name in self._digests}
        self.marks |= {name: no_class[name] for name in no_class.keys() & self.marks.keys()}
        table = self._workdir.labels_file
        for row in page_labels.read(table) if table.exists() else ():
            name = page_labels.id_of(row.file, self._folder)
            how = ways.get(name, "chosen") if row.selection == "chosen" else "random"
            self.marks[name] = Mark(row.label, how)
            self._digests[name] = row.digest
            if row.group:
                self.groups[name] = row.group
        self.marks = {x: mark._replace(first=firsts.get(x)) for x, mark in self.marks.items()}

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
    def _with_used(classes: tuple[str, ...], marks: Marks) -> tuple[str, ...]:
        return *classes, *sorted({x.label for x in marks.values() if x.has_class} - {*classes})

    def _write_labels(self, marks: Marks) -> None:
        # In a fixed order, so that an undo gives the very data of the fit before.
        names = sorted(name for name, mark in marks.items() if mark.has_class)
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
        self, changes: Mapping[str, Mark | None], classes: tuple[str, ...], history: list[Change]
    ) -> None:
        changed = self.marks | self.absent | dict(changes)
        marks = {name: mark for name, mark in changed.items() if mark}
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
            # The digests of all the marked images that labels.csv lacks.
            "skipped": {name: self._digests[name] for name in marks if not marks[name].has_class},
            "no_class": {name: mark.how for name, mark in marks.items() if mark.label == NO_CLASS},
            "first_labels": {x: mark.first for x, mark in marks.items() if mark.first is not None},
            "in_grids": [name for name, mark in marks.items() if mark.how == "grid"],
            "picked": [name for name, mark in marks.items() if mark.how == "picked"],
            "groups": self.groups,
            "group_column": self.group_column,
            "target": self.target,
            "history": [(change.marks, change.classes) for change in history],
        }
        write_json(self._workdir.labelling_file, state)
        self._write_labels(marks)
        present = {name: mark for name, mark in marks.items() if name not in self.absent}
        self.absent = {name: mark for name, mark in marks.items() if name in self.absent}
        self.classes, self.marks, self.history = classes, present, history

    def _change(self, changes: Marks, classes: tuple[str, ...], author: Author) -> None:
        marks = self.marks | self.absent
        replaced = {name: marks.get(name) for name in changes}
        before = Change(replaced, None if classes == self.classes else self.classes, author)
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

    def start(self, marks: Marks, names: list[str]) -> None:
        """Add existing labels and classes, which are not to be undone."""
        classes = self.classes
        for name in [*map(labels.tidy, names), *sorted({mark.label for mark in marks.values()})]:
            classes = self._with_class(name, classes)
        self._save(marks, classes, self.history)

    def set_target(self, target: int) -> None:
        self.target, marks = target, self.marks
        self._save({}, self.classes, self.history)
        self.marks = marks  # The same object, by which a fit is known to be current.

    def count_as_random(self, names: list[str]) -> None:
        """The random draws have reached these labelled images, which no undo takes back."""
        if names:
            drawn = {name: self.marks[name]._replace(how="random") for name in names}
            self._save(drawn, self.classes, self.history)

    def mark(self, marks: Marks, author: Author = _NOBODY, new_class: str | None = None) -> None:
        """A correction changes neither how an image was asked for, nor its `first` label."""
        classes = self.classes if new_class is None else self._with_class(new_class, self.classes)
        if unknown := {mark.label for mark in marks.values() if mark.has_class} - {*classes}:
            raise UserError(f"There is no class {min(unknown)!r}.")
        changes = dict(marks)
        for name in marks.keys() & self.marks.keys():
            old, new = self.marks[name], marks[name]
            how = old.how if old.how in ASKED_ALONE and new.how != "random" else new.how
            changes[name] = Mark(new.label, how, old.first or new.first)
        self._change(changes, classes, author)

    def rename(self, old: str | None, new: str, author: Author = _NOBODY) -> None:
        """Without `old` it adds a class, and if `new` is one already it merges the two."""
        if old is not None and old not in self.classes:
            raise UserError(f"There is no class {old!r}.")
        others = tuple(name for name in self.classes if name != old)
        classes = self._with_class(new := labels.tidy(new), others)
        if old is not None and new not in others:
            classes = tuple(new if name == old else name for name in self.classes)
        changes = {
            name: Mark(new if label == old else label, how, new if first == old else first)
            for name, (label, how, first) in (self.marks | self.absent).items()
            if old is not None and old in (label, first)
        }
        self._change(changes, classes, author)

    def undo(self, action: str) -> None:
        """Take back one action's change, unless a later one builds on it."""
        actions = [change.author.action for change in self.history]
        if action not in actions:
            raise UserError("That change was not saved, or is undone already.")
        at = actions.index(action)
        before, later = self.history[at], self.history[at + 1 :]
        classes = self.classes if before.classes is None else before.classes
        restored = self.marks | self.absent | before.marks
        if (
            any(change.marks.keys() & before.marks.keys() for change in later)
            or (before.classes is not None and any(x.classes is not None for x in later))
            or any(x and x.has_class and x.label not in classes for x in restored.values())
        ):
            raise UserError("Another tab has changed that since, and its change stays.")
        self._save(before.marks, classes, [*self.history[:at], *later])
