"""The methods that train a generator. GMCEM combines with either kind of classifier."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import flax.linen as nn
import numpy as np
import optax
from jaxtyping import Array, Float

from bda_jax import (
    Algorithm,
    Authenticator,
    Generator,
    TrainState,
    algorithms,
    augmentations,
    nets,
    warps,
)
from launch.configs.base import Task, decaying, setting
from launch.configs.classifiers import GPConfig, NetworkConfig
from launch.configs.fixed import Cropping


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Generative(Cropping):
    generator: Literal["paper", "conditional", "small", "fast"] = setting(
        "paper",
        "The generator: conditional is the paper's with class-conditional normalisation, and fast "
        "a small one with it.",
    )
    generator_rate: float = setting(2e-4, "The generator's Adam rate, at its peak.", 0)
    synthetic_ratio: int = setting(1, "Samples per real image: 1, 4, 9 give 2x, 5x, 10x.", 1)
    uniform_labels: bool = setting(True, "Draw labels uniformly, not as often as in the data.")

    def make_generator(self, task: Task) -> Generator:
        """The network from noise and a label to an image that `generator` names."""
        networks: dict[str, Callable[..., nn.Module]] = {
            "paper": nets.PaperGenerator,
            "conditional": partial(nets.PaperGenerator, conditional=True),
            "small": nets.SmallGenerator,
            "fast": nets.FastGenerator,
        }
        module = networks[self.generator](task.num_classes, task.image_shape, dtype=task.dtype)
        return nets.as_generator(module, task.num_classes, axis_name=self.statistics_axis(task))

    def _generator_optimizer(self, task: Task) -> optax.GradientTransformation:
        return optax.adam(self.rate(self.generator_rate, task), b1=0.5)

    def _class_frequencies(self, task: Task) -> np.ndarray | None:
        return None if self.uniform_labels else np.array(task.class_counts) / task.num_train


@dataclasses.dataclass(frozen=True, kw_only=True)
class AcganConfig(_Generative, NetworkConfig):
    """AC-GAN, with the classifier's network as its discriminator."""

    def make_algorithm(self, task: Task) -> Algorithm:
        """AC-GAN, from `make_classifier`, `make_optimizer` and `make_generator`."""
        return algorithms.acgan(
            self.make_classifier(task, task.num_classes + 1),
            self.make_generator(task),
            num_train=task.num_train,
            num_classes=task.num_classes,
            discriminator_optimizer=self.make_optimizer(task),
            generator_optimizer=self._generator_optimizer(task),
            synthetic_ratio=self.synthetic_ratio,
            class_frequencies=self._class_frequencies(task),
            augmentation=self._mixed(self.make_augmentation(task), task),
            label_smoothing=self.label_smoothing,
            axis_name=task.axis_name,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Gmcem(_Generative):
    generator: Literal["paper", "conditional", "small", "fast", "warp"] = setting(  # type: ignore[assignment]
        "paper", "The generator: a network on noise, or learned warps of real images."
    )
    entropy_weight: float = setting(0.4, "How strongly the warps' ranges are widened.", 0)
    warps_from_prior: bool = setting(False, "Start the warps at their prior, not at half of it.")
    learn_turns: bool = setting(False, "Let the warps learn to turn images by any angle.")
    held_out_fraction: float = setting(
        0.0, "The real images that only judge the warps: the authenticator never learns them.", 0, 1
    )
    images_per_sample: int = setting(1, "Draw one sample for this many real images.", 1)
    sample_shift: float = setting(0.0, "Shift samples by up to this fraction of their side.", 0, 1)
    authenticator: Literal["paper", "projection", "small", "outline"] = setting(
        "paper", "The authenticator: projection is the paper's with the label; outline suits warps."
    )
    authenticity_weight: float = setting(1.0, "Its weight in the generator's loss.", 0)
    authenticator_optimizer: Literal["sgd", "adam"] = setting("sgd", "Its optimiser.")
    authenticator_rate: float = setting(0.01, "Its rate, at its peak.", 0)
    synthetic_weight: float = setting(0.5, "The samples' weight in the classifier's loss.", 0, 1)
    pooled: bool = setting(False, "Use M / (N + M) in place of synthetic_weight.")
    ramp: float = setting(0.0, "The fraction of steps over which that weight rises from 0.", 0, 1)
    ramp_delay: float = setting(0.0, "The fraction of steps before it begins to rise.", 0, 1)
    penalty_weight: float = setting(
        1.0,
        "Times the KL or L2 term: 1/k counts an image k times, or as often as it is seen.",
        0,
        1,
    )
    real_statistics: bool = setting(False, "Take batch statistics from real images only.")

    @property
    def _samples_per_image(self) -> float:
        """M / N. `images_per_sample` thins the samples at the paper's 2x only."""
        is_thinned = self.synthetic_ratio == 1 and self.images_per_sample > 1
        return 1 / self.images_per_sample if is_thinned else self.synthetic_ratio

    def used_values(self, task: Task) -> dict[str, Any]:
        pooled_weight = self._samples_per_image / (1 + self._samples_per_image)
        used = {
            "synthetic_weight": pooled_weight if self.pooled else self.synthetic_weight,
            "synthetic_ratio": self._samples_per_image,
            "penalty_weight": max(self.penalty_weight, 1 / max(self._epochs(task), 1)),
        }
        if self.generator == "warp":
            used["deformed_share"] = 0.8 * self._augmentation_strength(task)
        return super().used_values(task) | used

    def make_generator(self, task: Task) -> Generator:
        """What `generator` names: a network on noise, or learned warps of real images."""
        if self.generator != "warp":
            return super().make_generator(task)
        return warps.warp_generator(
            task.num_classes,
            entropy_weight=self.entropy_weight,
            deformed_share=decaying(self.used_values(task)["deformed_share"], task),
            retoned_share=decaying(0.5, task),
            from_prior=self.warps_from_prior,
            turns=self.learn_turns,
        )

    def describe_generator(self, params: Any, task: Task) -> dict[str, list[float]]:
        if not isinstance(params, warps.Warps):
            return {}
        return {
            f"{name}_{'degrees' if name == 'rotation' else 'percent'}": values.tolist()
            for name, values in warps.learned_ranges(params, task.image_shape[2]).items()
        }

    def _ramped(self, weight: float, task: Task) -> optax.ScalarOrSchedule:
        rise, delay = task.opening_steps(self.ramp), task.opening_steps(self.ramp_delay)
        return optax.linear_schedule(0, weight, max(rise, 1), delay) if rise or delay else weight

    def make_authenticator(self, task: Task) -> Authenticator | None:
        """What tells real images from samples. None suits a generator with a loss of its own."""
        modules = {
            "paper": nets.PaperAuthenticator(dtype=task.dtype),
            "projection": nets.PaperAuthenticator(task.dtype, num_classes=task.num_classes),
            "small": nets.SmallAuthenticator(task.num_classes, dtype=task.dtype),
            "outline": nets.OutlineAuthenticator(task.num_classes, dtype=task.dtype),
        }
        return nets.as_authenticator(
            modules[self.authenticator], axis_name=self.statistics_axis(task)
        )

    def make_algorithm(self, task: Task) -> Algorithm:
        """GMCEM, from the classifier, optimiser, generator and authenticator of the other hooks."""
        used = self.used_values(task)
        rate = self.rate(self.authenticator_rate, task)
        shifts = augmentations.standard(flip=False, max_shift=self.sample_shift)
        real_augmentation = self.make_augmentation(task)
        # The classifier learns nothing from its own label for an image that it sees unchanged.
        if task.num_unlabelled and self.generator != "warp":
            real_augmentation = augmentations.trivial(flip=self._flips(task), max_shift=0.07)
        uses_sgd = self.authenticator_optimizer == "sgd"
        return algorithms.gmcem(
            self.make_classifier(task, task.num_classes),
            self.make_generator(task),
            self.make_authenticator(task),
            num_train=task.num_train,
            num_classes=task.num_classes,
            classifier_optimizer=self.make_optimizer(task),
            generator_optimizer=self._generator_optimizer(task),
            authenticator_optimizer=optax.sgd(rate) if uses_sgd else optax.adam(rate, b1=0.5),
            synthetic_ratio=used["synthetic_ratio"],
            synthetic_weight=self._ramped(used["synthetic_weight"], task),
            penalty_weight=used["penalty_weight"],
            authenticity_weight=self.authenticity_weight,
            held_out_fraction=self.held_out_fraction,
            augmentation=self._mixed(shifts if self.sample_shift else None, task),
            real_augmentation=real_augmentation,
            label_smoothing=self.label_smoothing,
            real_statistics=self.real_statistics,
            class_frequencies=self._class_frequencies(task),
            axis_name=task.axis_name,
        )

    def _flip_averaged(self, algorithm: Algorithm, task: Task) -> Algorithm:
        if self.generator != "warp":
            return super()._flip_averaged(algorithm, task)
        return algorithms.with_flip_averaging(algorithm, _learned_flip_probs)


def _learned_flip_probs(state: TrainState) -> Float[Array, " K"] | float:
    """A user's `make_generator` may give something other than warps, which mirrors nothing."""
    params = state.generator and state.generator.params
    return params.flip_probs if isinstance(params, warps.Warps) else 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class GmcemConfig(_Gmcem, NetworkConfig):
    """Bayesian data augmentation with a neural classifier. The defaults are the paper's."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class GmcemGPConfig(GPConfig, _Gmcem):
    """Bayesian data augmentation with a convolutional GP as the classifier."""
