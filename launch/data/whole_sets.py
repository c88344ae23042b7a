"""A set that a command keeps whole: on disk if it is large, and with its decoding shared by hosts.

Among the processes of a run, only the one whose share an image is opens its file. It sends the
result to the others.
"""

import functools
import hashlib
import math
import os
import pickle
import time
import uuid
import zlib
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import PIL
from jaxtyping import Int
from PIL import Image

from launch.data import arrays, limits, store
from launch.data.arrays import ImageForm, Images, Pictures
from launch.data.pixels import LazyImages, Pixels
from launch.data.preparation import NO_PIXELS, Batch, Pass, Prepared, Survey
from launch.data.remarks import Remarks
from launch.runtime import hosts
from launch.runtime.console import UserError

Result = TypeVar("Result")

_USUAL_SIDE = 256
_CLOCK_TICK_SECONDS = 2
"""Of the coarsest file system. A file that changes twice within one tick keeps its times."""


def is_stored(size: int) -> bool:
    """Whether a set of that many bytes lies on disk. One that fits nowhere is refused."""
    if not limits.is_large(size):
        return False
    if size > (capacity := store.capacity()) and size > limits.most_in_memory():
        raise store.no_room(size, capacity)
    return size <= capacity


def _key(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=16).hexdigest()


def _unknown_key() -> str:
    """For an image that cannot be reached, but may be back in time to be decoded and stored."""
    return uuid.uuid4().hex


def _file_keys(files: Sequence[Path]) -> list[str]:
    """Name each file's present content, without reading it."""
    real_folder, keys, newest = functools.cache(os.path.realpath), [], 0.0
    for file in files:
        try:
            status = file.stat()
        except OSError:
            keys.append(_unknown_key())
            continue
        stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        keys.append(_key(ascii([real_folder(file.parent), file.name, stamp]).encode()))
        newest = max(newest, status.st_mtime, status.st_ctime)
    # Once that tick has passed, any change after the decoding gives a file another key.
    time.sleep(np.clip(newest + _CLOCK_TICK_SECONDS - time.time(), 0, _CLOCK_TICK_SECONDS))
    return keys


def _content_key(pictures: Pictures, row: int) -> str:
    try:
        if isinstance(source := pictures.open(row), np.ndarray):
            return _key(f"{source.dtype} {source.shape}".encode() + source.tobytes())
        if isinstance(source, Image.Image):
            return _key(pickle.dumps(source))
        with source:
            return _key(source.read())
    except OSError:
        return _unknown_key()


