"""When to stop: how many of the download's guesses are wrong, and what more checks would leave."""

import bisect
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bda_jax._core.groups import Groups
from bda_jax.metrics.diagnostics import Estimate
from bda_jax.metrics.mistakes import count_mistakes, expected_error, fit_error_curve

FEWEST_RANDOM = 20
_MOST_TO_CHECK = 54
"""Three screenfuls, after which the model has learned enough to be asked again."""


class Evidence(NamedTuple):
    """What is known of each image's guess by the full fit, which is held out if it has a label.

    Attributes:
        confidence: The guess's probability by the quick model, also held out. The full fit's own
            will not do: it learns from its guesses, and so is surer of those than of held-out ones.
        is_open: The guess is in the download.
        is_scored: It has a label that was asked for alone, whether or not the guess was right.
        is_wrong: The guess differs from the label.
        was_wrong: It differs from the label that was given before the model disputed it.
    """

    confidence: Float[np.ndarray, " N"]
    is_open: Bool[np.ndarray, " N"]
    is_scored: Bool[np.ndarray, " N"]
    is_random: Bool[np.ndarray, " N"]
    is_wrong: Bool[np.ndarray, " N"]
    was_wrong: Bool[np.ndarray, " N"]
    groups: Groups


class Outlook(NamedTuple):
    """The answers, each with a 95% interval.

    Attributes:
        wrong: The number of wrong guesses in the download.
        error: The fraction of wrong guesses on new images.
        num_needed: The checks after which the upper end of `wrong` is within the target.
        to_check: The rows of the first of those, the least sure first.
        after_check: `wrong`, once these have been checked.
    """

    wrong: Estimate
    error: Estimate
    num_needed: int
    to_check: Int[np.ndarray, " M"]
    after_check: Estimate
    num_guesses: int
    num_scored: int
    num_random: int

    def figures(self) -> dict[str, Any]:
        counts = {"guesses": self.num_guesses, "scored": self.num_scored, "random": self.num_random}
        return {"wrong": self.wrong._asdict(), "error": self.error._asdict(), **counts}


def outlook(evidence: Evidence, target: int) -> Outlook | None:
    """Return None until there are enough random labels."""
    confidence, is_open, is_scored, is_random, is_wrong, was_wrong, groups = evidence
    if (num_random := int(np.sum(is_scored & is_random))) < FEWEST_RANDOM:
        return None
    # People correct the labels that the model disputes, and not those that it shares a mistake
    # with. So a correction lowers only the intervals' lower ends.
    cautious, hopeful = (
        fit_error_curve(confidence[is_scored], wrong[is_scored], groups[is_scored])
        for wrong in (is_wrong | was_wrong, is_wrong)
    )
    # A held-out guess had no label of its group to go by, so one that has may be much better.
    is_alone = ~np.isin(groups, groups[~is_open])
    least_sure = np.flatnonzero(is_open)[np.argsort(confidence[is_open], kind="stable")]

    def wrong_after(num_checked: int) -> Estimate:
        rows = least_sure[num_checked:]
        alone = rows[is_alone[rows]]
        wrong = count_mistakes(cautious, confidence[rows], groups[rows])
        low = count_mistakes(hopeful, confidence[alone], groups[alone]).low
        return wrong._replace(low=min(low, wrong.low))

    counts = range(len(least_sure))
    num_needed = bisect.bisect_left(counts, True, key=lambda x: wrong_after(x).high <= target)
    to_check = least_sure[: min(num_needed, _MOST_TO_CHECK)]
    error = expected_error(cautious, confidence, groups)
    return Outlook(
        wrong=wrong_after(0),
        error=error._replace(low=min(error.low, expected_error(hopeful, confidence, groups).low)),
        num_needed=num_needed,
        to_check=to_check,
        after_check=wrong_after(len(to_check)),
        num_guesses=len(least_sure),
        num_scored=int(is_scored.sum()),
        num_random=num_random,
    )
