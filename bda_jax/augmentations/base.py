"""What an augmentation is. Every algorithm takes either kind."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
from jaxtyping import Array, Int

from bda_jax.interfaces import Batch, Images, Keys, LabelProbs, Step

Augmentation: TypeAlias = Callable[[Keys, Batch], Images]
"""`(keys, batch) -> images`, which keep the batch's labels."""


class Augmented(NamedTuple):
    """Images with the label probabilities to learn from them.

    Attributes:
        partners: For each image, the row of the other image that has gone into it, in the batch
            of all devices, or -1. A score-function gradient is biased without it.
    """

    images: Images
    label_probs: LabelProbs
    partners: Int[Array, " B"] | None = None


class LabelAugmentation(NamedTuple):
    """An augmentation that may change the labels too.

    Attributes:
        apply: `(keys, batch, label_probs, step, axis_name) -> Augmented`.
    """

    apply: Callable[[Keys, Batch, LabelProbs, Step, str | None], Augmented]


def augment(
    augmentation: Augmentation | LabelAugmentation,
    keys: Keys,
    batch: Batch,
    label_probs: LabelProbs,
    step: Step,
    axis_name: str | None,
) -> Augmented:
    if isinstance(augmentation, LabelAugmentation):
        return augmentation.apply(keys, batch, label_probs, step, axis_name)
    return Augmented(augmentation(keys, batch), label_probs)


def for_each_image(function: Callable[..., Any], *arguments: Any) -> Any:
    """`vmap`, but in turn on a CPU, where each image skips the branches that it does not take."""
    return jax.lax.platform_dependent(
        *arguments,
        cpu=lambda *rows: jax.lax.map(lambda row: function(*row), rows),
        default=jax.vmap(function),
    )
