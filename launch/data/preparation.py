"""Arrays and encoded images, brought to one form: uint8 NHWC, of one size and intensity range.

Every image takes the same three steps: to 256 levels, to the size, to the channels.
"""

import collections
import functools
import math
import statistics
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Shaped, UInt8
from PIL import Image

from launch.data import decoding, intensities, limits
from launch.data.arrays import TAGS_SINCE, ImageForm, Images, Pictures, decoded_for
from launch.data.decoding import Header, Result
from launch.data.intensities import BYTES, PixelRange
from launch.runtime.console import UserError, notice

Shape = tuple[int, int, int]
Prepared = UInt8[np.ndarray, "N H W C"]

_ONLY_2D = "Only 2-D images are read, so save the slices as images."
_GREY_TOLERANCE = 4
"""The levels by which lossy formats let the channels of a grey image drift apart."""


def _resized(image: UInt8[np.ndarray, "h w C"], size: Sequence[int]) -> UInt8[np.ndarray, "H W C"]:
    height, width = size
    if image.shape[:2] == (height, width):
        return image
    # Pillow would take a second or fourth channel for opacity.
    parts = [image] if image.shape[2] == 3 else np.moveaxis(image, 2, 0)
    return np.dstack([np.asarray(Image.fromarray(part).resize((width, height))) for part in parts])


def _is_grey(images: Prepared) -> bool:
    return all(np.ptp(image, axis=2).max() <= _GREY_TOLERANCE for image in images)


def _with_channels(images: Prepared, channels: int) -> Prepared:
    if images.shape[3] == channels:
        return images
    if channels == 3:
        return images.repeat(3, axis=3)
    return np.array([Image.fromarray(image).convert("L") for image in images])[..., None]


def _checked(array: np.ndarray, where: str) -> Shaped[np.ndarray, "N H W C"]:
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
    if not (finite := np.isfinite([images.min((1, 2, 3)), images.max((1, 2, 3))]).all(0)).all():
        raise UserError(f"{where}: image {finite.argmin()} has a NaN or infinite pixel.")
    return images


