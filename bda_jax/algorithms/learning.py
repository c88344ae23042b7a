"""What every algorithm does with a model: start it, take a gradient step, predict."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from bda_jax._core import losses
from bda_jax._core.parallel import as_typed, device_mean, index_keys
from bda_jax.interfaces import (
    Batch,
    Classifier,
    Images,
    Keys,
    Learner,
    Metrics,
    ModelState,
    Params,
    Scalar,
    TrainState,
)


class Evaluation(NamedTuple):
    """A loss's auxiliary outputs. `per_image` has losses, or an authenticator's logits."""

    state: ModelState
    metrics: Metrics
    per_image: Float[Array, " B"]


class Update(NamedTuple):
    """A model after a gradient step, and its `Evaluation`'s figures from before it."""

    learner: Learner
    metrics: Metrics
    per_image: Float[Array, " B"]


class Stream(enum.IntEnum):
    """The independent random streams of one image in one step, the same in every algorithm."""

    CLASSIFIER = 0
    AUTHENTICATOR = 1
    AUGMENTATION = 2
    SAMPLES = 3
    LABEL = 4
    NOISE = 5
    GENERATOR_UPDATE = 6
    MIXING = 7
    MISSING_LABEL = 8
    OUTSIDE_SAMPLE = 9


def start(initial: tuple[Params, ModelState], optimizer: optax.GradientTransformation) -> Learner:
    """A learner from a model's `init` output."""
    # A weakly typed leaf would change type in the first update, and the step would compile twice.
    params, state = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), initial)
    return Learner(params, state, jax.jit(optimizer.init)(params))


def apply_gradients(
    learner: Learner,
    gradients: Params,
    state: ModelState,
    optimizer: optax.GradientTransformation,
    axis_name: str | None,
) -> Learner:
    """One optimiser update, with gradients and model state averaged over devices.

    The loss must be averaged over devices too, as `batch_mean` does: `pmap` and `shard_map`
    differentiate collectives differently, and only the two means together are right under both.
    """
    gradients, state = device_mean((gradients, state), axis_name)
    updates, optimizer_state = optimizer.update(gradients, learner.optimizer_state, learner.params)
    return Learner(optax.apply_updates(learner.params, updates), state, optimizer_state)


def descend(
    loss: Callable[[Params], tuple[Scalar, Evaluation]],
    learner: Learner,
    optimizer: optax.GradientTransformation,
    axis_name: str | None,
) -> Update:
    """One gradient step on `loss`."""
    gradients, (state, metrics, per_image) = jax.grad(loss, has_aux=True)(learner.params)
    learner = apply_gradients(learner, gradients, state, optimizer, axis_name)
    return Update(learner, metrics, per_image)


def keeping(state: TrainState, value: Any) -> TrainState:
    """Return `state` with a wrapper's own `value` beside the classifier's optimiser state."""
    paired = state.classifier.optimizer_state, value
    return state._replace(classifier=state.classifier._replace(optimizer_state=paired))


def kept(state: TrainState) -> tuple[TrainState, Any]:
    """Undo `keeping`: return the wrapped algorithm's state, and the wrapper's value."""
    optimizer_state, value = state.classifier.optimizer_state
    classifier = state.classifier._replace(optimizer_state=optimizer_state)
    return state._replace(classifier=classifier), value


def evaluation_logits(
    classifier: Classifier, learner: Learner, keys: Keys, images: Images
) -> Float[Array, "S B K"]:
    """The classifier's logits outside training."""
    mask = jnp.ones(len(images), bool)
    return classifier.apply(learner.params, learner.state, keys, images, mask, False)[0]


def predict(
    classifier: Classifier, key: PRNGKeyArray, state: TrainState, images: Images
) -> Float[Array, "B K"]:
    """See `Algorithm.predict`."""
    keys = jnp.broadcast_to(as_typed(key), len(images))
    return losses.predictive_log_probs(
        evaluation_logits(classifier, state.classifier, keys, images)
    )


def views(classifier: Classifier) -> dict[str, Any]:
    """`Algorithm.latent` and `Algorithm.features`, where the classifier has them."""

    def of_state(view: Callable[..., Any] | None) -> Callable[..., Any] | None:
        def apply(key: PRNGKeyArray, state: TrainState, images: Images) -> Any:
            assert view is not None
            keys = jnp.broadcast_to(as_typed(key), len(images))
            return view(state.classifier.params, state.classifier.state, keys, images)

        return view and apply

    return {"latent": of_state(classifier.latent), "features": of_state(classifier.features)}


def objective(
    classifier: Classifier, num_train: int, key: PRNGKeyArray, state: TrainState, batch: Batch
) -> Float[Array, " B"]:
    """See `Algorithm.objective`."""
    (params, model_state, _), batch = state.classifier, batch.labelled()
    apply, keys = classifier.apply_exact or classifier.apply, index_keys(key, batch.ids)
    # Training draws far fewer samples than prediction, and they are enough for a sum over images.
    train = not classifier.has_batch_statistics
    logits, _ = apply(params, model_state, keys, batch.images, batch.mask, train)
    penalty = classifier.penalty(params) / num_train
    return jnp.where(batch.mask, losses.cross_entropy(logits, batch.labels) + penalty, 0)
