"""Starting values: inducing patches from the data, and deep models from shallower ones."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from bda_jax.gp.deep import DeepGP, naming_layer
from bda_jax.gp.layers import ConvLayer, SparseGP
from bda_jax.kernels import InducingPatches, PatchGeometry, Stationary
from bda_jax.kernels.convolutional import SummedPatchKernel
from bda_jax.kernels.patches import as_images

_CANDIDATES_PER_INDUCING_PATCH = 100
_MIN_IMAGES = 128


def choose_inducing_patches(
    key: PRNGKeyArray, images: ArrayLike, geometry: PatchGeometry, count: int
) -> InducingPatches:
    """Return `count` distinct patches of the images, chosen at random, with their locations.

    A patch that repeats, such as a blank one, is taken once at most. If too few are distinct, the
    rest are noisy copies. The search runs on the host, by a callback under `jit`.
    """
    images = as_images(images)
    if count < 1 or len(images) < 1:
        raise ValueError(
            f"expected at least one inducing patch and one image, given {count} and {len(images)}"
        )
    size = jax.eval_shape(geometry.extract, images).shape[2]
    shapes = [jax.ShapeDtypeStruct((count, width), images.dtype) for width in (size, 2)]
    search = functools.partial(_distinct_patches, geometry, count)
    return InducingPatches(*_on_host(search, shapes, jax.random.bits(key, (4,), "uint32"), images))


def _distinct_patches(
    geometry: PatchGeometry, count: int, seed: np.ndarray, images: np.ndarray
) -> list[np.ndarray]:
    is_finite = np.isfinite(images).all(axis=(1, 2, 3))
    if not is_finite.all():
        raise ValueError(f"expected finite pixels, given NaN or inf in image {is_finite.argmin()}")
    random = np.random.default_rng(seed)
    grid = geometry.locations(images.shape[1:3])
    wanted = _CANDIDATES_PER_INDUCING_PATCH * count
    subset = random.permutation(len(images))[: max(_MIN_IMAGES, wanted // len(grid))]
    padded = np.pad(images[subset], ((0, 0), *geometry._pads(images.shape[1:3]), (0, 0)))
    (height, width), (down, across) = geometry._extent, geometry.dilation
    corners = (grid - grid[0]).tolist()

    def patch(index: np.integer) -> np.ndarray:
        image, (top, left) = padded[index // len(grid)], corners[index % len(grid)]
        return image[top : top + height : down, left : left + width : across].ravel()

    first_seen: dict[bytes, np.integer] = {}
    for index in random.permutation(len(subset) * len(grid)):
        # Adding zero makes -0.0 and 0.0 the same bytes.
        first_seen.setdefault((patch(index) + 0.0).tobytes(), index)
        if len(first_seen) == count:
            break
    indices, distinct = np.resize(list(first_seen.values()), count), len(first_seen)
    chosen = np.stack([patch(index) for index in indices])
    spread = 0.1 * (np.ptp(chosen) or 1.0)
    chosen[distinct:] += spread * random.standard_normal(chosen[distinct:].shape)
    return [chosen, grid[indices % len(grid)].astype(chosen.dtype)]


def initial_lengthscale(points: Float[Array, "M D"], multiple: float) -> Float[Array, ""]:
    """`multiple` times the root mean square distance between the points, or 1 if that is zero."""

    def compute(points: np.ndarray) -> np.ndarray:
        distance = math.sqrt(2 * np.var(points, axis=0).sum()) or 1.0
        return np.asarray(multiple * distance, points.dtype)

    return jnp.asarray(_on_host(compute, jax.ShapeDtypeStruct((), points.dtype), points))


def _on_host(function: Callable[..., Any], result_shapes: Any, *arrays: Array) -> Any:
    """A NumPy function of arrays that may be traced. On concrete ones, its errors stay its own."""

    def call(*arrays: Array) -> Any:
        return function(*map(np.asarray, arrays))

    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        return jax.pure_callback(call, result_shapes, *arrays, vmap_method="sequential")
    return call(*arrays)


def warm_start(shallow: DeepGP, deep: DeepGP) -> DeepGP:
    """Return the new model `deep`, changed to start from the function that `shallow` has learned.

    `shallow`'s hidden layers become the first ones, and must have their shapes and geometry. The
    further hidden layers stay as they are, near their mean function, and must have stride 1 and no
    fewer maps than channels. The output layer is `shallow`'s, moved on to their maps, so the two
    output layers must agree in kernel, geometry, inducing patches and classes. Weights of patches
    that the new layers crop away are lost; with "SAME" padding, none is.
    """
    kept = len(shallow.layers) - 1
    if len(deep.layers) <= kept:
        raise ValueError(
            f"expected a model of depth {kept + 1} or more to warm-start, "
            f"given depth {len(deep.layers)}"
        )
    layers = list(deep.layers)
    for index, trained in enumerate(shallow.layers[:-1]):
        with naming_layer(index + 1):
            fresh = layers[index]
            if isinstance(trained, ConvLayer) and isinstance(fresh, ConvLayer):
                trained = trained.replace(full_covariance=fresh.full_covariance)
            layers[index] = _checked_copy(fresh, trained)
    output = shallow.layers[-1]
    for index in range(kept, len(layers) - 1):
        with naming_layer(index + 1):
            output = _adapt_output(output, layers[index])
    with naming_layer(len(layers)):
        layers[-1] = _checked_copy(layers[-1], output)
    return DeepGP(layers)


def _adapt_output(output: ConvLayer | SparseGP, new: ConvLayer | SparseGP) -> ConvLayer | SparseGP:
    """The output layer that does on `new`'s mean function what `output` does on its input."""
    kernel, inducing = output.kernel, output.inducing
    if not isinstance(new, ConvLayer) or not isinstance(kernel, SummedPatchKernel):
        raise ValueError(
            "expected a new ConvLayer ahead of a convolutional output layer, "
            f"given {type(new).__name__} and {type(kernel).__name__}"
        )
    geometry, maps = new.kernel.geometry, new.q.mean.shape[1]
    pixels = inducing.patches.reshape(
        len(output.q.mean), math.prod(kernel.geometry.patch_shape), -1
    )
    if geometry.strides != (1, 1) or maps < pixels.shape[2]:
        raise ValueError(
            f"expected a new layer with strides (1, 1) and at least {pixels.shape[2]} maps, "
            f"given {geometry.strides} and {maps}"
        )
    if isinstance(kernel.base, Stationary) and kernel.base.log_lengthscale.size > 1:
        raise ValueError(
            f"expected one patch lengthscale, given {kernel.base.log_lengthscale.size}"
        )
    if getattr(kernel.base, "active_dims", None):
        raise ValueError("expected a patch kernel on all dimensions, given one with active_dims")
    # At stride 1, neither the shift nor the crop depends on the size of the image.
    size = np.multiply(geometry.patch_shape, geometry.dilation).tolist()
    shift = geometry.locations(size)[0] + np.array(geometry.patch_shape) // 2 * geometry.dilation
    crop = np.subtract(size, geometry.grid_shape(size))

    locations = inducing.locations
    patches = new._channels_to_maps(pixels).reshape(len(pixels), -1)
    inducing = InducingPatches(
        patches, None if locations is None else locations - shift.astype(locations.dtype)
    )
    if kernel.weights is not None:
        kernel = kernel.replace(weights=_crop(kernel.weights, kernel.geometry, shift, crop))
    return output.replace(kernel=kernel, inducing=inducing)


