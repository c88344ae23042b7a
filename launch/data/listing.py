"""A digest that tells whether a source has changed, without a guess at what it means."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from launch.data import sources, table_files
from launch.data.files import Tree


def _content(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _entries(path: Path, workdir: Path | None) -> Iterator[str]:
    if path.is_file():
        yield _content(path)
        return
    tree = Tree(path)
    is_inside = workdir is not None and workdir != path and workdir.is_relative_to(path)
    for file in tree.files:
        if not file.is_file() or (workdir and is_inside and file.is_relative_to(workdir)):
            continue
        if file.suffix.lower() in table_files.SUFFIXES or not tree.images:
            yield f"{tree.id(file)} {_content(file)}"
        else:
            yield f"{tree.id(file.parent)} {file.stat().st_size}"


def digest(names: Iterable[str], workdir: Path | None) -> str:
    """Hash the sources' tables and arrays, and the folder and the size of each other file.

    So a file may be renamed in its folder. The workdir's own files do not count.
    """
    whole = hashlib.sha256()
    for name in dict.fromkeys(filter(None, names)):
        if path := sources.locate(name):
            entries = _entries(path.resolve(), workdir and workdir.resolve())
            whole.update("\n".join(sorted(entries)).encode())
    return whole.hexdigest()
