"""A generator that transforms real images, and learns for each class how far it may go."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bda_jax import losses
from bda_jax.interfaces import Batch, Generator, Images, Keys, LabelProbs, Labels, ModelState
from bda_jax.resampling import Image, affine_points, resample, rotation

__all__ = ["learned_ranges", "warp_generator"]

# The prior's standard deviations. Lengths are fractions of the image's side, the rotation is in
# radians, and factors are logarithms.
_SHIFTS = {"shift_down": 0.12, "shift_across": 0.12}
_DEFORMATIONS = {"rotation": 0.3, "zoom": 0.18, "stretch": 0.18, "shear": 0.24, "elastic": 0.06}
_TONES = {"brightness": 0.24, "contrast": 0.3, "midtones": 0.45, "saturation": 0.45, "cast": 0.12}
_PRIOR = _SHIFTS | _DEFORMATIONS | _TONES
_NEEDS_COLOUR = "saturation", "cast"

_INITIAL_SHARE = 1 / 3
_KNOTS = 5
# Adam moves every parameter at one rate, so these set how fast each kind learns.
_CLASS_PACE, _FLIP_PACE = 0.5, 4.0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Warps:
    """q(t | class): a zero-mean Gaussian for each of D amounts, and a coin for the mirror image."""

    shared: Float[Array, " D"]
    by_class: Float[Array, "K D"]
    flip: Float[Array, " K"]

    @property
    def log_shares(self) -> Float[Array, "K D"]:
        """The log of q's standard deviations over the prior's."""
        return np.log(_INITIAL_SHARE) + self.shared + _CLASS_PACE * self.by_class

    @property
    def flip_logits(self) -> Float[Array, " K"]:
        return _FLIP_PACE * self.flip


class _Choice(NamedTuple):
    """One image's transformation. `noise` is each amount over its standard deviation."""

    noise: Float[Array, " D"]
    is_used: Bool[Array, " D"]
    is_flipped: Bool[Array, ""]
    field: Float[Array, "2 knots knots"]
    cast: Float[Array, " 3"]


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


def _retone(image: Image, amount: dict[str, Array], cast: Array) -> Image:
    pixels, lift = (image + 1) / 2, jnp.exp(amount["midtones"])
    # Black and white stay and the levels between move, which thickens or thins a stroke.
    pixels = pixels * lift / (1 + (lift - 1) * pixels)
    pixels = pixels.mean() + (pixels - pixels.mean()) * jnp.exp(amount["contrast"])
    if image.shape[2] == 3:
        grey = pixels.mean(axis=2, keepdims=True)
        pixels = grey + (pixels - grey) * jnp.exp(amount["saturation"])
        pixels *= jnp.exp(amount["cast"] * cast)
    return jnp.clip(2 * pixels * jnp.exp(amount["brightness"]) - 1, -1, 1).astype(image.dtype)


