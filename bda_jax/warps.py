"""A generator that transforms real images, and learns each class's range of transformations."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.special import logit
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bda_jax._core import losses
from bda_jax._core.checks import fraction_schedule
from bda_jax.augmentations.resampling import Image, affine_points, resample, rotation
from bda_jax.interfaces import (
    Batch,
    Generator,
    Images,
    Keys,
    LabelProbs,
    Labels,
    ModelState,
    Scalar,
)

__all__ = ["learned_ranges", "warp_generator"]

# The prior's standard deviations. Lengths are fractions of the image's side, the rotation is in
# radians, and factors are logarithms.
_SHIFTS = {"shift_down": 0.1, "shift_across": 0.1}
_DEFORMATIONS = {"rotation": 0.25, "zoom": 0.15, "stretch": 0.15, "shear": 0.24, "elastic": 0.045}
_TONES = {
    "sharpness": 0.8,
    "brightness": 0.4,
    "contrast": 0.45,
    "midtones": 0.5,
    "saturation": 0.6,
    "cast": 0.08,
}
_PRIOR = _SHIFTS | _DEFORMATIONS | _TONES
_NEEDS_COLOUR = "saturation", "cast"

_INITIAL_SCALE = 0.5
_PRIOR_FLIP = 2.0  # A probability of 0.4998.
_KNOTS = 5
# Adam moves every parameter at one rate, so these set how fast each kind learns.
_CLASS_RATE, _FLIP_RATE = 0.5, 4.0
# A wrong mirror image does more harm than a range that is too wide, so its KL term weighs less.
_FLIP_KL_WEIGHT = 0.5
# A turn's KL term weighs so little that turns last only if they cost next to nothing. Widening the
# rotation's Gaussian prior in their place would turn upright photographs too far.
_PRIOR_TURN, _INITIAL_TURN, _TURN_KL_WEIGHT = 0.95, 0.3, 0.08


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Warps:
    """q(t | class): a zero-mean Gaussian for each of D amounts, a Bernoulli flip, and a turn.

    A turn is a rotation by a uniform angle. All classes share its probability: whether images have
    a way up depends on how they were taken. With `turn=None`, there is none.
    """

    shared: Float[Array, " D"]
    by_class: Float[Array, "K D"]
    flip: Float[Array, " K"]
    turn: Scalar | None = None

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


class _Choice(NamedTuple):
    """One image's transformation. `noise` is each amount over its standard deviation."""

    noise: Float[Array, " D"]
    is_used: Bool[Array, " D"]
    is_flipped: Bool[Array, ""]
    field: Float[Array, "2 knots knots"]
    cast: Float[Array, " 3"]
    is_turned: Bool[Array, ""]
    angle: Float[Array, ""]


def _smooth_basis(length: int) -> Float[np.ndarray, "length knots"]:
    """Bumps that spread unit noise at the knots into a smooth curve of unit variance."""
    bumps = np.exp(-np.square(np.linspace(0, _KNOTS - 1, length)[:, None] - np.arange(_KNOTS)))
    return bumps / np.linalg.norm(bumps, axis=1, keepdims=True)


def _deform(image: Image, amount: dict[str, Array], field: Array) -> Image:
    height, width, _ = image.shape
    side, zoom, stretch = (height + width) / 2, amount["zoom"], amount["stretch"]
    squeeze = jnp.array([[jnp.exp(zoom + stretch), 0], [amount["shear"], jnp.exp(zoom - stretch)]])
    # Shifts are by whole pixels, so an image that is not deformed stays sharp.
    shift = jnp.round(side * jnp.array([amount[name] for name in _SHIFTS]))
    points = affine_points(image, rotation(amount["rotation"]) @ squeeze, shift)
    points += side * amount["elastic"] * (_smooth_basis(height) @ field @ _smooth_basis(width).T)
    return resample(image, jax.lax.optimization_barrier(points))


