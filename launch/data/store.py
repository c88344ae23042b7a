"""Decoded images on disk: each is written once, and found again by a key of its source.

The store has a folder for each way of decoding, and in it segments that never change. A segment is
some images' pixels, then a JSON list of their keys and notes, and then that list's length in 8
bytes. It gets its name only when it is whole, so a killed process loses just its last one.
"""

import contextlib
import hashlib
import itertools
import json
import math
import os
import re
import shutil
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
import psutil
from jaxtyping import Int, UInt8

from launch.data.limits import gigabytes
from launch.data.pixels import LazyImages
from launch.data.preparation import Batch
from launch.runtime import hosts
from launch.runtime.console import notice
from launch.runtime.storage import cache_dir, replacing

_SUFFIX = ".segment"
_SMALLEST_SEGMENT_BYTES = 1 << 28
_SEGMENTS_PER_SET = 64
"""Each is an open file, of which some systems allow a process only 256."""
_NOTE_BYTES = 200
_SPARE_BYTES = 1 << 28
"""Left free on the disk, for a run's checkpoints."""
_HOUR = 3600
_EXPIRY = 30 * 24 * _HOUR


class Found(NamedTuple):
    """A note and an image for each key. Those of the `missing` rows mean nothing."""

    notes: list[Any]
    pixels: LazyImages
    missing: Int[np.ndarray, " M"]


class _Segment:
    """It keeps its file open, so it can still be read after another process has removed that.

    It is read and not mapped: a failing disk then raises an error, and does not kill the process.
    """

    def __init__(self, path: Path, image_shape: Sequence[int]) -> None:
        self._path, self._image_shape, self._lock = path, image_shape, threading.Lock()
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self._count = 0

    def index(self) -> list[tuple[str, Any]]:
        """Read each row's key and note. A damaged file raises a `ValueError` or an `OSError`."""
        with self._lock:
            end = self._file.seek(-8, os.SEEK_END)
            start = end - int.from_bytes(self._file.read(8))
            self._file.seek(max(start, 0))
            entries = json.loads(self._file.read()[:-8])
        if start != len(entries) * math.prod(self._image_shape):
            raise ValueError(f"{self._path} is damaged")
        self._count = len(entries)
        return entries

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, rows: Int[np.ndarray, " B"]) -> UInt8[np.ndarray, "B H W C"]:
        images = np.empty((len(rows), *self._image_shape), np.uint8)
        with self._lock:
            for image, row in zip(images, rows.tolist(), strict=True):
                self._file.seek(row * image.size)
                if self._file.readinto(image.data) != image.size:
                    raise OSError(f"{self._path} was cut short. The same command decodes it again.")
        return images


_in_use: weakref.WeakValueDictionary[Path, _Segment] = weakref.WeakValueDictionary()


def root() -> Path:
    """The user's own folder, in a cache that others may share."""
    return cache_dir() / ("images-" + re.sub(r"\W", "-", psutil.Process().username()))


def _made_private() -> Path:
    (folder := root()).mkdir(0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)
    return folder


def _contents() -> list[tuple[float, int, Path]]:
    """Return each file's last use, size and path, with the longest unused first."""
    files = []
    for path in root().glob(f"*/*{_SUFFIX}*"):
        with contextlib.suppress(FileNotFoundError):  # Another job has removed it.
            files.append(((status := path.stat()).st_mtime, status.st_size, path))
    return sorted(files)


def capacity() -> int:
    """Return the bytes that the store has or could take; 0 if it cannot be written."""
    try:
        free = shutil.disk_usage(_made_private()).free
    except OSError:
        return 0
    return max(free - _SPARE_BYTES, 0) + sum(size for _, size, _ in _contents())


def no_room(needed: int, available: int) -> OSError:
    return OSError(
        f"The decoded images need {gigabytes(needed)} in {root()}, which has room for "
        f"{gigabytes(available)}. Set BDA_JAX_CACHE to a folder on a larger disk, give fewer "
        "images, or train with a smaller config.image_size."
    )


def _make_room(needed: int) -> None:
    """Remove segments that this process does not use, the longest unused first.

    One goes after 30 days; after an hour, while the store has over half of its capacity; and at
    once if the disk needs its room. What a killed process left goes after an hour.
    """
    files, now = _contents(), time.time()
    held = sum(size for _, size, _ in files)
    whole = shutil.disk_usage(root()).free - _SPARE_BYTES + held
    removable = [
        (now - used, size, path)
        for used, size, path in files
        if path not in _in_use and (path.suffix == _SUFFIX or now - used > _HOUR)
    ]
    if needed > (available := whole - held + sum(size for _, size, _ in removable)):
        raise no_room(needed, max(available, 0))
    for age, size, path in removable:
        most = whole / 2 if age > _HOUR else whole
        if held + needed > most or age > _EXPIRY or path.suffix != _SUFFIX:
            with contextlib.suppress(OSError):
                path.unlink()
                held -= size


