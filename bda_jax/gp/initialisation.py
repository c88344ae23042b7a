"""Starting values: inducing patches from the data, and deep models from shallower ones."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray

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
    """`count` distinct patches of the images, at random, with the locations they were found at.

    A patch that repeats, such as a blank one, is taken once at most. If too few are distinct, the
    rest are noisy copies. It needs the images' values, so it cannot run under `jit`.
    """
    images = as_images(images)
    check_finite(images)
    if count < 1 or len(images) < 1:
        raise ValueError(
            f"expected at least one inducing patch and one image, given {count} and {len(images)}"
        )
    random = np.random.default_rng(np.asarray(jax.random.bits(key, (4,), jnp.uint32)))
    grid = geometry.locations(images.shape[1:3])
    wanted = _CANDIDATES_PER_INDUCING_PATCH * count
    subset = random.permutation(len(images))[: max(_MIN_IMAGES, wanted // len(grid))]
    patches = np.asarray(jax.jit(geometry.extract)(np.asarray(images)[subset]))
    patches = patches.reshape(-1, patches.shape[2])

    first_seen: dict[bytes, int] = {}
    for index in random.permutation(len(patches)):
        # Adding zero makes -0.0 and 0.0 the same bytes.
        first_seen.setdefault((patches[index] + 0.0).tobytes(), index)
        if len(first_seen) == count:
            break
    indices = np.resize(list(first_seen.values()), count)
    chosen, locations, distinct = patches[indices], grid[indices % len(grid)], len(first_seen)
    spread = 0.1 * (np.ptp(chosen) or 1.0)
    chosen[distinct:] += spread * random.standard_normal(chosen[distinct:].shape)
    return InducingPatches(chosen, locations.astype(chosen.dtype))


def typical_distance(points: Float[ArrayLike, "M D"]) -> float:
    """The root mean square distance between the points, or 1 if they are all the same."""
    return math.sqrt(2 * np.var(np.asarray(points), axis=0).sum()) or 1.0


def check_finite(images: ArrayLike) -> None:
    is_finite = np.isfinite(np.asarray(images)).all(axis=(1, 2, 3))
    if not is_finite.all():
        raise ValueError(f"expected finite pixels, given NaN or inf in image {is_finite.argmin()}")


def warm_start(shallow: DeepGP, deep: DeepGP) -> DeepGP:
    """`deep`, freshly initialised, changed to start from the function that `shallow` has learned.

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
            layers[index] = _like(fresh, trained)
    output = shallow.layers[-1]
    for index in range(kept, len(layers) - 1):
        with naming_layer(index + 1):
            output = _move_behind(output, layers[index])
    with naming_layer(len(layers)):
        layers[-1] = _like(layers[-1], output)
    return DeepGP(layers)


def _move_behind(output: ConvLayer | SparseGP, new: ConvLayer | SparseGP) -> ConvLayer | SparseGP:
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
    weights: jax.Array, geometry: PatchGeometry, shift: np.ndarray, crop: np.ndarray
) -> jax.Array:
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
    # The response is a mean over patches, so this keeps each patch's share.
    return cropped * (cropped.size / weights.size)


def _like(fresh: ConvLayer | SparseGP, trained: ConvLayer | SparseGP) -> ConvLayer | SparseGP:
    """`trained`, once it is known to fit in the place of `fresh`."""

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
    # Copies, so that donating the new model's buffers leaves the old model whole.
    return jax.tree.unflatten(
        jax.tree.structure(trained), [jnp.array(leaf, like.dtype) for leaf, like in leaves]
    )
