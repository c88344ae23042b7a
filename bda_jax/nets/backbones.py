"""A network with given weights, in front of a classifier."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, Float, PRNGKeyArray

from bda_jax._core.parallel import Frozen
from bda_jax.interfaces import Classifier, Classify, Images, Keys, ModelState, Params


def with_backbone(
    backbone: Callable[[Params, Images], Float[Array, "B ..."]],
    weights: Params,
    head: Classifier,
    *,
    trainable: bool = False,
) -> Classifier:
    """Put a network with given weights in front of a classifier.

    The result computes `head(backbone(weights, images))`, where `backbone` returns one array.

    The params are `{"head": ...}` and, if it is trainable, `{"backbone": weights}` too. Frozen
    weights are in the state: they have no gradient or optimiser state, and never cross devices.
    """

    def init(key: PRNGKeyArray, images: Images) -> tuple[Params, ModelState]:
        params, state = head.init(key, jax.jit(backbone)(weights, images))
        if trainable:
            return {"head": params, "backbone": weights}, {"head": state}
        return {"head": params}, {"head": state, "backbone": Frozen(weights)}

    def features_of(params: Params, state: ModelState, images: Images) -> Array:
        return backbone(params["backbone"] if trainable else state["backbone"].value, images)

    def viewed(view: Callable[..., Any] | None) -> Callable[..., Any] | None:
        def apply(params: Params, state: ModelState, keys: Keys, images: Images) -> Any:
            assert view is not None
            return view(params["head"], state["head"], keys, features_of(params, state, images))

        return view and apply

    def behind_backbone(apply_head: Classify) -> Classify:
        def apply(params: Params, state: ModelState, keys: Keys, images: Images, *rest: Any) -> Any:
            features = features_of(params, state, images)
            logits, head_state = apply_head(params["head"], state["head"], keys, features, *rest)
            return logits, state | {"head": head_state}

        return apply

    return Classifier(
        init,
        behind_backbone(head.apply),
        lambda params: head.penalty(params["head"]),
        lambda params: head.summary(params["head"]),
        head.has_batch_statistics,
        None if head.apply_exact is None else behind_backbone(head.apply_exact),
        viewed(head.latent),
        viewed(head.features),
    )
