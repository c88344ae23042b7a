"""Immutable pytrees whose constructors may convert and check their arguments."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, Self, TypeAlias, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization
from jaxtyping import Array, ArrayLike, Float

ArrayOrList: TypeAlias = ArrayLike | Sequence[Any]

# Bounds on stored logarithms, as fractions of the exponent's range. A third leaves room to square a
# ratio. A variance is a square already, and needs room only for a product of two.
_RANGE, _VARIANCE_RANGE = 1 / 3, 0.49


def static(**options: Any) -> Any:
    """Mark a field as not trained. It is part of the pytree's structure, so it must be hashable."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(eq_default=False, field_specifiers=(static, dataclasses.field))
class PyTree:
    """A dataclass that is a pytree, with its fields' names as key paths.

    Each field is set once. JAX rebuilds a tree without calling `__init__`, so a constructor can
    take a logarithm or check a shape. `flax.serialization` saves the fields that are not static.
    """

    _inherits_init = False

    def __init_subclass__(cls, init: bool = True) -> None:
        # A written constructor is always inherited. `init=False` tells type checkers so too.
        cls._inherits_init = cls._inherits_init or not init or "__init__" in vars(cls)
        dataclass: Any = dataclasses.dataclass(init=not cls._inherits_init, eq=False)(cls)
        fields = dataclasses.fields(dataclass)
        fixed = [field.name for field in fields if field.metadata.get("static")]
        trained = [field.name for field in fields if field.name not in fixed]
        optional = [f.name for f in fields if f.default is None and f.name in trained]

        def flatten(tree: PyTree) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
            children = [(jax.tree_util.GetAttrKey(name), getattr(tree, name)) for name in trained]
            return children, tuple(getattr(tree, name) for name in fixed)

        def unflatten(structure: tuple[Any, ...], children: Iterable[Any]) -> PyTree:
            tree = object.__new__(cls)
            vars(tree).update(zip(fixed + trained, (*structure, *children), strict=True))
            return tree

        def to_state(tree: PyTree) -> dict[str, Any]:
            return {name: serialization.to_state_dict(getattr(tree, name)) for name in trained}

        def from_state(tree: PyTree, state: dict[str, Any]) -> PyTree:
            # A field that is None by default may be newer than the file.
            state = dict.fromkeys(optional) | state
            if state.keys() != set(trained):
                raise ValueError(
                    f"expected {cls.__name__}'s fields {trained} at "
                    f"{serialization.current_path()}, given {list(state)}"
                )
            restore = serialization.from_state_dict
            return tree.replace(**{n: restore(getattr(tree, n), state[n], n) for n in trained})

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
        serialization.register_serialization_state(cls, to_state, from_state)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or name not in self._field_names():
            raise dataclasses.FrozenInstanceError(
                f"cannot assign to {type(self).__name__}.{name}: only a declared field can be "
                "set, once; `replace` makes a changed copy"
            )
        vars(self)[name] = value

    def replace(self, **changes: Any) -> Self:
        """A copy with these stored fields changed."""
        if unknown := changes.keys() - self._field_names():
            raise ValueError(f"expected fields among {self._field_names()}, given {unknown}")
        tree = object.__new__(type(self))
        vars(tree).update(vars(self), **changes)
        return tree

    def _field_names(self) -> list[str]:
        return list(getattr(self, "__dataclass_fields__", ()))


def as_float(value: Any) -> Float[Array, "..."]:
    """A strongly typed array of float32 or wider.

    Half precision overflows in squared distances and rounds small updates away. A weak type would
    make a step trace again after one update.
    """
    array = jnp.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return jnp.asarray(array, float)
    return jnp.asarray(array, array.dtype if array.dtype.itemsize >= 4 else jnp.float32)


def to_log(name: str, value: ArrayOrList, max_ndim: int = 0) -> Float[Array, "..."]:
    """The stored form of a positive value, which is checked unless it is traced."""
    array = as_float(value)
    if array.ndim > max_ndim:
        expected = "a scalar or a vector" if max_ndim else "a scalar"
        raise ValueError(f"expected {name} to be {expected}, given shape {array.shape}")
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    if not is_traced and not np.all(np.asarray(value) > 0):
        raise ValueError(f"expected a positive {name}, given {value}")
    return _bounded(jnp.log(array), _VARIANCE_RANGE)


def from_log(log_value: Float[ArrayLike, "..."]) -> Float[Array, "..."]:
    """The positive value of a stored form, finite and above zero after any update."""
    return jnp.exp(_bounded(as_float(log_value), _RANGE))


def variance_from_log(log_value: Float[ArrayLike, "..."]) -> Float[Array, "..."]:
    """`from_log`, with room for the variance of targets in their own unit."""
    return jnp.exp(_bounded(as_float(log_value), _VARIANCE_RANGE))


def _bounded(log_value: Float[Array, "..."], fraction: float) -> Float[Array, "..."]:
    bound = math.log(float(jnp.finfo(jnp.result_type(log_value)).max)) * fraction
    return jnp.clip(log_value, -bound, bound)