def _crop(
    weights: jax.Array | np.ndarray, geometry: PatchGeometry, shift: np.ndarray, crop: np.ndarray
) -> jax.Array | np.ndarray:
    """The weights for an input that starts `shift` pixels in and is `crop` pixels smaller."""
    if np.any(crop % geometry.strides):
        raise ValueError(
            f"expected a new layer that crops a multiple of the output layer's strides "
            f"{geometry.strides}, given {tuple(crop.tolist())} pixels; use 'SAME' padding"
        )
    rows, columns = (
        np.clip(np.arange(count - lost // stride) + offset // stride, 0, count - 1)
        for count, lost, offset, stride in zip(
            weights.shape, crop, shift, geometry.strides, strict=True
        )
    )
    cropped = weights[rows][:, columns]
    # The response is a mean over patches, so this keeps each patch's contribution.
    return cropped * (cropped.size / weights.size)


def _checked_copy(
    fresh: ConvLayer | SparseGP, trained: ConvLayer | SparseGP
) -> ConvLayer | SparseGP:
    """A copy of `trained`, after checking that its structure and shapes are those of `fresh`."""

    def describe(layer: ConvLayer | SparseGP) -> dict[str, object]:
        leaves = jax.tree.leaves_with_path(layer)
        shapes = {jax.tree_util.keystr(path).lstrip("."): leaf.shape for path, leaf in leaves}
        geometry = getattr(layer.kernel, "geometry", None)
        return {"kernel": type(layer.kernel).__name__, "geometry": geometry, **shapes}

    expected, given = describe(fresh), describe(trained)
    for name in expected | given:
        if expected.get(name) != given.get(name):
            raise ValueError(
                f"expected the shallower model to supply {name} {expected.get(name)}, "
                f"given {given.get(name)}"
            )
    leaves = zip(jax.tree.leaves(trained), jax.tree.leaves(fresh), strict=True)
    # Copies, so that donating the new model's buffers does not invalidate the old model's.
    return jax.tree.unflatten(
        jax.tree.structure(trained), [jnp.array(leaf, like.dtype) for leaf, like in leaves]
    )
