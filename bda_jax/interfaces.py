"""The tuples of pure functions through which models and training algorithms meet.

Pixels are in [-1, 1] throughout. `keys` holds one key per image, so that a result does not
depend on how a batch is split over devices.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Integer, Key, PRNGKeyArray

Params: TypeAlias = Any
"""A pytree of trainable arrays."""
ModelState: TypeAlias = Any
"""A pytree of arrays that no gradient trains, such as batch statistics."""

Images: TypeAlias = Float[Array, "B H W C"]
Labels: TypeAlias = Integer[Array, " B"]
LabelProbs: TypeAlias = Float[Array, "B K"]
Mask: TypeAlias = Bool[Array, " B"]
Keys: TypeAlias = Key[Array, " B"]
Scalar: TypeAlias = Float[Array, ""]
Step: TypeAlias = Int[Array, ""]
Metrics: TypeAlias = dict[str, Scalar]
Moments: TypeAlias = tuple[Float[Array, "B K"], Float[Array, "B K"]]
"""A mean and a variance."""


class Partners(NamedTuple):
    """Two more training images for each row of a batch, which a generator may take parts from.

    They come from the whole training set, since a batch seldom holds two images of a class.

    Attributes:
        same_class: An image of the row's class, or the row's own image if it has no label.
        other: Any labelled image, whose label is in `other_labels`.
    """

    same_class: Images
    other: Images
    other_labels: Labels


class Batch(NamedTuple):
    """A batch of real images in [-1, 1], with their labels. `ids` are their rows in the data set.

    A label is a class in 0..K-1, or -1 for an unlabelled image. `mask` is false for padding, which
    must still have finite pixels and such a label.

    Attributes:
        partners: For a generator that recombines images.
        synthetic: An outside generator's sample for each row, for `with_outside_samples`.
    """

    images: Images
    labels: Labels
    mask: Mask
    ids: Int[Array, " B"]
    partners: Partners | None = None
    synthetic: "Batch | None" = None

    @staticmethod
    def of(
        images: Float[ArrayLike, "B H W C"],
        labels: Integer[ArrayLike, " B"] | list[int],
        first_id: int = 0,
    ) -> "Batch":
        """A batch without padding, its images numbered from `first_id`."""
        images, labels = jnp.asarray(images), jnp.asarray(labels)
        if images.ndim != 4 or labels.shape != images.shape[:1]:
            raise ValueError(
                "expected images [B, H, W, C] and labels [B], "
                f"given {images.shape} and {labels.shape}"
            )
        if not jnp.issubdtype(images.dtype, jnp.floating):
            raise ValueError(f"expected float pixels in [-1, 1], given {images.dtype}")
        return Batch(
            images, labels, jnp.ones(len(labels), bool), first_id + jnp.arange(len(labels))
        )

    def labelled(self) -> "Batch":
        """The same batch, with its unlabelled images turned into padding."""
        has_label = self.labels != -1
        return self._replace(labels=self.labels * has_label, mask=self.mask & has_label)


Classify: TypeAlias = Callable[
    [Params, ModelState, Keys, Images, Mask, bool], tuple[Float[Array, "S B K"], ModelState]
]


class Classifier(NamedTuple):
    """A model that gives draws of each image's logits, and a penalty on its parameters.

    Attributes:
        init: `(key, images) -> params, state`. The images are training data, from which a
            model may initialise itself.
        apply: `(params, state, keys, images, mask, train) -> logits[S, B, K], state`. S is 1 for
            a network. `mask` marks the images that count in batch statistics.
        penalty: `(params) -> scalar`, a KL term or a negative log prior, for the whole data set.
        summary: `(params) -> {name: scalar}`, figures worth logging.
        has_batch_statistics: Whether an image's logits depend on its batch in training. If so,
            `Algorithm.objective` runs the model as it does outside training.
        apply_exact: Takes the place of `apply` in `Algorithm.objective`, for a model that trains on
            an approximation of its objective.
        latent: `(params, state, keys, images) -> mean[B, K], variance[B, K]`, of a GP's logits.
        features: `(params, state, keys, images) -> [B, D]`, a network's view of each image,
            outside training.
    """

    init: Callable[[PRNGKeyArray, Images], tuple[Params, ModelState]]
    apply: Classify
    penalty: Callable[[Params], Scalar]
    summary: Callable[[Params], Metrics] = lambda params: {}
    has_batch_statistics: bool = True
    apply_exact: Classify | None = None
    latent: Callable[[Params, ModelState, Keys, Images], Moments] | None = None
    features: Callable[[Params, ModelState, Keys, Images], Float[Array, "B D"]] | None = None


Generate: TypeAlias = Callable[
    [Params, ModelState, Keys, Labels, Batch],
    tuple[Images, LabelProbs, Float[Array, "*B"], ModelState],
]


class Generator(NamedTuple):
    """A model that makes synthetic images from labels, and optionally from real images.

    Attributes:
        init: `(key, real_batch) -> params, state`.
        apply: `(params, state, keys, labels, real_batch) -> images, label_probs, regulariser,
            state`. `real_batch` has a row for each sample, and its mask is the samples' mask. A
            generator that transforms real images may ignore `labels`: `label_probs` is what the
            classifier learns. The regulariser, a scalar or one value per sample, is added to the
            generator's loss.
        apply_trained: Takes the place of `apply` outside training, for a generator that differs
            there, as one with batch statistics does.
        log_prob: `(params, state, keys, labels, real_batch) -> [B]`, the log probability of the
            draws that `apply` makes with these keys, as a function of `params` with the draws
            held fixed. GMCEM then trains the generator by the score function, so its images need
            no gradient and its choices may be discrete.
        loss: `(params, state, keys, real_batch) -> [B]`, for a generator that learns from the real
            images alone, such as by their likelihood. It is given the whole batch. GMCEM then needs
            no authenticator, and never differentiates `apply`.
        needs_images: Whether `apply` reads the real images.
        needs_partners: Whether it reads their `partners`.
        is_frozen: Whether GMCEM leaves `params` as they are. They then have no optimiser's state,
            and are never reduced over devices.
    """

    init: Callable[[PRNGKeyArray, Batch], tuple[Params, ModelState]]
    apply: Generate
    apply_trained: Generate | None = None
    log_prob: Callable[[Params, ModelState, Keys, Labels, Batch], Float[Array, " B"]] | None = None
    loss: Callable[[Params, ModelState, Keys, Batch], Float[Array, " B"]] | None = None
    needs_images: bool = True
    needs_partners: bool = False
    is_frozen: bool = False


class Authenticator(NamedTuple):
    """A model that gives the log odds that each image is real. It runs only in training.

    Attributes:
        init: `(key, images, labels) -> params, state`.
        apply: `(params, state, keys, images, labels, mask) -> logits[B], state`.
    """

    init: Callable[[PRNGKeyArray, Images, Labels], tuple[Params, ModelState]]
    apply: Callable[
        [Params, ModelState, Keys, Images, Labels, Mask], tuple[Float[Array, " B"], ModelState]
    ]


class Learner(NamedTuple):
    """One model's parameters, state and optimiser state during training."""

    params: Params
    state: ModelState
    optimizer_state: Any


