"""One iteration of generalised Monte Carlo EM (Tran et al., 2017, section 4.2)."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from bda_jax._core import losses
from bda_jax._core.parallel import batch_mean, fold_keys, image_keys
from bda_jax.algorithms import learning
from bda_jax.algorithms.estimators import Estimator, Feedback
from bda_jax.algorithms.held_out_authentication import held_out_loss, is_held_out
from bda_jax.algorithms.learning import Evaluation, Stream, Update
from bda_jax.algorithms.synthesis import Draw, JointBatch, Samples, draw_samples, join
from bda_jax.interfaces import (
    Authenticator,
    Batch,
    Classifier,
    Generator,
    Keys,
    Learner,
    Metrics,
    Params,
    Scalar,
    Step,
    TrainState,
)


class Setup(NamedTuple):
    """All that stays the same from step to step. `gmcem` builds it, and explains the numbers.

    Attributes:
        classifier_batch: Real images and samples to the classifier's batch. The paper's is `join`.
        classifier_for_generator: What the generator's update runs. The paper's is `classifier`.
    """

    classifier: Classifier
    generator: Generator
    authenticator: Authenticator
    classifier_optimizer: optax.GradientTransformation
    generator_optimizer: optax.GradientTransformation
    authenticator_optimizer: optax.GradientTransformation
    num_train: int
    label_logits: Float[Array, " K"]
    synthetic_ratio: float
    synthetic_weight: optax.Schedule
    synthetic_delay: int
    authenticity_weight: float
    held_out_fraction: float
    classifier_batch: Callable[[Keys, Batch, Draw, Step], JointBatch]
    classifier_for_generator: Classifier
    estimator: Estimator
    axis_name: str | None


def step(
    setup: Setup, key: PRNGKeyArray, state: TrainState, batch: Batch
) -> tuple[TrainState, Metrics]:
    """The E-step, then a gradient step for each of the three models."""
    assert state.generator is not None and state.authenticator is not None
    keys = image_keys(jax.random.fold_in(key, state.step), len(batch.labels), setup.axis_name)
    # Equations 6 and 7: z_m ~ p(z | theta, y), for m = 1..M.
    is_late = state.step >= setup.synthetic_delay if setup.synthetic_delay else None
    draw = draw_samples(
        setup.generator,
        state.generator,
        keys,
        batch,
        setup.synthetic_ratio,
        setup.label_logits,
        setup.axis_name,
        with_pullback=setup.estimator.uses_samples,
        is_needed=is_late,
    )
    both = setup.classifier_batch(keys, batch, draw, state.step)
    classifier = _classify(setup, state, both, len(draw.keys), is_late)
    authenticator, l_a = _authenticate(setup, state.authenticator, keys, batch, draw)
    feedback = _feedback(setup, draw, classifier, authenticator, l_a)
    generator, j_g = setup.estimator.update(
        state.generator,
        draw,
        Feedback(*feedback, both.partners, keys, batch, state.step),
        setup.generator_optimizer,
        setup.axis_name,
    )
    return (
        TrainState(state.step + 1, classifier.learner, generator, authenticator.learner),
        classifier.metrics | authenticator.metrics | {"generator_loss": j_g},
    )


def update_classifier(setup: Setup, learner: Learner, both: JointBatch, step: Step) -> Update:
    """Equation 12: J_C = (1 - w) (1/N) sum_n l_C(t_n | x_n) + w (1/M) sum_m l_C(t_m | x_m)."""
    model, keys = setup.classifier, fold_keys(both.keys, Stream.CLASSIFIER)
    w = jnp.asarray(setup.synthetic_weight(step), both.images.dtype)

    def loss(params: Params) -> tuple[Scalar, Evaluation]:
        logits, state = model.apply(params, learner.state, keys, both.images, both.mask, True)
        l_c = losses.cross_entropy(logits, both.label_probs)
        real, synthetic = batch_mean(l_c, both.real_and_synthetic, setup.axis_name)
        j_c = (1 - w) * real + w * synthetic + model.penalty(params) / setup.num_train
        metrics = {"classifier_loss": j_c, "real_loss": real, "synthetic_loss": synthetic}
        metrics |= model.summary(params) | {"synthetic_weight": w}
        return j_c, Evaluation(state, metrics, l_c)

    return learning.descend(loss, learner, setup.classifier_optimizer, setup.axis_name)


def _classify(
    setup: Setup, state: TrainState, both: JointBatch, num_samples: int, is_late: Array | None
) -> Update:
    """The classifier's update, which spends nothing on the samples until they have a weight."""
    update = partial(update_classifier, setup, state.classifier, step=state.step)
    if is_late is None or setup.estimator.uses_classifier_update:
        return update(both)

    def of_real_images() -> Update:
        real = update(both.first(len(both.keys) - num_samples))
        return real._replace(per_image=jnp.pad(real.per_image, (0, num_samples)))

    return jax.lax.cond(is_late, lambda: update(both), of_real_images)


