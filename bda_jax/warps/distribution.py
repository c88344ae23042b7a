"""q(t | class), the distribution of a sample's transformation t, and its prior."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logit
from jaxtyping import Array, ArrayLike, Bool, Float, Integer

from bda_jax.interfaces import Scalar

# The prior's standard deviations. Lengths are fractions of the image's side, the rotation is in
# radians, and factors are logarithms.
SHIFTS = {"shift_down": 0.1, "shift_across": 0.1}
DEFORMATIONS = {"rotation": 0.25, "zoom": 0.15, "stretch": 0.15, "shear": 0.24, "elastic": 0.045}
TONES = {
    "sharpness": 0.8,
    "brightness": 0.4,
    "contrast": 0.45,
    "midtones": 0.5,
    "saturation": 0.6,
    "cast": 0.08,
}
AMOUNTS = SHIFTS | DEFORMATIONS | TONES
_NEEDS_COLOUR = "saturation", "cast"


class Operation(NamedTuple):
    """Something that a sample either gets or does not.

    Its learned log odds settle at the prior's, less its cost over `entropy_weight * kl_weight`.
    """

    initial: float
    prior: float
    kl_weight: float


# Only the classifier objects to a change of levels or colours, and it objects to any hard image. So
# those stay near their priors. Recombining has a light KL term, and lasts only if it costs little.
OPERATIONS = {
    "posterise": Operation(0.1, 0.12, 0.5),
    "solarise": Operation(0.08, 0.12, 2.0),
    "autocontrast": Operation(0.1, 0.12, 0.5),
    "equalise": Operation(0.1, 0.12, 2.0),
    "recombine": Operation(0.6, 0.92, 0.1),
    "recolour": Operation(0.5, 0.55, 0.5),
    "mix": Operation(0.75, 0.85, 4.0),
}
_SHIFT_WITH_OPERATIONS = 0.6
"""Times the prior's shifts. Two images that are recombined should overlap."""

_INITIAL_SCALE = 0.5
_PRIOR_FLIP = 2.0  # A probability of 0.4998.
# Adam moves every parameter at one rate, so these set how fast each kind learns.
_CLASS_RATE, _FLIP_RATE = 0.5, 4.0
_OPERATION_PULL = 0.125
# A wrong mirror image does more harm than a range that is too wide, so its KL term weighs less.
_FLIP_KL_WEIGHT = 0.5
# A turn's KL term weighs so little that turns last only if they cost next to nothing. Widening the
# rotation's Gaussian prior in their place would turn upright photographs too far.
_PRIOR_TURN, _INITIAL_TURN, _TURN_KL_WEIGHT = 0.95, 0.3, 0.08


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Warps:
    """The parameters of a `warp_generator`: its distribution over transformations.

    q(t | class): a zero-mean Gaussian for each of D amounts, and Bernoulli choices.

    The choices are a flip, a turn and each of G operations. A turn is a rotation by a uniform
    angle. All classes share its probability: whether images have a way up depends on how they were
    taken. The turn and the operations are None in a generator without them.
    """

    shared: Float[Array, " D"]
    by_class: Float[Array, "K D"]
    flip: Float[Array, " K"]
    turn: Scalar | None = None
    shared_operations: Float[Array, " G"] | None = None
    operations_by_class: Float[Array, "K G"] | None = None

    @property
    def prior_scales(self) -> dict[str, float]:
        """The prior's standard deviation of each amount."""
        factor = 1.0 if self.shared_operations is None else _SHIFT_WITH_OPERATIONS
        return AMOUNTS | {name: factor * scale for name, scale in SHIFTS.items()}

    @property
    def log_scales(self) -> Float[Array, "K D"]:
        """The log of q's standard deviations over the prior's."""
        return np.log(_INITIAL_SCALE) + self.shared + _CLASS_RATE * self.by_class

    @property
    def flip_probs(self) -> Float[Array, " K"]:
        """At most a half. The classifier's loss favours the commoner side, and would push to 1."""
        return jax.nn.sigmoid(jnp.maximum(_FLIP_RATE * self.flip, -30)) / 2

    @property
    def turn_logit(self) -> Scalar:
        assert self.turn is not None
        return logit(_INITIAL_TURN) + _FLIP_RATE * self.turn

    @property
    def operation_logits(self) -> Float[Array, "K G"]:
        assert self.shared_operations is not None and self.operations_by_class is not None
        initial = logit(jnp.array([operation.initial for operation in OPERATIONS.values()]))
        return initial + self.shared_operations + _CLASS_RATE * self.operations_by_class


