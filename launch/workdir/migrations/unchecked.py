"""Format 1's checkpoints, whose arrays lie in the step's own folder and have no checksums."""

import mmap
from collections.abc import Callable
from pathlib import Path
from typing import Any

Arrays = dict[str, Any]

_BLOCK = 512


def read(
    path: Path, restore: Callable[[Path], Arrays], not_finite: Callable[[Arrays], str | None]
) -> Arrays | None:
    """Read and check a step's folder of that format; None if it has a later one."""
    if (path / "state").is_dir():
        return None
    arrays = restore(path)
    _require_no_zeroed_block(path)
    if fault := not_finite(arrays):  # No such value was ever saved.
        raise ValueError(fault)
    return arrays


def _require_no_zeroed_block(path: Path) -> None:
    """Their files are compressed, so a long run of zeros is a block that a crash has lost."""
    files = (file for file in path.rglob("*") if file.is_file() and ".npz" not in file.name)
    for file in (file for file in files if file.stat().st_size):
        with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as m:
            if m.find(bytes(_BLOCK)) >= 0:
                raise ValueError(f"{file.name} has a block of zeros")
