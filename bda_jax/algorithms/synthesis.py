"""The E-step, and the one batch of real and synthetic images that the other models see."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, PRNGKeyArray

from bda_jax._core import losses
from bda_jax._core.parallel import device_mean, fold_keys, global_rows, index_keys
from bda_jax.algorithms.learning import Stream
from bda_jax.interfaces import (
    Batch,
    Generator,
    Images,
    Keys,
    LabelProbs,
    Labels,
    Learner,
    Mask,
    ModelState,
    Params,
    TrainState,
)


class Samples(NamedTuple):
    """The generator's differentiable outputs."""

    images: Images
    label_probs: LabelProbs
    regulariser: Float[Array, "*M"]


class Draw(NamedTuple):
    """M samples, `copies` for each source, with what the generator's update needs of their pass."""

    samples: Samples
    state: ModelState
    pullback: Callable[[Samples], tuple[Params]]
    generator: Generator
    keys: Keys
    labels: Labels
    sources: Batch
    copies: int

    @property
    def mask(self) -> Mask:
        return self.sources.mask

    @property
    def noise_keys(self) -> Keys:
        return fold_keys(self.keys, Stream.NOISE)


class JointBatch(NamedTuple):
    """Real images followed by samples.

    Attributes:
        mask: The images that count in batch statistics.
        real_and_synthetic: A mask for each of the two kinds, without the padding.
        partners: Of the samples; see `augmentations.Augmented`.
    """

    keys: Keys
    images: Images
    label_probs: LabelProbs
    mask: Mask
    real_and_synthetic: Bool[Array, "2 B"]
    partners: Int[Array, " M"] | None = None

    @property
    def labels(self) -> Labels:
        return self.label_probs.argmax(axis=1)

    def without(self, is_left_out: Mask) -> "JointBatch":
        """The same batch, with those rows turned into padding."""
        return self._replace(
            mask=self.mask & ~is_left_out, real_and_synthetic=self.real_and_synthetic & ~is_left_out
        )

    def first(self, count: int) -> "JointBatch":
        """The first `count` rows, such as the real images."""
        keys, images, label_probs, mask = (rows[:count] for rows in self[:4])
        return JointBatch(keys, images, label_probs, mask, self.real_and_synthetic[:, :count])

    def smoothed(self, amount: float) -> "JointBatch":
        return self._replace(label_probs=losses.smoothed(self.label_probs, amount))


def label_logits(num_classes: int, frequencies: ArrayLike | list | None) -> Float[Array, " K"]:
    """log p(t^a) up to a constant; uniform unless frequencies are given."""
    if frequencies is None:
        return jnp.zeros(num_classes)
    frequencies = jnp.asarray(frequencies, float)
    if frequencies.shape != (num_classes,):
        raise ValueError(
            f"expected class_frequencies of shape ({num_classes},), given {frequencies.shape}"
        )
    return jnp.log(frequencies)


def _every(
    period: int, keys: Keys, batch: Batch, axis_name: str | None
) -> tuple[Key[Array, " M"], Batch]:
    """This device's part of rows 0, `period`, 2 `period` and so on of all devices' batch."""
    count = len(keys)
    rows = -global_rows(count, axis_name)[0] % period + jnp.arange(0, count, period)
    keys, batch = jax.tree.map(lambda leaf: leaf[jnp.minimum(rows, count - 1)], (keys, batch))
    return keys, batch._replace(mask=batch.mask & (rows < count))


def draw_samples(
    generator: Generator,
    learner: Learner,
    keys: Keys,
    batch: Batch,
    ratio: float,
    label_logits: Float[Array, " K"],
    axis_name: str | None = None,
    *,
    with_pullback: bool = True,
    is_needed: Bool[Array, ""] | None = None,
) -> Draw:
    """Equations 6 and 7: z_m = (t_m, x_m) ~ p(z | theta, y), a label and then an image of it.

    Args:
        ratio: M / N: a whole number, or one over a whole number.
        with_pullback: If false, the generator is not differentiated, and has no regulariser.
        is_needed: Without a pullback, where this is false the generator does not run, and its
            samples are blank.
    """
    if ratio < 1:
        keys, batch = _every(round(1 / ratio), keys, batch, axis_name)
    copies = math.ceil(ratio)
    keys = fold_keys(keys, Stream.SAMPLES)
    keys = jnp.concatenate([fold_keys(keys, copy) for copy in range(copies)])
    sources = jax.tree.map(lambda rows: jnp.concatenate([rows] * copies), batch)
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

    if with_pullback:
        # Keeping the pullback lets one forward pass serve both halves of the step.
        samples, pullback, state = jax.vjp(generate, learner.params, has_aux=True)
        return Draw(samples, state, pullback, generator, keys, labels, sources, copies)

    blank = jnp.zeros_like(sources.images)
    label_probs = losses.one_hot(labels, len(label_logits), blank.dtype)

    def drawn() -> tuple[Images, LabelProbs, ModelState]:
        (images, label_probs, _), state = generate(learner.params)
        state = device_mean(state, axis_name)
        return images.astype(blank.dtype), label_probs.astype(blank.dtype), state

    if is_needed is None:
        images, label_probs, state = drawn()
    else:
        images, label_probs, state = jax.lax.cond(
            is_needed, drawn, lambda: (blank, label_probs, learner.state)
        )
    samples = Samples(images, label_probs, jnp.zeros((), blank.dtype))
    return Draw(samples, state, _no_pullback, generator, keys, labels, sources, copies)


def _no_pullback(to_samples: Samples) -> tuple[Params]:
    raise TypeError("the samples were drawn without their pullback")


def join(keys: Keys, batch: Batch, draw: Draw) -> JointBatch:
    """The real batch, then the samples."""
    images, label_probs, _ = draw.samples
    one_hot = losses.one_hot(batch.labels, label_probs.shape[1], label_probs.dtype)
    mask = jnp.concatenate([batch.mask, draw.mask])
    is_real = jnp.arange(len(mask)) < len(keys)
    return JointBatch(
        keys=jnp.concatenate([keys, draw.keys]),
        images=jnp.concatenate([batch.images, images]),
        label_probs=jnp.concatenate([one_hot, label_probs]),
        mask=mask,
        real_and_synthetic=jnp.stack([mask & is_real, mask & ~is_real]),
    )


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
