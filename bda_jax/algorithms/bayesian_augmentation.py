"""Builds GMCEM: the paper's step, with what is not in the paper composed around it."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from bda_jax._core.checks import fraction_schedule, require_at_least, require_fraction
from bda_jax._core.parallel import fold_keys
from bda_jax.algorithms import estimators, gmcem_step, learning, synthesis
from bda_jax.algorithms.learning import Stream
from bda_jax.algorithms.synthesis import Draw, JointBatch
from bda_jax.augmentations import Augmentation, LabelAugmentation
from bda_jax.augmentations.base import augment
from bda_jax.interfaces import (
    Algorithm,
    Authenticator,
    Batch,
    Classifier,
    Generator,
    Keys,
    Metrics,
    Step,
    TrainState,
)

_Compose = Callable[[Keys, Batch, Draw, Step], JointBatch]

_NO_AUTHENTICATOR = Authenticator(
    init=lambda key, images, labels: ({}, {}),
    apply=lambda params, state, keys, images, labels, mask: (jnp.zeros(len(images)), state),
)


def gmcem(
    classifier: Classifier,
    generator: Generator,
    authenticator: Authenticator | None = None,
    *,
    num_train: int,
    num_classes: int,
    classifier_optimizer: optax.GradientTransformation | None = None,
    generator_optimizer: optax.GradientTransformation | None = None,
    authenticator_optimizer: optax.GradientTransformation | None = None,
    synthetic_ratio: float = 1,
    synthetic_weight: optax.ScalarOrSchedule = 0.5,
    synthetic_delay: int = 0,
    generator_averaging: float = 0.0,
    penalty_weight: float = 1.0,
    authenticity_weight: float = 1.0,
    held_out_fraction: float = 0.0,
    augmentation: Augmentation | LabelAugmentation | None = None,
    real_augmentation: Augmentation | None = None,
    label_smoothing: float = 0.0,
    real_statistics: bool = False,
    class_frequencies: Float[ArrayLike, " K"] | None = None,
    estimator: Literal["pathwise", "score_function", "own_loss"] | None = None,
    axis_name: str | None = None,
) -> Algorithm:
    """Build the algorithm that trains a classifier by Bayesian data augmentation.

    This is the generalised Monte Carlo EM of Tran et al. (2017), section 4.2, equations 12 to 15.

    A step draws M samples, updates the classifier on

        (1 - w) (1/N) sum_n l_C(t_n | x_n) + w (1/M) sum_m l_C(t_m | x_m) + penalty / num_train

    and the authenticator on J_AG, and then updates the generator through those two, on the same
    samples. The weights sum to 1, so samples do not count as further data against the penalty.

    Args:
        authenticator: Without one, the generator learns from the classifier alone. A generator
            that is frozen, or learns from its own loss, needs none, and any that is given is idle.
        num_train: The size of the real training set.
        classifier_optimizer: By default the paper's Adadelta(1.0, 0.95, 1e-8).
        generator_optimizer: By default the paper's Adam(2e-4, b1=0.5).
        authenticator_optimizer: By default the paper's SGD(0.01).
        synthetic_ratio: M / N. The paper's 2x, 5x and 10x are 1, 4 and 9. Below 1, it is one over a
            whole number, such as 1/4.
        synthetic_weight: w, or a schedule of the step. Equation 12 is 0.5, up to scale; pooling
            all images is M / (N + M). At a constant 1, the classifier is trained on samples only.
        synthetic_delay: The first steps, in which w is 0. The classifier then skips the samples,
            unless "score_function" needs their losses, and a generator that is frozen, or has its
            own loss, draws none.
        generator_averaging: For "own_loss", draw the samples from a moving average of the
            generator's weights, with this decay.
        penalty_weight: Times the penalty. At 1/k, an image's samples count as k observations.
        authenticity_weight: The weight of l_A in the generator's loss.
        held_out_fraction: For a generator that transforms real images, the fraction of them, chosen
            by `ids`, that the authenticator never learns from. The generator's l_A is that of their
            samples. An authenticator that has memorised an image rejects every change to it.
        augmentation: Applied to the samples that the classifier learns from.
        real_augmentation: Applied to the real images that it learns from. The authenticator and
            the generator see them unchanged.
        label_smoothing: The fraction of each of the classifier's targets that is made uniform.
        real_statistics: Take the classifier's batch statistics from real images only.
        class_frequencies: How often each label is drawn; uniform by default.
        estimator: Of the generator's gradient. "pathwise" runs the other two models again and
            differentiates the pixels; "score_function" reuses their losses; "own_loss" ignores
            them. By default, the last of these that the generator has a function for.
        axis_name: The `pmap` or `shard_map` axis over which batches are split.

    Examples:
        >>> import jax
        >>> from bda_jax import Batch, algorithms, nets
        >>> algorithm = algorithms.gmcem(
        ...     nets.as_classifier(nets.SmallCNN(num_classes=2)),
        ...     nets.as_generator(nets.SmallGenerator(2, image_shape=(8, 8, 1)), num_classes=2),
        ...     nets.as_authenticator(nets.SmallAuthenticator(2)),
        ...     num_train=100,
        ...     num_classes=2,
        ... )
        >>> key = jax.random.key(0)
        >>> batch = Batch.of(jax.numpy.zeros((2, 8, 8, 1)), jax.numpy.arange(2))
        >>> state = jax.jit(algorithm.init)(key, batch)
        >>> state, metrics = jax.jit(algorithm.step)(key, state, batch)
        >>> int(state.step)
        1
    """
    require_at_least(1, num_train=num_train)
    if not 0 < synthetic_ratio < 1:
        require_at_least(1, synthetic_ratio=synthetic_ratio)
    elif round(1 / synthetic_ratio, 6) % 1:
        raise ValueError(
            f"synthetic_ratio below 1 must be 1/2, 1/3 and so on, given {synthetic_ratio}"
        )
    if not 0 <= held_out_fraction < 1:
        raise ValueError(f"held_out_fraction must be in [0, 1), given {held_out_fraction}")
    require_fraction(label_smoothing=label_smoothing)
    require_at_least(0, synthetic_delay=synthetic_delay)
    chosen = estimators.choose(estimator, generator, generator_averaging)
    if not chosen.uses_samples:
        authenticator, held_out_fraction = None, 0.0
    weight = fraction_schedule("synthetic_weight", synthetic_weight)

    def delayed_weight(step: Step) -> Any:
        return jnp.where(step < synthetic_delay, 0, weight(step))

    on_samples_only = synthetic_weight == 1 and not (real_statistics or synthetic_delay)
    compose: _Compose = partial(_join, on_samples_only, real_statistics)
    if augmentation is not None:
        compose = _augmenting(compose, augmentation, axis_name)
    if real_augmentation is not None:
        compose = _augmenting_real(compose, real_augmentation)
    if label_smoothing:
        compose = _smoothing(compose, label_smoothing)
    setup = gmcem_step.Setup(
        classifier._replace(penalty=lambda params: penalty_weight * classifier.penalty(params)),
        generator,
        authenticator or _NO_AUTHENTICATOR,
        classifier_optimizer or optax.adadelta(1.0, rho=0.95, eps=1e-8),
        generator_optimizer or optax.adam(2e-4, b1=0.5),
        authenticator_optimizer or optax.sgd(0.01),
        num_train=num_train,
        label_logits=synthesis.label_logits(num_classes, class_frequencies),
        synthetic_ratio=synthetic_ratio,
        synthetic_weight=delayed_weight if synthetic_delay else weight,
        synthetic_delay=synthetic_delay,
        authenticity_weight=authenticity_weight if authenticator else 0.0,
        held_out_fraction=held_out_fraction,
        classifier_batch=compose,
        classifier_for_generator=(
            _with_running_statistics(classifier) if real_statistics else classifier
        ),
        estimator=chosen,
        axis_name=axis_name,
    )
    is_absent = {
        "real_loss": on_samples_only,
        "authenticator_loss": authenticator is None,
        "generator_loss": generator.is_frozen,
    }

    def step(key: PRNGKeyArray, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        state, metrics = gmcem_step.step(setup, key, state, batch.labelled())
        return state, {name: value for name, value in metrics.items() if not is_absent.get(name)}

    return Algorithm(
        partial(_init, setup),
        step,
        partial(learning.predict, classifier),
        partial(learning.objective, classifier, num_train),
        partial(synthesis.sample, generator),
        generator.needs_images,
        needs_partners=generator.needs_partners,
        **learning.views(classifier),
    )


def _init(setup: gmcem_step.Setup, key: PRNGKeyArray, batch: Batch) -> TrainState:
    key_for, batch = partial(jax.random.fold_in, key), batch.labelled()
    classifier = setup.classifier.init(key_for(Stream.CLASSIFIER), batch.images)
    generator = setup.generator.init(key_for(Stream.SAMPLES), batch)
    authenticator = setup.authenticator.init(
        key_for(Stream.AUTHENTICATOR), batch.images, batch.labels
    )
    return TrainState(
        jnp.zeros((), jnp.int32),
        learning.start(classifier, setup.classifier_optimizer),
        setup.estimator.start(generator, setup.generator_optimizer),
        learning.start(authenticator, setup.authenticator_optimizer),
    )


def _join(
    samples_only: bool, real_statistics: bool, keys: Keys, batch: Batch, draw: Draw, step: Step
) -> JointBatch:
    """The paper's batch, without the real images or with only them in its statistics."""
    if samples_only:
        keys, batch = jax.tree.map(lambda rows: rows[:0], (keys, batch))
    joint = synthesis.join(keys, batch, draw)
    return joint._replace(mask=joint.real_and_synthetic[0]) if real_statistics else joint


