"""What this user's own commands have run or written, which no one else's file can claim to be.

It is kept apart from the cache, since that may be shared.
"""

import contextlib
import hashlib
import os
from pathlib import Path

import platformdirs

from launch.runtime.storage import replacing


def _mark(subject: str) -> Path:
    return (
        platformdirs.user_state_path("bda_jax") / hashlib.sha256(os.fsencode(subject)).hexdigest()
    )


def _digest(file: Path) -> bytes:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").digest()


def remember(subject: str, file: Path) -> None:
    """Without a home that can be written, the file is later taken for someone else's."""
    with contextlib.suppress(OSError), replacing(_mark(subject)) as mark:
        mark.write(_digest(file))


def is_unchanged(subject: str, file: Path) -> bool | None:
    """Whether `file` has the contents that were remembered for `subject`; None if none were."""
    return _mark(subject).read_bytes() == _digest(file) if _mark(subject).exists() else None


def _by_content(file: Path) -> str:
    return f"output {_digest(file).hex()}"


def remember_output(file: Path, destination: Path) -> None:
    """Remember an output by the path that it will have, and by its content in case it moves."""
    remember(str(destination.parent.resolve() / destination.name), file)
    remember(_by_content(file), file)


def is_output(file: Path) -> bool | None:
    """Whether `file` is an unchanged output; None if no output is known to have been there."""
    return is_unchanged(_by_content(file), file) or is_unchanged(str(file.resolve()), file)
