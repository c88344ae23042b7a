"""Tokens on disk, a file for each image. A fault in the cache costs time, and never a result."""

import contextlib
import hashlib
import io
import json
import os
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from bda_jax.kernels import ImageTokens
from launch.runtime.console import UserError
from launch.runtime.storage import cache_dir, replacing

BOUND_VARIABLE = "BDA_JAX_TOKEN_CACHE_GB"
_DEFAULT_GIGABYTES = 5
_CLAIMS = 20
"""A job counts the cache again after writing this fraction of it, since others write too."""


def _bound() -> int:
    text = os.environ.get(BOUND_VARIABLE) or _DEFAULT_GIGABYTES
    try:
        return max(round(float(text) * 1e9), 0)
    except (ValueError, OverflowError):
        raise UserError(
            f"{BOUND_VARIABLE} must be a number of gigabytes, given {text!r}."
        ) from None


class TokenCache:
    """The entries of one backbone and its settings, which `identity` names.

    When the cache is full, the entries that were used longest ago make room, but never those that
    this object has claimed or written. So a set that does not fit keeps a part, and gets hits.
    """

    def __init__(self, identity: Any) -> None:
        self._root, self._bound = cache_dir() / "tokens", _bound()
        self._folder = self._root / hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]
        self._claimed: set[str] = set()
        self._room, self._is_full = 0, not self._bound

    def _path(self, digest: int) -> str:
        return str(self._folder / f"{digest:016x}")

    def holds(self, digests: Iterable[int]) -> list[bool]:
        return [bool(self._bound) and os.access(self._path(x), os.R_OK) for x in digests]

    def claim(self, digests: Iterable[int]) -> None:
        """Mark the entries as used now."""
        paths = [self._path(digest) for digest in digests]
        self._claimed.update(paths)
        for path in paths if self._bound else ():
            with contextlib.suppress(OSError):
                os.utime(path)

    def get(self, digest: int) -> np.ndarray | ImageTokens | None:
        """An entry is a checksum, and then a .npy file."""
        if self._bound:
            with contextlib.suppress(OSError), open(self._path(digest), "rb") as file:  # noqa: PTH123
                if file.read(4) == _checksum(digest, content := file.read()):
                    return from_record(np.load(io.BytesIO(content)))
        return None

    def put(self, digest: int, tokens: np.ndarray | ImageTokens) -> bool:
        """Whether it was kept."""
        np.save(content := io.BytesIO(), as_record(tokens))
        entry = _checksum(digest, content.getvalue()) + content.getvalue()
        with contextlib.suppress(OSError):
            if self._room < len(entry) and not self._is_full:
                self._room = self._make_room(max(len(entry), self._bound // _CLAIMS))
                self._is_full = self._room < len(entry)
            if not self._is_full:
                with replacing(self._folder / f"{digest:016x}", is_durable=False) as file:
                    self._room -= file.write(entry)
                return True
        return False

    def _make_room(self, wanted: int) -> int:
        entries, free = [], self._bound
        for folder in self._root.glob("*/"):
            for entry in os.scandir(folder):
                with contextlib.suppress(FileNotFoundError):  # Another job has removed it.
                    free -= (status := entry.stat()).st_size
                    entries.append((status.st_mtime, status.st_size, entry.path))
        for _, size, path in sorted(entries):
            if free < wanted and path not in self._claimed:
                with contextlib.suppress(OSError):
                    os.unlink(path)  # noqa: PTH108
                    free += size
        return min(free, wanted)


def as_record(tokens: np.ndarray | ImageTokens) -> np.ndarray:
    """Return named parts as one structured array, which loads much faster than a zip file."""
    if not isinstance(tokens, ImageTokens):
        return tokens
    parts = {name: part for name, part in vars(tokens).items() if part is not None}
    fields = [(name, part.dtype, part.shape) for name, part in parts.items()]
    return np.array(tuple(parts.values()), fields)


def from_record(record: np.ndarray) -> np.ndarray | ImageTokens:
    if record.dtype.names is None:
        return record
    return ImageTokens(**{name: record[name] for name in record.dtype.names})


def _checksum(digest: int, content: bytes) -> bytes:
    return zlib.crc32(content, int(digest) & 0xFFFFFFFF).to_bytes(4)
