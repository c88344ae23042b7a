"""Images made of two, labelled with each class's fraction of the pixels."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, UInt32

from bda_jax._core.checks import fraction_schedule
from bda_jax._core.parallel import fold_keys, global_rows
from bda_jax.augmentations.base import Augmentation, Augmented, LabelAugmentation
from bda_jax.interfaces import Batch, Keys, LabelProbs, Step

_BLEND_PROBABILITY = 0.4
_LARGEST_BLEND = 0.5
_LARGEST_SIDE = 0.6


def _partners(
    own: UInt32[Array, " B"], gathered: UInt32[Array, " N"], mask: Bool[Array, " N"]
) -> Int[Array, " B"]:
    """The unmasked row with the next random number, cyclically. The rows' order plays no part."""
    ahead = gathered - own[:, None] - 1
    return jnp.where(mask, ahead >> 1, jnp.uint32(2**31)).argmin(axis=1)


def mixing_weights(uniform: Float[Array, " 4"], shape: tuple[int, ...]) -> Float[Array, "H W"]:
    """The partner's fraction of each pixel: an even blend, or a pasted rectangle."""
    is_blend, size, centre = uniform[0] < _BLEND_PROBABILITY, uniform[1], uniform[2:]
    rows, columns = (
        abs((jnp.arange(side) + 0.5) / side - middle) < _LARGEST_SIDE * size / 2
        for side, middle in zip(shape[:2], centre, strict=True)
    )
    return jnp.where(is_blend, _LARGEST_BLEND * size, rows[:, None] & columns)


def with_mixing(
    augmentation: Augmentation | None, probability: optax.ScalarOrSchedule
) -> LabelAugmentation:
    """Follow `augmentation`, or None, with mixup (Zhang et al., 2018) or CutMix (Yun et al., 2019).

    A mixed image's label gives each class its fraction of the pixels. Every algorithm takes the
    result as its `augmentation`.

    An image's partner comes from the batch of all devices, so their number changes nothing.

    Args:
        probability: That an image is mixed, or a schedule of the step.
    """
    probability_at = fraction_schedule("the probability of mixing", probability)

    def apply(
        keys: Keys, batch: Batch, label_probs: LabelProbs, step: Step, axis_name: str | None
    ) -> Augmented:
        images = batch.images
        if augmentation is not None:
            images, keys = augmentation(fold_keys(keys, 0), batch), fold_keys(keys, 1)
        words = jax.vmap(lambda key: jax.random.bits(key, (6,), jnp.uint32))(keys)
        numbers, uniform = words[:, 0], (words[:, 1:] >> 8).astype(images.dtype) / 2**24
        gathered = numbers, batch.mask, images, label_probs
        if axis_name is not None:
            gathered = jax.lax.all_gather(gathered, axis_name, tiled=True)
        all_numbers, all_masks, all_images, all_label_probs = gathered
        partners = _partners(numbers, all_numbers, all_masks)
        is_mixed = uniform[:, 0] < probability_at(step)
        is_mixed &= partners != global_rows(len(keys), axis_name)
        weights = jax.vmap(lambda row: mixing_weights(row, images.shape[1:]))(uniform[:, 1:])
        weights = (is_mixed[:, None, None] * weights)[..., None]
        return Augmented(
            images + weights * (all_images[partners] - images),
            label_probs + weights.mean(axis=(1, 2)) * (all_label_probs[partners] - label_probs),
            jnp.where(is_mixed, partners, -1),
        )

    return LabelAugmentation(apply)
