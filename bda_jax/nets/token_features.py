"""A backbone's tokens as a few small arrays for each image, whatever the image's size."""

import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bda_jax._core.checks import require_at_least
from bda_jax.interfaces import Images, Params
from bda_jax.kernels.distances import matmul
from bda_jax.kernels.rare_patches import distinct_weights, farthest_points
from bda_jax.kernels.tokens import ImageTokens
from bda_jax.nets.tokens import TokenNetwork

_EARLY, _LATE = 0.5, 0.75
"""Fractions of the depth. Defects stand out most at the later; the earlier has their texture."""
_PATCHES_PER_LAYER = {"soft": 16, "farthest": 8}
"""A soft choice needs twice the patches to miss as few marks."""

PatchChoice = Literal["soft", "farthest"]


def resized(images: Images, resolution: int, multiple: int) -> Float[Array, "B h w C"]:
    """To about resolution^2 pixels in the same proportions, with sides a multiple of `multiple`."""
    count, height, width, channels = images.shape
    scale = resolution / math.sqrt(height * width) / multiple
    size = (max(round(side * scale), 1) * multiple for side in (height, width))
    return jax.image.resize(images, (count, *size, channels), "cubic")


def pooling_matrix(size: int, cells: int) -> Float[np.ndarray, "cells size"]:
    """Each cell's mean, in which a patch counts by its overlap."""
    edges, starts = np.linspace(0, size, cells + 1)[:, None], np.arange(size)
    overlaps = np.minimum(edges[1:], starts + 1) - np.maximum(edges[:-1], starts)
    return (overlaps.clip(0) * cells / size).astype(np.float32)


def _layers(
    module: TokenNetwork, variables: Params, images: Images, resolution: int, tile_size: int
) -> Any:
    """Each layer's `Tokens`. Of tiles, the patches are joined, and the class tokens averaged."""
    patch, (count, height, width, channels) = getattr(module, "patch_size", 1), images.shape
    only_size = getattr(module, "input_size", None)
    if not 0 < tile_size < resolution:
        if only_size:
            whole = jax.image.resize(images, (count, *only_size, channels), "cubic")
            return module.apply(variables, whole)
        return module.apply(variables, resized(images, resolution, patch))
    sides = np.array([height, width]) * resolution / math.sqrt(height * width)
    rows, cols = np.ceil(sides.round() / tile_size).astype(int).tolist()
    own_size = (max(round(side / patch), 1) * patch for side in sides / (rows, cols))
    down, across = only_size or own_size
    whole = jax.image.resize(images, (count, rows * down, cols * across, channels), "cubic")
    tiles = whole.reshape(count, rows, down, cols, across, channels).transpose(1, 3, 0, 2, 4, 5)
    layers = jax.lax.map(lambda x: module.apply(variables, x), jax.lax.collapse(tiles, 0, 2))

    def joined(patches: Array) -> Array:
        grid = patches.reshape(rows, cols, *patches.shape[1:]).transpose(2, 0, 3, 1, 4, 5)
        return grid.reshape(count, rows * grid.shape[2], -1, grid.shape[5])

    return [(class_tokens.mean(axis=0), joined(patches)) for class_tokens, patches in layers]


def _at(layers: Any, fraction: float) -> Float[Array, "B h w D"]:
    return layers[math.ceil(len(layers) * fraction) - 1][1]


def _pooled(patches: Float[Array, "B h w D"], rows: int, cols: int) -> Float[Array, "B P D"]:
    if patches.shape[1:3] != (rows, cols):
        down, across = map(pooling_matrix, patches.shape[1:3], (rows, cols))
        patches = jnp.einsum("ar,bc,nrcd->nabd", down, across, patches, precision="highest")
    return jax.lax.collapse(patches, 1, 3)


def _width(layers: Any) -> int:
    return max(class_token.shape[1] for class_token, _ in layers)


def _widened(tokens: Float[Array, "B T _"], width: int) -> Float[Array, "B T D"]:
    return jnp.pad(tokens, ((0, 0), (0, 0), (0, width - tokens.shape[2])))


