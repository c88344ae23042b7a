"""The settings of a run of gradient steps, and what its config must be able to build."""

import dataclasses
from typing import Any, Literal

import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike

from bda_jax import Algorithm, Classifier, algorithms
from bda_jax.augmentations import Augmentation, LabelAugmentation, with_mixing
from bda_jax.interfaces import Images
from launch.configs.shared import RunConfig, Task, setting
from launch.runtime.console import UserError

_MANY_EPOCHS = 150
_FINAL_FRACTION = 0.4
_HOURS_OF_IMAGES = 1_000_000
"""A CPU takes hours to train a ResNet or a convolutional GP on this many images."""


def decaying(probability: float, task: Task) -> optax.ScalarOrSchedule:
    """Return a schedule that decays `probability` cubically to 40%.

    It falls late in the run, so that training ends on images more like the test's.
    """

    def schedule(step: ArrayLike) -> Array:
        progress = jnp.minimum(step / task.schedule_steps, 1)
        return probability * (1 - (1 - _FINAL_FRACTION) * progress**3)

    return schedule if probability else 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    """Gradient steps. A subclass adds a classifier, and may replace plain training by a method."""

    unlabelled_fraction: float = setting(
        0.5, "The fraction of each batch that comes from config.unlabelled.", 0, 1
    )
    confidence_threshold: float = setting(
        0.55,
        "How sure the classifier must be to train on its own label for an unlabelled image. 0 "
        "means chance, and 1 means as sure as it is of the labelled images.",
        0,
        1,
    )
    steps: int = setting(2000, "The number of gradient steps.", 1, 2**31 - 1)
    learning_rate: float = setting(1.0, "The classifier's peak learning rate.", 0)
    schedule: Literal["constant", "cosine", "linear"] = setting(
        "constant", "How the learning rates change over the run. cosine and linear end at zero."
    )
    warmup_fraction: float = setting(
        0.0, "The fraction of the steps over which the learning rates first rise.", 0, 1
    )
    label_smoothing: float = setting(
        0.0, "The fraction of each label that is spread evenly over all the classes.", 0, 1
    )
    mixed_share: float = setting(
        0.0,
        "The fraction of images that mixup or CutMix blends with another. A run of under 150 "
        "epochs blends fewer.",
        0,
        1,
    )
    batch_statistics: Literal["global", "device"] = setting(
        "global",
        "Whether batch normalisation uses the images of all devices, or each device's own, which "
        "is faster.",
    )
    calibrate: bool = setting(False, "Fit a temperature on the validation images after training.")
    eval_every: int = setting(
        500, "The number of steps between validation scores, and between pictures of samples.", 1
    )

    @property
    def starts_from(self) -> str:
        """The workdir of a model that initialises this one; empty if there is none."""
        return ""

    def schedule_steps(self, num_train: int) -> int:
        return self.steps

    def overrides_for_length(self, steps: int) -> dict[str, Any]:
        return {"steps": steps}

    def slowness(self) -> str | None:
        if self.steps * self.batch_size < _HOURS_OF_IMAGES:
            return None
        return f"{self.steps:,} steps of {self.batch_size:,} images take hours to days on a CPU"

    def init_size(self, task: Task) -> int:
        """The most training images that the algorithm's `init` is given."""
        return 1000

    def check_pool(self, num_train: int) -> None:
        if not 0 < self.unlabelled_per_batch < self.batch_size:
            raise UserError(
                f"A batch needs labelled and unlabelled images, and config.unlabelled_fraction="
                f"{self.unlabelled_fraction} of config.batch_size={self.batch_size} is "
                f"{self.unlabelled_per_batch} images."
            )

    @property
    def unlabelled_per_batch(self) -> int:
        return int(self.unlabelled_fraction * self.batch_size)

    def rate(self, peak: float, task: Task) -> optax.ScalarOrSchedule:
        """`peak` under this config's schedule."""
        warmup = task.opening_steps(self.warmup_fraction)
        if self.schedule == "constant":
            return optax.linear_schedule(0, peak, warmup) if warmup else peak
        length = max(task.schedule_steps - warmup, 1)
        decay = {
            "cosine": optax.cosine_decay_schedule(peak, length),
            "linear": optax.linear_schedule(peak, 0, length),
        }[self.schedule]
        rise = optax.linear_schedule(0, peak, warmup)
        return optax.join_schedules([rise, decay], [warmup]) if warmup else decay

    def used_values(self, task: Task) -> dict[str, Any]:
        """The settings that are fitted to the data or the run's length, as the run uses them."""
        return {"mixed_share": used_mixed_share(self, task)}

    def statistics_axis(self, task: Task) -> str | None:
        """The `axis_name` to give `nets.as_classifier` and its kin, for `batch_statistics`."""
        return task.axis_name if self.batch_statistics == "global" else None

    def make_classifier(self, task: Task, num_outputs: int) -> Classifier:
        """The classifier. `num_outputs` is the number of classes, and one more for AC-GAN."""
        raise NotImplementedError

    def make_optimizer(self, task: Task) -> optax.GradientTransformation:
        """The classifier's optimiser."""
        raise NotImplementedError

    def make_augmentation(self, task: Task) -> Augmentation | LabelAugmentation | None:
        """A fixed transformation of each batch's real images."""
        return None

    def describe_generator(self, params: Any, task: Task) -> dict[str, list[float]]:
        """What the generator has learned, for the report: by title, a value for each class."""
        return {}

    def describe_layers(self, params: Any) -> list[Any]:
        """The classifier's layers for the report, each with a `kernel` and an `inducing` set."""
        return []

    def patch_responses(self, params: Any, images: Images) -> Array | None:
        """The last of those layers' response to each patch of images in [0, 1], for the report."""
        return None

    def make_algorithm(self, task: Task) -> Algorithm:
        """The whole method, built from the other hooks. By default it is plain training."""
        return algorithms.plain(
            self.make_classifier(task, task.num_classes),
            self.make_optimizer(task),
            num_train=task.num_train,
            augmentation=mixed(self, self.make_augmentation(task), task),
            label_smoothing=self.label_smoothing,
            axis_name=task.axis_name,
        )

    def wrap_algorithm(self, algorithm: Algorithm, task: Task) -> Algorithm:
        """What a run composes around `make_algorithm`'s result, whichever method that is."""
        if not task.num_unlabelled:
            return algorithm
        return algorithms.with_missing_labels(
            algorithm,
            num_classes=task.num_classes,
            class_frequencies=jnp.array(task.class_counts) / task.num_train,
            threshold=self.confidence_threshold,
            axis_name=task.axis_name,
        )


def epochs(config: Config, task: Task) -> float:
    """Return how many times the run sees each training image."""
    return task.schedule_steps * config.batch_size / task.num_train


def augmentation_strength(config: Config, task: Task) -> float:
    """Return min(epochs / 150, 1). Strong augmentation helps only a run that repeats its images."""
    return min(epochs(config, task) / _MANY_EPOCHS, 1)


def used_mixed_share(config: Config, task: Task) -> float:
    """Return `mixed_share` times the square of the augmentation's strength."""
    return config.mixed_share * augmentation_strength(config, task) ** 2


def mixed(
    config: Config, augmentation: Augmentation | LabelAugmentation | None, task: Task
) -> Augmentation | LabelAugmentation | None:
    """Follow `augmentation` with mixup and CutMix, if the config has a `mixed_share`."""
    if not config.mixed_share:
        return augmentation
    if isinstance(augmentation, LabelAugmentation):
        raise UserError("config.mixed_share must be 0: the augmentation changes labels itself.")
    return with_mixing(augmentation, decaying(config.used_values(task)["mixed_share"], task))
