"""Scores of predicted numbers, and intervals with a stated coverage."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float, Real

from bda_jax.metrics.uncertainty import conformal_quantile


class Estimates(NamedTuple):
    """Each image's predicted value [N], and the standard deviation [N] of its error."""

    value: Any
    deviation: Any

    def residuals(self, targets: Real[ArrayLike, " N"]) -> Float[np.ndarray, " N"]:
        """Return (target - value) / deviation."""
        return (np.asarray(targets, float) - np.asarray(self.value)) / np.asarray(self.deviation)


def prediction_intervals(
    estimates: Estimates,
    held_out_residuals: Float[ArrayLike, " M"],
    coverage: float = 0.9,
    *,
    groups: ArrayLike | None = None,
) -> Float[np.ndarray, "N 2"]:
    """Return a conformal interval around each estimate.

    It is the value -+ q deviations, for the `conformal_quantile` q of the residuals' magnitudes.

    Intervals hold the truth for `coverage` of the images, on average over images and not for each
    one. They are infinite with fewer than coverage / (1 - coverage) groups.

    Args:
        held_out_residuals: `Estimates.residuals` of images that the model did not learn from.
        groups: Those images'.
    """
    value, deviation = (np.asarray(part, float)[:, None] for part in estimates)
    factor = conformal_quantile(np.abs(held_out_residuals), coverage, groups)
    return value + deviation * np.array([-factor, factor])


def regression_scores(
    values: Real[ArrayLike, " N"], targets: Real[ArrayLike, " N"]
) -> dict[str, float | None]:
    """Score predicted values.

    Returns:
        `mae`, the mean absolute error; `rmse`, the root of the mean squared error; and `r2`, which
        is 1 minus that mean over the targets' variance, or None if all targets are equal.

    Examples:
        >>> import numpy as np
        >>> from bda_jax import metrics
        >>> metrics.regression_scores(np.array([1.0, 5.0]), np.array([0.0, 4.0]))
        {'mae': 1.0, 'rmse': 1.0, 'r2': 0.75}
    """
    values, targets = np.asarray(values, float), np.asarray(targets, float)
    if values.ndim != 1 or values.shape != targets.shape or values.size == 0:
        raise ValueError(
            f"expected values [N] and targets [N] with N > 0, given {values.shape} and "
            f"{targets.shape}"
        )
    squared = float(np.mean((values - targets) ** 2))
    return {
        "mae": float(np.abs(values - targets).mean()),
        "rmse": squared**0.5,
        "r2": 1 - squared / float(targets.var()) if np.ptp(targets) else None,
    }
