"""GMCEM with batch statistics in the classifier and the generator, in a few thousand numbers."""

import dataclasses
import math

import flax.linen as nn

from bda_jax import nets
from launch import configs


class Painter(nn.Module):
    image_shape: tuple[int, int, int]

    @nn.compact
    def __call__(self, noise, labels, train=False):
        features = nn.BatchNorm(not train, momentum=0.9)(noise + nn.Embed(3, 4)(labels))
        pixels = nn.tanh(nn.Dense(math.prod(self.image_shape))(features))
        return pixels.reshape(-1, *self.image_shape)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NarrowConfig(configs.GmcemConfig):
    def make_network(self, task, num_outputs):
        return nets.SmallCNN(num_outputs, width=1)

    def make_generator(self, task):
        module = Painter(task.image_shape)
        return nets.as_generator(module, task.num_classes, noise_size=4, axis_name=task.axis_name)

    def make_authenticator(self, task):
        module = nets.SmallAuthenticator(task.num_classes, width=1)
        return nets.as_authenticator(module, axis_name=task.axis_name)


def get_config():
    return NarrowConfig(optimizer="adam", learning_rate=0.01, calibrate=True)