def warp_generator(
    num_classes: int,
    *,
    entropy_weight: float = 0.4,
    deformed_share: float = 0.75,
    retoned_share: float = 0.5,
) -> Generator:
    """Each sample is a real image under a transformation t ~ q(t | class), with its label.

    t is a mirror image or not, a shift, an affine and smooth elastic deformation, and a change of
    tone and colour. The regulariser is `entropy_weight * KL(q || prior)` for a broad prior, plus a
    pull of each class's ranges towards the shared ones. It widens q until the classifier and the
    authenticator object.

    Args:
        deformed_share: The share of samples that are deformed. The rest stay sharp, as test
            images are.
        retoned_share: The share whose tone and colour change.
    """
    if not (entropy_weight >= 0 and 0 <= deformed_share <= 1 and 0 <= retoned_share <= 1):
        raise ValueError(
            "expected an entropy_weight of at least 0 and shares in [0, 1], "
            f"given {entropy_weight}, {deformed_share} and {retoned_share}"
        )
    count, sizes = len(_PRIOR), [len(_SHIFTS), len(_DEFORMATIONS), len(_TONES)]

    def init(key: PRNGKeyArray, real_batch: Batch) -> tuple[Warps, ModelState]:
        return Warps(jnp.zeros(count), jnp.zeros((num_classes, count)), jnp.zeros(num_classes)), {}

    def choose(params: Warps, key: PRNGKeyArray, label: Array) -> _Choice:
        normal = jax.random.normal(key, (count + 2 * _KNOTS**2 + 6,))
        noise, field, cast, coins = jnp.split(normal, np.cumsum([count, 2 * _KNOTS**2, 3]))
        flips, deforms, retones = jax.scipy.special.ndtr(coins)
        is_used = jnp.array([True, deforms < deformed_share, retones < retoned_share])
        is_flipped = flips < jax.nn.sigmoid(params.flip_logits[label])
        field = field.reshape(2, _KNOTS, _KNOTS)
        return _Choice(noise, is_used[np.repeat(range(3), sizes)], is_flipped, field, cast)

    def transform(params: Warps, key: PRNGKeyArray, label: Array, image: Image) -> Image:
        choice = choose(params, key, label)
        amounts = choice.is_used * choice.noise * jnp.exp(params.log_shares[label])
        amount = {name: amounts[at] * scale for at, (name, scale) in enumerate(_PRIOR.items())}
        image = jnp.where(choice.is_flipped, image[:, ::-1], image)
        return _retone(_deform(image, amount, choice.field), amount, choice.cast)

    def regulariser(params: Warps) -> Float[Array, " K"]:
        usage = np.repeat([1, deformed_share, retoned_share], sizes)
        ranges = jnp.sum(usage * (jnp.expm1(2 * params.log_shares) / 2 - params.log_shares), axis=1)
        logits = params.flip_logits
        coins = jax.nn.sigmoid(logits) * logits - jax.nn.softplus(logits) + np.log(2)
        apart = jnp.square(_CLASS_PACE * params.by_class).sum(axis=1)
        return entropy_weight * (ranges + coins + apart)

    def apply(
        params: Warps, state: ModelState, keys: Keys, labels: Labels, real_batch: Batch
    ) -> tuple[Images, LabelProbs, Float[Array, " B"], ModelState]:
        sources, own = real_batch.images, real_batch.labels
        images = jax.vmap(transform, (None, 0, 0, 0))(
            jax.lax.stop_gradient(params), keys, own, sources
        )
        label_probs = losses.one_hot(own, num_classes, sources.dtype)
        return images, label_probs, regulariser(params)[own], state

    def log_prob(params: Warps, keys: Keys, labels: Labels, real_batch: Batch) -> Array:
        choice = jax.vmap(choose, (None, 0, 0))(params, keys, real_batch.labels)
        log_shares, logits = (x[real_batch.labels] for x in (params.log_shares, params.flip_logits))
        drawn = choice.noise * jnp.exp(jax.lax.stop_gradient(log_shares))
        amounts = jax.scipy.stats.norm.logpdf(drawn, scale=jnp.exp(log_shares))
        flip = jax.nn.log_sigmoid(jnp.where(choice.is_flipped, logits, -logits))
        return jnp.sum(choice.is_used * amounts, axis=1) + flip

    return Generator(init, apply, log_prob=log_prob)


def learned_ranges(params: Warps, channels: int) -> dict[str, Float[Array, " K"]]:
    """Each class's probability of a mirror image, and its standard deviation of each amount.

    The rotation is in degrees. The rest are per cent: of the image's side for shifts and the
    elastic field, and of the factor otherwise.
    """
    ranges = {"flip": 100 * jax.nn.sigmoid(params.flip_logits)}
    for (name, scale), share in zip(_PRIOR.items(), jnp.exp(params.log_shares).T, strict=True):
        if channels == 3 or name not in _NEEDS_COLOUR:
            ranges[name] = share * (np.rad2deg(scale) if name == "rotation" else 100 * scale)
    return ranges
