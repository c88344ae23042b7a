"""Optimisers for convolutional networks, as Optax transformations."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from bda_jax.interfaces import Params

__all__ = ["keep_filter_norms", "muon"]

_FILTER_AXES = optax.contrib.MuonDimensionNumbers(reduction_axis=(0, 1, 2), output_axis=3)


def keep_filter_norms() -> optax.GradientTransformation:
    """Return a transformation that keeps each filter bank W at |W|^2 = its number of filters.

    Batch normalisation undoes a bank's scale, so the norm only sets how far a step turns it. A
    fixed norm leaves that to the learning rate, and takes the place of weight decay. Chain it last.
    """

    def rescaling(update: Float[Array, "*bank"], filters: Float[Array, "*bank"]) -> Array:
        mean_square = jnp.square(filters).sum() / filters.shape[-1]
        # Some networks start a bank at zero.
        return update + filters * (jax.lax.rsqrt(jnp.where(mean_square > 0, mean_square, 1)) - 1)

    return optax.stateless_with_tree_map(rescaling)


def muon(
    filter_rate: optax.ScalarOrSchedule,
    other_rate: optax.ScalarOrSchedule,
    *,
    momentum: float = 0.6,
) -> optax.GradientTransformation:
    """Return an optimiser that uses Muon (Jordan et al., 2024) for filters, and Adam for the rest.

    A bank [h, w, C, C_out] moves by `filter_rate` times U V^T, where U S V^T is its Nesterov
    momentum as a matrix [h w C, C_out]. Three Newton-Schulz iterations approximate that.
    """

    def labels(params: Params) -> Params:
        return jax.tree.map(lambda leaf: "filters" if leaf.ndim == 4 else "other", params)

    filters = optax.chain(
        optax.contrib.scale_by_muon(
            ns_steps=3,
            beta=momentum,
            weight_dimension_numbers=lambda banks: jax.tree.map(lambda _: _FILTER_AXES, banks),
        ),
        optax.scale_by_learning_rate(filter_rate),
        keep_filter_norms(),
    )
    other = optax.adam(other_rate, b1=0.85, b2=0.99)
    return optax.partition({"filters": filters, "other": other}, labels)
