"""A first layer that whitens the training images' patches (Jordan, 2024)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from bda_jax.interfaces import Images
from bda_jax.nets.convolution import NewMaps

_RIDGE = 3e-4
"""Keeps a direction in which patches hardly vary, such as grey images' colour, from blowing up."""
_MOST_PIXELS = 2**20


def _responses(images: Images, filters: Float[Array, "h w C F"]) -> Float[Array, "B H W F"]:
    """Return the filters' responses at every pixel, in full precision, with repeated edges.

    Padding with zeros would add a border whose contrast outweighs the image's. A weak component is
    a small difference of pixels, scaled up, so an accelerator's usual rounding would swamp it.
    """
    size, (_, height, width, _) = len(filters), images.shape
    padded = jnp.pad(images, [(0, 0), *[((size - 1) // 2, size // 2)] * 2, (0, 0)], "edge")
    patches = [padded[:, i : i + height, j : j + width] for i, j in np.ndindex(size, size)]
    matrix = filters.reshape(-1, filters.shape[-1])
    return jnp.matmul(jnp.concatenate(patches, axis=-1), matrix, precision="highest")


def _whitening_filters(images: Images, size: int, count: int) -> Float[Array, "h w C F"]:
    """u_i / sqrt(lambda_i + ridge), for the `count` leading eigenpairs of E[p p^T]."""
    _, height, width, channels = images.shape
    images, length = images[: max(_MOST_PIXELS // (height * width), 1)], size * size * channels
    identity = jnp.eye(length, dtype=images.dtype).reshape(size, size, channels, length)
    with jax.default_matmul_precision("highest"):
        patches = _responses(images, identity).reshape(-1, length)
        values, vectors = jnp.linalg.eigh(patches.T @ patches / len(patches))
    filters = vectors * jax.lax.rsqrt(jnp.maximum(values, 0) + _RIDGE)
    return filters[:, ::-1][:, :count].reshape(size, size, channels, -1)


class WhiteningStem(nn.Module):
    """A network's fixed first layer, which whitens small patches of the image.

    GELU of each patch's whitened principal components, with both signs. It is not trained.

    The components are those of the images that `init` is given, and are kept in the collection
    "constants".

    Attributes:
        size: A patch's side.
        num_components: The most that are kept. The output has two maps for each.
    """

    size: int = 2
    num_components: int = 16
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, images: Images) -> NewMaps:
        dtype = self.dtype or images.dtype
        images = images.astype(jnp.promote_types(images.dtype, jnp.float32))
        filters = self.variable(
            "constants", "filters", _whitening_filters, images, self.size, self.num_components
        ).value
        components = _responses(images, filters.astype(images.dtype)).astype(dtype)
        return nn.gelu(jnp.concatenate([components, -components], axis=-1))
