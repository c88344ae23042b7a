"""The base of configs that are fitted in closed form, and not by gradient steps."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bda_jax.heads import Fit
from bda_jax.heads.fit import Inputs
from bda_jax.heads.sparse import Total
from bda_jax.interfaces import Images, Params
from launch.configs.shared import RunConfig, Task
from launch.runtime.console import UserError


class Backbone(NamedTuple):
    """A frozen network in front of a head.

    Attributes:
        identity: All that its tokens depend on but the image, as JSON's types.
        load: Gives `(weights, images) -> tokens` and the weights. Cached tokens need neither.
            The tokens are an array with a row for each image, or `ImageTokens`.
        summary: What the head takes of an image's tokens, for NumPy's arrays and JAX's.
        pooled: Their part [B, L, T, D] in which near copies are sought; None if there is none.
        has_grid: False if it gives one vector for a whole image, of which no map can be drawn.
    """

    identity: Any
    load: Callable[[], tuple[Callable[[Params, Images], Any], Params]]
    summary: Callable[[Any], Any]
    pooled: Callable[[Any], Any] | None = None
    has_grid: bool = True


class TrainingSet(NamedTuple):
    """What a head is fitted to. An array of rows indexes `inputs` and `pool`.

    Attributes:
        inputs: Pixels in [-1, 1], or the backbone's tokens.
        total: Takes sums over the inputs on every device, and saves them as it goes.
        targets: As in `Examples`, for a head that does not classify.
    """

    inputs: Inputs
    labels: Int[np.ndarray, " N"]
    groups: Int[np.ndarray, " N"]
    pool: Inputs | None
    total: Total
    targets: Float[np.ndarray, " N"] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnePassConfig(RunConfig):
    """A fit in closed form. A subclass's `make_fit` calls a function of `bda_jax.heads`."""

    held_out_name: ClassVar[str] = "leave-one-out"

    def check_pool(self, num_train: int) -> None:
        raise UserError(
            "This config cannot learn from unlabelled images (config.unlabelled, or labels of -1). "
            "pretrained_tick can, and any config with gradient steps, such as small_gmcem_warp."
        )

    def make_backbone(self, task: Task) -> Backbone | None:
        """The frozen network whose tokens the head takes; None gives it the pixels."""
        return None

    def make_fit(self, task: Task, data: TrainingSet) -> Fit:
        """The head, fitted."""
        raise NotImplementedError

    def describe_fit(self, fit: Fit) -> dict[str, float]:
        """Figures for metrics.jsonl."""
        return {}

    def head_options(self, task: Task, data: TrainingSet) -> dict[str, Any]:
        """The keywords that every head takes."""
        aim = {"num_classes": task.num_classes, "equal_recall": self.equal_recall}
        return aim | {"groups": data.groups}
