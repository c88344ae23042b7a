"""A buffer of samples, for a generator whose sampler is too costly to run at every step."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bda_jax._core import losses
from bda_jax._core.checks import require_at_least
from bda_jax._core.parallel import Frozen, as_typed, global_rows, index_keys, total
from bda_jax.interfaces import (
    Batch,
    Generator,
    Images,
    Keys,
    LabelProbs,
    Labels,
    ModelState,
    Params,
    Scalar,
)


def with_sample_buffer(
    generator: Generator,
    *,
    num_classes: int,
    per_class: int,
    refill_every: int,
    axis_name: str | None = None,
) -> Generator:
    """Return `generator`, whose samples in training come from a buffer of earlier ones.

    The buffer is filled when the first samples are needed, and then every `refill_every` steps, a
    batch at a time. The generator must make images of the labels that it is given, from noise
    alone. No gradient passes through the buffer, so it must have its own `loss`, or be frozen.

    Args:
        per_class: The buffer's images of each class. Checkpoints hold them.
        axis_name: The algorithm's. Each device then draws its part of the buffer.
    """
    require_at_least(1, per_class=per_class, refill_every=refill_every)
    if generator.needs_images:
        raise ValueError("a sample buffer is for a generator from noise, with needs_images=False")
    if not (generator.loss or generator.is_frozen):
        raise ValueError("a sample buffer is for a generator that has its own loss, or is frozen")
    sampler, size = generator.apply_trained or generator.apply, num_classes * per_class

    def init(key: PRNGKeyArray, real_batch: Batch) -> tuple[Params, ModelState]:
        params, own = generator.init(key, real_batch)
        images = real_batch.images
        return params, {
            "own": own,
            "buffer": Frozen(jnp.zeros((size, *images.shape[1:]), images.dtype)),
            "key": jax.random.key_data(jax.random.fold_in(as_typed(key), 1)),
            "draws": jnp.zeros((), jnp.int32),
        }

    def filled(params: Params, state: ModelState, real_batch: Batch) -> Float[Array, "N H W C"]:
        """Row r is of class r mod K."""
        key = jax.random.fold_in(jax.random.wrap_key_data(state["key"]), state["draws"])
        count = len(real_batch.labels)
        at_once = count * (jax.lax.axis_size(axis_name) if axis_name else 1)
        rows = jnp.arange(0, size, at_once)[:, None] + global_rows(count, axis_name)

        def draw(rows: Int[Array, " B"]) -> Images:
            keys, labels = index_keys(key, rows), rows % num_classes
            return sampler(params, state["own"], keys, labels, real_batch)[0]

        images = jax.lax.map(draw, rows).astype(real_batch.images.dtype)
        own = jnp.zeros_like(images, shape=(size, *images.shape[2:]))
        return total(own.at[rows].set(images, mode="drop"), axis_name)

    def apply(
        params: Params, state: ModelState, keys: Keys, labels: Labels, real_batch: Batch
    ) -> tuple[Images, LabelProbs, Scalar, ModelState]:
        buffer = jax.lax.cond(
            state["draws"] % refill_every == 0,
            lambda: filled(params, state, real_batch),
            lambda: state["buffer"].value,
        )
        picks = jax.vmap(lambda key: jax.random.randint(key, (), 0, per_class))(keys)
        return (
            buffer[picks * num_classes + labels],
            losses.one_hot(labels, num_classes, buffer.dtype),
            jnp.zeros((), buffer.dtype),
            state | {"buffer": Frozen(buffer), "draws": state["draws"] + 1},
        )

    def apply_trained(
        params: Params, state: ModelState, keys: Keys, labels: Labels, real_batch: Batch
    ) -> tuple[Images, LabelProbs, Float[Array, "*B"], ModelState]:
        images, label_probs, regulariser, _ = sampler(
            params, state["own"], keys, labels, real_batch
        )
        return images, label_probs, regulariser, state

    def loss(
        params: Params, state: ModelState, keys: Keys, real_batch: Batch
    ) -> Float[Array, " B"]:
        assert generator.loss is not None
        return generator.loss(params, state["own"], keys, real_batch)

    return Generator(
        init,
        apply,
        apply_trained,
        loss=generator.loss and loss,
        needs_images=False,
        is_frozen=generator.is_frozen,
    )
