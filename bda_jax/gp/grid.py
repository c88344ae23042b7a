"""TICK with a grid of inducing variables, its settings taken from a sample of images."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from bda_jax._core.checks import require_at_least
from bda_jax.gp.collapsed import CollapsedGP
from bda_jax.gp.deep import naming_layer
from bda_jax.gp.wide import Stacked, WideLayer
from bda_jax.kernels import (
    RBF,
    TICK,
    Homogeneous,
    InducingGrid,
    InducingPatches,
    Kernel,
    Mapped,
    PatchGeometry,
    PatchResponse,
    whitening,
)
from bda_jax.kernels.distances import matmul
from bda_jax.kernels.homogeneous import polar
from bda_jax.kernels.patches import as_images

_SAMPLED_PATCHES = 16384
_MOST_IMAGES = 256
_K_MEANS_ROUNDS = 4
_MAP_WHITENING = 0.3


class GridLayer(NamedTuple):
    """The settings of one layer of `tick_grid`.

    Attributes:
        num_inducing: M, its inducing patches.
        patch_size: The side of a patch.
        lengthscale: The patch kernel's, as a multiple of the patches' median distance from their
            mean.
        whitening: The ridge of a ZCA of its patches, as in `kernels.whitening`; None for no ZCA.
        num_maps: Of a hidden layer's M maps, how many principal components the next layer gets.
        contrast: Compare patches less their own means, by a `Homogeneous` kernel.
    """

    num_inducing: int
    patch_size: int
    lengthscale: float = 0.7
    whitening: float | None = None
    num_maps: int | None = None
    contrast: bool = False


def tick_grid(
    key: PRNGKeyArray,
    images: ArrayLike,
    layers: Sequence[GridLayer],
    *,
    grid_size: int = 3,
    location_lengthscale: float = 0.8,
    num_classes: int | None = None,
) -> CollapsedGP:
    """Build a `CollapsedGP` with a TICK kernel and an `InducingGrid`, from unlabelled images.

    Any hidden layers are `WideLayer`s, each of which halves the side of the maps.

    Args:
        images: A random sample of the data, of which the first 256 are read.
        layers: The hidden layers, if any, and then the output layer.
        grid_size: The output layer's inducing locations are an even grid of up to this side.
        location_lengthscale: Of the RBF on locations, as a multiple of the grid's spacing.
    """
    require_at_least(1, layers=len(layers), grid_size=grid_size)
    maps, hidden = as_images(images)[:_MOST_IMAGES], []
    keys = jax.random.split(key, len(layers))
    for number, (own, settings) in enumerate(zip(keys, layers, strict=True), 1):
        with naming_layer(number):
            base, patches = _patch_kernel(own, maps, settings)
            if number == len(layers):
                break
            kernel = PatchResponse(base, settings.patch_size)
            layer = WideLayer(kernel, InducingPatches(patches))
            layer, maps = _decorrelated(layer, layer(maps), settings.num_maps)
            hidden.append(layer)

    shape = PatchGeometry(settings.patch_size).grid_shape(maps.shape[1:3])
    counts = np.minimum(shape, grid_size)
    spacing = shape / counts
    locations = (np.indices(counts.tolist()).reshape(2, -1).T + 0.5) * spacing - 0.5
    location = RBF(lengthscale=jnp.asarray(location_lengthscale * spacing, maps.dtype))
    output: Kernel = TICK(base, location, settings.patch_size)
    for layer in reversed(hidden):
        output = Stacked(layer, output)
    grid = InducingGrid(patches, locations.astype(maps.dtype))
    return CollapsedGP(output, grid, num_classes=num_classes)


def _patch_kernel(
    key: PRNGKeyArray, maps: Array, settings: GridLayer
) -> tuple[Kernel, Float[Array, "M D"]]:
    """An RBF that suits the maps' distinct patches, and k-means centres under its metric."""
    require_at_least(1, num_inducing=settings.num_inducing)
    count = max(_SAMPLED_PATCHES, settings.num_inducing)
    patches = _sample_patches(key, maps, settings.patch_size, count)
    if settings.contrast and patches.shape[1] == 1:
        raise ValueError("expected patches of several values for contrast, given one grey pixel")
    matrix = jnp.eye(patches.shape[1], dtype=patches.dtype) - settings.contrast / patches.shape[1]
    if settings.contrast:
        patches = matmul(patches, matrix)
    points = patches if settings.contrast else patches - patches.mean(0)
    if settings.whitening is not None:
        matrix = matmul(whitening(patches, settings.whitening), matrix)
        points = matmul(points, matrix)
    if settings.contrast:
        lengths, points = polar(points)
        patches, points = patches / lengths[:, None], points - points.mean(0)
    distance = jnp.median(jnp.linalg.norm(points, axis=1))
    base: Kernel = RBF(lengthscale=settings.lengthscale * jnp.where(distance > 0, distance, 1))
    centres = _k_means(points, patches, settings.num_inducing)
    if settings.contrast:
        return Mapped(Homogeneous(base), matrix), centres
    return base if settings.whitening is None else Mapped(base, matrix), centres


