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

from launch.data import arrays, entries, labels, places, table_files
from launch.data.arrays import GUESSED, Columns, Images, Source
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


class Folders(NamedTuple):
    """Where a table's images were when it was saved, and where they are taken to be now.

    Attributes:
        absent: The ids of the images that were already gone then.
    """

    former: Path
    present: Path
    absent: frozenset[str] = frozenset()


def folders_of(table: Path) -> Folders | None:
    """Return the images' folders, if `table` holds a labelling workdir's labels."""
    if table.name != TABLE.name:
        return None
    try:
        state = json.loads((table.parent / STATE).read_bytes())
        saved, absent = state["folder"], frozenset(state.get("absent", ()))
        present = places.found(saved["absolute"], saved["relative"], table.parent)
        return Folders(Path(saved["absolute"]), Path(present), absent)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def id_of(file: Path | str, folder: Path) -> str:
    """The path from `folder` to a file, which may be given by that path already."""
    return Path(os.path.relpath(folder / file, folder)).as_posix()


def read(table: Path, columns: Columns = GUESSED) -> list[Row]:
    """Read the table, which a person may have edited and saved from a spreadsheet."""
    content = table_files.TableFile(table, is_file=bool).read()
    header = next((row for row in content.top if row.called("file") and row.called("label")), None)
    if header is None:
        raise UserError(f"{table} has no header with the columns file and label.")
    for role, name in columns.named.items():
        if not header.called(name):
            raise UserError(f"config.{role}_column is {name!r}, but {table} has no such heading.")
    places_of = {role: header.called(columns.named.get(role, role)) for role in Row._fields}
    rows: dict[str, Row] = {}
    lines: dict[str, int] = {}
    for written in content.rows():
        if written.line <= header.line or written.cells == header.cells:
            continue
        cells = {role: written.at(at[0]) if at else "" for role, at in places_of.items()}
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


def _located(digests: Mapping[str, str], folder: Path) -> tuple[dict[str, Path], dict[str, Path]]:
    """Return the files that have the images' bytes, and then the other files at their paths."""
    path_of = {name: Path(os.path.normpath(folder / name)) for name in digests}
    now = {name: digest_of(path) for name, path in path_of.items()}
    same = {name: path_of[name] for name in digests if now[name] and now[name] == digests[name]}
    lost = {name: digest for name, digest in digests.items() if name not in same}
    sizes, taken = (
        {digest.partition("-")[0] for digest in lost.values() if digest},
        {*same.values()},
    )
    free: dict[str, list[Path]] = {}
    for file in Tree(folder).images if sizes and folder.is_dir() else ():
        if file not in taken and file.is_file() and str(file.stat().st_size) in sizes:
            free.setdefault(digest_of(file), []).append(file)
    for name, digest in lost.items():
        if free.get(digest):
            same[name] = free[digest].pop(0)
    taken = {*same.values()}
    others = [name for name in lost if name not in same and now[name]]
    return same, {name: path_of[name] for name in others if path_of[name] not in taken}


def followed(digests: Mapping[str, str], folders: Folders) -> dict[str, str]:
    """Return the present id of each image that can be found, by its former id.

    An image is the file that has its bytes. Another file at its path is taken for an edit of it,
    unless the image was seen to be gone, or others have been renamed, as in a renumbering.
    In another heap of images a path such as 001.jpg proves nothing, so there only bytes count,
    and the other images are sought in the former folder.

    Args:
        digests: Each image's, or "" if it is not known.
    """
    found, at_path = _located(digests, folders.present)
    inside = {name for name in digests if not name.startswith("../")}
    known = {name for name in inside if digests[name]}
    is_same_heap = folders.present == folders.former or 2 * len(known & found.keys()) >= len(known)
    if is_same_heap:
        is_renamed = any(id_of(file, folders.present) != name for name, file in found.items())
        replaced = {name for name in known if is_renamed or name in folders.absent}
        at_path = {name: file for name, file in at_path.items() if name not in replaced}
        found |= at_path
        if changed := [name for name in at_path if digests[name]]:
            notice(
                f"{len(changed):,} marked file(s) have changed, and keep their marks: "
                f"{_naming(changed)}. Check that they still show the same images."
            )
    left = {x: digests[x] for x in digests if x not in found and not (is_same_heap and x in inside)}
    for part in _located(left, folders.former):
        found |= part
    return {name: id_of(file, folders.present) for name, file in found.items()}


def _naming(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (" and others" if names[_MOST_NAMED:] else "")


def announce_absent(names: list[str], folder: Path) -> None:
    if names:
        notice(
            f"Warning: {len(names):,} labelled image(s) are not in {folder}: {_naming(names)}. "
            "Their labels are kept, and count again if they come back."
        )


def as_source(table: Path, folders: Folders, columns: Columns = GUESSED) -> Source:
    """Return the labelled images that can still be found."""
    folder, has_groups = folders.present, columns.group.lower() != "none"
    rows = {id_of(row.file, folder): row for row in read(table, columns)}
    found = followed({name: row.digest for name, row in rows.items()}, folders)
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


def without_foreign(pool: Images, table: str) -> Images:
    """Return the pool without the images that were marked as of no class beside `table`."""
    if (folders := folders_of(Path(table))) is None:
        return pool
    state = json.loads((Path(table).parent / STATE).read_bytes())
    digests = {name: state["skipped"][name] for name in state["no_class"]}
    foreign = set(followed(digests, folders).values())
    ids = [file and id_of(file, folders.present) for file in arrays.files_of(pool)]
    rows = [row for row, name in enumerate(ids) if name not in foreign]
    return arrays.take(pool, rows) if foreign else pool
