"""Arrays and encoded images, brought to one form: uint8 NHWC, of one size and intensity range.

Every image takes the same three steps: to 256 levels, to the size, to the channels.
"""

import collections
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, Shaped, UInt8
from PIL import Image
from tqdm import tqdm

from launch.data import decoding, intensities, limits, remarks
from launch.data.arrays import TAGS_SINCE, ImageForm, Images, Pictures, decoded_for
from launch.data.decoding import Header
from launch.data.intensities import BYTES, Levels, PixelRange
from launch.data.pixels import LazyImages, Pixels, chunks_of
from launch.data.remarks import Remarks
from launch.runtime.console import UserError, notice

Shape = tuple[int, int, int]
Prepared = UInt8[np.ndarray, "N H W C"]

NO_PIXELS = 0, 0, 0
"""The image shape of a pass that only takes notes."""

_BATCH_BYTES, _FEWEST_BATCH_ROWS, _MOST_BATCH_ROWS = 1 << 25, 16, 256
_ONLY_2D = "Only 2-D images are read, so save the slices as images."
_GREY_TOLERANCE = 4
"""The levels by which lossy formats let the channels of a grey image drift apart."""


class Pass(NamedTuple):
    """Something that is done to each image.

    Attributes:
        identity: All that its results depend on but the image and the decoder, in JSON's types.
        work: From a row to a note, in JSON's types too, and to any pixels.
        largest: The pixels of the largest image that it decodes; 0 if it decodes none.
    """

    identity: Any
    work: Callable[[int], tuple[Any, Any]]
    largest: int = 0
    image_shape: Shape = NO_PIXELS


class Batch(NamedTuple):
    """What a pass made of some `rows`, and why it could not read each of the others."""

    rows: list[int]
    notes: list[Any]
    pixels: Prepared
    faults: dict[int, str]


def _resized(image: UInt8[np.ndarray, "h w C"], size: Sequence[int]) -> UInt8[np.ndarray, "H W C"]:
    height, width = size
    if image.shape[:2] == (height, width):
        return image
    # Pillow would take a second or fourth channel for opacity.
    parts = [image] if image.shape[2] == 3 else np.moveaxis(image, 2, 0)
    return np.dstack([np.asarray(Image.fromarray(part).resize((width, height))) for part in parts])


def _is_grey(images: Pixels) -> bool:
    return all(np.ptp(image, axis=2).max() <= _GREY_TOLERANCE for image in images)


class _WithChannels:
    def __init__(self, images: LazyImages, channels: int) -> None:
        self._images, self._channels = images, channels

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, rows: Int[np.ndarray, " B"]) -> Prepared:
        return np.asarray(_with_channels(self._images[rows], self._channels))


def _with_channels(images: Pixels, channels: int) -> Pixels:
    if images.shape[3] == channels:
        return images
    if isinstance(images, LazyImages):
        return LazyImages([_WithChannels(images, channels)], (*images.shape[1:3], channels))
    if channels == 3:
        return images.repeat(3, axis=3)
    return np.array([Image.fromarray(image).convert("L") for image in images])[..., None]


def as_batch(array: np.ndarray, where: str) -> Shaped[np.ndarray, "N H W C"]:
    """Check an array's shape and type, without reading it, and give it an axis of channels."""
    images = array[..., None] if array.ndim == 3 else array
    if images.dtype.kind not in "buif":
        raise UserError(f"{where}: expected numbers as pixels, given {images.dtype}.")
    if images.ndim == 5:
        raise UserError(f"{where}: the shape {array.shape} is of volumes or videos. {_ONLY_2D}")
    if images.ndim != 4 or images.size == 0:
        raise UserError(f"{where}: expected images [N, H, W] or [N, H, W, C], given {array.shape}.")
    if images.shape[1] <= 4 < images.shape[3]:
        raise UserError(
            f"{where}: the shape {images.shape} looks channels-first. "
            "Save images.transpose(0, 2, 3, 1)."
        )
    if array.ndim == 3 and array.shape[2] in (1, 3) and array.shape[1] > 4:
        raise UserError(f"{where}: the shape {array.shape} looks like one image. Add a first axis.")
    limits.check_count(len(images), where)
    return images


