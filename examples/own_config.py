"""Your own networks in the launcher: python -m launch.train --config=examples/own_config.py"""

import dataclasses
import math

import flax.linen as nn

from bda_jax import nets
from launch import configs


class Perceptron(nn.Module):
    hidden: int
    outputs: int

    @nn.compact
    def __call__(self, images):
        features = nn.relu(nn.Dense(self.hidden)(images.reshape(len(images), -1)))
        return nn.Dense(self.outputs)(features)


class DenseGenerator(nn.Module):
    num_classes: int
    image_shape: tuple[int, int, int]

    @nn.compact
    def __call__(self, noise, labels):
        features = nn.relu(nn.Dense(128)(noise) + nn.Embed(self.num_classes, 128)(labels))
        pixels = nn.tanh(nn.Dense(math.prod(self.image_shape))(features))
        return pixels.reshape(-1, *self.image_shape)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DenseConfig(configs.GmcemConfig):
    hidden: int = configs.setting(256, "The classifier's hidden units.", low=1)

    def make_network(self, task, num_outputs):
        return Perceptron(self.hidden, num_outputs)

    def make_generator(self, task):
        module = DenseGenerator(task.num_classes, task.image_shape)
        return nets.as_generator(module, task.num_classes, axis_name=task.axis_name)


def get_config():
    return DenseConfig(**dataclasses.asdict(configs.named("small_gmcem")))
