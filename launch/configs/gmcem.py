"""GMCEM around any classifier: its settings, and the functions that read them."""

import dataclasses
from typing import TYPE_CHECKING, Any, Literal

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
from bda_jax.augmentations import Augmentation
from launch.configs import base, crops, generators
from launch.configs.shared import Task, setting

if TYPE_CHECKING:
    from launch.configs.methods import GmcemBaseConfig

_DEFORMED_SHARE = 0.8
_RETONED_SHARE = 0.5
_POOL_SHIFT = 0.07


@dataclasses.dataclass(frozen=True, kw_only=True)
class GmcemSettings(generators.GeneratorSettings):
    """GMCEM's fields, apart from its classifier's."""

    generator: Literal["paper", "conditional", "small", "fast", "warp"] = setting(  # type: ignore[assignment]
        "paper",
        "The generator. warp learns transformations of real images, and the others are networks "
        "that start from noise.",
    )
    entropy_weight: float = setting(
        0.4, "The weight of the KL term that pulls the warps towards their broad prior.", 0
    )
    warps_from_prior: bool = setting(
        False, "Start the warps' ranges at their prior's, instead of at half of those."
    )
    learn_turns: bool = setting(False, "Let the warps learn to turn images by any angle.")
    recombine: bool = setting(
        False, "Let the warps also learn to take parts and colours from other images."
    )
    held_out_fraction: float = setting(
        0.0,
        "The fraction of real images that the authenticator never trains on. The warps learn only "
        "from its verdicts on those.",
        0,
        1,
    )
    images_per_sample: int = setting(1, "Draw one sample for this many real images.", 1)
    sample_shift: float = setting(0.0, "Shift samples by up to this fraction of their side.", 0, 1)
    authenticator: Literal["paper", "projection", "small", "outline"] = setting(
        "paper",
        "The authenticator's network. projection is the paper's, but also sees the label. outline "
        "suits warps.",
    )
    authenticity_weight: float = setting(
        1.0, "The weight of the authenticator's verdict in the generator's loss.", 0
    )
    diversity_weight: float = setting(
        0.0, "The weight of a penalty on the generator for making a class's samples alike.", 0
    )
    authenticator_optimizer: Literal["sgd", "adam"] = setting(
        "sgd", "The authenticator's optimiser."
    )
    authenticator_rate: float = setting(0.01, "The authenticator's peak learning rate.", 0)
    synthetic_weight: float = setting(0.5, "The samples' weight in the classifier's loss.", 0, 1)
    pooled: bool = setting(
        False,
        "Give every real image and every sample the same weight, instead of using "
        "synthetic_weight.",
    )
    ramp: float = setting(
        0.0, "The fraction of the steps over which the samples' weight rises from 0.", 0, 1
    )
    ramp_delay: float = setting(
        0.0, "The fraction of the steps that pass before the samples' weight begins to rise.", 0, 1
    )
    penalty_weight: float = setting(
        1.0,
        "Multiplies the classifier's KL or L2 term, so 1/k acts like k copies of each image. It "
        "is never taken below 1 over the number of epochs.",
        0,
        1,
    )
    real_statistics: bool = setting(
        False, "Compute batch normalisation's statistics from the real images alone."
    )
    frozen_generator: bool = setting(False, "Do not train the generator.")
    generator_averaging: float = setting(
        0.0,
        "If the generator has its own loss, draw samples from a moving average of its weights "
        "that has this decay. 0 turns averaging off.",
        0,
        1,
    )
    synthetic: str = setting(
        "", "Labelled images from an outside generator, in any form that config.data takes."
    )
    outside_weight: float = setting(
        0.75,
        "The largest fraction of a batch that the images of config.synthetic can take. They take "
        "less if they are few, or if the run has few epochs.",
        0,
        1,
    )


def _samples_per_image(config: GmcemSettings) -> float:
    """Return M / N. `images_per_sample` thins the samples at the paper's 2x only."""
    if config.synthetic_ratio == 1 and config.images_per_sample > 1:
        return 1 / config.images_per_sample
    return config.synthetic_ratio


def used_values(config: "GmcemBaseConfig", task: Task) -> dict[str, Any]:
    """The settings that are fitted to the data or the run's length, as the run uses them."""
    ratio, strength = _samples_per_image(config), base.augmentation_strength(config, task)
    used = {
        "mixed_share": base.used_mixed_share(config, task),
        "flip": crops.flips(config, task),
        "synthetic_weight": ratio / (1 + ratio) if config.pooled else config.synthetic_weight,
        "synthetic_ratio": ratio,
        "penalty_weight": max(config.penalty_weight, 1 / max(base.epochs(config, task), 1)),
    }
    if config.generator == "warp":
        used["deformed_share"] = _DEFORMED_SHARE * strength
    if config.generator == "warp" and config.recombine:
        used["recombined_share"] = strength**0.5
        used["retoned_share"] = _RETONED_SHARE * strength
    if task.num_synthetic:
        used["outside_weight"] = config.outside_weight * strength**0.5
    return used


def make_generator(config: "GmcemBaseConfig", task: Task) -> Generator:
    """What `generator` names: a network on noise, or learned warps of real images."""
    if config.generator != "warp":
        return generators.make_generator(config, task)
    used = config.used_values(task)
    return warps.warp_generator(
        task.num_classes,
        entropy_weight=config.entropy_weight,
        deformed_share=base.decaying(used["deformed_share"], task),
        recombines=config.recombine,
        recombined_share=base.decaying(used.get("recombined_share", 0), task),
        mixed_share=base.decaying(base.augmentation_strength(config, task) ** 2, task),
        retoned_share=base.decaying(used.get("retoned_share", _RETONED_SHARE), task),
        from_prior=config.warps_from_prior,
        turns=config.learn_turns,
    )


