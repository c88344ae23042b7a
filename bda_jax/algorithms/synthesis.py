"""The generator's half of an adversarial step: draw samples, and later learn from them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from bda_jax import losses
from bda_jax.algorithms import learning
from bda_jax.algorithms.learning import Stream
from bda_jax.interfaces import (
    Batch,
    Generator,
    Images,
    Keys,
    LabelProbs,
    Learner,
    Mask,
    Metrics,
    ModelState,
    Params,
    Scalar,
    TrainState,
)
from bda_jax.parallel import batch_mean, fold_keys, index_keys


class Samples(NamedTuple):
    """The generator's differentiable outputs."""

    images: Images
    label_probs: LabelProbs
    regulariser: Float[Array, "*M"]


class Draw(NamedTuple):
    """M samples, with what the generator's update needs from their forward pass."""

    samples: Samples
    keys: Keys
    mask: Mask
    generator_state: ModelState
    pullback: Callable[[Samples], tuple[Params]]


class Pool(NamedTuple):
    """N real images followed by M samples: the one batch that the other networks see."""

    keys: Keys
    images: Images
    label_probs: LabelProbs
    is_real: Mask
    is_synthetic: Mask

    @property
    def mask(self) -> Mask:
        return self.is_real | self.is_synthetic


def label_logits(num_classes: int, frequencies: Float[ArrayLike, " K"] | None) -> Float[Array, "K"]:
    """log p(t^a) up to a constant; uniform unless frequencies are given."""
    if frequencies is None:
        return jnp.zeros(num_classes)
    if jnp.shape(frequencies) != (num_classes,):
        raise ValueError(
            f"expected class_frequencies of shape ({num_classes},), given {jnp.shape(frequencies)}"
        )
    return jnp.log(jnp.asarray(frequencies, float))


def draw(
    generator: Generator,
    learner: Learner,
    keys: Keys,
    batch: Batch,
    ratio: int,
    label_logits: Float[Array, " K"],
) -> Draw:
    """The E-step: z_m ~ p(z | theta, y) for m = 1..M, with M = ratio * N (equations 6 and 7)."""
    keys = fold_keys(keys, Stream.SAMPLES)
    keys = jnp.concatenate([fold_keys(keys, copy) for copy in range(ratio)])
    sources = jax.tree.map(lambda rows: jnp.concatenate([rows] * ratio), batch)
    labels = jax.vmap(jax.random.categorical, (0, None))(
        fold_keys(keys, Stream.LABEL), label_logits
    )

    def generate(params: Params) -> tuple[Samples, ModelState]:
        images, label_probs, regulariser, state = generator.apply(
            params, learner.state, fold_keys(keys, Stream.NOISE), labels, sources
        )
        expected = sources.images.shape, (len(labels), len(label_logits))
        if (images.shape, label_probs.shape) != expected:
            raise ValueError(
                f"expected the generator's images and label_probs to have shapes {expected}, "
                f"given {(images.shape, label_probs.shape)}"
            )
        return Samples(images, label_probs, jnp.asarray(regulariser, images.dtype)), state

    # Keeping the pullback lets one forward pass serve both halves of the step.
    samples, pullback, state = jax.vjp(generate, learner.params, has_aux=True)
    return Draw(samples, keys, sources.mask, state, pullback)


def pool(keys: Keys, batch: Batch, drawn: Draw) -> Pool:
    """Join the real batch and the samples."""
    images, label_probs, _ = drawn.samples
    one_hot = losses.one_hot(batch.labels, label_probs.shape[1], label_probs.dtype)
    return Pool(
        keys=jnp.concatenate([keys, drawn.keys]),
        images=jnp.concatenate([batch.images, images]),
        label_probs=jnp.concatenate([one_hot, label_probs]),
        is_real=jnp.concatenate([batch.mask, jnp.zeros_like(drawn.mask)]),
        is_synthetic=jnp.concatenate([jnp.zeros_like(batch.mask), drawn.mask]),
    )


def authentication_loss(logits: Float[Array, " B"], both: Pool, axis_name: str | None) -> Scalar:
    """J_AG = (1/N) sum_n l_A(x_n) + (1/M) sum_m l_AG(x_m) (equation 13)."""
    real = batch_mean(losses.judged_real(logits), both.is_real, axis_name)
    return real + batch_mean(losses.judged_synthetic(logits), both.is_synthetic, axis_name)


def update_generator(
    judge: Callable[[Keys, Samples], tuple[Float[Array, "S M K"], Float[Array, " M"]]],
    drawn: Draw,
    learner: Learner,
    optimizer: optax.GradientTransformation,
    axis_name: str | None,
) -> tuple[Learner, Metrics]:
    """One step on (1/M) sum_m [l_C(t_m | x_m) + l_A(x_m)] + regulariser.

    This is section 4.2's J_C - J_AG, with the non-saturating l_A in place of -l_AG. `judge`
    gives the samples' class logits and their log odds of being real.
    """

    def loss(samples: Samples) -> Scalar:
        class_logits, real_logits = judge(fold_keys(drawn.keys, Stream.GENERATOR_UPDATE), samples)
        per_sample = (
            losses.cross_entropy(class_logits, samples.label_probs)
            + losses.judged_real(real_logits)
            + samples.regulariser
        )
        return batch_mean(per_sample, drawn.mask, axis_name)

    value, sample_gradients = jax.value_and_grad(loss)(drawn.samples)
    (gradients,) = drawn.pullback(sample_gradients)
    learner = learning.apply_gradients(
        learner, gradients, drawn.generator_state, optimizer, axis_name
    )
    return learner, {"generator_loss": value}


def sample(
    generator: Generator, key: PRNGKeyArray, state: TrainState, batch: Batch
) -> tuple[Images, LabelProbs]:
    """See `Algorithm.sample`."""
    assert state.generator is not None
    keys = index_keys(key, batch.ids)
    images, label_probs, _, _ = (generator.apply_trained or generator.apply)(
        state.generator.params, state.generator.state, keys, batch.labels, batch
    )
    return images, label_probs
