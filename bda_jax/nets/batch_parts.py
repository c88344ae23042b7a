"""A batch in parts, for a convolution whose temporaries should stay in the cache."""

import jax.numpy as jnp
from jaxtyping import Array, Float


def in_parts(maps: Float[Array, "B H W C"], most: int) -> Float[Array, "parts images H W C"]:
    """The fewest equal parts of at most `most` images. Images of zeros fill the last."""
    parts = -(-len(maps) // most)
    padded = jnp.pad(maps, ((0, -len(maps) % parts), (0, 0), (0, 0), (0, 0)))
    return padded.reshape(parts, -1, *maps.shape[1:])
