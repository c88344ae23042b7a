"""A GP's predictions for its own examples, each given those outside its group."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
from jaxtyping import ArrayLike, Bool, Float

from bda_jax._core.groups import numbered


def leave_groups_out(
    targets: Float[ArrayLike, "N K"],
    alpha: Float[ArrayLike, "N K"],
    precision: Callable[[np.ndarray], Any],
    groups: ArrayLike | None,
) -> tuple[Float[ArrayLike, "N K"], Float[ArrayLike, " N"]]:
    """The targets' means y_g - P_gg^-1 alpha_g and variances diag(P_gg^-1), for each group g.

    P is the inverse of the targets' covariance, and alpha = P y. This is the block form of
    equation 5.12 of Rasmussen and Williams (2006). It takes NumPy's arrays or JAX's.

    Args:
        precision: From the rows [G, S] of G groups of one size to their blocks P_gg [G, S, S].
    """
    weights: Any = alpha
    xp, numbers = weights.__array_namespace__(), numbered(groups, len(weights))
    sizes = np.bincount(numbers)[numbers]
    order, changes, variances = np.lexsort([numbers, sizes]), [], []
    for size in np.unique(sizes):
        rows = order[sizes[order] == size].reshape(-1, size)
        covariance = xp.linalg.inv(precision(rows))
        change = covariance * weights[rows] if size == 1 else covariance @ weights[rows]
        changes.append(change.reshape(rows.size, -1))
        variances.append(xp.linalg.diagonal(covariance).reshape(-1))
    places = np.argsort(order)
    return targets - xp.concat(changes)[places], xp.concat(variances)[places]


def blocks_of(matrix: Any) -> Callable[[np.ndarray], Any]:
    """The `precision` of `leave_groups_out`, from the whole of P."""
    return lambda rows: matrix[rows[:, :, None], rows[:, None, :]]


def downdate(
    factor: Float[ArrayLike, "N N"], is_absent: Bool[np.ndarray, " N"]
) -> Float[np.ndarray, "N G"]:
    """R for which P - R R^T is the precision without some examples g: R R^T = P_:g P_gg^-1 P_g:.

    It serves any input, where `leave_groups_out` serves the absent examples themselves. `factor`
    is the lower Cholesky factor of P's inverse.
    """
    units = np.arange(len(is_absent))[:, None] == np.flatnonzero(is_absent)
    columns = scipy.linalg.cho_solve((factor, True), units.astype(np.float32))
    block = np.linalg.cholesky(columns[is_absent].astype(float))
    return (columns @ np.linalg.inv(block).T).astype(np.float32)