def _require_finite(images: Shaped[np.ndarray, "N H W C"], where: str, first_row: int) -> None:
    if images.dtype.kind == "f":
        finite = np.isfinite([images.min((1, 2, 3)), images.max((1, 2, 3))]).all(0)
        if not finite.all():
            row = first_row + finite.argmin()
            raise UserError(f"{where}: image {row} has a NaN or infinite pixel.")


class Survey:
    """Some images' sizes and channels, known before any of them is decoded.

    A list holds batches of arrays, which may differ in size, type and channels. Messages number
    arrays from `first_row`.
    """

    _shows_progress = _stops_at_damage = True

    def __init__(self, images: Images | list[np.ndarray], where: str, first_row: int = 0) -> None:
        self.where, self.are_files = where, isinstance(images, Pictures)
        self._faults: dict[int, str] = {}
        if isinstance(images, Pictures):
            self.images, self._batches = images, []
            notes, _ = self._run(Pass("header", lambda row: (decoding.header(images, row), 0)))
            self.headers = [Header(tuple(size), *rest) for size, *rest in notes]
        else:
            batches = images if isinstance(images, list) else [images]
            self._batches = [as_batch(np.asarray(batch), where) for batch in batches]
            for batch in self._batches:
                _require_finite(batch, where, first_row)
            rows = [image for batch in self._batches for image in batch]
            places = [f"{where}, image {first_row + row}" for row in range(len(rows))]
            self.images = Pictures(places, places, rows.__getitem__)
            self.headers = [Header(x.shape[:2], x.shape[2], x.dtype != np.uint8) for x in rows]
        self.is_deep = [header.is_deep for header in self.headers]
        self.cut = [row for row, header in enumerate(self.headers) if header.is_truncated]
        self.sizes = collections.Counter(header.size for header in self.headers)
        examples = {header.channels: row for row, header in enumerate(self.headers)}
        self.channels = max(examples)
        if len(examples) > 1 and examples.keys() != {1, 3}:
            counts = (f"{self.images.places[row]} has {bands}" for bands, row in examples.items())
            raise UserError(f"The images differ in their number of bands: {', '.join(counts)}.")

    # How a pass goes over the images. A subclass may keep or share its results.

    def _run(self, each: Pass) -> tuple[list[Any], Pixels]:
        """Return every image's note and pixels."""
        count = len(self.images)
        limits.check_in_memory(count, each.image_shape, self.where)
        notes, pixels = [None] * count, np.empty((count, *each.image_shape), np.uint8)
        with self._progress() as bar:
            for batch in self._in_batches(each, np.arange(count), bar):
                pixels[batch.rows] = batch.pixels
                for row, note in zip(batch.rows, batch.notes, strict=True):
                    notes[row] = note
        self._refuse_damaged()
        return notes, pixels

    def _progress(self) -> tqdm:
        return decoding.progress(len(self.images), self._shows_progress)

    def _in_batches(self, each: Pass, rows: Int[np.ndarray, " B"], bar: tqdm) -> Iterator[Batch]:
        size = _BATCH_BYTES // (1 + math.prod(each.image_shape))
        size = min(max(size, _FEWEST_BATCH_ROWS), _MOST_BATCH_ROWS)
        for first in range(0, len(rows), size):
            if self._faults and self._stops_at_damage:
                return
            batch = self._batch(each, some := rows[first : first + size])
            self._faults |= batch.faults
            bar.update(len(some))
            yield batch

    def _batch(self, each: Pass, rows: Int[np.ndarray, " B"]) -> Batch:
        largest = each.largest if self.are_files else 0
        results, faults = decoding.attempts(each.work, rows.tolist(), largest)
        pixels = np.empty((len(results), *each.image_shape), np.uint8)
        for place, (_, image) in zip(pixels, results.values(), strict=True):
            place[...] = image
        return Batch([*results], [note for note, _ in results.values()], pixels, faults)

    def _refuse_damaged(self) -> None:
        if self._faults:
            raise self._refusal(self._faults[min(self._faults)])

    def _refusal(self, first: str) -> UserError:
        return decoding.refusal(self.images.all_splits or [self.images], first)

    def _unchanged(self, images: Prepared) -> Pixels:
        """Return an array that needed no preparing."""
        return images

    # What the passes find and make.

    def shape(self, image_size: int, max_image_size: int) -> Shape:
        """The shape to train at: a square of `image_size`, or else the median size, scaled down."""
        if image_size:
            return image_size, image_size, self.channels
        height, width = map(statistics.median_low, zip(*self.sizes.elements(), strict=True))
        scale = min(max_image_size / max(height, width), 1) if max_image_size else 1
        return max(round(height * scale), 1), max(round(width * scale), 1), self.channels

    def resizing(self, shape: Sequence[int]) -> str:
        """What bringing the images to `shape` does, in words; nothing if they have its size."""
        return remarks.resizing(self.sizes, shape, self.where)

    def fit(self, shape: Shape) -> tuple[Pixels, PixelRange]:
        """The training images, and their range. Files that all look grey get one channel."""
        size = self.headers[0].size
        if self.channels > 4 and self.channels in size and not self.are_files:
            given = [len(self.images), *size, self.channels]
            raise UserError(f"{self.where}: the shape {given} is of volumes. {_ONLY_2D}")
        pixel_range = self.pixel_range(max(shape[:2]))
        if pixel_range not in intensities.USUAL_RANGES:
            black, white = pixel_range
            notice(f"{self.where}: pixels from {black:g} to {white:g} are scaled to 256 levels.")
        images = self._prepared(shape[:2], pixel_range, said := Remarks())
        said.announce(self.where)
        if self.channels not in (1, 3):
            notice(f"{self.where}: each of the {self.channels} bands is a channel.")
        elif self.are_files and _is_grey(images):
            images = _with_channels(images, 1)
        return images, pixel_range

    def like(self, shape: Shape, trained_on: PixelRange) -> Pixels:
        """Further images, in the form of the training images. None depends on the others."""
        images = self.quietly_like(shape, trained_on, said := Remarks())
        said.announce(self.where)
        return images

    def in_form(self, form: ImageForm) -> Pixels:
        """`like`, after a notice of any resizing."""
        if resizing := self.resizing(form.shape):
            notice(resizing)
        return self.like(form.shape, form.pixel_range)

    def quietly_like(self, shape: Shape, trained_on: PixelRange, said: Remarks) -> Pixels:
        """`like`, with its notices added to what is `said` later."""
        if self.channels != shape[2] and {self.channels, shape[2]} != {1, 3}:
            raise UserError(
                f"{self.where}: expected images of {shape[2]} channels, like the training images, "
                f"given {self.channels}."
            )
        is_fitted = trained_on not in intensities.STANDARD_RANGES
        has_bytes = is_fitted and self.are_files and not all(self.is_deep)
        # Earlier decoders let a run train on a mixture of depths.
        if has_bytes and not (self.images.decoder < TAGS_SINCE and self.has_deep()):
            place = self.images.places[self.is_deep.index(False)]
            raise UserError(
                f"{place} has 8 bits, unlike the training images, whose pixels "
                f"run from {trained_on[0]:g} to {trained_on[1]:g}."
            )
        images = self._prepared((shape[0], shape[1]), trained_on, said)
        if is_fitted and said.are_all_dark is not False:
            said.are_all_dark = not any(chunk.any() for chunk in chunks_of(images))
        if shape[2] == 1 < self.channels and not said.are_made_grey:
            said.are_made_grey = not _is_grey(images)
        return _with_channels(images, shape[2])

    def has_deep(self) -> bool:
        return any(self.is_deep)

    def has_bright_cut(self, prepared: Pixels) -> bool:
        """Whether an image that Pillow cut to its upper 8 bits is brighter than 12 bits can be."""
        # 12-bit white is 15 when it is cut to 8 bits, and 16 when it is rounded.
        twelve_bit_white = 16 if self.images.decoder >= TAGS_SINCE else 15
        return any(prepared[row].max() > twelve_bit_white for row in self.cut)

    @property
    def _largest(self) -> int:
        return max(map(math.prod, self.sizes)) * math.ceil(self.channels / 3)

    def pixel_range(self, side: int) -> PixelRange:
        """That of the images deeper than 8 bits, or else of arrays, which may be binary."""
        if not any(self.is_deep):
            return (0, 1) if max((x.max() for x in self._batches), default=0) == 1 else BYTES

        def measure(row: int) -> tuple[Any, int]:
            if not self.is_deep[row]:
                return None, 0
            own = intensities.measure(decoding.pixels(self.images, row, side)[0])
            return [own[:4], own.dtype.str, sorted(own.multipliers)], 0

        def of_note(values: Any, dtype: str, multipliers: list[int]) -> Levels:
            least, low, high, most = values
            return Levels(least, low, high, most, np.dtype(dtype), frozenset(multipliers))

        found, _ = self._run(Pass(["levels", side], measure, self._largest))
        levels = {row: of_note(*note) for row, note in enumerate(found) if note}
        kinds = {x.dtype.kind == "f": self.images.places[row] for row, x in levels.items()}
        if len(kinds) > 1 and self.are_files:
            raise UserError(
                f"{kinds[True]} has float pixels and {kinds[False]} whole ones of over 8 bits, so "
                "no one range suits both. Save them alike."
            )
        deepest = [x for x in levels.values() if len(kinds) == 1 or x.dtype.kind != "f"]
        return intensities.fit(deepest, beside_bytes=len(deepest) < len(found))

    def decoded(self, size: tuple[int, int], trained_on: PixelRange) -> tuple[Pixels, list[bool]]:
        """Return the images at this size with their own channels, and which were transparent."""
        images, batches = self.images, self._batches
        if len(batches) == 1 and trained_on == BYTES and not self.is_deep[0] and size in self.sizes:
            return self._unchanged(batches[0]), []

        def decode(row: int) -> tuple[bool, np.ndarray]:
            image, transparent = decoding.pixels(images, row, max(size))
            own = BYTES
            if self.is_deep[row] or not self.are_files:
                own = intensities.like(intensities.measure(image), trained_on, images.places[row])
            return transparent, _resized(intensities.to_bytes(image, own), size)

        identity, shape = ["pixels", *map(float, trained_on)], (*size, self.channels)
        transparent, pixels = self._run(Pass(identity, decode, self._largest, shape))
        return pixels, transparent

    def _prepared(self, size: tuple[int, int], trained_on: PixelRange, said: Remarks) -> Pixels:
        (prepared, transparent), places = self.decoded(size, trained_on), self.images.places
        if any(prepared[row].any() for row in self.cut) and not self.has_bright_cut(prepared):
            raise UserError(
                f"{places[self.cut[0]]} holds 12-bit colour in 16 bits, of which Pillow reads "
                "only the upper 8. Save such images as TIFFs, or as arrays in an .npz file."
            )
        said.sizes += self.sizes
        said.add("transparent pixels, which are given a plain background", transparent, places)
        for remark in sorted({header.remark for header in self.headers} - {""}):
            said.add(remark, [header.remark == remark for header in self.headers], places)
        has_frames = [header.has_frames for header in self.headers]
        said.add("more frames than the one used", has_frames, places)
        return prepared


def prepared_like(images: Images | list[np.ndarray], form: ImageForm, where: str) -> Prepared:
    """Bring further images to a run's form, in memory. `where` names them in messages."""
    survey = Survey(images if isinstance(images, list) else decoded_for(images, form), where)
    return survey.in_form(form)
