"""The methods that transform real images in a fixed way."""

import dataclasses
from typing import Any, Literal

from bda_jax import Algorithm, algorithms, augmentations
from bda_jax.augmentations import Augmentation
from launch.configs.base import Config
from launch.configs.classifiers import NetworkConfig
from launch.configs.shared import Task, setting
from launch.runtime.console import UserError

_FLIP_HELP = "Mirror half of the real images; auto does so for colour images."
_SHIFT_HELP = "Crop real images after padding them by this fraction of their side."


@dataclasses.dataclass(frozen=True, kw_only=True)
class PmdaConfig(NetworkConfig):
    """Rotations and shifts of the real images."""

    synthetic_ratio: int = setting(1, "Copies of each image: 1, 4, 9 give 2x, 5x, 10x.", 1)
    fresh: bool = setting(False, "Transform every image afresh, in place of the fixed copies.")
    max_degrees: float = setting(10.0, "The largest rotation.", 0, 180)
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
class Cropping(Config):
    """The fields of a method that crops and mirrors its real images. By default it does neither."""

    flip: Literal["auto", True, False] = setting(False, _FLIP_HELP)
    max_shift: float = setting(0.0, _SHIFT_HELP, 0, 1)
    flip_averaging: bool = setting(False, "If training mirrors images, predict from both views.")

    def _flips(self, task: Task) -> bool:
        return task.image_shape[2] == 3 if self.flip == "auto" else bool(self.flip)

    def used_values(self, task: Task) -> dict[str, Any]:
        return super().used_values(task) | {"flip": self._flips(task)}

    def make_augmentation(self, task: Task) -> Augmentation | None:
        """Shifts of up to `max_shift`, and flips."""
        if not (self._flips(task) or self.max_shift):
            return None
        return augmentations.standard(flip=self._flips(task), max_shift=self.max_shift)

    def wrap_algorithm(self, algorithm: Algorithm, task: Task) -> Algorithm:
        algorithm = super().wrap_algorithm(algorithm, task)
        return self._flip_averaged(algorithm, task) if self.flip_averaging else algorithm

    def _flip_averaged(self, algorithm: Algorithm, task: Task) -> Algorithm:
        return algorithms.with_flip_averaging(algorithm) if self._flips(task) else algorithm


@dataclasses.dataclass(frozen=True, kw_only=True)
class StandardConfig(Cropping, NetworkConfig):
    """Crops of the padded images, and their mirror images."""

    flip: Literal["auto", True, False] = setting("auto", _FLIP_HELP)
    max_shift: float = setting(0.125, _SHIFT_HELP, 0, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrivialConfig(StandardConfig):
    """The standard augmentation, then one operation of TrivialAugment."""

    strength: float = setting(1.0, "The largest magnitude, where 1 is RandAugment's.", 0, 1)

    def make_augmentation(self, task: Task) -> Augmentation:
        """Shifts and flips, then one random operation of up to `strength`."""
        return augmentations.trivial(
            flip=self._flips(task), max_shift=self.max_shift, strength=self.strength
        )