def describe_generator(
    config: "GmcemBaseConfig", params: Any, task: Task
) -> dict[str, list[float]]:
    """Return the warps' learned ranges by title, or nothing for another generator."""
    if not isinstance(params, warps.Warps):
        return {}
    return {
        f"{name}_{'degrees' if name == 'rotation' else 'percent'}": values.tolist()
        for name, values in warps.learned_ranges(params, task.image_shape[2]).items()
    }


def make_authenticator(config: "GmcemBaseConfig", task: Task) -> Authenticator | None:
    """What tells real images from samples. It is idle if the generator is frozen or has a loss."""
    modules = {
        "paper": nets.PaperAuthenticator(dtype=task.dtype),
        "projection": nets.PaperAuthenticator(task.dtype, num_classes=task.num_classes),
        "small": nets.SmallAuthenticator(task.num_classes, dtype=task.dtype),
        "outline": nets.OutlineAuthenticator(task.num_classes, dtype=task.dtype),
    }
    module = modules[config.authenticator]
    return nets.as_authenticator(module, axis_name=config.statistics_axis(task))


def _authenticator_optimizer(config: "GmcemBaseConfig", task: Task) -> optax.GradientTransformation:
    rate = config.rate(config.authenticator_rate, task)
    if config.authenticator_optimizer == "sgd":
        return optax.sgd(rate)
    return optax.adam(rate, b1=0.5)


def _ramped(config: GmcemSettings, weight: float, task: Task) -> optax.ScalarOrSchedule:
    """Return a schedule that rises from 0 to `weight`, by `ramp` and `ramp_delay`."""
    rise, delay = task.opening_steps(config.ramp), task.opening_steps(config.ramp_delay)
    if not (rise or delay):
        return weight
    return optax.linear_schedule(0, weight, max(rise, 1), delay)


def make_algorithm(config: "GmcemBaseConfig", task: Task) -> Algorithm:
    """GMCEM, from the classifier, optimisers, generator and authenticator of the other hooks.

    `synthetic` images take the place of a built-in generator from noise.
    """
    is_built_in = type(config).make_generator is make_generator
    if task.num_synthetic and is_built_in and config.generator != "warp":
        return _without_generator(config, task)
    return _gmcem(config, task)


def with_synthetic(config: "GmcemBaseConfig", algorithm: Algorithm, task: Task) -> Algorithm:
    """Make `algorithm` learn from the run's synthetic images too, if it has any."""
    if not task.num_synthetic:
        return algorithm
    weight = base.decaying(config.used_values(task)["outside_weight"], task)
    return algorithms.with_outside_samples(
        algorithm, synthetic_weight=weight, axis_name=task.axis_name
    )


def _trivial_augment(config: "GmcemBaseConfig", task: Task) -> Augmentation:
    """For a classifier that labels images itself: it learns nothing from one that is unchanged."""
    return augmentations.trivial(flip=crops.flips(config, task), max_shift=_POOL_SHIFT)


def _without_generator(config: "GmcemBaseConfig", task: Task) -> Algorithm:
    return algorithms.plain(
        config.make_classifier(task, task.num_classes),
        config.make_optimizer(task),
        num_train=task.num_train,
        augmentation=base.mixed(config, _trivial_augment(config, task), task),
        label_smoothing=config.label_smoothing,
        axis_name=task.axis_name,
    )


def _gmcem(config: "GmcemBaseConfig", task: Task) -> Algorithm:
    used, generator = config.used_values(task), config.make_generator(task)
    if config.diversity_weight and not generator.needs_images:
        generator = algorithms.with_mode_seeking(generator, config.diversity_weight)
    if config.frozen_generator:
        generator = generator._replace(is_frozen=True)
    shifts = None
    if config.sample_shift:
        shifts = augmentations.standard(flip=False, max_shift=config.sample_shift)
    real_augmentation = config.make_augmentation(task)
    if task.num_unlabelled and config.generator != "warp":
        real_augmentation = _trivial_augment(config, task)
    return algorithms.gmcem(
        config.make_classifier(task, task.num_classes),
        generator,
        config.make_authenticator(task),
        num_train=task.num_train,
        num_classes=task.num_classes,
        classifier_optimizer=config.make_optimizer(task),
        generator_optimizer=config.make_generator_optimizer(task),
        authenticator_optimizer=_authenticator_optimizer(config, task),
        synthetic_ratio=used["synthetic_ratio"],
        synthetic_weight=_ramped(config, used["synthetic_weight"], task),
        synthetic_delay=task.opening_steps(config.ramp_delay),
        generator_averaging=config.generator_averaging,
        penalty_weight=used["penalty_weight"],
        authenticity_weight=config.authenticity_weight,
        held_out_fraction=config.held_out_fraction,
        augmentation=base.mixed(config, shifts, task),
        real_augmentation=real_augmentation,
        label_smoothing=config.label_smoothing,
        real_statistics=config.real_statistics,
        class_frequencies=generators.class_frequencies(config, task),
        axis_name=task.axis_name,
    )


def flip_averaged(config: GmcemSettings, algorithm: Algorithm, task: Task) -> Algorithm:
    """Make `algorithm` predict from both views if the config asks, as far as warps mirror."""
    if config.flip_averaging and config.generator == "warp":
        return algorithms.with_flip_averaging(algorithm, _learned_flip_probs)
    return crops.flip_averaged(config, algorithm, task)


def _learned_flip_probs(state: TrainState) -> Float[Array, " K"] | float:
    """Return each class's probability of a flip. A user's own generator mirrors nothing."""
    if state.generator and isinstance(state.generator.params, warps.Warps):
        return state.generator.params.flip_probs
    return 0.0
