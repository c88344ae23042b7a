"""Checks of the arguments that size a model or an algorithm."""

from collections.abc import Callable
from typing import Any


def require_fraction(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value <= 1:
            raise ValueError(f"{name} must be in [0, 1], given {value}")


def fraction_schedule(name: str, value: Any) -> Callable[[Any], Any]:
    """A function of the step, from one or from a number in [0, 1]."""
    if isinstance(value, int | float):
        require_fraction(**{name: value})
    return value if callable(value) else lambda step: value


def require_at_least(minimum: int, **counts: Any) -> None:
    for name, count in counts.items():
        if not hasattr(count, "__index__") or count < minimum:
            raise ValueError(
                f"expected {name} to be an integer of at least {minimum}, given {count!r}"
            )