class Store:
    """The images of one way of decoding, which `identity` names in JSON's types.

    Args:
        set_size: The number of images in the set that is being read, which sizes new segments.
    """

    def __init__(self, identity: Any, image_shape: Sequence[int], set_size: int) -> None:
        name = hashlib.sha256(json.dumps([identity, image_shape]).encode()).hexdigest()[:32]
        self._folder, self._image_shape = _made_private() / name, image_shape
        self._folder.mkdir(exist_ok=True)
        self._row_bytes = math.prod(image_shape) + _NOTE_BYTES
        self._segment_rows = max(
            _SMALLEST_SEGMENT_BYTES // self._row_bytes, set_size // _SEGMENTS_PER_SET, 1
        )

    def read(
        self,
        keys: Sequence[str],
        decode: Callable[[np.ndarray], Iterator[Batch]],
        on_start: Callable[[int], object],
    ) -> Found:
        """Find each key's image, after adding what `decode` makes of the rows that are not there.

        `on_start` is told their number.
        Processes that share their work must all call it, and `decode` must give each the same.
        """
        lookup = _Lookup(keys, self._image_shape)
        if hosts.in_any(lookup.search(self._folder)).any():
            with self._turn() as is_writer:
                rows = np.flatnonzero(hosts.in_any(lookup.search(self._folder)))
                if is_writer:
                    _make_room(len(rows) * self._row_bytes)
                on_start(len(rows))
                for first in range(0, len(rows), self._segment_rows):
                    batches = decode(rows[first : first + self._segment_rows])
                    if is_writer:
                        self._write(keys, batches)
                        # Once it is open, another job that makes room cannot take it away.
                        lookup.open_new(self._folder)
                    for _ in batches:  # Its share is still decoded, for the one that writes.
                        pass
            hosts.wait_for_all()
            lookup.search(self._folder)
        return lookup.found()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[bool]:
        """Wait for any other job that is decoding, and yield whether this process is to write."""
        if hosts.are_sharing():
            # Two clusters could each hold a lock that the other waits for.
            yield hosts.is_first_to_see(self._folder)
            return
        lock = filelock.FileLock(self._folder / ".lock", fallback_to_soft=False)
        # Without a lock, two jobs decode the same images, and both are still right.
        with contextlib.suppress(OSError):
            try:
                lock.acquire(timeout=2)
            except filelock.Timeout:
                notice(f"Waiting for another job, which is decoding images into {root()}.")
                lock.acquire()
        try:
            yield True
        finally:
            lock.release()

    def _write(self, keys: Sequence[str], batches: Iterator[Batch]) -> None:
        batches = (batch for batch in batches if batch.rows)
        if (first := next(batches, None)) is None:
            return
        entries: list[tuple[str, Any]] = []
        with replacing(self._folder / f"{uuid.uuid4().hex}{_SUFFIX}") as file:
            for batch in itertools.chain([first], batches):
                file.write(batch.pixels.tobytes())
                entries += zip((keys[row] for row in batch.rows), batch.notes, strict=True)
            length = file.write(json.dumps(entries).encode())
            file.write(length.to_bytes(8))


class _Lookup:
    """Where some keys are, as far as that is known."""

    def __init__(self, keys: Sequence[str], image_shape: Sequence[int]) -> None:
        self._keys, self._image_shape = keys, image_shape
        self._wanted: set[str] = set(keys)
        self._entries: dict[str, tuple[int, Any]] = {}
        self._segments: list[_Segment] = []
        self._searched: set[Path] = set()

    def open_new(self, folder: Path) -> None:
        """Look in the segments that are new, and keep those open that have a wanted key."""
        for path in sorted(set(folder.glob(f"*{_SUFFIX}")) - self._searched):
            self._searched.add(path)
            if self._wanted:
                with contextlib.suppress(OSError, ValueError):  # It is gone, or it is damaged.
                    self._take_from(path)

    def search(self, folder: Path) -> np.ndarray:
        """`open_new`, and return whether each key is still missing."""
        self.open_new(folder)
        return np.array([key in self._wanted for key in self._keys], bool)

    def _take_from(self, path: Path) -> None:
        segment = _in_use.get(path) or _Segment(path, self._image_shape)
        entries = enumerate(segment.index(), sum(map(len, self._segments)))
        if found := {key: (place, note) for place, (key, note) in entries if key in self._wanted}:
            self._entries |= found
            self._wanted -= found.keys()
            self._segments.append(_in_use.setdefault(path, segment))
            os.utime(path)

    def found(self) -> Found:
        entries = [self._entries.get(key, (-1, None)) for key in self._keys]
        places = np.array([place for place, _ in entries], int)
        pixels = LazyImages(self._segments, self._image_shape, places)
        return Found([note for _, note in entries], pixels, np.flatnonzero(places < 0))
