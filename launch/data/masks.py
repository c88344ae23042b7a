"""The pixels that mask files mark."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float
from PIL import Image, ImageOps

from launch.runtime.console import UserError

_JPEG_FORMATS = "JPEG", "MPO"
_LEAST_WHITE = 200
_MOST_SHARP_LEVELS = 4
_LEAST_SOLID_FRACTION = 0.25


def _values(image: Image.Image) -> Float[np.ndarray, "H W"]:
    """Return each pixel's number, or else its brightest channel. 0 is the background."""
    if len(image.getbands()) == 1 and image.mode != "P":
        return np.asarray(image, np.float32)
    rgba = np.asarray(image.convert("RGBA"), np.float32)
    colour, opacity = rgba[..., :3].max(axis=2), rgba[..., 3]
    if opacity.min() == 0 and colour[opacity > 0].any() == colour[opacity > 0].all():
        return opacity  # The marks are drawn on a clear sheet.
    if image.mode == "P":
        # A palette only colours the numbers, unless it has black elsewhere than at 0.
        numbers = np.asarray(image, np.float32)
        if colour.all() or (not colour[numbers == 0].any() and (numbers == 0).any()):
            return numbers
    return colour


def _is_blurred(values: Float[np.ndarray, "H W"]) -> bool:
    """Whether the levels between black and white are soft edges, and not defects' numbers.

    An edge passes through many levels, whereas a number fills an area.
    """
    levels = np.unique(values)
    has_white = levels[-1] >= _LEAST_WHITE or (levels % 1).any()
    if not has_white or len(levels) <= _MOST_SHARP_LEVELS:
        return False
    corner = values[:-1, :-1]
    is_faint = (corner > 0) & (corner <= levels[-1] / 2)
    is_solid = (
        (corner == values[1:, :-1]) & (corner == values[:-1, 1:]) & (corner == values[1:, 1:])
    )
    return bool((is_faint & is_solid).sum() < _LEAST_SOLID_FRACTION * is_faint.sum())


def _marked(path: Path) -> Bool[np.ndarray, "H W"]:
    try:
        with Image.open(path) as image:
            is_jpeg, values = image.format in _JPEG_FORMATS, _values(ImageOps.exif_transpose(image))
    except OSError as error:
        raise UserError(f"The mask {path} cannot be read: {error}") from None
    if is_jpeg or _is_blurred(values):
        return values > values.max() / 2
    return values != 0


def read_mask(paths: Sequence[Path], shape: tuple[int, int]) -> Bool[np.ndarray, "H W"]:
    """Return whether each pixel of that shape touches a defect in any of an image's masks.

    Every number but 0 is a defect. In a JPEG or an antialiased mask, the brighter half is.
    """
    touched = np.zeros(shape, bool)
    for path in paths:
        marked = Image.fromarray(_marked(path).astype(np.float32))
        touched |= np.asarray(marked.resize(shape[::-1], Image.Resampling.BOX)) > 0
    return touched
