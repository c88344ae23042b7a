"""Which examples a GP on tokens holds, and how any others inform it through those."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int

from bda_jax._core.checks import require_at_least
from bda_jax._core.groups import Groups, stratified_order
from bda_jax.heads.batches import covariance, diagonal, in_batches, in_tiles, prepared
from bda_jax.heads.fit import Inputs
from bda_jax.heads.observations import Direct, Observations, Projected

_FEWEST_EVIDENCE_EXAMPLES, _MOST_EVIDENCE_EXAMPLES = 16, 1000
_READ_AT_ONCE = 1024


def _firsts_first(
    labels: Int[np.ndarray, " N"], groups: Groups
) -> tuple[Int[np.ndarray, " N"], int]:
    """Return the rows with one of each group and label first, and the number of those.

    Both parts have the classes in proportion.
    """
    order = stratified_order(labels, groups)
    pairs = np.array([labels[order], groups[order]])
    firsts = np.sort(np.unique(pairs, axis=1, return_index=True)[1])
    others = np.delete(order, firsts)
    if len(others):
        others = others[stratified_order(labels[others], np.arange(len(others)))]
    return np.concatenate([order[firsts], others]), len(firsts)


def held_and_weighed(
    labels: Int[np.ndarray, " N"], groups: Groups, num_inducing: int
) -> tuple[Int[np.ndarray, " M"], Int[np.ndarray, " R"]]:
    """Return the rows that a fit holds, and those whose evidence sets its kernel's weights."""
    require_at_least(2, num_inducing=num_inducing)
    order, num_firsts = _firsts_first(labels, groups)
    # With an object's further images, the evidence would reward whatever matches those.
    num_weighed = num_firsts if num_firsts >= _FEWEST_EVIDENCE_EXAMPLES else len(order)
    weighed = order[: min(num_weighed, _MOST_EVIDENCE_EXAMPLES)]
    return np.sort(order[:num_inducing]), np.sort(weighed)


def observations_of(
    targets: Float[np.ndarray, "N K"],
    noise: float,
    kernel: Any,
    inputs: Inputs,
    held: Int[np.ndarray, " M"],
    x: Any,
    gram: Float[np.ndarray, "M M"],
) -> Observations:
    """Return what all targets say of the `held` rows, whose prepared inputs are `x`."""
    if len(held) == len(inputs):
        return Direct(targets, noise)
    cross = np.empty((len(inputs), len(held)), np.float32)
    variances = np.empty(len(inputs), np.float32)
    cross[held], variances[held] = gram, gram.diagonal()
    others = np.setdiff1d(np.arange(len(inputs)), held)
    for first in range(0, len(others), _READ_AT_ONCE):
        rows = others[first : first + _READ_AT_ONCE]
        some = in_batches(prepared, kernel, inputs, rows)
        cross[rows] = in_tiles(covariance, kernel, some, x)
        variances[rows] = in_batches(diagonal, kernel, some, np.arange(len(rows)))
    return Projected(targets, noise, cross, variances, held)
