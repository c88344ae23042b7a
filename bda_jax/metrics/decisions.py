"""Which predictions can be left unchecked, at a promised error (Angelopoulos et al., 2021)."""

import math

import numpy as np
import scipy
from jaxtyping import ArrayLike, Bool, Float

from bda_jax._core.groups import numbered, shares

_RISK = 0.1
_MOST_STARTS = 3


def groups_needed(max_error: float, risk: float = _RISK) -> int:
    """The fewest held-out examples, all of them right, that can back the promise."""
    return math.ceil(math.log(risk) / math.log1p(-max_error))


def acceptance_threshold(
    confidence: Float[ArrayLike, " N"],
    is_correct: Bool[ArrayLike, " N"],
    max_error: float,
    groups: ArrayLike | None = None,
) -> float:
    """Return the confidence above which the error is at most `max_error`, 9 times in 10.

    The result is infinite if the held-out examples support no such threshold.

    Held-out examples are taken from the most confident down, and each count gets a binomial test
    of the promise, in which a group counts once. Stopping at the first failure needs no correction.
    One early mistake would end that, so up to three such runs start at different counts, and share
    the risk.
    """
    if not 0 < max_error < 1:
        raise ValueError(f"expected a max_error between 0 and 1, given {max_error}")
    levels, places = np.unique(-np.asarray(confidence, float), return_inverse=True)
    weights = shares(numbered(groups, len(places)))
    counts = np.bincount(places, weights).cumsum()
    errors = np.bincount(places, weights * ~np.asarray(is_correct)).cumsum()
    multiple = round(weights.sum(), 6) / groups_needed(max_error)
    if multiple < 1:
        return math.inf
    runs, best = min(int(math.log2(multiple)) + 1, _MOST_STARTS), math.inf
    passes = scipy.special.betainc(counts - errors, errors + 1, 1 - max_error) <= _RISK / runs
    for start in np.geomspace(groups_needed(max_error, _RISK / runs), 0.7 * counts[-1], runs):
        first = int(np.searchsorted(counts, start - 1e-6))
        if length := int(np.append(passes[first:], False).argmin()):
            best = min(best, -levels[first + length - 1])
    return float(best)