def _sample_patches(key: PRNGKeyArray, maps: Array, size: int, count: int) -> Float[Array, "N D"]:
    """Random patches. One that repeats, such as a blank, comes again only after all the others."""
    place_key, hash_key = jax.random.split(key)
    shape = (len(maps), *PatchGeometry(size).grid_shape(maps.shape[1:3]))
    corners = jnp.unravel_index(jax.random.randint(place_key, (count,), 0, math.prod(shape)), shape)

    def patch(image: Array, row: Array, column: Array) -> Array:
        corner, extent = (image, row, column, 0), (1, size, size, maps.shape[3])
        return jax.lax.dynamic_slice(maps, corner, extent).ravel()

    patches = jax.vmap(patch)(*corners)
    # Integer sums are exact in any order, so equal patches get equal hashes.
    bits = jax.lax.bitcast_convert_type(patches.astype(jnp.float32), jnp.uint32)
    hashes = jnp.sum(
        (bits ^ bits >> 16) * jax.random.bits(hash_key, bits.shape[1:], "uint32"), axis=1
    )
    first = jnp.unique(hashes, return_index=True, size=count)[1]
    is_first = jnp.zeros(count, bool).at[first].set(True)
    distinct = jnp.argsort(~is_first, stable=True)
    return patches[distinct[jnp.arange(count) % is_first.sum()]]


def _k_means(points: Array, patches: Array, count: int) -> Float[Array, "M D"]:
    """Each cluster's mean patch, by Lloyd's algorithm on `points` from the first `count`."""
    centres, means = points[:count], patches[:count]
    for _ in range(_K_MEANS_ROUNDS):
        nearest = jnp.argmax(matmul(points, centres.T) - jnp.sum(centres**2, axis=1) / 2, axis=1)
        sizes = jnp.bincount(nearest, length=count)[:, None]
        centres, means = (
            jnp.where(sizes, jax.ops.segment_sum(rows, nearest, count) / sizes, old)
            for rows, old in ((points, centres), (patches, means))
        )
    return means


def _decorrelated(layer: WideLayer, maps: Array, count: int | None) -> tuple[WideLayer, Array]:
    """The layer and its maps along their principal axes, which are partly whitened.

    Otherwise a few smooth maps would decide every distance in the next layer.
    """
    pixels = maps.reshape(-1, maps.shape[3])
    centred = pixels - pixels.mean(0)
    variances, axes = jnp.linalg.eigh(matmul(centred.T, centred) / len(pixels))
    variances = jnp.maximum(variances, 0) + _MAP_WHITENING * variances.mean()
    matrix = (axes * jax.lax.rsqrt(variances + jnp.finfo(maps.dtype).eps ** 2))[:, ::-1][:, :count]
    return layer.replace(projection=matmul(matrix.T, layer.projection)), matmul(maps, matrix)
