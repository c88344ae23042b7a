"""The rows that a command has computed so far, kept beside its output until that is whole."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import filelock

from launch.runtime.console import UserError, notice
from launch.runtime.storage import replacing
from launch.workdir.folder import acquire_lock


class SavedBatch(NamedTuple):
    """Some rows of a table, as CSV text. `counts` are for the command's last words."""

    header: str
    rows: str
    counts: dict[str, int]


class SavedBatches:
    """A file for each batch. Its name is a digest of all that its rows depend on."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.json"

    def __getitem__(self, key: str) -> SavedBatch:
        return SavedBatch(*json.loads(self._path(key).read_bytes()))

    def __contains__(self, key: str) -> bool:
        """A damaged one is missing, and so is computed again."""
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            return bool(self[key])
        return False

    def __setitem__(self, key: str, batch: SavedBatch) -> None:
        with replacing(self._path(key)) as file:
            file.write(json.dumps(batch).encode())

    def is_empty(self) -> bool:
        return not any(self.folder.glob("*.json"))


def folder_of(output: Path) -> Path:
    """It is hidden, and so is never read as data, even among the images."""
    return output.with_name(f".{output.name}.unfinished")


@contextlib.contextmanager
def beside(output: Path) -> Iterator[SavedBatches]:
    """Be the only writer of that output's batches. They stay unless the block ends well."""
    saved = SavedBatches(folder_of(output))
    saved.folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = acquire_lock(saved.folder)
    except filelock.Timeout:
        raise UserError(f"Another process is writing {output}.") from None
    is_finished = False
    try:
        with lock:
            yield saved
        is_finished = True
    finally:
        if is_finished or saved.is_empty():
            shutil.rmtree(saved.folder, ignore_errors=True)
        else:
            notice(f"The rows so far are kept in {saved.folder}. The same command goes on.")
