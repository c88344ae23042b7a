"""Where a source lies, remembered so that it is found after a project is moved or copied."""

import os
from pathlib import Path


def relative(source: str, workdir: Path) -> str | None:
    """Return the path from the workdir to an absolute path. Other sources have none."""
    if not Path(source).is_absolute():
        return None
    try:
        return Path(os.path.relpath(source, workdir.resolve())).as_posix()
    except ValueError:  # Windows has no path between two drives.
        return None


def found(absolute: str, from_workdir: str | None, workdir: Path) -> str:
    """Return where a source is now. One that has moved with the workdir comes first.

    So a copied project reads its own images, and a workdir that has moved alone the former ones.
    """
    if from_workdir is None:
        return absolute
    beside = Path(os.path.normpath(workdir.resolve() / from_workdir))
    if beside.is_relative_to(workdir.resolve()):
        return str(beside)
    # A bare "../.." exists wherever the workdir goes, so it proves nothing.
    is_named = beside.name == Path(absolute).name
    if beside.exists() and (is_named or not Path(absolute).exists()):
        return str(beside)
    return absolute
