"""Where caches live, and how files are written."""

import contextlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs

from launch.runtime.console import UserError

# `Path` collapses a URL's two slashes into one.
_URL = re.compile(r"[a-z][a-z0-9+.-]+://|(gs|gcs|s3|az|hdfs|https?):/", re.IGNORECASE)


def local_path(path: str | Path, role: str) -> Path:
    """`path` as a `Path`. A URL is refused, since it would make a local folder such as "gs:"."""
    if _URL.match(str(path)):
        raise UserError(
            f"{role} is the URL {path}, but it must be a path on a local or mounted file system."
        )
    return Path(path).expanduser()


def cache_dir() -> Path:
    """The folder of data sets, tokens and compiled steps, which concurrent jobs may share."""
    chosen = os.environ.get("BDA_JAX_CACHE") or platformdirs.user_cache_dir("bda_jax")
    return local_path(chosen, "BDA_JAX_CACHE").absolute()


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put `path` into the error of a failed write, which names no file by itself."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = str(path)
        raise


@contextlib.contextmanager
def replacing(path: Path, is_durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` atomically, once it is complete.

    Unless it `is_durable`, a power cut may leave it damaged.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with naming(path), partial.open("wb") as file:
            yield file
            file.flush()
            if is_durable:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False)
    with replacing(path) as file:
        # A path need not be valid Unicode, and Python's escape of it is also JSON's.
        file.write(f"{text}\n".encode(errors="backslashreplace"))


def remove_partials(path: Path) -> None:
    """Remove what killed processes left of their `replacing(path)`. The name may be a pattern."""
    for partial in path.parent.glob(f".{path.name}.*.partial"):
        partial.unlink()
