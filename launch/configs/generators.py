"""A generator from noise: its settings, and the functions that read them."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Literal

import flax.linen as nn
import numpy as np
import optax
from jaxtyping import Float

from bda_jax import Generator, nets
from launch.configs.crops import CropSettings
from launch.configs.shared import Task, setting

if TYPE_CHECKING:
    from launch.configs.methods import AcganConfig, GmcemBaseConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class GeneratorSettings(CropSettings):
    """The fields that AC-GAN and GMCEM share."""

    generator: Literal["paper", "conditional", "small", "fast"] = setting(
        "paper",
        "The generator's network. conditional is the paper's with class-conditional "
        "normalisation, and fast is a small network with that normalisation.",
    )
    generator_rate: float = setting(2e-4, "Adam's peak learning rate for the generator.", 0)
    synthetic_ratio: int = setting(
        1,
        "The number of samples for each real image. 1, 4 and 9 are the paper's 2x, 5x and 10x.",
        1,
    )
    uniform_labels: bool = setting(
        True, "Draw the samples' labels uniformly, instead of as often as they occur in the data."
    )


def make_generator(config: "AcganConfig | GmcemBaseConfig", task: Task) -> Generator:
    """The network from noise and a label to an image that `generator` names."""
    networks: dict[str, Callable[..., nn.Module]] = {
        "paper": nets.PaperGenerator,
        "conditional": partial(nets.PaperGenerator, conditional=True),
        "small": nets.SmallGenerator,
        "fast": nets.FastGenerator,
    }
    module = networks[config.generator](task.num_classes, task.image_shape, dtype=task.dtype)
    return nets.as_generator(module, task.num_classes, axis_name=config.statistics_axis(task))


def make_generator_optimizer(
    config: "AcganConfig | GmcemBaseConfig", task: Task
) -> optax.GradientTransformation:
    """The generator's optimiser: Adam, at `generator_rate` under the config's schedule."""
    return optax.adam(config.rate(config.generator_rate, task), b1=0.5)


def class_frequencies(config: GeneratorSettings, task: Task) -> Float[np.ndarray, " K"] | None:
    """Return how often each label is drawn, or None if all are drawn alike."""
    if config.uniform_labels:
        return None
    return np.array(task.class_counts) / task.num_train
