"""The settings that every run has, and what a config must be able to build."""

import dataclasses
import math
import typing
from typing import Any, Literal, Self

import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike

from bda_jax import Algorithm, Classifier, algorithms
from bda_jax.augmentations import Augmentation, LabelAugmentation, with_mixing
from launch.runtime.console import UserError

SHIPPED_SAMPLE = "fashion_sample"
_MANY_EPOCHS = 150
_FINAL_FRACTION = 0.4


def setting(default: Any, help: str, low: float | None = None, high: float | None = None) -> Any:
    """A config field with its help text and inclusive bounds."""
    return dataclasses.field(default=default, metadata={"help": help, "low": low, "high": high})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """What a config needs to know about the data and the devices to build its models.

    Attributes:
        class_counts: The number of training images in each class.
        schedule_steps: The length of schedules: the run's `steps`, which an extension raises.
        dtype: What networks compute in. Their parameters are float32.
        axis_name: The `pmap` axis, for the algorithm and for batch statistics.
        num_unlabelled: The number of unlabelled images, which `class_counts` leaves out.
        first_steps: The `steps` that the run began with, if they differ.
    """

    image_shape: tuple[int, int, int]
    class_counts: tuple[int, ...]
    schedule_steps: int
    dtype: DTypeLike
    axis_name: str | None
    num_unlabelled: int = 0
    first_steps: int | None = None

    def opening_steps(self, fraction: float) -> int:
        """The length of a warm-up or a ramp, which an extension does not stretch."""
        return round(fraction * (self.first_steps or self.schedule_steps))

    @property
    def num_classes(self) -> int:
        return len(self.class_counts)

    @property
    def num_train(self) -> int:
        return sum(self.class_counts)


