"""Arrays as people save them, brought to one form: uint8 NHWC images and numbered classes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped, UInt8
from PIL import Image

from launch.console import UserError

PixelRange = tuple[float, float]
"""The values that stand for black and for white."""

USUAL_RANGES: tuple[PixelRange, ...] = ((0, 1), (-1, 1), (0, 255))


class Raw(NamedTuple):
    """One split as it was saved. `where` names it in messages."""

    images: np.ndarray
    labels: np.ndarray
    where: str


class Source(NamedTuple):
    """The splits that a source has, of "train", "val" and "test", and its classes' names."""

    splits: dict[str, Raw]
    class_names: Sequence[str] | None = None


class Split(NamedTuple):
    images: UInt8[np.ndarray, "N H W C"]
    labels: Int[np.ndarray, " N"]

    def take(self, rows: Int[np.ndarray, "..."]) -> "Split":
        return Split(self.images[rows], self.labels[rows])


def checked_images(raw: Raw) -> Shaped[np.ndarray, "N H W C"]:
    images = raw.images[..., None] if raw.images.ndim == 3 else raw.images
    if images.dtype.kind not in "buif":
        raise UserError(f"{raw.where}: expected numbers as pixels, given {images.dtype}.")
    if images.ndim != 4 or images.size == 0:
        raise UserError(
            f"{raw.where}: expected images [N, H, W] or [N, H, W, C], given {raw.images.shape}."
        )
    if images.shape[1] <= 4 < images.shape[3]:
        raise UserError(
            f"{raw.where}: the shape {images.shape} looks channels-first. "
            "Save images.transpose(0, 2, 3, 1)."
        )
    if images.dtype.kind == "f" and not (finite := np.isfinite(images).all(axis=(1, 2, 3))).all():
        raise UserError(f"{raw.where}: image {finite.argmin()} has a NaN or infinite pixel.")
    return images


def fit_pixel_range(images: np.ndarray) -> PixelRange:
    """The usual range that the images were saved in, or else their own."""
    low, high = float(images.min()), float(images.max())
    if images.dtype == np.uint8 and high != 1:
        return 0, 255
    for black, white in USUAL_RANGES:
        # Interpolation overshoots a little. Standardised pixels lie in 0..255 without filling it.
        slack = 0.1 * (white - black) if images.dtype.kind == "f" else 0
        if black - slack <= low and high <= white + slack and high - low > (white - black) / 8:
            return black, white
    return (low, high) if high > low else (0, 255)


def pixel_range_like(images: np.ndarray, trained_on: PixelRange, where: str) -> PixelRange:
    """The range of further images: the training images', unless they are in another usual one."""
    (black, white), own = trained_on, fit_pixel_range(images)
    low, high, span = float(images.min()), float(images.max()), white - black
    overlaps = black - span / 2 <= low and high <= white + span / 2 and high - low > span / 16
    saved_otherwise = (low, high) == own != trained_on and own in USUAL_RANGES
    if overlaps and not saved_otherwise:
        return trained_on
    if own in USUAL_RANGES and trained_on in USUAL_RANGES:
        return own
    raise UserError(
        f"{where}: pixels run from {low:g} to {high:g}, unlike the training images' "
        f"{black:g} to {white:g}."
    )


def to_bytes(images: np.ndarray, pixel_range: PixelRange) -> UInt8[np.ndarray, "N H W C"]:
    black, white = pixel_range
    if images.dtype == np.uint8 and (black, white) == (0, 255):
        return images
    levels = (images.astype(np.float32) - black) * (255 / (white - black))
    return levels.round().clip(0, 255).astype(np.uint8)


def resize(images: UInt8[np.ndarray, "N H W C"], side: int) -> UInt8[np.ndarray, "N side side C"]:
    """Images as squares of `side` pixels; 0 keeps them."""
    if side == 0 or images.shape[1:3] == (side, side):
        return images
    resized = np.empty((len(images), side, side, images.shape[3]), np.uint8)
    for row, channel in np.ndindex(len(images), images.shape[3]):
        plane = Image.fromarray(images[row, :, :, channel])
        resized[row, :, :, channel] = np.asarray(plane.resize((side, side)))
    return resized


def as_text(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "S":
        return np.char.decode(array, errors="backslashreplace")
    return array.astype(str)


def checked_labels(raw: Raw) -> Shaped[np.ndarray, " N"]:
    """A whole number or a string for each image."""
    labels = raw.labels
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and labels.dtype.kind in "buif":
        one_hot = np.isin(labels, (0, 1)).all(axis=1) & (labels.sum(axis=1) == 1)
        if not one_hot.all():
            raise UserError(f"{raw.where}: the label of image {one_hot.argmin()} is not one-hot.")
        labels = labels.argmax(axis=1)
    if labels.shape != raw.images.shape[:1]:
        raise UserError(
            f"{raw.where}: expected a label for each of {len(raw.images)} images, "
            f"given labels of shape {raw.labels.shape}."
        )
    if labels.dtype.kind in "SU":
        return as_text(labels)
    if not (whole := np.isfinite(labels) & (labels == np.round(labels.astype(float)))).all():
        row = whole.argmin()
        raise UserError(f"{raw.where}: the label of image {row}, {labels[row]}, is not a class.")
    return labels.astype(np.int64)


class Classes(NamedTuple):
    """The classes that occur in a split: their labels as saved, their names, and each image's."""

    labels: tuple[str, ...]
    names: tuple[str, ...]
    of_image: Int[np.ndarray, " N"]


def find_classes(raw: Raw, class_names: Sequence[str] | None) -> Classes:
    values, places = np.unique(checked_labels(raw), return_inverse=True)
    labels = tuple(str(value) for value in values)
    if class_names is None or values.dtype.kind == "U":
        return Classes(labels, labels, places)
    if values[0] < 0 or values[-1] >= len(class_names):
        raise UserError(
            f"{raw.where}: labels run from {values[0]} to {values[-1]}, but the "
            f"{len(class_names)} class_names stand for 0 to {len(class_names) - 1}."
        )
    names = tuple(str(class_names[value]) for value in values)
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise UserError(f"{raw.where}: two classes are both called {twice!r}.")
    return Classes(labels, names, places)
