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
from launch.configs import base, crops, generators
from launch.configs.shared import Task, setting

if TYPE_CHECKING:
    from launch.configs.methods import AnyGmcem

_DEFORMED_SHARE = 0.8
_RETONED_SHARE = 0.5
_POOL_SHIFT = 0.07


@dataclasses.dataclass(frozen=True, kw_only=True)
class GmcemSettings(generators.GeneratorSettings):
    """GMCEM's fields, apart from its classifier's."""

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


def _samples_per_image(config: GmcemSettings) -> float:
    """Return M / N. `images_per_sample` thins the samples at the paper's 2x only."""
    if config.synthetic_ratio == 1 and config.images_per_sample > 1:
        return 1 / config.images_per_sample
    return config.synthetic_ratio


def used_values(config: "AnyGmcem", task: Task) -> dict[str, Any]:
    """The settings that are fitted to the data or the run's length, as the run uses them."""
    ratio = _samples_per_image(config)
    used = {
        "mixed_share": base.used_mixed_share(config, task),
        "flip": crops.flips(config, task),
        "synthetic_weight": ratio / (1 + ratio) if config.pooled else config.synthetic_weight,
        "synthetic_ratio": ratio,
        "penalty_weight": max(config.penalty_weight, 1 / max(base.epochs(config, task), 1)),
    }
    if config.generator == "warp":
        used["deformed_share"] = _DEFORMED_SHARE * base.augmentation_strength(config, task)
    return used


def make_generator(config: "AnyGmcem", task: Task) -> Generator:
    """What `generator` names: a network on noise, or learned warps of real images."""
    if config.generator != "warp":
        return generators.make_generator(config, task)
    return warps.warp_generator(
        task.num_classes,
        entropy_weight=config.entropy_weight,
        deformed_share=base.decaying(config.used_values(task)["deformed_share"], task),
        retoned_share=base.decaying(_RETONED_SHARE, task),
        from_prior=config.warps_from_prior,
        turns=config.learn_turns,
    )


def describe_generator(config: "AnyGmcem", params: Any, task: Task) -> dict[str, list[float]]:
    """Return the warps' learned ranges by title, or nothing for another generator."""
    if not isinstance(params, warps.Warps):
        return {}
    return {
        f"{name}_{'degrees' if name == 'rotation' else 'percent'}": values.tolist()
        for name, values in warps.learned_ranges(params, task.image_shape[2]).items()
    }


def make_authenticator(config: "AnyGmcem", task: Task) -> Authenticator | None:
    """What tells real images from samples. None suits a generator with a loss of its own."""
    modules = {
        "paper": nets.PaperAuthenticator(dtype=task.dtype),
        "projection": nets.PaperAuthenticator(task.dtype, num_classes=task.num_classes),
        "small": nets.SmallAuthenticator(task.num_classes, dtype=task.dtype),
        "outline": nets.OutlineAuthenticator(task.num_classes, dtype=task.dtype),
    }
    module = modules[config.authenticator]
    return nets.as_authenticator(module, axis_name=config.statistics_axis(task))


def _authenticator_optimizer(config: "AnyGmcem", task: Task) -> optax.GradientTransformation:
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


def make_algorithm(config: "AnyGmcem", task: Task) -> Algorithm:
    """GMCEM, from the classifier, optimiser, generator and authenticator of the other hooks."""
    used = config.used_values(task)
    shifts = None
    if config.sample_shift:
        shifts = augmentations.standard(flip=False, max_shift=config.sample_shift)
    real_augmentation = config.make_augmentation(task)
    # The classifier learns nothing from its own label for an image that it sees unchanged.
    if task.num_unlabelled and config.generator != "warp":
        flip = crops.flips(config, task)
        real_augmentation = augmentations.trivial(flip=flip, max_shift=_POOL_SHIFT)
    return algorithms.gmcem(
        config.make_classifier(task, task.num_classes),
        config.make_generator(task),
        config.make_authenticator(task),
        num_train=task.num_train,
        num_classes=task.num_classes,
        classifier_optimizer=config.make_optimizer(task),
        generator_optimizer=generators.optimizer(config, task),
        authenticator_optimizer=_authenticator_optimizer(config, task),
        synthetic_ratio=used["synthetic_ratio"],
        synthetic_weight=_ramped(config, used["synthetic_weight"], task),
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
