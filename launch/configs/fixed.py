"""The methods that transform real images in a fixed way."""

import dataclasses
from typing import Any, Literal

from bda_jax import Algorithm, augmentations
from bda_jax.augmentations import Augmentation
from launch.configs import crops
from launch.configs.classifiers import NetworkConfig
from launch.configs.shared import Task, setting
from launch.runtime.console import UserError


@dataclasses.dataclass(frozen=True, kw_only=True)
class PmdaConfig(NetworkConfig):
    """Rotations and shifts of the real images."""

    synthetic_ratio: int = setting(
        1,
        "How many transformed copies of each image to add. 1, 4 and 9 are the paper's 2x, 5x and "
        "10x.",
        1,
    )
    fresh: bool = setting(
        False, "Transform every image anew at each step, instead of making fixed copies."
    )
    max_degrees: float = setting(10.0, "The largest rotation, in degrees.", 0, 180)
    max_shift: float = setting(0.1, "The largest shift, as a fraction of the image's side.", 0, 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fresh and self.synthetic_ratio != 1:
            raise UserError("config.synthetic_ratio counts fixed copies: set config.fresh=false.")

    def make_augmentation(self, task: Task) -> Augmentation:
        """Rotations and shifts: `synthetic_ratio` fixed copies of each image, or `fresh` ones."""
        return augmentations.pmda(
            None if self.fresh else self.synthetic_ratio,
            seed=self.seed,
            max_degrees=self.max_degrees,
            max_shift=self.max_shift,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class StandardConfig(crops.CropSettings, NetworkConfig):
    """Crops of the padded images, and their mirror images."""

    flip: Literal["auto", True, False] = setting("auto", crops.FLIP_HELP)
    max_shift: float = setting(0.125, crops.SHIFT_HELP, 0, 1)

    def used_values(self, task: Task) -> dict[str, Any]:
        return super().used_values(task) | {"flip": crops.flips(self, task)}

    def make_augmentation(self, task: Task) -> Augmentation | None:
        """Shifts of up to `max_shift`, and flips."""
        return crops.make_augmentation(self, task)

    def wrap_algorithm(self, algorithm: Algorithm, task: Task) -> Algorithm:
        return crops.flip_averaged(self, super().wrap_algorithm(algorithm, task), task)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrivialConfig(StandardConfig):
    """The standard augmentation, then one operation of TrivialAugment."""

    strength: float = setting(
        1.0, "The largest magnitude of an operation, where 1 is RandAugment's range.", 0, 1
    )

    def make_augmentation(self, task: Task) -> Augmentation:
        """Shifts and flips, then one random operation of up to `strength`."""
        return augmentations.trivial(
            flip=crops.flips(self, task), max_shift=self.max_shift, strength=self.strength
        )
