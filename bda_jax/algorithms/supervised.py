"""Training on real images alone, with or without a fixed augmentation."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PRNGKeyArray

from bda_jax._core import losses
from bda_jax._core.checks import require_at_least, require_fraction
from bda_jax._core.parallel import batch_mean, fold_keys, image_keys
from bda_jax.algorithms import learning
from bda_jax.algorithms.learning import Evaluation, Stream
from bda_jax.augmentations import Augmentation, LabelAugmentation
from bda_jax.interfaces import (
    Algorithm,
    Batch,
    Classifier,
    Metrics,
    Params,
    Scalar,
    TrainState,
)


def plain(
    classifier: Classifier,
    optimizer: optax.GradientTransformation,
    *,
    num_train: int,
    augmentation: Augmentation | LabelAugmentation | None = None,
    label_smoothing: float = 0.0,
    axis_name: str | None = None,
) -> Algorithm:
    """Build the algorithm that trains a classifier on real images alone.

    It minimises `mean cross-entropy + penalty / N`, which is equation 2 of Tran et al. (2017).

    That is a network's MAP loss, and a GP's negative ELBO per image.

    Args:
        num_train: N, the size of the training set.
        augmentation: Applied to each batch, such as `augmentations.pmda(...)`.
        label_smoothing: The fraction of each target that is made uniform.
        axis_name: The `pmap` or `shard_map` axis over which batches are split.

    Examples:
        >>> import jax
        >>> import optax
        >>> from bda_jax import Batch, algorithms, nets
        >>> classifier = nets.as_classifier(nets.SmallCNN(num_classes=2))
        >>> algorithm = algorithms.plain(classifier, optax.adam(0.001), num_train=100)
        >>> key = jax.random.key(0)
        >>> batch = Batch.of(jax.numpy.zeros((2, 8, 8, 1)), jax.numpy.arange(2))
        >>> state = jax.jit(algorithm.init)(key, batch)
        >>> state, metrics = jax.jit(algorithm.step)(key, state, batch)
        >>> algorithm.predict(key, state, batch.images).shape  # Log probabilities.
        (2, 2)
    """
    require_at_least(1, num_train=num_train)
    require_fraction(label_smoothing=label_smoothing)

    def init(key: PRNGKeyArray, batch: Batch) -> TrainState:
        initial = classifier.init(jax.random.fold_in(key, Stream.CLASSIFIER), batch.images)
        return TrainState(jnp.zeros((), jnp.int32), learning.start(initial, optimizer))

    def step(key: PRNGKeyArray, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        keys = image_keys(jax.random.fold_in(key, state.step), len(batch.labels), axis_name)
        batch = batch.labelled()
        images, targets = batch.images, batch.labels
        own = fold_keys(keys, Stream.AUGMENTATION)
        if isinstance(augmentation, LabelAugmentation):
            logits = jax.eval_shape(partial(learning.predict, classifier), key, state, images)
            one_hot = losses.one_hot(targets, logits.shape[1], images.dtype)
            images, targets, _ = augmentation.apply(own, batch, one_hot, state.step, axis_name)
        elif augmentation is not None:
            images = augmentation(own, batch)

        def loss(params: Params) -> tuple[Scalar, Evaluation]:
            own = fold_keys(keys, Stream.CLASSIFIER)
            logits, model_state = classifier.apply(
                params, state.classifier.state, own, images, batch.mask, True
            )
            per_image = losses.cross_entropy(logits, targets, label_smoothing)
            real = batch_mean(per_image, batch.mask, axis_name)
            total = real + classifier.penalty(params) / num_train
            metrics = {"classifier_loss": total, "real_loss": real, **classifier.summary(params)}
            return total, Evaluation(model_state, metrics, per_image)

        update = learning.descend(loss, state.classifier, optimizer, axis_name)
        return TrainState(state.step + 1, update.learner), update.metrics

    return Algorithm(
        init,
        step,
        partial(learning.predict, classifier),
        partial(learning.objective, classifier, num_train),
        **learning.views(classifier),
    )
