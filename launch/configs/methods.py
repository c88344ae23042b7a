"""The methods that train a generator.

Each config is a classifier's config with a method's settings. A class's body names the functions
that serve as its hooks. The classifier's config is GMCEM's first base, so that its defaults hold.
"""

import dataclasses
from typing import Any

from bda_jax import Algorithm, algorithms
from launch.configs import crops, generators, gmcem
from launch.configs.base import Config, mixed
from launch.configs.classifiers import GPConfig, NetworkConfig
from launch.configs.shared import Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class AcganConfig(generators.GeneratorSettings, NetworkConfig):
    """AC-GAN, with the classifier's network as its discriminator."""

    make_augmentation = crops.make_augmentation
    make_generator = generators.make_generator
    make_generator_optimizer = generators.make_generator_optimizer

    def used_values(self, task: Task) -> dict[str, Any]:
        return super().used_values(task) | {"flip": crops.flips(self, task)}

    def make_algorithm(self, task: Task) -> Algorithm:
        """AC-GAN, from `make_classifier`, `make_optimizer` and `make_generator`."""
        return algorithms.acgan(
            self.make_classifier(task, task.num_classes + 1),
            self.make_generator(task),
            num_train=task.num_train,
            num_classes=task.num_classes,
            discriminator_optimizer=self.make_optimizer(task),
            generator_optimizer=self.make_generator_optimizer(task),
            synthetic_ratio=self.synthetic_ratio,
            class_frequencies=generators.class_frequencies(self, task),
            augmentation=mixed(self, self.make_augmentation(task), task),
            label_smoothing=self.label_smoothing,
            axis_name=task.axis_name,
        )

    def wrap_algorithm(self, algorithm: Algorithm, task: Task) -> Algorithm:
        return crops.flip_averaged(self, super().wrap_algorithm(algorithm, task), task)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GmcemBaseConfig(gmcem.GmcemSettings, Config):
    """Bayesian data augmentation, for a subclass that brings the classifier and its optimiser."""

    used_values = gmcem.used_values
    make_augmentation = crops.make_augmentation
    make_generator = gmcem.make_generator
    make_generator_optimizer = generators.make_generator_optimizer
    make_authenticator = gmcem.make_authenticator
    make_algorithm = gmcem.make_algorithm
    describe_generator = gmcem.describe_generator

    @property
    def synthetic_source(self) -> str:
        return self.synthetic

    def wrap_algorithm(self, algorithm: Algorithm, task: Task) -> Algorithm:
        algorithm = super().wrap_algorithm(gmcem.with_synthetic(self, algorithm, task), task)
        return gmcem.flip_averaged(self, algorithm, task)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GmcemConfig(NetworkConfig, GmcemBaseConfig):
    """Bayesian data augmentation with a neural classifier. The defaults are the paper's."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class GmcemGPConfig(GPConfig, GmcemBaseConfig):
    """Bayesian data augmentation with a convolutional GP as the classifier."""