def update_authenticator(setup: Setup, learner: Learner, both: JointBatch) -> Update:
    """Equations 13 to 15: J_AG = (1/N) sum_n l_A(x_n) + (1/M) sum_m l_AG(x_m)."""
    model, keys = setup.authenticator, fold_keys(both.keys, Stream.AUTHENTICATOR)

    def loss(params: Params) -> tuple[Scalar, Evaluation]:
        logits, state = model.apply(
            params, learner.state, keys, both.images, both.labels, both.mask
        )
        j_ag = losses.authentication(logits, both.real_and_synthetic, setup.axis_name)
        return j_ag, Evaluation(state, {"authenticator_loss": j_ag}, logits)

    return learning.descend(loss, learner, setup.authenticator_optimizer, setup.axis_name)


def _authenticate(
    setup: Setup, learner: Learner, keys: Keys, batch: Batch, draw: Draw
) -> tuple[Update, Callable[[Array], Array]]:
    """The authenticator's update, and the generator's l_A as a function of its logits."""
    if setup.synthetic_ratio < 1:  # As many real images as samples are enough.
        keys, batch = fold_keys(draw.keys, Stream.AUTHENTICATOR), draw.sources
    both, fraction = join(keys, batch, draw), setup.held_out_fraction
    if not fraction:
        return update_authenticator(setup, learner, both), losses.real_nll
    held_out = is_held_out(jnp.concatenate([batch.ids, draw.sources.ids]), fraction)
    update = update_authenticator(setup, learner, both.without(held_out))
    masks = both.real_and_synthetic & held_out
    return update, held_out_loss(update.per_image, masks, fraction, setup.axis_name)


def _feedback(
    setup: Setup,
    draw: Draw,
    classifier: Update,
    authenticator: Update,
    l_a: Callable[[Array], Array],
) -> tuple[Callable[[Samples], Float[Array, " M"]], Float[Array, " M"], Float[Array, " M"]]:
    """Section 4.2: J_C - J_AG on the samples, with the non-saturating l_A in place of -l_AG."""
    keys, weight = fold_keys(draw.keys, Stream.GENERATOR_UPDATE), setup.authenticity_weight

    def loss_of(samples: Samples) -> Float[Array, " M"]:
        # The states that come back are dropped: the generator's update changes no other model.
        params, state, _ = classifier.learner
        own = fold_keys(keys, Stream.CLASSIFIER)
        model = setup.classifier_for_generator
        logits, _ = model.apply(params, state, own, samples.images, draw.mask, True)
        l_c = losses.cross_entropy(logits, samples.label_probs)
        params, state, _ = authenticator.learner
        own, labels = fold_keys(keys, Stream.AUTHENTICATOR), samples.label_probs.argmax(axis=1)
        logits, _ = setup.authenticator.apply(params, state, own, samples.images, labels, draw.mask)
        return l_c + weight * l_a(logits)

    l_c, logits = (update.per_image[-len(keys) :] for update in (classifier, authenticator))
    return loss_of, l_c, weight * l_a(logits)
