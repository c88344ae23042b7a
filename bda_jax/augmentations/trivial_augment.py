"""The fourteen operations of TrivialAugment (Müller and Hutter, 2021), in RandAugment's ranges.

Under `vmap`, a choice between operations runs them all, so the geometric ones share their work.
"""

import enum
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from bda_jax.augmentations import levels
from bda_jax.augmentations.resampling import Image, affine_points, resample, rotation
from bda_jax.interfaces import Scalar


class Operation(enum.IntEnum):
    IDENTITY = 0
    ROTATE = 1
    SHEAR_ROWS = 2
    SHEAR_COLUMNS = 3
    SHIFT_ROWS = 4
    SHIFT_COLUMNS = 5
    BRIGHTNESS = 6
    COLOUR = 7
    CONTRAST = 8
    SHARPNESS = 9
    POSTERISE = 10
    SOLARISE = 11
    AUTOCONTRAST = 12
    EQUALISE = 13


def operate(image: Image, operation: Int[Array, ""], magnitude: Scalar) -> Image:
    """One operation, as Pillow defines it, at a signed magnitude in [-1, 1]."""

    def amount(of: Operation) -> Scalar:
        return jnp.where(operation == of, magnitude, 0)

    def moved() -> Image:
        shear = 0.3 * jnp.array(
            [[0, amount(Operation.SHEAR_ROWS)], [amount(Operation.SHEAR_COLUMNS), 0]]
        )
        shift = jnp.array([amount(Operation.SHIFT_ROWS), amount(Operation.SHIFT_COLUMNS)])
        matrix = rotation(jnp.deg2rad(30 * amount(Operation.ROTATE))) + shear
        return resample(
            image, affine_points(image, matrix, shift * jnp.array(image.shape[:2]) * 10 / 32)
        )

    def away_from(flat: Callable[[Image], Any]) -> Callable[[Image], Image]:
        return lambda pixels: pixels + 0.9 * magnitude * (pixels - flat(pixels))

    def retoned(change: Callable[[Image], Image]) -> Image:
        return (2 * jnp.clip(change((image + 1) / 2), 0, 1) - 1).astype(image.dtype)

    # In the order of `Operation`, from BRIGHTNESS on.
    changes: list[Callable[[Image], Image]] = [
        away_from(lambda pixels: 0),
        away_from(_grey),
        away_from(lambda pixels: _grey(pixels).mean()),
        away_from(_smoothed),
        *(partial(adjust, magnitude=abs(magnitude)) for adjust in levels.ADJUSTMENTS.values()),
    ]
    branch = jnp.maximum(operation - Operation.BRIGHTNESS + 1, 0)
    return jax.lax.switch(branch, [moved, *(partial(retoned, change) for change in changes)])


def _grey(pixels: Image) -> Float[Array, "H W 1"]:
    if pixels.shape[2] != 3:
        return pixels.mean(axis=2, keepdims=True)
    return 0.299 * pixels[..., :1] + 0.587 * pixels[..., 1:2] + 0.114 * pixels[..., 2:]


def _smoothed(pixels: Image) -> Image:
    """A 3x3 mean that counts the centre five times, and leaves the border."""
    rows = pixels[:-2] + pixels[1:-1] + pixels[2:]
    inner = rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:] + 4 * pixels[1:-1, 1:-1]
    return pixels.at[1:-1, 1:-1].set(inner / 13)
