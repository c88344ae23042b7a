"""Fixed transformations of real images, applied on the device."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bda_jax._core.parallel import fold_keys
from bda_jax.augmentations.base import Augmentation, for_each_image
from bda_jax.augmentations.resampling import Image, affine_points, resample, rotation
from bda_jax.augmentations.trivial_augment import Operation, operate
from bda_jax.interfaces import Batch, Images, Keys, Scalar


def rotate_and_shift(image: Image, radians: Scalar | float, shift: Float[Array, " 2"]) -> Image:
    """Rotate anticlockwise about the centre, then move by (rows, columns); edges repeat."""
    return resample(image, affine_points(image, rotation(radians), shift))


def pmda(
    copies: int | None = None, *, seed: int = 0, max_degrees: float = 10, max_shift: float = 0.1
) -> Augmentation:
    """Return an augmentation that rotates and shifts images at random, without flips.

    This is the "poor man's data augmentation" of Tran et al. (2017), section 5.

    Args:
        copies: Transformed copies of each image in a set that is drawn once; the paper's 2x, 5x
            and 10x are 1, 4 and 9. Each step picks the original or one of its copies. A copy is a
            function of `seed` and the image's index, so the set is never stored. With None,
            every image is transformed afresh at every step.
        max_shift: As a fraction of the image's height and width.

    Examples:
        >>> import jax
        >>> from bda_jax import Batch, augmentations
        >>> batch = Batch.of(jax.numpy.zeros((2, 8, 8, 1)), jax.numpy.arange(2))
        >>> keys = jax.random.split(jax.random.key(0), 2)  # One for each image.
        >>> jax.jit(augmentations.pmda(max_degrees=20))(keys, batch).shape
        (2, 8, 8, 1)
    """
    if copies is not None and copies < 1:
        raise ValueError(f"copies must be None or at least 1, given {copies}")

    def transform(key: PRNGKeyArray, image: Image) -> Image:
        uniform = jax.random.uniform(key, (3,), image.dtype, minval=-1, maxval=1)
        shift = uniform[1:] * max_shift * jnp.array(image.shape[:2])
        return rotate_and_shift(image, jnp.deg2rad(uniform[0] * max_degrees), shift)

    def one_image(key: PRNGKeyArray, image: Image, index: Int[Array, ""]) -> Image:
        if copies is None:
            return transform(key, image)
        copy = jax.random.randint(key, (), 0, copies + 1)
        copy_key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), index), copy)
        return jnp.where(copy == 0, image, transform(copy_key, image))

    return lambda keys, batch: jax.vmap(one_image)(keys, batch.images, batch.ids)


def standard(*, flip: bool, max_shift: float = 0.125) -> Augmentation:
    """Return an augmentation that shifts images by whole pixels, and with `flip` mirrors half.

    The shift is the usual random crop of a padded image.

    Args:
        max_shift: The padding, as a fraction of the height and width. It repeats the edges.

    Examples:
        >>> import jax
        >>> from bda_jax import Batch, augmentations
        >>> batch = Batch.of(jax.numpy.zeros((2, 8, 8, 1)), jax.numpy.arange(2))
        >>> keys = jax.random.split(jax.random.key(0), 2)  # One for each image.
        >>> jax.jit(augmentations.standard(flip=True))(keys, batch).shape
        (2, 8, 8, 1)
    """

    def one_image(key: PRNGKeyArray, image: Image) -> Image:
        uniform = jax.random.uniform(key, (3,))
        padding = jnp.round(max_shift * jnp.array(image.shape[:2]))
        shift = (jnp.floor(uniform[:2] * (2 * padding + 1)) - padding).astype(jnp.int32)
        rows, columns = (jnp.arange(image.shape[axis]) + shift[axis] for axis in range(2))
        columns = jnp.where(flip & (uniform[2] < 0.5), columns[::-1], columns)
        return image.take(rows, axis=0, mode="clip").take(columns, axis=1, mode="clip")

    return lambda keys, batch: jax.vmap(one_image)(keys, batch.images)


def trivial(*, flip: bool, max_shift: float = 0.125, strength: float = 1.0) -> Augmentation:
    """Return TrivialAugment: `standard`, and then one of 14 operations at a random magnitude.

    Args:
        strength: The largest magnitude, where 1 is RandAugment's: 30 degrees, for example.

    Examples:
        >>> import jax
        >>> from bda_jax import Batch, augmentations
        >>> batch = Batch.of(jax.numpy.zeros((2, 8, 8, 1)), jax.numpy.arange(2))
        >>> keys = jax.random.split(jax.random.key(0), 2)  # One for each image.
        >>> jax.jit(augmentations.trivial(flip=True))(keys, batch).shape
        (2, 8, 8, 1)
    """
    crop = standard(flip=flip, max_shift=max_shift)

    def apply(keys: Keys, batch: Batch) -> Images:
        choices, magnitudes = jax.vmap(lambda key: jax.random.uniform(key, (2,)))(
            fold_keys(keys, 1)
        ).T
        operations = (choices * len(Operation)).astype(jnp.int32)
        cropped = crop(fold_keys(keys, 0), batch)
        return for_each_image(operate, cropped, operations, strength * (2 * magnitudes - 1))

    return apply