def _stacked(layers: Any, num_layers: int, grid_size: int) -> Float[Array, "B L T D"]:
    """Return the class token and the pooled patches of evenly spaced layers."""
    depths = {math.ceil(len(layers) * (n + 1) / num_layers) for n in range(num_layers)}
    width, stacked = _width(layers), []
    for class_token, patches in (layers[depth - 1] for depth in sorted(depths)):
        pooled = _pooled(patches, grid_size, grid_size)
        stacked.append(_widened(jnp.append(class_token[:, None], pooled, axis=1), width))
    return jnp.stack(stacked, axis=1)


def _distinct(
    layers: Any, count: int, choice: PatchChoice
) -> tuple[Float[Array, "B C 2 D"], Float[Array, "B C 2"]]:
    """Return each image's most distinct patches at two depths, and their places."""
    (_, rows, cols, _), width = _at(layers, _LATE).shape, _width(layers)
    early, late = (_widened(_pooled(_at(layers, x), rows, cols), width) for x in (_EARLY, _LATE))
    if choice == "soft":
        weights = jax.vmap(lambda x: distinct_weights(x, count))(late)
    else:
        weights = jax.nn.one_hot(jax.vmap(lambda x: farthest_points(x, count))(late), rows * cols)
    chosen = weights.argmax(axis=2)
    places = jnp.dstack([(chosen // cols + 0.5) / rows, (chosen % cols + 0.5) / cols])
    return jnp.stack([matmul(weights, early), matmul(weights, late)], axis=2), places


def token_features(
    module: TokenNetwork,
    *,
    resolution: int = 224,
    num_layers: int = 4,
    grid_size: int = 4,
    tile_size: int = 0,
) -> Callable[[Params, Images], Float[Array, "B L T D"]]:
    """Return a function that computes a backbone's pooled tokens for a batch of images.

    `(variables, images) -> tokens`, for a module that gives each layer's `Tokens`.

    The L layers are evenly spaced, and end with the last; narrower ones are padded with zeros. A
    layer's T tokens are its class token, then its patch tokens pooled to a square grid, by rows.
    Images are resized to about `resolution` squared pixels, in their own proportions, or to the
    module's `input_size` if it has one.

    Args:
        tile_size: At a higher resolution than this, the module sees tiles of at most this side, so
            that the cost is linear in the pixels. With 0 it sees whole images.
    """
    require_at_least(1, resolution=resolution, num_layers=num_layers, grid_size=grid_size)

    def features(variables: Params, images: Images) -> Float[Array, "B L T D"]:
        layers = _layers(module, variables, images, resolution, tile_size)
        return _stacked(layers, num_layers, grid_size)

    return features


def image_tokens(
    module: TokenNetwork,
    *,
    resolution: int = 224,
    num_layers: int = 4,
    grid_size: int = 4,
    tile_size: int = 0,
    patch_choice: PatchChoice = "soft",
) -> Callable[[Params, Images], ImageTokens]:
    """Like `token_features`, with each image's 16 L most distinct patches beside those tokens.

    `kernels.RarePatchKernel` finds a small mark among them, which pooling would hide.

    Args:
        patch_choice: `distinct_weights`, or half as many by `farthest_points`.
    """
    require_at_least(1, resolution=resolution, num_layers=num_layers, grid_size=grid_size)

    def tokens(variables: Params, images: Images) -> ImageTokens:
        layers = _layers(module, variables, images, resolution, tile_size)
        pooled = _stacked(layers, num_layers, grid_size)
        count = _PATCHES_PER_LAYER[patch_choice] * pooled.shape[1]
        patches, places = _distinct(layers, count, patch_choice)
        return ImageTokens(pooled, patches, places)

    return tokens


def patch_features(
    module: TokenNetwork, *, resolution: int = 336, tile_size: int = 0
) -> Callable[[Params, Images], Float[Array, "B h w D"]]:
    """Like `token_features`, for every patch's token at three quarters of the module's depth."""
    require_at_least(1, resolution=resolution)
    return lambda weights, x: _at(_layers(module, weights, x, resolution, tile_size), _LATE)
