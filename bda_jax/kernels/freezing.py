"""Holding some parameters fixed under an Optax optimiser."""

from typing import Any

import jax
import optax


def freeze(optimizer: optax.GradientTransformation, *names: str) -> optax.GradientTransformation:
    """Wrap `optimizer` so that it does not move leaves whose path contains one of `names`.

    A name is a field, or several joined by dots: "log_lengthscale", "base.log_variance",
    "layers.0". It works on any pytree, and a name that matches no leaf is an error.

    To give Optax your own tree of labels for a bare kernel instead, pass `lambda _: labels`. A
    kernel is callable, so Optax would otherwise call the tree.
    """

    def labels(params: Any) -> Any:
        leaves = jax.tree.leaves_with_path(params)
        paths = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in leaves]
        frozen: set[str] = set()
        for name in names:
            if not (matches := [path for path in paths if f".{name}." in f".{path}."]):
                raise ValueError(f"expected a name from the paths {paths}, given {name!r}")
            frozen.update(matches)
        kinds = ["frozen" if path in frozen else "trained" for path in paths]
        return jax.tree.unflatten(jax.tree.structure(params), kinds)

    # Labels must be a function: Optax would call a tree of them whose root is a kernel.
    partitioned = optax.multi_transform(
        {"trained": optimizer, "frozen": optax.set_to_zero()},
        labels,
        mask_compatible_extra_args=True,
    )

    def update(updates: Any, state: Any, params: Any = None, **extras: Any) -> tuple[Any, Any]:
        if (loss := extras.get("value_fn")) is not None:
            # A line search sees the trained leaves alone, and the loss needs them all.
            extras["value_fn"] = lambda trained, **rest: loss(unmasked(trained, params), **rest)
        return partitioned.update(updates, state, params, **extras)

    return optax.GradientTransformationExtraArgs(partitioned.init, update)


def unmasked(masked: Any, whole: Any) -> Any:
    """Return `masked`, with the leaves of `whole` in the places that Optax has masked."""
    return jax.tree.map(
        lambda leaf, own: leaf if isinstance(own, optax.MaskedNode) else own, whole, masked
    )