class SetSurvey(Survey):
    """Of some of a set of `set_size` images. Processes that share their work must all make it.

    Args:
        side: About that of the prepared images, or 0 if it is not known.
    """

    def __init__(self, images: Images, where: str, set_size: int, side: int) -> None:
        self._set_size, self._side = set_size, side or _USUAL_SIDE
        if hosts.are_sharing():
            names = ascii([file and file.name for file in arrays.files_of(images)]).encode()
            hosts.require_same(
                {"the number of images": len(images), "their names' checksum": zlib.crc32(names)}
            )
        super().__init__(images, where)

    @functools.cached_property
    def _keys(self) -> list[str]:
        """Each is by the process that decodes the image, since hosts' copies may differ."""
        images, rows = self.images, hosts.share_of(np.arange(len(self.images))).tolist()
        if images.files is None:
            own = [_content_key(images, row) for row in rows]
        else:
            own = _file_keys([images.files[row] for row in rows])
        shares = hosts.of_each(own)
        return [shares[row % len(shares)][row // len(shares)] for row in range(len(images))]

    def _is_stored(self, each: Pass) -> bool:
        if each.image_shape != NO_PIXELS:
            return is_stored(self._set_size * math.prod(each.image_shape))
        # A DICOM file or a TIFF is decoded for its header and its levels too.
        may_be_large = limits.is_large(self._set_size * 3 * self._side**2)
        return self.are_files and may_be_large and store.capacity() > 0

    def _run(self, each: Pass) -> tuple[list[Any], Pixels]:
        if not any(hosts.of_each(self._is_stored(each))):
            return super()._run(each)
        identity = each.identity, self.images.decoder, self.are_files, PIL.__version__
        on_disk = store.Store(identity, each.image_shape, self._set_size)
        with self._progress() as bar:

            def decode(rows: Int[np.ndarray, " B"]) -> Iterator[Batch]:
                return self._in_batches(each, rows, bar)

            found = on_disk.read(self._keys, decode, functools.partial(setattr, bar, "total"))
        self._refuse_damaged()
        if len(found.missing):
            raise OSError(f"Images that were just written to {store.root()} are not there.")
        return found.notes, found.pixels

    def _batch(self, each: Pass, rows: Int[np.ndarray, " B"]) -> Batch:
        if not hosts.are_sharing():
            return super()._batch(each, rows)
        try:
            own, refusal = super()._batch(each, hosts.share_of(rows)), ""
        except UserError as error:
            own, refusal = super()._batch(each, rows[:0]), str(error)
        shares = hosts.of_each([refusal, own.rows, own.notes, [*own.faults.items()]])
        refusals, found, notes, faults = ([*column] for column in zip(*shares, strict=True))
        if any(refusals):  # All raise it, since a caller may catch it and go on.
            raise UserError(next(filter(None, refusals)))
        pixels = np.concatenate(hosts.arrays_of_each(own.pixels))
        found, notes, faults = ([x for share in xs for x in share] for xs in (found, notes, faults))
        return Batch(found, notes, pixels, dict(faults))

    def _unchanged(self, images: Prepared) -> Pixels:
        is_large = limits.is_large(self._set_size * images[0].size)
        return LazyImages([np.asarray(images)], images.shape[1:]) if is_large else images


class _Damaged(Exception):
    """Its argument has the cause for each row."""


class _LenientSurvey(SetSurvey):
    """It goes on past a damaged file, so that the others are in the store for the next try."""

    _stops_at_damage = False

    def _refuse_damaged(self) -> None:
        if self._faults:
            raise _Damaged(self._faults)


def prepared(images: Images, form: ImageForm, where: str, set_size: int = 0) -> Pixels:
    """As `prepared_like`, for a set that may be large, or for a part of `set_size` images."""
    images, set_size = arrays.decoded_for(images, form), max(set_size, len(images))
    return SetSurvey(images, where, set_size, max(form.shape[:2])).in_form(form)


class Readable(NamedTuple, Generic[Result]):
    """The `result` of the images at `rows`, or None if there are none, and the others' `faults`."""

    result: Result | None
    rows: Int[np.ndarray, " M"]
    faults: dict[int, str]


def of_readable(
    work: Callable[[Survey], Result],
    images: Images,
    where: str,
    set_size: int,
    side: int,
    skipped: Container[int] = (),
) -> Readable[Result]:
    """Apply `work` to a survey of the images that are neither damaged nor `skipped`."""
    faults: dict[int, str] = {}
    while rows := [row for row in range(len(images)) if row not in faults and row not in skipped]:
        some = images if len(rows) == len(images) else arrays.take(images, rows)
        try:
            result = work(_LenientSurvey(some, where, max(set_size, len(images)), side))
        except _Damaged as damaged:
            faults |= {rows[at]: cause for at, cause in damaged.args[0].items()}
        else:
            return Readable(result, np.array(rows), dict(sorted(faults.items())))
    return Readable(None, np.zeros(0, int), dict(sorted(faults.items())))


def readable(
    images: Images,
    form: ImageForm,
    where: str,
    remarks: Remarks,
    set_size: int = 0,
    skipped: Container[int] = (),
) -> Readable[Pixels]:
    """As `prepared`, but it passes over damaged files, and adds its notices to `remarks`."""
    return of_readable(
        lambda survey: survey.quietly_like(form.shape, form.pixel_range, remarks),
        arrays.decoded_for(images, form),
        where,
        set_size,
        max(form.shape[:2]),
        skipped,
    )
