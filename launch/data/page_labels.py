"""The labels.csv of a labelling workdir, which finds an image by its path and else by its digest.

Its paths are relative to the images' folder, whose place labelling/state.json remembers.
"""

import functools
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from launch.data import entries, labels, places, table_files
from launch.data.arrays import Source
from launch.data.entries import Entry
from launch.data.files import Tree
from launch.runtime.console import UserError, notice

TABLE, STATE = Path("labels.csv"), Path("labelling", "state.json")
_MOST_NAMED = 5


class Row(NamedTuple):
    """`selection` is random or chosen. A row that a person adds may have no `digest`."""

    file: str
    label: str
    selection: str
    group: str
    digest: str


def folder_of(table: Path) -> Path | None:
    """Return the images' folder, if `table` holds a labelling workdir's labels."""
    if table.name != TABLE.name:
        return None
    try:
        saved = json.loads((table.parent / STATE).read_bytes())["folder"]
        return Path(places.found(saved["absolute"], saved["relative"], table.parent))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def id_of(file: Path | str, folder: Path) -> str:
    """The path from `folder` to a file, which may be given by that path already."""
    return Path(os.path.relpath(folder / file, folder)).as_posix()


def read(table: Path) -> list[Row]:
    """Read the table, which a person may have edited and saved from a spreadsheet."""
    content = table_files.TableFile(table, is_file=bool).read()
    header = next((row for row in content.top if row.called("file") and row.called("label")), None)
    if header is None:
        raise UserError(f"{table} has no header with the columns file and label.")
    rows: dict[str, Row] = {}
    lines: dict[str, int] = {}
    for written in content.rows():
        if written.line <= header.line or written.cells == header.cells:
            continue
        cells = {name: "".join(map(written.at, header.called(name))) for name in Row._fields}
        row, where = Row(**cells), f"{table}, line {written.line}"
        row = row._replace(
            label=labels.tidy(labels.plain(row.label)),
            selection=row.selection.lower() or "random",
            group=str(labels.as_groups([row.group])[0]),
        )
        if not row.file:
            raise UserError(f"{where}: the file name is empty.")
        if row.selection not in ("random", "chosen"):
            raise UserError(f"{where}: the selection {row.selection!r} is not random or chosen.")
        if rows.setdefault(row.file, row).label != row.label:
            raise UserError(f"{where}: an earlier line gives {row.file} another label.")
        lines.setdefault(row.label, written.line)
    labels.check_written(lines, table, may_combine=True)
    return list(rows.values())


@functools.lru_cache(maxsize=1 << 16)
def _digest(file: Path, size: int, *version: int) -> str:
    with file.open("rb") as opened:
        return f"{size}-{hashlib.file_digest(opened, 'sha256').hexdigest()[:16]}"


def digest_of(file: Path) -> str:
    """Return the file's size and a hash of its bytes; empty if it cannot be read."""
    try:
        status = file.stat()
        return _digest(file, status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
    except OSError:
        return ""


def located(
    digests: Mapping[str, str], folder: Path, may_have_changed: bool = True
) -> dict[str, str]:
    """Return the present id of each image that is still in the folder, by its former id.

    An image is the file at its path, unless its bytes are now elsewhere, as after a renumbering.

    Args:
        digests: Each image's, or "" if it is not known.
        may_have_changed: Whether other bytes at an image's path can still be that image.
    """
    now = {name: digest_of(folder / name) for name in digests}
    found = {name: name for name, digest in digests.items() if digest and now[name] == digest}
    lost = {name: digest for name, digest in digests.items() if name not in found}
    sizes = {digest.partition("-")[0] for digest in lost.values() if digest}
    free: dict[str, list[str]] = {}
    for file in Tree(folder).images if sizes and folder.is_dir() else ():
        name = id_of(file, folder)
        if name not in found and file.is_file() and str(file.stat().st_size) in sizes:
            free.setdefault(digest_of(file), []).append(name)
    for name, digest in lost.items():
        if free.get(digest):
            found[name] = free[digest].pop(0)
    taken = set(found.values())
    for name, digest in lost.items():
        is_there = now[name] and name not in taken
        if name not in found and is_there and (may_have_changed or not digest):
            found[name] = name
    return found


def announce_absent(names: list[str], folder: Path) -> None:
    if names:
        more = " and others" if names[_MOST_NAMED:] else ""
        notice(
            f"Warning: {len(names):,} labelled image(s) are not in {folder}: "
            f"{', '.join(names[:_MOST_NAMED])}{more}. Their labels are kept, and count again if "
            "they come back."
        )


def as_source(table: Path, folder: Path, has_groups: bool = True) -> Source:
    """The labelled images that are still in their folder."""
    rows = {id_of(row.file, folder): row for row in read(table)}
    found = located({name: row.digest for name, row in rows.items()}, folder)
    if not found:
        raise UserError(
            f"No image of {table} is in {folder}. If they have moved, start launch.label once with "
            "their new folder as --data."
        )
    announce_absent([name for name in rows if name not in found], folder)
    labelled = [
        Entry(
            image=folder / found[name],
            id=found[name],
            origin=(table, 0),
            label=row.label,
            group=row.group if has_groups else "",
            is_random=row.selection == "random",
        )
        for name, row in rows.items()
        if name in found
    ]
    return entries.as_source(labelled, table, None)
