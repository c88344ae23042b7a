"""The ways to estimate a generator's gradient, each giving the updated generator and its loss."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from bda_jax._core.parallel import batch_mean, fold_keys, global_rows
from bda_jax.algorithms import learning, weight_averaging
from bda_jax.algorithms.learning import Stream
from bda_jax.algorithms.synthesis import Draw, Samples
from bda_jax.interfaces import Batch, Generator, Keys, Learner, ModelState, Params, Scalar, Step


class Feedback(NamedTuple):
    """What a generator may learn from: the other models' losses on M samples, and real images.

    Attributes:
        loss_of: Their loss as a function of the samples, which runs both again.
        classifier_losses: l_C as the classifier's update found it, on the augmented samples.
        authenticator_losses: The weighted l_A as the authenticator's update found it.
        partners: See `augmentations.Augmented`.
        keys: Those of the step's whole `real` batch.
    """

    loss_of: Callable[[Samples], Float[Array, " M"]]
    classifier_losses: Float[Array, " M"]
    authenticator_losses: Float[Array, " M"]
    partners: Int[Array, " M"] | None
    keys: Keys
    real: Batch
    step: Step


_Update: TypeAlias = Callable[
    [Learner, Draw, Feedback, optax.GradientTransformation, str | None], tuple[Learner, Scalar]
]


class Estimator(NamedTuple):
    """A way to train a generator.

    Attributes:
        start: From the generator's `init` output and its optimiser to its learner.
        uses_samples: Whether `update` needs the samples, their pullback and the authenticator.
        uses_classifier_update: Whether it needs the classifier's update to have seen them.
    """

    update: _Update
    start: Callable[..., Learner] = learning.start
    uses_samples: bool = True
    uses_classifier_update: bool = False


def choose(name: str | None, generator: Generator, averaging: float = 0.0) -> Estimator:
    """Return the estimator called `name`, or else the one that the generator has a function for.

    Args:
        averaging: The decay of the weights' moving average, for "own_loss".
    """
    weight_averaging.require_decay(averaging)
    if generator.is_frozen:
        return Estimator(_frozen, _start_frozen, uses_samples=False)
    available: dict[str, Estimator] = {}
    if generator.loss is not None and averaging:
        update = partial(_averaged_own_loss, averaging)
        available["own_loss"] = Estimator(update, _start_averaged, uses_samples=False)
    elif generator.loss is not None:
        available["own_loss"] = Estimator(own_loss, uses_samples=False)
    if generator.log_prob is not None:
        available["score_function"] = Estimator(score_function, uses_classifier_update=True)
    available["pathwise"] = Estimator(
        lambda learner, draw, feedback, *rest: pathwise(learner, draw, feedback.loss_of, *rest)
    )
    if name is not None and name not in available:
        raise ValueError(
            f"expected an estimator among {list(available)} for this generator, given {name!r}; "
            "'score_function' needs a log_prob, and 'own_loss' a loss"
        )
    name = name or next(iter(available))
    if averaging and name != "own_loss":
        raise ValueError("generator_averaging is for a generator that learns from its own loss")
    return available[name]


def pathwise(
    learner: Learner,
    draw: Draw,
    loss_of: Callable[[Samples], Float[Array, " M"]],
    optimizer: optax.GradientTransformation,
    axis_name: str | None,
) -> tuple[Learner, Scalar]:
    """The gradient of (1/M) sum_m [loss(x_m) + regulariser_m], through the samples' pixels."""

    def loss(samples: Samples) -> Scalar:
        return batch_mean(loss_of(samples) + samples.regulariser, draw.mask, axis_name)

    value, to_samples = jax.value_and_grad(loss)(draw.samples)
    return _update(learner, draw, value, *draw.pullback(to_samples), optimizer, axis_name)