def decaying(probability: float, task: Task) -> optax.ScalarOrSchedule:
    """It falls late in the run, so that training ends on images more like the test's."""

    def schedule(step: ArrayLike) -> Array:
        progress = jnp.minimum(step / task.schedule_steps, 1)
        return probability * (1 - (1 - _FINAL_FRACTION) * progress**3)

    return schedule if probability else 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """A run. A subclass adds a classifier, and may replace plain training by another method.

    A workdir that lacks a field gets the default written here, so a new field's default must
    keep the behaviour from before it.
    """

    data: str = setting(
        SHIPPED_SAMPLE,
        "A folder of class folders, of tables or of IDX files; a table of files or pixels with "
        "labels (CSV, a list, JSON or Parquet); an .npz file; or a TFDS name.",
    )
    unlabelled: str = setting(
        "", "Unlabelled images to learn from, in any form that predict takes."
    )
    unlabelled_fraction: float = setting(0.5, "The unlabelled fraction of each batch.", 0, 1)
    confidence_threshold: float = setting(
        0.55, "The least confidence in a drawn label: 0 is chance, 1 the labelled images'.", 0, 1
    )
    steps: int = setting(2000, "Training steps.", 1, 2**31 - 1)
    batch_size: int = setting(100, "Real images in a step, over all devices.", 1)
    seed: int = setting(0, "Seeds the parameters, the data's order and all noise.", 0, 2**31 - 1)
    train_size: int = setting(0, "Train on a stratified subset of this size; 0 means all.", 0)
    test_size: int = setting(0, "Test on a stratified subset of this size; 0 means all.", 0)
    val_size: int = setting(
        -1, "Validation images, out of the training images; -1 means a tenth, up to 2,000.", -1
    )
    use_all_labels: bool = setting(
        False, "Hold no training image out, unless val_size or test_size gives a number."
    )
    image_size: int = setting(0, "Resize images to a square of this side; 0 keeps them.", 0, 1024)
    max_image_size: int = setting(
        0, "Without image_size, scale larger images down to this longer side; 0 never does.", 0
    )
    precision: Literal["auto", "float32", "bfloat16"] = setting(
        "auto", "What networks compute in; auto is bfloat16 on accelerators and float32 on CPUs."
    )
    learning_rate: float = setting(1.0, "The classifier's rate, at its peak.", 0)
    schedule: Literal["constant", "cosine", "linear"] = setting(
        "constant", "How that rate changes. The last two end at zero."
    )
    warmup_fraction: float = setting(0.0, "The fraction of steps over which rates rise.", 0, 1)
    label_smoothing: float = setting(0.0, "The fraction of each target made uniform.", 0, 1)
    mixed_share: float = setting(
        0.0, "The fraction of images mixed with another; less in a run of under 150 epochs.", 0, 1
    )
    batch_statistics: Literal["global", "device"] = setting(
        "global", "Normalise over the images of all devices, or of each alone, which is faster."
    )
    log_every: int = setting(100, "Steps between lines of metrics.jsonl.", 1)
    eval_every: int = setting(500, "Steps between validation scores and sample grids.", 1)
    checkpoint_every: int = setting(500, "Steps between checkpoints.", 1)

    def __post_init__(self) -> None:
        types = typing.get_type_hints(type(self))
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if types[field.name] == tuple[int, ...] and type(value) is int:
                vars(self)[field.name] = value = (value,)
            if expected := _violation(value, types[field.name], field.metadata):
                raise UserError(f"config.{field.name} must be {expected}, given {value!r}.")

    @property
    def objective_name(self) -> str | None:
        """The key of the training set's total objective in result.json; None leaves it out."""
        return None

    @property
    def held_out_name(self) -> str:
        """What the algorithm's `leave_one_out` is, for result.json and the report."""
        return "leave-one-out"

    def pinned(self) -> Self:
        """This config, with the identity of any pretrained weights filled in and checked."""
        return self

    def frozen_weights(self, task: Task) -> Any:
        """Those of a frozen backbone that checkpoints leave out; None saves the whole state."""
        return None

    def init_size(self, task: Task) -> int:
        """The most training images that the algorithm's `init` is given."""
        return 1000

    def for_training_set(self, num_train: int) -> Self:
        """This config, with a number of steps that follows from the data filled in."""
        return self

    def pool_size(self, num_train: int, available: int) -> int:
        """How many of the `available` unlabelled images the run takes."""
        if not 0 < self.unlabelled_per_batch < self.batch_size:
            raise UserError(
                f"A batch needs labelled and unlabelled images, and config.unlabelled_fraction="
                f"{self.unlabelled_fraction} of config.batch_size={self.batch_size} is "
                f"{self.unlabelled_per_batch} images."
            )
        return available

    @property
    def unlabelled_per_batch(self) -> int:
        """With a pool. At 0, labelled and unlabelled images are shuffled together."""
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
        return {"mixed_share": self.mixed_share * self._augmentation_strength(task) ** 2}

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

    def make_algorithm(self, task: Task) -> Algorithm:
        """The whole method, built from the other hooks. By default it is plain training."""
        return algorithms.plain(
            self.make_classifier(task, task.num_classes),
            self.make_optimizer(task),
            num_train=task.num_train,
            augmentation=self._mixed(self.make_augmentation(task), task),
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

    def _epochs(self, task: Task) -> float:
        return task.schedule_steps * self.batch_size / task.num_train

    def _augmentation_strength(self, task: Task) -> float:
        """In [0, 1]. Strong augmentation helps only a run that sees each image many times."""
        return min(self._epochs(task) / _MANY_EPOCHS, 1)

    def _mixed(self, augmentation: Any, task: Task) -> Augmentation | LabelAugmentation | None:
        if not self.mixed_share:
            return augmentation
        if isinstance(augmentation, LabelAugmentation):
            raise UserError("config.mixed_share must be 0: the augmentation changes labels itself.")
        return with_mixing(augmentation, decaying(self.used_values(task)["mixed_share"], task))


def _violation(value: Any, kind: Any, bounds: typing.Mapping[str, Any]) -> str | None:
    """What `value` should have been, if it is not."""
    if typing.get_origin(kind) is Literal:
        choices = typing.get_args(kind)
        return None if value in choices else f"one of {', '.join(map(str, choices))}"
    if kind == tuple[int, ...]:
        whole = isinstance(value, tuple) and all(type(entry) is int for entry in value)
        return None if whole and value else "a tuple of whole numbers"
    if kind not in (bool, int, float, str):
        return f"declared as bool, int, float, str, a Literal or tuple[int, ...], not {kind}"
    if not isinstance(value, int | float if kind is float else kind):
        return f"of type {kind.__name__}"
    if kind is float and not math.isfinite(value):
        return "finite"
    if bounds.get("low") is not None and value < bounds["low"]:
        return f"at least {bounds['low']}"
    if bounds.get("high") is not None and value > bounds["high"]:
        return f"at most {bounds['high']}"
    return None