def _adjust_tone(image: Image, amount: dict[str, Array], cast: Array) -> Image:
    # Without the barrier, XLA resamples each pixel again for each of its neighbours.
    pixels, lift = jax.lax.optimization_barrier((image + 1) / 2), jnp.exp(amount["midtones"])
    edged = jnp.pad(pixels, ((1, 1), (1, 1), (0, 0)), "edge")
    around = (edged[2:, 1:-1] + edged[:-2, 1:-1] + edged[1:-1, 2:] + edged[1:-1, :-2]) / 4
    pixels = jnp.clip(pixels + amount["sharpness"] * (pixels - around), 0, 1)
    # Black and white stay and the levels between move, which thickens or thins a stroke.
    pixels = pixels * lift / (1 + (lift - 1) * pixels)
    pixels = pixels.mean() + (pixels - pixels.mean()) * jnp.exp(amount["contrast"])
    if image.shape[2] == 3:
        grey = pixels.mean(axis=2, keepdims=True)
        pixels = grey + (pixels - grey) * jnp.exp(amount["saturation"])
        pixels *= jnp.exp(amount["cast"] * cast)
    return jnp.clip(2 * pixels * jnp.exp(amount["brightness"]) - 1, -1, 1).astype(image.dtype)


def _bernoulli_kl(logits: Float[Array, "*B"], prior: float) -> Float[Array, "*B"]:
    """KL(q || prior) = q log(q / prior) + (1 - q) log((1 - q) / (1 - prior))."""
    return (
        jax.nn.sigmoid(logits) * (logits - logit(prior))
        + jax.nn.log_sigmoid(-logits)
        - jnp.log1p(-prior)
    )


