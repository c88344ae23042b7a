"""The `Generator` that draws a transformation for each real image, and applies it."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from bda_jax._core import losses
from bda_jax._core.checks import fraction_schedule
from bda_jax._core.parallel import fold_keys
from bda_jax.augmentations.base import for_each_image
from bda_jax.interfaces import Batch, Generator, Images, Keys, LabelProbs, Labels, ModelState
from bda_jax.warps import choices, distribution, transformations
from bda_jax.warps.choices import Choice, Operations, Shares
from bda_jax.warps.distribution import Warps

_PARTNER_STREAM = 100


def warp_generator(
    num_classes: int,
    *,
    entropy_weight: float = 0.4,
    deformed_share: optax.ScalarOrSchedule = 0.8,
    retoned_share: optax.ScalarOrSchedule = 0.5,
    from_prior: bool = False,
    turns: bool = False,
    recombines: bool = False,
    recombined_share: optax.ScalarOrSchedule = 1.0,
    mixed_share: optax.ScalarOrSchedule = 1.0,
) -> Generator:
    """Build a generator that learns how to transform each class's real images, for `gmcem`.

    Each sample is a real image under a transformation t ~ q(t | class), with its label.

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
        recombines: Also learn each class's probability of seven operations: posterising,
            solarising, autocontrast and equalising; recombining with another image of the class,
            under a soft mask; taking any other image's colours; and mixing with it, which shares
            the label. Batches then need `partners`. A partner gets a warp of its own, which q does
            not learn from. A class's probability p of recombining also divides the other changes:
            it is offered those of levels and colours p times as often, and is deformed and offered
            mixing 1 - p times as often.
        recombined_share: The fraction of samples that are offered recombining, or a schedule.
        mixed_share: Likewise, the most that are offered mixing.

    Examples:
        >>> import jax
        >>> from bda_jax import Batch, algorithms, nets, warps
        >>> algorithm = algorithms.gmcem(
        ...     nets.as_classifier(nets.SmallCNN(num_classes=2)),
        ...     warps.warp_generator(num_classes=2),
        ...     num_train=100,
        ...     num_classes=2,
        ...     synthetic_weight=1.0,
        ... )
        >>> key = jax.random.key(0)
        >>> batch = Batch.of(jax.numpy.zeros((2, 8, 8, 1)), jax.numpy.arange(2))
        >>> state = jax.jit(algorithm.init)(key, batch)
        >>> images, label_probs = jax.jit(algorithm.sample)(key, state, batch)
        >>> label_probs.tolist()  # A sample keeps its real image's label.
        [[1.0, 0.0], [0.0, 1.0]]
    """
    if not entropy_weight >= 0:
        raise ValueError(f"entropy_weight must be at least 0, given {entropy_weight}")
    schedules = Shares(
        fraction_schedule("deformed_share", deformed_share),
        fraction_schedule("retoned_share", retoned_share),
        fraction_schedule("recombined_share", recombined_share),
        fraction_schedule("mixed_share", mixed_share),
    )

    def init(key: PRNGKeyArray, real_batch: Batch) -> tuple[Warps, ModelState]:
        params = distribution.initial_warps(num_classes, from_prior, turns, recombines)
        return params, {"step": jnp.zeros((), jnp.int32)}

    def choose(params: Warps, state: ModelState, keys: Keys, labels: Labels) -> Choice:
        shares = Shares(*(schedule(state["step"]) for schedule in schedules))
        if "is_trained" in state:
            shares = shares._replace(mixed=0)
        choose_each = jax.vmap(choices.choose, (None, None, 0, 0))
        return choose_each(jax.lax.stop_gradient(params), shares, keys, labels)

    def warp(params: Warps, chosen: Choice, images: Images, labels: Labels) -> Images:
        relative = jnp.exp(jax.lax.stop_gradient(params.log_scales)[labels])
        scales = relative * jnp.array(list(params.prior_scales.values()))
        return for_each_image(transformations.warp, chosen, scales, images)

    def operate(
        params: Warps, state: ModelState, keys: Keys, operations: Operations, warped: Batch
    ) -> tuple[Images, LabelProbs]:
        if warped.partners is None:
            raise ValueError("a generator that recombines needs batches with `partners`")
        same_class, other, other_labels = warped.partners
        is_mixed = operations.takes("mix")
        labels = jnp.where(is_mixed, other_labels, warped.labels)
        partners = jnp.where(is_mixed[:, None, None, None], other, same_class)
        chosen = choose(params, state, fold_keys(keys, _PARTNER_STREAM), labels)
        partners = warp(params, chosen, partners, labels)
        images, mixed = for_each_image(
            transformations.operate, operations, warped.images, partners, other
        )
        own, of_partners = (
            losses.one_hot(each, num_classes, images.dtype) for each in (warped.labels, labels)
        )
        return images, own + mixed[:, None] * (of_partners - own)

    def apply(
        params: Warps, state: ModelState, keys: Keys, labels: Labels, real_batch: Batch
    ) -> tuple[Images, LabelProbs, Float[Array, " B"], ModelState]:
        own = real_batch.labels
        chosen = choose(params, state, keys, own)
        images = warp(params, chosen, real_batch.images, own)
        label_probs, is_offered = losses.one_hot(own, num_classes, images.dtype), None
        if chosen.operations is not None:
            warped, is_offered = real_batch._replace(images=images), chosen.operations.is_offered
            images, label_probs = operate(params, state, keys, chosen.operations, warped)
        divergence = jax.vmap(distribution.divergence, (None, 0, 0, 0))
        regulariser = entropy_weight * divergence(params, own, chosen.is_used, is_offered)
        return images, label_probs, regulariser, {"step": state["step"] + 1}

    def apply_trained(params: Warps, state: ModelState, *inputs: Any) -> Any:
        """These samples are shown and saved under one label each, so none is mixed."""
        return apply(params, {"step": 0 * state["step"], "is_trained": True}, *inputs)

    def log_prob(
        params: Warps, state: ModelState, keys: Keys, labels: Labels, real_batch: Batch
    ) -> Float[Array, " B"]:
        chosen = choose(params, state, keys, real_batch.labels)
        return jax.vmap(choices.log_prob, (None, 0, 0))(params, chosen, real_batch.labels)

    return Generator(init, apply, apply_trained, log_prob, needs_partners=recombines)
