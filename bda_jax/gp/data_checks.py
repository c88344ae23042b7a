"""Messages for data whose scale would make a GP wrong in silence. Traced arrays pass unchecked."""

import warnings
from typing import Any

import jax
import numpy as np

_COARSEST_STEP = 1e-3
"""A fraction of the data's standard deviation. Finer rounding than this is always accepted."""
_LEAST_CORRELATION = 1e-6
_FEWEST_COMPARED, MOST_COMPARED = 8, 256


def _columns(values: Any) -> np.ndarray | None:
    """Return values [N, ...] as [N, D] on the host, or None if there are none to check."""
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))
    if is_traced or not (isinstance(values, list) or hasattr(values, "__array__")):
        return None
    array = np.asarray(values)
    return array.reshape(len(array), -1) if array.ndim and array.size else None


def check_resolution(**arrays: Any) -> None:
    """Refuse values so far from zero that JAX's floats merge neighbours, as Unix times are."""
    for name, values in arrays.items():
        if (columns := _columns(values)) is None or columns.itemsize < 4:
            continue
        if columns.dtype.kind in "iu":
            narrowed = columns.astype(jax.dtypes.canonicalize_dtype(columns.dtype))
            if (narrowed != columns).any():
                raise ValueError(
                    f"expected {name} that {narrowed.dtype} can hold, given "
                    f"{np.abs(columns).max():.3g}; subtract an offset in NumPy, or make them floats"
                )
        is_wide = jax.dtypes.canonicalize_dtype(float) == np.float64 and columns.dtype != np.float32
        dtype = np.dtype(np.float64 if is_wide else np.float32)
        with np.errstate(invalid="ignore", over="ignore"):
            steps = np.spacing(np.abs(columns).max(0).astype(dtype))
            spread = columns.std(0, dtype=np.float64).max()
        for at in np.flatnonzero(steps > _COARSEST_STEP * spread):
            gaps = np.diff(np.unique(columns[:, at]))
            if len(gaps) and np.median(gaps) <= steps[at]:
                raise ValueError(
                    f"expected {name} that {dtype} can tell apart, but near {columns[0, at]:.3g} "
                    f"it has steps of {steps[at]:.3g}, and column {at} has gaps of "
                    f"{np.median(gaps):.3g}; subtract an offset in NumPy first, such as the mean"
                )


def check_finite(**arrays: Any) -> None:
    for name, values in arrays.items():
        if (columns := _columns(values)) is not None and not np.isfinite(columns).all():
            row = np.isfinite(columns).all(axis=1).argmin()
            raise ValueError(f"expected finite {name}, given NaN or inf in row {row}")


def check_deviation(**arrays: Any) -> None:
    """Refuse a scale that a kernel's variances and lengthscales cannot reach in float32."""
    for name, values in arrays.items():
        if (columns := _columns(values)) is None or jax.dtypes.result_type(columns) == np.float64:
            continue
        limit = 1e7 if name == "targets" else 1e10
        deviation = (columns.astype(np.float64) - columns[0]).std(0).max()
        if deviation and not 1 / limit <= deviation <= limit:
            raise ValueError(
                f"expected {name} with a standard deviation from {1 / limit:.0e} to {limit:.0e} "
                f"in float32, given {deviation:.3g}; change their unit, or use float64"
            )


def warn_if_unrelated(covariance: Any) -> None:
    """Warn if most inputs covary with no other, so that predictions are the prior's."""
    if (matrix := _columns(covariance)) is None or len(matrix) < _FEWEST_COMPARED:
        return
    nearest = np.abs(matrix - np.diag(matrix.diagonal())).max(axis=1)
    if np.median(nearest) <= _LEAST_CORRELATION * np.median(matrix.diagonal()):
        warnings.warn(
            "Most inputs covary with no other, so predictions will be the prior's. Is the "
            "lengthscale too small for their scale, as 1 is for pixels from 0 to 255? `fit` "
            "starts from the inputs' own scale.",
            stacklevel=1,
        )
