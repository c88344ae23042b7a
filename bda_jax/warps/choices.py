"""One sample's transformation t: drawn from q(t | class), and its log probability under that."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logit, ndtr
from jaxtyping import Array, Bool, Float, Integer, PRNGKeyArray

from bda_jax.interfaces import Scalar
from bda_jax.warps.distribution import AMOUNTS, DEFORMATIONS, OPERATIONS, SHIFTS, TONES, Warps

_FIELD_KNOTS, _MASK_KNOTS = 5, 4
_TURN, _OFFERS, _MASK = range(3)
"""A sample's random streams, beside that of its amounts."""


class Shares(NamedTuple):
    """The fractions of a step's samples that may get each kind of change."""

    deformed: Any
    retoned: Any
    recombined: Any
    mixed: Any


class Operations(NamedTuple):
    """The operations that a sample is offered and takes, and the noise that shapes them.

    Attributes:
        magnitude: Of posterising and solarising. Like `colour_fraction`, it is uniform.
        mixing: The uniform draws of `mixing_weights`.
    """

    is_offered: Bool[Array, " G"]
    is_taken: Bool[Array, " G"]
    magnitude: Float[Array, ""]
    colour_fraction: Float[Array, ""]
    mixing: Float[Array, " 4"]
    mask_offset: Float[Array, ""]
    mask_noise: Float[Array, "knots knots"]

    def takes(self, name: str) -> Array:
        return self.is_taken[..., list(OPERATIONS).index(name)]


class Choice(NamedTuple):
    """One image's transformation. `noise` is each amount over its standard deviation."""

    noise: Float[Array, " D"]
    is_used: Bool[Array, " D"]
    is_retoned: Bool[Array, ""]
    is_flipped: Bool[Array, ""]
    field: Float[Array, "2 knots knots"]
    cast: Float[Array, " 3"]
    is_turned: Bool[Array, ""]
    angle: Float[Array, ""]
    operations: Operations | None


def _choose_operations(key: PRNGKeyArray, shares: Shares, probs: dict[str, Scalar]) -> Operations:
    count = len(OPERATIONS)
    uniform = jax.random.uniform(jax.random.fold_in(key, _OFFERS), (2 * count + 6,))
    offers, takes, (magnitude, colour_fraction), mixing = jnp.split(
        uniform, np.cumsum([count, count, 2])
    )
    offered_share = dict.fromkeys(OPERATIONS, probs["recombine"] * shares.recombined)
    offered_share |= {"recombine": shares.recombined, "mix": shares.mixed}
    is_offered, is_wanted = {}, {}
    for name, offer, take in zip(OPERATIONS, offers, takes, strict=True):
        is_offered[name], is_wanted[name] = offer < offered_share[name], take < probs[name]
    is_offered["recombine"] &= ~(is_offered["mix"] & is_wanted["mix"])  # A sample has one partner.
    offered, wanted = (jnp.array(list(each.values())) for each in (is_offered, is_wanted))
    normal = jax.random.normal(jax.random.fold_in(key, _MASK), (1 + _MASK_KNOTS**2,))
    mask = normal[0], normal[1:].reshape(_MASK_KNOTS, _MASK_KNOTS)
    return Operations(offered, offered & wanted, magnitude, colour_fraction, mixing, *mask)


def choose(params: Warps, shares: Shares, key: PRNGKeyArray, label: Integer[Array, ""]) -> Choice:
    """Draw t ~ q(t | label)."""
    operations = None
    if params.shared_operations is not None:
        probs = dict(zip(OPERATIONS, jax.nn.sigmoid(params.operation_logits[label]), strict=True))
        # Recombining, deforming and mixing all make an image harder, and together do harm. So a
        # class that bears the first gets less of the others.
        rest = 1 - probs["recombine"]
        shares = shares._replace(deformed=rest * shares.deformed, mixed=rest * shares.mixed)
        operations = _choose_operations(key, shares, probs)

    sizes = [len(AMOUNTS), 2 * _FIELD_KNOTS**2, 3]
    normal = jax.random.normal(key, (sum(sizes) + 3,))
    noise, field, cast, gates = jnp.split(normal, np.cumsum(sizes))
    flips, deforms, retones = ndtr(gates)
    is_deformed, is_retoned = deforms < shares.deformed, retones < shares.retoned
    is_used = [True] * len(SHIFTS) + [is_deformed] * len(DEFORMATIONS) + [is_retoned] * len(TONES)
    turning, angle = jax.random.uniform(jax.random.fold_in(key, _TURN), (2,))
    return Choice(
        noise=noise,
        is_used=jnp.array(is_used),
        is_retoned=is_retoned,
        is_flipped=flips < params.flip_probs[label],
        field=field.reshape(2, _FIELD_KNOTS, _FIELD_KNOTS),
        cast=cast,
        is_turned=logit(turning) < (-jnp.inf if params.turn is None else params.turn_logit),
        angle=2 * jnp.pi * angle,
        operations=operations,
    )


def log_prob(params: Warps, choice: Choice, label: Integer[Array, ""]) -> Scalar:
    """Return log q(t | label), as a function of `params` with t held fixed."""
    log_scales, flip = params.log_scales[label], params.flip_probs[label]
    drawn = choice.noise * jnp.exp(jax.lax.stop_gradient(log_scales))
    total = jnp.sum(choice.is_used * jax.scipy.stats.norm.logpdf(drawn, scale=jnp.exp(log_scales)))
    total += jnp.log(jnp.where(choice.is_flipped, flip, 1 - flip))
    if params.turn is not None:
        total += jax.nn.log_sigmoid(jnp.where(choice.is_turned, 1, -1) * params.turn_logit)
    if (operations := choice.operations) is not None:
        logits = jnp.where(operations.is_taken, 1, -1) * params.operation_logits[label]
        total += jnp.sum(operations.is_offered * jax.nn.log_sigmoid(logits))
    return total
