"""Intensity ranges: finding black and white, and quantising pixels to 8 bits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8

from launch.runtime.console import UserError

PixelRange = tuple[float, float]
"""The values that stand for black and for white."""

BYTES: PixelRange = (0, 255)
USUAL_RANGES: tuple[PixelRange, ...] = ((0, 1), (-1, 1), BYTES)
_FULL_SCALES: tuple[PixelRange, ...] = (BYTES, (0, 4095), (0, 65535))
_WIDENED = {factor: (0, 255 * factor) for factor in (257, 256, 16)}
"""What programs multiply 8-bit levels by, to save them in 16 or 12 bits."""

STANDARD_RANGES = *USUAL_RANGES, *_FULL_SCALES, *_WIDENED.values()
"""The full scales of formats, to which other formats convert."""


class Levels(NamedTuple):
    """The extreme values of some images, and those without each image's few most extreme pixels.

    `multipliers` are those that divide every value.
    """

    least: float
    low: float
    high: float
    most: float
    dtype: np.dtype
    multipliers: frozenset[int]

    @property
    def ends(self) -> PixelRange:
        """The extremes, except where a few pixels would more than double the range."""
        span = self.high - self.low or math.inf
        black = self.least if self.low - self.least <= span else self.low
        return black, self.most if self.most - self.high <= span else self.high


def measure(image: np.ndarray) -> Levels:
    few = min(4 + image.size // 10_000, image.size // 16)
    least, low, high, most = map(float, np.sort(image, axis=None)[[0, few, -1 - few, -1]])
    possible = _WIDENED if image.dtype.kind in "ui" and image.dtype.itemsize > 1 else ()
    multipliers = frozenset(n for n in possible if not (image % n).any())
    return Levels(least, low, high, most, image.dtype, multipliers)


def _standard(levels: Levels, may_be_faint: bool) -> PixelRange | None:
    """The standard range that the values were saved in, if it can be told."""
    (low, high), is_float = levels.ends, levels.dtype.kind == "f"
    for black, white in USUAL_RANGES:
        # Interpolation overshoots a little. Standardised pixels lie in 0..255 without filling it.
        slack = 0.1 * (white - black) * is_float
        if black - slack <= low and high <= white + slack and high - low > (white - black) / 8:
            return black, white
    if is_float or low < 0:
        return None
    for factor, widened in _WIDENED.items():
        if factor in levels.multipliers and 255 < high <= widened[1]:
            return widened
    full = next((scale for scale in _FULL_SCALES if high <= scale[1]), None)
    return full if full and (may_be_faint or high - low > 0.9 * full[1]) else None


def fit(images: Sequence[Levels], beside_bytes: bool) -> PixelRange:
    """The convention that training images were saved in, or else their own darkest and lightest.

    Beside 8-bit images, deeper ones are not stretched, or a grey would differ between the two.
    """
    least, low, high, most, dtypes, multipliers = zip(*images, strict=True)
    dtype, common = np.result_type(*set(dtypes)), frozenset.intersection(*multipliers)
    levels = Levels(min(least), min(low), max(high), max(most), dtype, common)
    black, white = levels.ends
    return _standard(levels, beside_bytes) or ((black, white) if white > black else BYTES)


def like(levels: Levels, trained_on: PixelRange, where: str) -> PixelRange:
    """One image's range: the training images', unless it is plainly of another convention."""
    black, white = trained_on
    is_float, margin = levels.dtype.kind == "f", (white - black) / 2
    is_standard = trained_on in STANDARD_RANGES
    if is_standard and levels.dtype == np.uint8 and (trained_on != (0, 1) or levels.most > 1):
        return BYTES
    own: PixelRange | None = None
    if is_standard and (levels.dtype == bool or (is_float and white > 1 and levels.most <= 1.1)):
        own = (0, 1) if levels.least >= -0.1 else None
    elif black - margin <= levels.low and levels.high <= white + margin:
        own = None if levels.dtype == np.uint8 and white > 1.5 * 255 else trained_on
    elif is_standard and not is_float:
        own = _standard(levels, may_be_faint=True)
    elif is_standard and levels.low >= -0.1 and levels.high <= 1.1 * 255:
        own = BYTES
    if own is not None:
        return own
    raise UserError(
        f"{where}: pixels run from {levels.least:g} to {levels.most:g}, unlike the training "
        f"images' {black:g} to {white:g}."
    )


def to_bytes(image: np.ndarray, pixel_range: PixelRange) -> UInt8[np.ndarray, "..."]:
    black, white = pixel_range
    if image.dtype == np.uint8 and (black, white) == BYTES:
        return image
    levels = (image.astype(np.float64) - black) * (255 / (white - black))
    return levels.round().clip(0, 255).astype(np.uint8)
