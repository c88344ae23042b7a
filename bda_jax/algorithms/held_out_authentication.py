"""The authenticator's verdict on samples of real images that it has never learned from.

An authenticator soon memorises a few real images, and then rejects every change to one of them.
A generator that transforms those images would collapse to the identity.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from bda_jax._core import losses
from bda_jax._core.parallel import batch_mean
from bda_jax.interfaces import Mask


def is_held_out(ids: Int[Array, " B"], fraction: float) -> Mask:
    """Multiples of the golden ratio, modulo 1, spread evenly over any run or stride of rows."""
    return (ids.astype(jnp.uint32) * jnp.uint32(0x9E3779B9) >> 16) < fraction * 2**16


def held_out_loss(
    logits: Float[Array, " B"],
    real_and_synthetic: Bool[Array, "2 B"],
    fraction: float,
    axis_name: str | None,
) -> Callable[[Float[Array, " M"]], Float[Array, " M"]]:
    """l_A as a function of the logits of the batch's last M rows, its samples.

    A logit a is first calibrated, as in linear discriminant analysis, to

        (a - (m_real + m_synthetic) / 2) min(1, max(0, (m_real - m_synthetic) / v)),

    for the held-out rows' means m and pooled variance v. So what the authenticator has only
    memorised costs the generator nothing. The held-out samples then stand for all, with their mean.

    Args:
        real_and_synthetic: The held-out rows of each kind, which are `fraction` of all.
    """
    means = batch_mean(logits, real_and_synthetic, axis_name)
    variance = batch_mean(jnp.square(logits - means[:, None]), real_and_synthetic, axis_name).mean()
    slope = jnp.clip((means[0] - means[1]) / (variance + 1e-6), 0, 1)

    def loss(logits: Float[Array, " M"]) -> Float[Array, " M"]:
        mask = real_and_synthetic[1, -len(logits) :]
        l_a = losses.real_nll(slope * (logits - means.mean()))
        mean = jax.lax.stop_gradient(batch_mean(l_a, mask, axis_name))
        return mean + jnp.where(mask, l_a - mean, 0) / fraction

    return loss