class TrainState(NamedTuple):
    """All that training changes: the step and each model's `Learner`. It has no device axis."""

    step: Step
    classifier: Learner
    generator: Learner | None = None
    authenticator: Learner | None = None


class Algorithm(NamedTuple):
    """A way to train a classifier by gradient steps. The caller compiles and shards it.

    Attributes:
        init: `(key, batch) -> state`.
        step: `(key, state, batch) -> state, metrics`. The key is folded with `state.step`, so
            one key serves a whole run.
        predict: `(key, state, images) -> log_probs[B, K]`. Every image gets the same key, so
            its prediction does not depend on its batch.
        objective: `(key, state, batch) -> [B]`, each real image's expected cross-entropy plus
            `penalty / N`. Summed over the training set, it is a GP's negative ELBO.
        sample: `(key, state, batch) -> images, label_probs`, a synthetic image for each of the
            batch's labels, with noise from the key and its `ids`; None for an algorithm that
            makes none.
        sample_needs_images: The generator's `needs_images`.
        latent: `(key, state, images) -> mean[B, K], variance[B, K]`, of a GP's logits.
        features: `(key, state, images) -> [B, D]`, in which like images are near each other.
        needs_partners: Whether the batches of `step` and `sample` must have `partners`.
    """

    init: Callable[[PRNGKeyArray, Batch], TrainState]
    step: Callable[[PRNGKeyArray, TrainState, Batch], tuple[TrainState, Metrics]]
    predict: Callable[[PRNGKeyArray, TrainState, Images], Float[Array, "B K"]]
    objective: Callable[[PRNGKeyArray, TrainState, Batch], Float[Array, " B"]]
    sample: Callable[[PRNGKeyArray, TrainState, Batch], tuple[Images, LabelProbs]] | None = None
    sample_needs_images: bool = True
    latent: Callable[[PRNGKeyArray, TrainState, Images], Moments] | None = None
    features: Callable[[PRNGKeyArray, TrainState, Images], Float[Array, "B D"]] | None = None
    needs_partners: bool = False
