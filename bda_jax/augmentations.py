"""Fixed transformations of real images, applied on the device."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bda_jax.interfaces import Batch, Images, Keys, Scalar

__all__ = ["Augmentation", "pmda"]

Augmentation: TypeAlias = Callable[[Keys, Batch], Images]
"""`(keys, batch) -> images`, which keep the batch's labels."""


def rotate_and_shift(
    image: Float[Array, "H W C"], radians: Scalar, shift: Float[Array, " 2"]
) -> Float[Array, "H W C"]:
    """Rotate anticlockwise about the centre, then move by (rows, columns); edges repeat."""
    height, width, _ = image.shape
    rows = jnp.arange(height)[:, None] - (height - 1) / 2 - shift[0]
    columns = jnp.arange(width)[None, :] - (width - 1) / 2 - shift[1]
    cos, sin = jnp.cos(radians), jnp.sin(radians)
    source = [
        cos * rows + sin * columns + (height - 1) / 2,
        cos * columns - sin * rows + (width - 1) / 2,
    ]
    return jax.vmap(lambda plane: map_coordinates(plane, source, 1, "nearest"), 2, 2)(image)


def pmda(
    copies: int | None = None, *, seed: int = 0, max_degrees: float = 10, max_shift: float = 0.1
) -> Augmentation:
    """Poor man's data augmentation (section 5): a uniform rotation and shift, without flips.

    Args:
        copies: Transformed copies of each image in a set that is drawn once; the paper's 2x, 5x
            and 10x are 1, 4 and 9. Each step picks the original or one of its copies. A copy is a
            function of `seed` and the image's index, so the set is never stored. With None,
            every image is transformed afresh at every step.
        max_shift: As a fraction of the image's height and width.
    """
    if copies is not None and copies < 1:
        raise ValueError(f"copies must be None or at least 1, given {copies}")

    def transform(key: PRNGKeyArray, image: Float[Array, "H W C"]) -> Float[Array, "H W C"]:
        uniform = jax.random.uniform(key, (3,), image.dtype, minval=-1, maxval=1)
        shift = uniform[1:] * max_shift * jnp.array(image.shape[:2])
        return rotate_and_shift(image, jnp.deg2rad(uniform[0] * max_degrees), shift)

    def one_image(
        key: PRNGKeyArray, image: Float[Array, "H W C"], index: Int[Array, ""]
    ) -> Float[Array, "H W C"]:
        if copies is None:
            return transform(key, image)
        copy = jax.random.randint(key, (), 0, copies + 1)
        copy_key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), index), copy)
        return jnp.where(copy == 0, image, transform(copy_key, image))

    return lambda keys, batch: jax.vmap(one_image)(keys, batch.images, batch.ids)
