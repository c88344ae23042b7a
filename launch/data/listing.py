"""A digest that tells whether a source has changed, without a guess at what it means."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from launch.data import sources, table_files
from launch.data.files import Tree


def _content(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _entries(path: Path) -> Iterator[str]:
    if path.is_file():
        yield _content(path)
        return
    tree = Tree(path)
    for file in filter(Path.is_file, tree.files):
        if file.suffix.lower() in table_files.SUFFIXES or not tree.images:
            yield f"{tree.id(file)} {_content(file)}"
        else:
            yield f"{tree.id(file.parent)} {file.stat().st_size}"


def digest(names: Iterable[str]) -> str:
    """Hash the sources' tables and arrays, and the folder and the size of each other file.

    So a file may be renamed in its folder.
    """
    whole = hashlib.sha256()
    for name in dict.fromkeys(filter(None, names)):
        if path := sources.locate(name):
            whole.update("\n".join(sorted(_entries(path))).encode())
    return whole.hexdigest()
