"""The operations that map each channel's 256 levels through a curve, as Pillow defines them.

Each takes pixels in [0, 1] and a magnitude in [0, 1], which the last two ignore.
"""

import jax.numpy as jnp

from bda_jax.augmentations.resampling import Image
from bda_jax.interfaces import Scalar

_LEVELS = 256


def _levels(pixels: Image) -> Image:
    return jnp.round(pixels * (_LEVELS - 1))


def posterise(pixels: Image, magnitude: Scalar) -> Image:
    """Drop up to four of each level's eight bits."""
    step = 2 ** jnp.round(4 * magnitude)
    return _levels(pixels) // step * step / (_LEVELS - 1)


def solarise(pixels: Image, magnitude: Scalar) -> Image:
    """Invert the brightest `magnitude` of the levels."""
    return jnp.where(_levels(pixels) >= _LEVELS * (1 - magnitude), 1 - pixels, pixels)


def autocontrast(pixels: Image, magnitude: Scalar) -> Image:
    """Stretch each channel from black to white, unless it is flat."""
    low, high = pixels.min(axis=(0, 1)), pixels.max(axis=(0, 1))
    return jnp.where(high > low, (pixels - low) / jnp.where(high > low, high - low, 1), pixels)


def equalise(pixels: Image, magnitude: Scalar) -> Image:
    """Equalise each channel's histogram, with the brightest level left out of the total."""
    levels, channels = _levels(pixels), pixels.shape[2]
    bins = levels.astype(jnp.int32) + _LEVELS * jnp.arange(channels)
    counts = jnp.bincount(bins.ravel(), length=channels * _LEVELS).reshape(channels, _LEVELS)
    darker = (jnp.cumsum(counts, axis=1) - counts).ravel()[bins]
    total = darker.max(axis=(0, 1))
    equalised = jnp.round((_LEVELS - 1) * darker / jnp.maximum(total, 1))
    return jnp.where(total > 0, equalised, levels) / (_LEVELS - 1)


ADJUSTMENTS = {adjust.__name__: adjust for adjust in (posterise, solarise, autocontrast, equalise)}
