"""Images that a program hands over: one array, or a collection of arrays, paths and PIL images."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from launch.data import intensities
from launch.data.arrays import Pictures
from launch.runtime.console import UserError

Gathered = np.ndarray | list[np.ndarray] | Pictures


NAME = "<images given to fit>"
"""Their `config.data`."""


def _item(given: Any) -> Path | Image.Image | np.ndarray:
    if isinstance(given, str | os.PathLike):
        return Path(given).expanduser()
    return given if isinstance(given, Image.Image) else np.asarray(given)


def _as_picture(array: np.ndarray, place: str) -> Image.Image:
    """Among files and PIL images, an array is brought to 8 bits by its own type and values."""
    if array.dtype.kind not in "buif" or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,)):
        raise UserError(
            f"{place} is {array.dtype} {list(array.shape)}. Among images of other kinds, an array "
            "must be numbers [H, W], [H, W, 1] or [H, W, 3]."
        )
    own_range = intensities.like(intensities.measure(array), intensities.BYTES, place)
    return Image.fromarray(
        intensities.to_bytes(array[..., 0] if array.shape[2:] == (1,) else array, own_range)
    )


def gathered(images: Any) -> Gathered:
    """The images in a form that a `Survey` takes, in their own order."""
    if isinstance(images, str | os.PathLike | Image.Image) or not isinstance(images, Iterable):
        raise UserError(
            f"Expected an array or a list of images, given one {type(images).__name__}."
        )
    if hasattr(images, "__array__"):
        images = np.asarray(images)
        if images.dtype.kind not in "OU":
            return images
        images = images[:, 0] if images.shape[1:] == (1,) else images  # A table's one column.
    items = [_item(image) for image in images]
    if not items:
        raise UserError("Expected at least one image, given none.")
    arrays = [item for item in items if isinstance(item, np.ndarray)]
    if len(arrays) == len(items):
        return [array[None] for array in arrays]
    places = [str(x) if isinstance(x, Path) else f"Image {row}" for row, x in enumerate(items)]

    def open_image(row: int) -> BinaryIO | Image.Image:
        if isinstance(item := items[row], Path):
            return item.open("rb")
        return item if isinstance(item, Image.Image) else _as_picture(item, places[row])

    return Pictures(places, places, open_image)


def taken(images: Gathered, rows: np.ndarray) -> Gathered:
    """Files get their new rows as ids, as arrays have."""
    if isinstance(images, Pictures):
        ids, places = [*map(str, range(len(rows)))], [images.places[row] for row in rows]
        return Pictures(ids, places, lambda row: images.open(rows[row]))
    if isinstance(images, list):
        return [images[row] for row in rows]
    return images if len(rows) == len(images) else images[rows]