def score_function(
    learner: Learner,
    draw: Draw,
    feedback: Feedback,
    optimizer: optax.GradientTransformation,
    axis_name: str | None,
) -> tuple[Learner, Scalar]:
    """The same gradient as (1/M) sum_m (c_m - b_m) grad log q(z_m), plus the regulariser's.

    The cost c_m is every loss that z_m has a part in: its own two, and that of each sample into
    which it was mixed. A loss's baseline is its mean over the other samples of the same real
    image or, if there are none, over the batch; the latter shrinks the term by (M - 1) / M.
    """
    log_prob = draw.generator.log_prob
    assert log_prob is not None

    def centred(costs: Float[Array, " M"]) -> Float[Array, " M"]:
        if draw.copies == 1:
            return costs - batch_mean(costs, draw.mask, axis_name)
        rows = costs.reshape(draw.copies, -1)
        return ((rows - rows.mean(axis=0)) * draw.copies / (draw.copies - 1)).ravel()

    costs = feedback.classifier_losses + feedback.authenticator_losses
    advantages = centred(costs)
    if feedback.partners is not None:
        shared = jnp.where(draw.mask, centred(feedback.classifier_losses), 0), feedback.partners
        if axis_name is not None:
            shared = jax.lax.all_gather(shared, axis_name, tiled=True)
        is_partner = global_rows(len(costs), axis_name)[:, None] == shared[1]
        advantages += jnp.sum(jnp.where(is_partner, shared[0], 0), axis=1)

    def loss(samples: Samples, params: Params) -> Scalar:
        log_q = log_prob(params, learner.state, draw.noise_keys, draw.labels, draw.sources)
        return batch_mean(advantages * log_q + samples.regulariser, draw.mask, axis_name)

    to_samples, direct = jax.grad(loss, (0, 1))(draw.samples, learner.params)
    gradients = jax.tree.map(jnp.add, direct, *draw.pullback(to_samples))
    value = batch_mean(costs + draw.samples.regulariser, draw.mask, axis_name)
    return _update(learner, draw, value, gradients, optimizer, axis_name)


def own_loss(
    learner: Learner,
    draw: Draw,
    feedback: Feedback,
    optimizer: optax.GradientTransformation,
    axis_name: str | None,
) -> tuple[Learner, Scalar]:
    """The gradient of the generator's own loss on the real images, such as their likelihood."""
    per_image, keys = draw.generator.loss, fold_keys(feedback.keys, Stream.GENERATOR_UPDATE)
    assert per_image is not None

    def loss(params: Params) -> Scalar:
        values = per_image(params, learner.state, keys, feedback.real)
        return batch_mean(values, feedback.real.mask, axis_name)

    return _update(learner, draw, *jax.value_and_grad(loss)(learner.params), optimizer, axis_name)


def _start_averaged(
    initial: tuple[Params, ModelState], optimizer: optax.GradientTransformation
) -> Learner:
    learner = learning.start(initial, optimizer)
    average = weight_averaging.start_average(learner._replace(state=None))
    return average._replace(state=learner.state)  # Only the weights are averaged.


def _averaged_own_loss(
    decay: float, average: Learner, draw: Draw, feedback: Feedback, *rest: Any
) -> tuple[Learner, Scalar]:
    """`own_loss` for the weights that are trained. The samples come from their moving average."""
    trained = average.optimizer_state._replace(state=average.state)
    trained, loss = own_loss(trained, draw, feedback, *rest)
    params = weight_averaging.moved_towards(
        average.params, trained.params, decay, feedback.step + 1
    )
    return Learner(params, trained.state, trained._replace(state=None)), loss


def _start_frozen(initial: tuple[Params, ModelState], optimizer: Any) -> Learner:
    return learning.start(initial, optax.identity())


def _frozen(
    learner: Learner, draw: Draw, feedback: Feedback, optimizer: Any, axis_name: str | None
) -> tuple[Learner, Scalar]:
    """Only the generator's state moves on. It has no loss."""
    return learner._replace(state=draw.state), jnp.zeros(())


def _update(
    learner: Learner,
    draw: Draw,
    loss: Scalar,
    gradients: Params,
    optimizer: optax.GradientTransformation,
    axis_name: str | None,
) -> tuple[Learner, Scalar]:
    return learning.apply_gradients(learner, gradients, draw.state, optimizer, axis_name), loss