def _augmenting(
    compose: _Compose, augmentation: Augmentation | LabelAugmentation, axis_name: str | None
) -> _Compose:
    """`compose`, of the augmented samples."""
    stream = Stream.MIXING if isinstance(augmentation, LabelAugmentation) else Stream.AUGMENTATION

    def augmented(keys: Keys, batch: Batch, draw: Draw, step: Step) -> JointBatch:
        images, label_probs, regulariser = draw.samples
        samples = draw.sources._replace(images=images, labels=label_probs.argmax(axis=1))
        images, label_probs, partners = augment(
            augmentation, fold_keys(draw.keys, stream), samples, label_probs, step, axis_name
        )
        draw = draw._replace(samples=synthesis.Samples(images, label_probs, regulariser))
        joint = compose(keys, batch, draw, step)
        return joint if partners is None else joint._replace(partners=partners)

    return augmented


def _augmenting_real(compose: _Compose, augmentation: Augmentation) -> _Compose:
    def augmented(keys: Keys, batch: Batch, draw: Draw, step: Step) -> JointBatch:
        images = augmentation(fold_keys(keys, Stream.AUGMENTATION), batch)
        return compose(keys, batch._replace(images=images), draw, step)

    return augmented


def _smoothing(compose: _Compose, amount: float) -> _Compose:
    return lambda *inputs: compose(*inputs).smoothed(amount)


def _with_running_statistics(classifier: Classifier) -> Classifier:
    """For a batch of samples alone, where real statistics can only be the running ones."""
    if not classifier.has_batch_statistics:
        return classifier
    outside_training: Callable[..., Any] = classifier.apply
    return classifier._replace(apply=lambda *inputs: outside_training(*inputs[:-1], False))
