"""The settings that every run has, however it learns."""

import dataclasses
import math
import typing
from typing import TYPE_CHECKING, Any, Literal, Self

import jax.numpy as jnp
from jax.typing import DTypeLike

from launch.runtime.console import UserError

if TYPE_CHECKING:
    from launch.configs.one_pass import Backbone

SHIPPED_SAMPLE = "fashion_sample"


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
        num_synthetic: Likewise, that of an outside generator's images.
        first_steps: The `steps` that the run began with, if they differ.
    """

    image_shape: tuple[int, int, int]
    class_counts: tuple[int, ...]
    schedule_steps: int
    dtype: DTypeLike
    axis_name: str | None
    num_unlabelled: int = 0
    num_synthetic: int = 0
    first_steps: int | None = None
    class_names: tuple[str, ...] = ()

    def opening_steps(self, fraction: float) -> int:
        """The length of a warm-up or a ramp, which an extension does not stretch."""
        return round(fraction * (self.first_steps or self.schedule_steps))

    @property
    def num_classes(self) -> int:
        return len(self.class_counts)

    @property
    def num_train(self) -> int:
        return sum(self.class_counts)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The base of `Config`, for gradient steps, and of `OnePassConfig`, for a closed-form fit."""

    data: str = setting(
        SHIPPED_SAMPLE,
        "A folder of class folders, of tables or of IDX files; a table of files or pixels with "
        "labels (CSV, a list, JSON or Parquet); an .npz file; or a TFDS name.",
    )
    file_column: str = setting(
        "", "The heading of a table's column of image files. By default it is guessed."
    )
    label_column: str = setting(
        "", "The heading of a table's column of labels. By default it is guessed."
    )
    group_column: str = setting(
        "",
        "The heading of a table's column of patients or objects, each of whose images stay in one "
        "split. By default it is guessed, and none ignores such columns.",
    )
    near_copies: bool = setting(
        True,
        "Search for near copies, and keep them in one split. If false, only exact copies and a "
        "table's groups are kept together.",
    )
    equal_recall: bool = setting(
        False, "Aim for the same recall in every class, and not for the fewest errors."
    )
    unlabelled: str = setting(
        "", "Unlabelled images to learn from, in any form that predict takes."
    )
    batch_size: int = setting(
        100, "The number of real images in a step, on all devices together.", 1
    )
    seed: int = setting(
        0,
        "The seed of the initial parameters, the data's order and all noise. It does not change "
        "the splits.",
        0,
        2**31 - 1,
    )
    train_size: int = setting(0, "Train on a stratified subset of this size; 0 means all.", 0)
    test_size: int = setting(0, "Test on a stratified subset of this size; 0 means all.", 0)
    val_size: int = setting(
        -1,
        "How many training images to set aside for validation. -1 means a tenth, up to 2,000.",
        -1,
    )
    use_all_labels: bool = setting(
        False,
        "Set no images aside for validation or testing, unless val_size or test_size gives a "
        "number.",
    )
    image_size: int = setting(
        0, "Resize images to a square of this side. 0 keeps their size.", 0, 1024
    )
    max_image_size: int = setting(
        0,
        "Without image_size, scale images down so that their longer side is at most this. 0 sets "
        "no limit.",
        0,
    )
    precision: Literal["auto", "float32", "bfloat16"] = setting(
        "auto",
        "The type in which networks compute. auto means bfloat16 for training on an accelerator, "
        "and otherwise float32.",
    )
    log_every: int = setting(100, "The number of steps between lines of metrics.jsonl.", 1)
    checkpoint_every: int = setting(500, "The number of steps between checkpoints.", 1)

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
    def synthetic_source(self) -> str:
        """Where an outside generator's images are; empty if the run has none."""
        return ""

    def pinned(self) -> Self:
        """This config, with the identity of any pretrained weights filled in and checked."""
        return self

    def check_pool(self, num_train: int) -> None:
        """Refuse unlabelled images beside this many labelled ones, if they cannot be used."""

    def check_shrinking(self, original_area: float, stored_area: int) -> None:
        """Give a notice if the model sees the images much smaller than they are."""

    def used_values(self, task: Task) -> dict[str, Any]:
        """The settings that are fitted to the data or the run's length, as the run uses them."""
        return {}

    def schedule_steps(self, num_train: int) -> int:
        """Return the run's length in steps. A fit in one pass takes a step for each batch."""
        return math.ceil(num_train / self.batch_size)

    def overrides_for_length(self, steps: int) -> dict[str, Any]:
        """Return the overrides that make the run take `steps`; none if the data set its length."""
        return {}

    def for_cross_validation(self) -> Self:
        """Return the config that trains on a fold, without anything that has seen every label."""
        return self

    def make_backbone(self, task: Task) -> "Backbone | None":
        """The frozen network whose tokens the model takes; None gives it the pixels."""
        return None

    def compute_dtype(self, platform: str) -> DTypeLike:
        """Return what networks compute in, when `platform` trains them."""
        if self.precision == "auto":
            return jnp.float32 if platform == "cpu" else jnp.bfloat16
        return jnp.bfloat16 if self.precision == "bfloat16" else jnp.float32

    def slowness(self) -> str | None:
        """Say why the run would take hours on a CPU, or return None if it would not."""
        return None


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
