"""Format 3's labelling workdirs, which named each image by its absolute path and kept no digest."""

import collections
import contextlib
import itertools
import json
import os
from pathlib import Path
from typing import Any

from launch.data import layouts, manifest, page_labels, places, table_files
from launch.data.examples import digests_of
from launch.data.files import Tree
from launch.data.page_labels import Row
from launch.data.table_writing import write_table
from launch.runtime import console, hosts
from launch.runtime.console import UserError
from launch.runtime.storage import replacing, write_json
from launch.workdir import record, trees
from launch.workdir.folder import Workdir


def _folder_of(source: str) -> Path:
    """That from which a source's files are named. The source need not exist any more."""
    path = Path(source)
    is_table = path.suffix.lower() in table_files.SUFFIXES and not path.is_dir()
    return layouts.root_of_table(path) if is_table else path


def _of_renamed(rows: list[Row], folder: Path, workdir: Workdir) -> dict[str, str]:
    """Find the file digests of the rows that have none, by the pixels of the last fit.

    The fit has its images in the table's order. So those of its images that no row's file shows
    any more are the lost rows', in turn, for each label of which there are as many of both.
    """
    try:
        saved = trees.read(workdir.model_file)
    except (OSError, UserError):
        return {}
    tree = Tree(folder)
    shown_by: dict[str, int] = {}
    with console.muted(), hosts.alone():  # Only the writer upgrades a workdir.
        for images, pixels in manifest.readable(tree.pictures(tree.images), saved.description.form):
            shown_by |= dict(zip(images.ids, digests_of(pixels).tolist(), strict=True))  # type: ignore[union-attr]
    listed = {row.file for row in rows}
    unclaimed = collections.Counter(saved.reference.digests.tolist())
    unclaimed.subtract(shown_by[name] for name in listed & shown_by.keys())
    unlisted = {digest: name for name, digest in shown_by.items() if name not in listed}
    found = {}
    for number, label in enumerate(saved.description.class_names):
        fitted = saved.reference.digests[saved.reference.labels == number].tolist()
        orphans = [digest for digest in fitted if unclaimed[digest] > 0]
        lost = [row.file for row in rows if row.label == label and not row.digest]
        if len(orphans) == len(lost):
            for name, digest in zip(lost, orphans, strict=True):
                if digest in unlisted:
                    found[name] = page_labels.digest_of(folder / unlisted[digest])
    return found


def _former_state(workdir: Workdir) -> dict[str, Any] | None:
    try:
        state = json.loads(workdir.labelling_file.read_bytes())
    except (OSError, ValueError):
        return None
    return state if isinstance(state, dict) and "folder" not in state else None


def upgrade(workdir: Workdir) -> None:
    """Rewrite such a workdir's labels in today's form. Any other workdir is left alone.

    So is one that cannot be written, or whose page is running: its labels.csv is a plain table.
    """
    if _former_state(workdir):
        with contextlib.suppress(OSError, UserError), workdir.locked_for_labelling():
            upgrade_locked(workdir)


def upgrade_locked(workdir: Workdir, source: str = "") -> None:
    """`upgrade`, for the holder of the page's lock. `source` is where the images are now."""
    state = _former_state(workdir)
    if state is None or not workdir.config_file.exists():
        return
    former_source = record.read(workdir.config_file)["config"]["unlabelled"]
    former_folder = _folder_of(former_source)
    beside = _folder_of(record.parse(workdir.config_file).settings["unlabelled"])
    folder = _folder_of(source) if source else beside

    def id_of(path: str) -> str:
        if not os.path.isabs(path) and not (workdir.path / path).is_file():  # noqa: PTH117
            return path  # An upgrade that was killed has converted it.
        return page_labels.id_of(workdir.path.resolve() / path, former_folder)

    def digest_of(name: str) -> str:
        found = (page_labels.digest_of(each / name) for each in (former_folder, beside, folder))
        return next(filter(None, found), "")

    rows = page_labels.read(workdir.labels_file) if workdir.labels_file.exists() else []
    rows = [row._replace(file=id_of(row.file)) for row in rows]
    rows = [row._replace(digest=row.digest or digest_of(row.file)) for row in rows]
    if folder.is_dir() and not all(row.digest for row in rows):
        renamed = _of_renamed(rows, folder, workdir)
        rows = [row._replace(digest=row.digest or renamed.get(row.file, "")) for row in rows]
    try:
        groups = {id_of(path): group for path, group in state["groups"].items()}
        upgraded: dict[str, Any] = {
            "folder": {
                "absolute": str(former_folder),
                "relative": places.relative(str(beside), workdir.path),
            },
            "group_column": "",
            "classes": state["classes"],
            "skipped": {name: digest_of(name) for name in map(id_of, state["skipped"])},
            "picked": [],
            "no_class": {},
            "first_labels": {},
            "target": None,
            "in_grids": [*map(id_of, state["in_grids"])],
            "history": [
                [{id_of(path): mark for path, mark in marks.items()}, classes]
                for marks, classes in state["history"]
            ],
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        return  # The page names the damaged file.
    groups |= {row.file: row.group for row in rows if row.group}
    numbers = dict(zip(dict.fromkeys(groups.values()), map(str, itertools.count()), strict=False))
    upgraded["groups"] = {name: numbers[group] for name, group in groups.items()}
    if rows:
        rows = [row._replace(group=upgraded["groups"].get(row.file, "")) for row in rows]
        with replacing(workdir.labels_file) as table:
            write_table(table, {name: [getattr(row, name) for row in rows] for name in Row._fields})
    write_json(workdir.labelling_file, upgraded)