class Survey:
    """Some images' sizes and channels, known before any of them is decoded.

    A list holds batches of arrays, which may differ in size, type and channels.
    """

    def __init__(self, images: Images | list[np.ndarray], where: str) -> None:
        self.where, self.are_files = where, isinstance(images, Pictures)
        if isinstance(images, Pictures):
            self.images, self._batches = images, []
            self.headers = self._each(functools.partial(decoding.header, images))
        else:
            batches = images if isinstance(images, list) else [images]
            self._batches = [_checked(batch, where) for batch in batches]
            rows = [image for batch in self._batches for image in batch]
            places = [f"{where}, image {row}" for row in range(len(rows))]
            self.images = Pictures(places, places, rows.__getitem__)
            self.headers = [Header(x.shape[:2], x.shape[2], x.dtype != np.uint8) for x in rows]
        self.is_deep = [header.is_deep for header in self.headers]
        self.sizes = collections.Counter(header.size for header in self.headers)
        examples = {header.channels: row for row, header in enumerate(self.headers)}
        self.channels = max(examples)
        if len(examples) > 1 and examples.keys() != {1, 3}:
            counts = (f"{self.images.places[row]} has {bands}" for bands, row in examples.items())
            raise UserError(f"The images differ in their number of bands: {', '.join(counts)}.")

    def _each(self, work: Callable[[int], Result], largest: int = 0) -> list[Result]:
        if self.are_files:
            return decoding.for_each(self.images, work, largest)
        return [work(row) for row in range(len(self.images))]

    def shape(self, image_size: int, max_image_size: int) -> Shape:
        """The shape to train at: a square of `image_size`, or else the median size, scaled down."""
        if image_size:
            return image_size, image_size, self.channels
        height, width = map(statistics.median_low, zip(*self.sizes.elements(), strict=True))
        scale = min(max_image_size / max(height, width), 1) if max_image_size else 1
        return max(round(height * scale), 1), max(round(width * scale), 1), self.channels

    def resizing(self, shape: Sequence[int]) -> str:
        """What bringing the images to `shape` does, in words; nothing if they have its size."""
        if self.sizes.keys() == {tuple(shape[:2])}:
            return ""
        least, most = ("{}x{}".format(*pick(self.sizes, key=math.prod)) for pick in (min, max))
        sizes = least if len(self.sizes) == 1 else f"{len(self.sizes)} sizes, {least} to {most},"
        return f"{self.where}: images of {sizes} are resized to {shape[0]}x{shape[1]}."

    def fit(self, shape: Shape) -> tuple[Prepared, PixelRange]:
        """The training images, and their range. Files that all look grey get one channel."""
        size = self.headers[0].size
        if self.channels > 4 and self.channels in size and not self.are_files:
            given = [len(self.images), *size, self.channels]
            raise UserError(f"{self.where}: the shape {given} is of volumes. {_ONLY_2D}")
        pixel_range = self.pixel_range(max(shape[:2]))
        if pixel_range not in intensities.USUAL_RANGES:
            black, white = pixel_range
            notice(f"{self.where}: pixels from {black:g} to {white:g} are scaled to 256 levels.")
        images = self._prepared(shape[:2], pixel_range)
        if self.channels not in (1, 3):
            notice(f"{self.where}: each of the {self.channels} bands is a channel.")
        elif self.are_files and _is_grey(images):
            images = _with_channels(images, 1)
        return images, pixel_range

    def like(self, shape: Shape, trained_on: PixelRange) -> Prepared:
        """Further images, in the form of the training images. None depends on the others."""
        if self.channels != shape[2] and {self.channels, shape[2]} != {1, 3}:
            raise UserError(
                f"{self.where}: expected images of {shape[2]} channels, like the training images, "
                f"given {self.channels}."
            )
        is_fitted = trained_on not in intensities.STANDARD_RANGES
        # Earlier decoders let a run train on a mixture of depths.
        is_mixed = any(self.is_deep) and self.images.decoder < TAGS_SINCE
        if is_fitted and self.are_files and not all(self.is_deep) and not is_mixed:
            place = self.images.places[self.is_deep.index(False)]
            raise UserError(
                f"{place} has 8 bits, unlike the training images, whose pixels "
                f"run from {trained_on[0]:g} to {trained_on[1]:g}."
            )
        images = self._prepared((shape[0], shape[1]), trained_on)
        if is_fitted and not images.any():
            notice(f"Warning: {self.where}: every pixel is darker than the training images' black.")
        if shape[2] == 1 < self.channels and not _is_grey(images):
            notice(f"{self.where}: colour images are made grey, like the training images.")
        return _with_channels(images, shape[2])

    @property
    def _largest(self) -> int:
        return max(map(math.prod, self.sizes)) * math.ceil(self.channels / 3)

    def pixel_range(self, side: int) -> PixelRange:
        """That of the images deeper than 8 bits, or else of arrays, which may be binary."""
        if not any(self.is_deep):
            return (0, 1) if max((x.max() for x in self._batches), default=0) == 1 else BYTES

        def measure(row: int) -> intensities.Levels:
            return intensities.measure(decoding.pixels(self.images, row, side)[0])

        found = self._each(lambda row: self.is_deep[row] and measure(row), self._largest)
        levels = {row: x for row, x in enumerate(found) if isinstance(x, intensities.Levels)}
        kinds = {x.dtype.kind == "f": self.images.places[row] for row, x in levels.items()}
        if len(kinds) > 1 and self.are_files:
            raise UserError(
                f"{kinds[True]} has float pixels and {kinds[False]} whole ones of over 8 bits, so "
                "no one range suits both. Save them alike."
            )
        deepest = [x for x in levels.values() if len(kinds) == 1 or x.dtype.kind != "f"]
        return intensities.fit(deepest, beside_bytes=len(deepest) < len(found))

    def _prepared(self, size: tuple[int, int], trained_on: PixelRange) -> Prepared:
        """At this size, with the images' own channels."""
        images, batches = self.images, self._batches
        limits.check_prepared(len(images), (*size, self.channels), self.where)
        if len(batches) == 1 and trained_on == BYTES and not self.is_deep[0] and size in self.sizes:
            return batches[0]
        prepared = np.empty((len(images), *size, self.channels), np.uint8)

        def decode(row: int) -> bool:
            image, transparent = decoding.pixels(images, row, max(size))
            own = BYTES
            if self.is_deep[row] or not self.are_files:
                own = intensities.like(intensities.measure(image), trained_on, images.places[row])
            prepared[row] = _resized(intensities.to_bytes(image, own), size)
            return transparent

        transparent = self._each(decode, self._largest)
        cut = [row for row, header in enumerate(self.headers) if header.is_truncated]
        # 12-bit white is 15 when it is cut to 8 bits, and 16 when it is rounded.
        twelve_bit_white = 16 if images.decoder >= TAGS_SINCE else 15
        if cut and 0 < max(prepared[row].max() for row in cut) <= twelve_bit_white:
            raise UserError(
                f"{images.places[cut[0]]} holds 12-bit colour in 16 bits, of which Pillow reads "
                "only the upper 8. Save such images as TIFFs, or as arrays in an .npz file."
            )
        remarks = sorted({header.remark for header in self.headers} - {""})
        for flags, what in (
            (transparent, "transparent pixels, which are given a plain background"),
            *(([header.remark == x for header in self.headers], x) for x in remarks),
            ([header.has_frames for header in self.headers], "more frames than the one used"),
        ):
            if any(flags):
                first = images.places[flags.index(True)]
                notice(f"{sum(flags):,} image(s), such as {first}, have {what}.")
        return prepared


def prepared_like(images: Images | list[np.ndarray], form: ImageForm, where: str) -> Prepared:
    """Bring further images to a run's form. `where` names them in messages."""
    survey = Survey(images if isinstance(images, list) else decoded_for(images, form), where)
    if resizing := survey.resizing(form.shape):
        notice(resizing)
    return survey.like(form.shape, form.pixel_range)