def initial_warps(num_classes: int, from_prior: bool, turns: bool, recombines: bool) -> Warps:
    """Return q at the start of training. `warp_generator` explains the arguments."""
    count = len(AMOUNTS)
    return Warps(
        shared=jnp.full(count, -float(np.log(_INITIAL_SCALE)) if from_prior else 0.0),
        by_class=jnp.zeros((num_classes, count)),
        flip=jnp.full(num_classes, _PRIOR_FLIP if from_prior else 0.0),
        turn=jnp.zeros(()) if turns else None,
        shared_operations=jnp.zeros(len(OPERATIONS)) if recombines else None,
        operations_by_class=jnp.zeros((num_classes, len(OPERATIONS))) if recombines else None,
    )


def _bernoulli_kl(logits: Float[Array, "*B"], prior: Float[ArrayLike, "..."]) -> Float[Array, "*B"]:
    """KL(q || prior) = q log(q / prior) + (1 - q) log((1 - q) / (1 - prior))."""
    return (
        jax.nn.sigmoid(logits) * (logits - logit(prior))
        + jax.nn.log_sigmoid(-logits)
        - jnp.log1p(-jnp.asarray(prior))
    )


def divergence(
    params: Warps,
    label: Integer[Array, ""],
    is_used: Bool[Array, " D"],
    is_offered: Bool[Array, " G"] | None,
) -> Scalar:
    """Return one sample's weighted KL(q || prior), and its class's pull towards the others.

    Args:
        is_used: The amounts that the sample has.
        is_offered: The operations that it had the choice of, if the generator has any.
    """
    log_scales = params.log_scales[label]
    total = jnp.sum(is_used * (jnp.expm1(2 * log_scales) / 2 - log_scales))
    total += _FLIP_KL_WEIGHT * _bernoulli_kl(logit(params.flip_probs[label]), 0.5)
    total += jnp.square(_CLASS_RATE * params.by_class[label]).sum()
    if params.turn is not None:
        total += _TURN_KL_WEIGHT * _bernoulli_kl(params.turn_logit, _PRIOR_TURN)
    if params.operations_by_class is not None and is_offered is not None:
        _, priors, weights = np.array(list(OPERATIONS.values())).T
        own = is_offered * _bernoulli_kl(params.operation_logits[label], priors)
        pull = _OPERATION_PULL * jnp.square(_CLASS_RATE * params.operations_by_class[label])
        total += jnp.sum(weights * (own + pull))
    return total


def learned_ranges(params: Warps, channels: int) -> dict[str, Float[Array, " K"]]:
    """Return each class's probability of each choice, and its standard deviation of each amount.

    `params` are a `warp_generator`'s. The rotation is in degrees. The rest are per cent: of the
    image's side for shifts and the elastic field, of the factor for other amounts, and of the
    samples that are offered a choice. With turns, the rotation includes theirs, which alone is 104
    degrees, and "turn" is their probability.
    """
    ranges = {"flip": 100 * params.flip_probs}
    scales = params.prior_scales.items()
    for (name, scale), relative in zip(scales, jnp.exp(params.log_scales).T, strict=True):
        if channels == 3 or name not in _NEEDS_COLOUR:
            ranges[name] = relative * (np.rad2deg(scale) if name == "rotation" else 100 * scale)
    if params.turn is not None:
        turned = jnp.full_like(params.flip, jax.nn.sigmoid(params.turn_logit))
        ranges["rotation"] = jnp.sqrt(jnp.square(ranges["rotation"]) + turned * 180**2 / 3)
        ranges["turn"] = 100 * turned
    if params.shared_operations is not None:
        ranges |= zip(OPERATIONS, 100 * jax.nn.sigmoid(params.operation_logits).T, strict=True)
    return ranges