def warp_generator(
    num_classes: int,
    *,
    entropy_weight: float = 0.4,
    deformed_share: optax.ScalarOrSchedule = 0.8,
    retoned_share: optax.ScalarOrSchedule = 0.5,
    from_prior: bool = False,
    turns: bool = False,
) -> Generator:
    """Each sample is a real image under a transformation t ~ q(t | class), with its label.

    t is a mirror image or not, a shift, an affine and smooth elastic deformation, and a change of
    tone and colour. The regulariser is `entropy_weight` times the sum of KL(q || prior) for a
    broad prior, with the mirror image's part halved, and a pull of each class's ranges towards the
    shared ones. It widens q, and the classifier's and authenticator's losses narrow it.

    Args:
        deformed_share: The fraction of samples that are deformed, or a schedule of the step. The
            rest stay sharp, as test images are. Outside training, a schedule's first value holds.
        retoned_share: Likewise, the fraction whose tone and colour change.
        from_prior: Start q at the prior, and not at half its ranges and flip probability.
        turns: Also learn a probability of turning an image by a uniform angle, for images that have
            no way up. Give `gmcem` a `held_out_fraction` with it.
    """
    if not entropy_weight >= 0:
        raise ValueError(f"entropy_weight must be at least 0, given {entropy_weight}")
    deformed = fraction_schedule("deformed_share", deformed_share)
    retoned = fraction_schedule("retoned_share", retoned_share)
    count, sizes = len(_PRIOR), [len(_SHIFTS), len(_DEFORMATIONS), len(_TONES)]

    def init(key: PRNGKeyArray, real_batch: Batch) -> tuple[Warps, ModelState]:
        params = Warps(jnp.zeros(count), jnp.zeros((num_classes, count)), jnp.zeros(num_classes))
        if from_prior:
            shared = params.shared - float(np.log(_INITIAL_SCALE))
            params = Warps(shared, params.by_class, params.flip + _PRIOR_FLIP)
        if turns:
            params = dataclasses.replace(params, turn=jnp.zeros(()))
        return params, {"step": jnp.zeros((), jnp.int32)}

    def choose(params: Warps, state: ModelState, key: PRNGKeyArray, label: Array) -> _Choice:
        normal = jax.random.normal(key, (count + 2 * _KNOTS**2 + 6,))
        noise, field, cast, gates = jnp.split(normal, np.cumsum([count, 2 * _KNOTS**2, 3]))
        flips, deforms, retones = jax.scipy.special.ndtr(gates)
        step = state["step"]
        is_used = jnp.array([True, deforms < deformed(step), retones < retoned(step)])
        is_flipped = flips < params.flip_probs[label]
        field = field.reshape(2, _KNOTS, _KNOTS)
        turning, angle = jax.random.uniform(jax.random.fold_in(key, 0), (2,))
        is_turned = logit(turning) < (params.turn_logit if turns else -jnp.inf)
        is_used = is_used[np.repeat(range(3), sizes)]
        return _Choice(noise, is_used, is_flipped, field, cast, is_turned, 2 * jnp.pi * angle)

    choose_each = jax.vmap(choose, (None, None, 0, 0))

    def transform(choice: _Choice, log_scales: Float[Array, " D"], image: Image) -> Image:
        amounts = choice.is_used * choice.noise * jnp.exp(log_scales)
        amount = {name: amounts[at] * scale for at, (name, scale) in enumerate(_PRIOR.items())}
        amount["rotation"] += choice.is_turned * choice.angle
        image = jnp.where(choice.is_flipped, image[:, ::-1], image)
        return _adjust_tone(_deform(image, amount, choice.field), amount, choice.cast)

    def regulariser(params: Warps, choices: _Choice, labels: Labels) -> Float[Array, " B"]:
        log_scales = params.log_scales[labels]
        ranges = jnp.sum(choices.is_used * (jnp.expm1(2 * log_scales) / 2 - log_scales), axis=1)
        flips = _bernoulli_kl(logit(params.flip_probs[labels]), 0.5)
        shrinkage = jnp.square(_CLASS_RATE * params.by_class[labels]).sum(axis=1)
        total = ranges + _FLIP_KL_WEIGHT * flips + shrinkage
        if turns:
            total += _TURN_KL_WEIGHT * _bernoulli_kl(params.turn_logit, _PRIOR_TURN)
        return entropy_weight * total

    def apply(
        params: Warps, state: ModelState, keys: Keys, labels: Labels, real_batch: Batch
    ) -> tuple[Images, LabelProbs, Float[Array, " B"], ModelState]:
        sources, own, fixed = real_batch.images, real_batch.labels, jax.lax.stop_gradient(params)
        choices = choose_each(fixed, state, keys, own)
        images = jax.vmap(transform)(choices, fixed.log_scales[own], sources)
        label_probs = losses.one_hot(own, num_classes, sources.dtype)
        return images, label_probs, regulariser(params, choices, own), {"step": state["step"] + 1}

    def apply_trained(params: Warps, state: ModelState, *inputs: Any) -> Any:
        return apply(params, {"step": 0 * state["step"]}, *inputs)

    def log_prob(
        params: Warps, state: ModelState, keys: Keys, labels: Labels, real_batch: Batch
    ) -> Float[Array, " B"]:
        choices = choose_each(params, state, keys, real_batch.labels)
        log_scales, flip = (x[real_batch.labels] for x in (params.log_scales, params.flip_probs))
        drawn = choices.noise * jnp.exp(jax.lax.stop_gradient(log_scales))
        amounts = jax.scipy.stats.norm.logpdf(drawn, scale=jnp.exp(log_scales))
        flipping = jnp.log(jnp.where(choices.is_flipped, flip, 1 - flip))
        total = jnp.sum(choices.is_used * amounts, axis=1) + flipping
        if turns:
            total += jax.nn.log_sigmoid(jnp.where(choices.is_turned, 1, -1) * params.turn_logit)
        return total

    return Generator(init, apply, apply_trained, log_prob)


def learned_ranges(params: Warps, channels: int) -> dict[str, Float[Array, " K"]]:
    """Each class's probability of a mirror image, and its standard deviation of each amount.

    `params` are a `warp_generator`'s. The rotation is in degrees. The rest are per cent: of the
    image's side for shifts and the elastic field, and of the factor otherwise. With turns, the
    rotation includes theirs, which alone is 104 degrees, and "turn" is their probability.
    """
    ranges = {"flip": 100 * params.flip_probs}
    for (name, scale), relative in zip(_PRIOR.items(), jnp.exp(params.log_scales).T, strict=True):
        if channels == 3 or name not in _NEEDS_COLOUR:
            ranges[name] = relative * (np.rad2deg(scale) if name == "rotation" else 100 * scale)
    if params.turn is not None:
        turned = jnp.full_like(params.flip, jax.nn.sigmoid(params.turn_logit))
        ranges["rotation"] = jnp.sqrt(jnp.square(ranges["rotation"]) + turned * 180**2 / 3)
        ranges["turn"] = 100 * turned
    return ranges
