"""What a sample's draws do to its image, and to that image's partner."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bda_jax.augmentations import levels
from bda_jax.augmentations.mixing import mixing_weights
from bda_jax.augmentations.resampling import Image, affine_points, resample, rotation
from bda_jax.interfaces import Scalar
from bda_jax.warps.choices import Choice, Operations
from bda_jax.warps.distribution import AMOUNTS, SHIFTS

_MASK_OFFSET, _MASK_EDGE = 0.7, 0.2
_LEAST_DEVIATION = 0.05
"""Added to each channel's deviation, so that recolouring does not blow a flat image's noise up."""


def _smooth_field(noise: Float[Array, "*F knots knots"], image: Image) -> Float[Array, "*F H W"]:
    """Spread unit noise on a grid of knots into a smooth field of unit variance."""

    def basis(length: int) -> Float[np.ndarray, "length knots"]:
        knots = noise.shape[-1]
        bumps = np.exp(-np.square(np.linspace(0, knots - 1, length)[:, None] - np.arange(knots)))
        return bumps / np.linalg.norm(bumps, axis=1, keepdims=True)

    return basis(image.shape[0]) @ noise @ basis(image.shape[1]).T


def _deform(image: Image, amount: dict[str, Array], field: Float[Array, "2 knots knots"]) -> Image:
    """Resample the image under a shift, an affine map and a smooth elastic field."""
    height, width, _ = image.shape
    side, zoom, stretch = (height + width) / 2, amount["zoom"], amount["stretch"]
    squeeze = jnp.array([[jnp.exp(zoom + stretch), 0], [amount["shear"], jnp.exp(zoom - stretch)]])
    # Shifts are by whole pixels, so an image that is not deformed stays sharp.
    shift = jnp.round(side * jnp.array([amount[name] for name in SHIFTS]))
    points = affine_points(image, rotation(amount["rotation"]) @ squeeze, shift)
    points += side * amount["elastic"] * _smooth_field(field, image)
    return resample(image, points)


def _adjust_tone(image: Image, amount: dict[str, Array], cast: Float[Array, " 3"]) -> Image:
    """Change the sharpness, midtones, contrast, saturation, colour cast and brightness, in turn."""
    # With the channels first, XLA's loops run along whole rows.
    pixels, lift = jnp.moveaxis(image + 1, 2, 0) / 2, jnp.exp(amount["midtones"])
    edged = jnp.pad(pixels, ((0, 0), (1, 1), (1, 1)), "edge")
    around = edged[:, 2:, 1:-1] + edged[:, :-2, 1:-1] + edged[:, 1:-1, 2:] + edged[:, 1:-1, :-2]
    pixels = jnp.clip(pixels + amount["sharpness"] * (pixels - around / 4), 0, 1)
    # Black and white stay and the levels between move, which thickens or thins a stroke.
    pixels = pixels * lift / (1 + (lift - 1) * pixels)
    pixels = pixels.mean() + (pixels - pixels.mean()) * jnp.exp(amount["contrast"])
    if len(pixels) == 3:
        grey = sum(pixels) / 3
        pixels = grey + (pixels - grey) * jnp.exp(amount["saturation"])
        pixels *= jnp.exp(amount["cast"] * cast)[:, None, None]
    pixels = jnp.clip(2 * pixels * jnp.exp(amount["brightness"]) - 1, -1, 1)
    return jnp.moveaxis(pixels, 0, 2).astype(image.dtype)


def _soft_mask(
    noise: Float[Array, "knots knots"], offset: Scalar, image: Image
) -> Float[Array, "H W"]:
    """Return a partner's fraction of each pixel: a few blobs with soft edges, half on average."""
    field = _smooth_field(noise, image)
    return jax.nn.sigmoid((field - field.mean() + _MASK_OFFSET * offset) / _MASK_EDGE)


def _recolour(image: Image, other: Image, fraction: Scalar) -> Image:
    """Move each channel's mean and deviation that `fraction` of the way to the other image's."""
    mean, other_mean = (x.mean(axis=(0, 1)) for x in (image, other))
    deviation, other_deviation = (x.std(axis=(0, 1)) + _LEAST_DEVIATION for x in (image, other))
    recoloured = other_mean + (image - mean) * other_deviation / deviation
    return jnp.clip(image + fraction * (recoloured - image), -1, 1)


def _when(condition: Array, change: Callable[[Image], Image], image: Image) -> Image:
    return jax.lax.cond(condition, lambda: change(image).astype(image.dtype), lambda: image)


def _adjust_levels(name: str, magnitude: Scalar, image: Image) -> Image:
    return 2 * levels.ADJUSTMENTS[name]((image + 1) / 2, magnitude) - 1


def warp(choice: Choice, scales: Float[Array, " D"], image: Image) -> Image:
    """Mirror, turn, shift, deform and retone an image, by amounts of these standard deviations."""
    amount = dict(zip(AMOUNTS, choice.is_used * choice.noise * scales, strict=True))
    amount["rotation"] += choice.is_turned * choice.angle
    image = _deform(jnp.where(choice.is_flipped, image[:, ::-1], image), amount, choice.field)
    return _when(choice.is_retoned, partial(_adjust_tone, amount=amount, cast=choice.cast), image)


def operate(chosen: Operations, image: Image, partner: Image, other: Image) -> tuple[Image, Scalar]:
    """Apply the operations that a sample takes, and also return another class's share of it.

    Args:
        partner: What it is recombined or mixed with.
        other: What it takes colours from.
    """
    for name in levels.ADJUSTMENTS:
        image = _when(chosen.takes(name), partial(_adjust_levels, name, chosen.magnitude), image)
    mask = chosen.takes("recombine") * _soft_mask(chosen.mask_noise, chosen.mask_offset, image)
    mixed = chosen.takes("mix") * mixing_weights(chosen.mixing, image.shape)
    weights = (mask + mixed).astype(image.dtype)  # A sample takes one of them at most.
    image = image + weights[..., None] * (partner - image)
    recolour = partial(_recolour, other=other, fraction=chosen.colour_fraction)
    return _when(chosen.takes("recolour"), recolour, image), mixed.mean(dtype=image.dtype)
