"""Crops and flips of the real images: their settings, and the functions that read them."""

import dataclasses
from typing import Literal

from bda_jax import Algorithm, algorithms, augmentations
from bda_jax.augmentations import Augmentation
from launch.configs.shared import Task, setting

FLIP_HELP = "Mirror half of the real images; auto does so for colour images."
SHIFT_HELP = "Crop real images after padding them by this fraction of their side."


@dataclasses.dataclass(frozen=True, kw_only=True)
class CropSettings:
    """The fields of a method that crops and mirrors its real images. By default it does neither."""

    flip: Literal["auto", True, False] = setting(False, FLIP_HELP)
    max_shift: float = setting(0.0, SHIFT_HELP, 0, 1)
    flip_averaging: bool = setting(
        False,
        "If training mirrors images, average the predictions for an image and its mirror image.",
    )


def flips(config: CropSettings, task: Task) -> bool:
    """Return whether training mirrors the task's images."""
    if config.flip == "auto":
        return task.image_shape[2] == 3
    return bool(config.flip)


def make_augmentation(config: CropSettings, task: Task) -> Augmentation | None:
    """Shifts of up to `max_shift`, and flips."""
    if not (flips(config, task) or config.max_shift):
        return None
    return augmentations.standard(flip=flips(config, task), max_shift=config.max_shift)


def flip_averaged(config: CropSettings, algorithm: Algorithm, task: Task) -> Algorithm:
    """Make `algorithm` predict from both views, if the config asks and training mirrors images."""
    if config.flip_averaging and flips(config, task):
        return algorithms.with_flip_averaging(algorithm)
    return algorithm
