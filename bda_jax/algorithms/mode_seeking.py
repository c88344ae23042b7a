"""A penalty that keeps a class's samples apart, after Mao et al. (2019)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bda_jax._core.parallel import fold_keys
from bda_jax.interfaces import (
    Batch,
    Generator,
    Images,
    Keys,
    LabelProbs,
    Labels,
    ModelState,
    Params,
)

_MARGIN = 0.6
_SECOND_DRAW = 100


def _distances(images: Images, others: Images) -> Float[Array, " B"]:
    # The floor keeps the gradient finite between equal images.
    return jnp.sqrt(jnp.square(images - others).mean(axis=(1, 2, 3)) + 1e-6)


def with_mode_seeking(generator: Generator, weight: float) -> Generator:
    """Wrap a generator from noise so that it is penalised if a class's samples are too alike.

    This is added to each sample's regulariser:

        weight * max(0, 1 - |x - x'| / (0.6 |x - r|)).

    x' is a second sample of x's class, and r is the real image in x's row. Only x has a gradient.
    The classifier's loss draws a class's samples towards its easiest image, and a small
    authenticator does not notice. The penalty is 0 once they differ nearly as real images do.
    """

    def apply(
        params: Params, state: ModelState, keys: Keys, labels: Labels, real_batch: Batch
    ) -> tuple[Images, LabelProbs, Float[Array, " B"], ModelState]:
        images, label_probs, regulariser, new_state = generator.apply(
            params, state, keys, labels, real_batch
        )
        fixed, other_keys = jax.lax.stop_gradient(params), fold_keys(keys, _SECOND_DRAW)
        others = generator.apply(fixed, state, other_keys, labels, real_batch)[0]
        wanted = _MARGIN * jax.lax.stop_gradient(_distances(images, real_batch.images))
        shortfall = jax.nn.relu(1 - _distances(images, others) / wanted)
        return images, label_probs, regulariser + weight * shortfall, new_state

    return generator._replace(apply=apply, apply_trained=generator.apply_trained or generator.apply)
