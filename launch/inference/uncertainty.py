"""Label sets, the flag of novelty and decisions: each a small function of held-out predictions."""

import math
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float

from bda_jax import metrics
from bda_jax.metrics.decisions import groups_needed
from launch.inference.scoring import Judged
from launch.runtime.console import UserError, notice
from launch.workdir.reference import HeldOutImages, Reference

DEFAULT_COVERAGE = 0.9
EXPORTED_COVERAGES = 0.8, 0.9, 0.95, 0.99


class Uncertainty(NamedTuple):
    """The columns of `launch.predict --uncertainty`. What a workdir cannot tell is None.

    Attributes:
        log_probs: The classes' log probabilities.
        entropy: Of the probabilities, in nats.
        epistemic: The part of it that more labels could remove. The rest is aleatoric.
        novelty: Larger for an image that is less like the training set.
        is_novel: Whether that is above a threshold which passes 95% of held-out images.
        label_set: Which classes are in each image's conformal set.
    """

    log_probs: Float[np.ndarray, "N K"]
    entropy: Float[np.ndarray, " N"]
    epistemic: Float[np.ndarray, " N"] | None
    novelty: Float[np.ndarray, " N"] | None
    is_novel: Bool[np.ndarray, " N"] | None
    label_set: Bool[np.ndarray, "N K"]


def require_fraction(name: str, value: float) -> None:
    if not 0 < value < 1:
        raise UserError(f"The {name} must be between 0 and 1, given {value}.")


def groups_for(coverage: float) -> int:
    """Return the fewest held-out groups whose conformal quantile is finite."""
    return math.ceil(round(coverage / (1 - coverage), 9))


def num_groups(held_out: HeldOutImages) -> int:
    return len(np.unique(held_out.groups))


def is_novel(judged: Judged, reference: Reference) -> Bool[np.ndarray, " N"] | None:
    threshold = reference.novelty_threshold
    return None if judged.novelty is None or threshold is None else judged.novelty > threshold


def announce_novel(count: int, total: int, is_written: bool) -> None:
    notice(
        f"{count:,} of {total:,} images ({count / total:.0%}) look unlike the "
        "training set, where about 5% of familiar ones would. "
        f"{'is_novel' if is_written else '--uncertainty'} marks them."
    )


def label_sets(
    log_probs: Float[np.ndarray, "N K"], held_out: HeldOutImages, coverage: float
) -> Bool[np.ndarray, "N K"]:
    known = {"labels": held_out.labels, "groups": held_out.groups}
    return metrics.label_sets(log_probs, held_out.set_scores, coverage, **known)


def warn_of_full_sets(held_out: HeldOutImages, coverage: float) -> None:
    needed, count = groups_for(coverage), num_groups(held_out)
    if count < needed:
        notice(
            f"Warning: every label set holds every class. A coverage of {coverage:g} needs "
            f"{needed:,} held-out images of different groups, and the model has {count:,}. "
            "config.val_size holds some out."
        )


def of(judged: Judged, reference: Reference, coverage: float) -> Uncertainty:
    warn_of_full_sets(reference.held_out, coverage)
    log_probs, fraction = judged.log_probs, judged.epistemic_fraction
    entropy = scipy.special.entr(np.exp(log_probs)).sum(axis=1)
    epistemic = None if fraction is None else fraction * entropy
    sets = label_sets(log_probs, reference.held_out, coverage)
    return Uncertainty(
        log_probs, entropy, epistemic, judged.novelty, is_novel(judged, reference), sets
    )


def least_confidence(held_out: HeldOutImages, max_error: float) -> float:
    """Of an accepted image; infinite if none can be promised."""
    if held_out.confidence is None:
        raise UserError(
            "This model was saved without its held-out confidences, which a decision needs. The "
            "command that trained the run saves them."
        )
    fair = held_out.is_familiar
    return metrics.acceptance_threshold(
        held_out.confidence[fair], held_out.is_correct[fair], max_error, held_out.groups[fair]
    )


def warn_of_no_promise(held_out: HeldOutImages, max_error: float) -> None:
    if least_confidence(held_out, max_error) < np.inf:
        return
    is_familiar, needed = held_out.is_familiar, groups_needed(max_error)
    count, reason = len(np.unique(held_out.groups[is_familiar])), "too few of those are right"
    if count < needed:
        reason = f"that takes at least {needed:,}"
    notice(
        f"Every image goes to review, since an error of at most {100 * max_error:g}% cannot be "
        f"promised. The model has {count:,} held-out labels that can test it (one for each group, "
        f"and none for a novel image), and {reason}. Add labels, or allow more error."
    )


def accepted(judged: Judged, reference: Reference, max_error: float) -> Bool[np.ndarray, " N"]:
    """Novel images go to review, as do all if nothing can be promised."""
    warn_of_no_promise(reference.held_out, max_error)
    least = least_confidence(reference.held_out, max_error)
    is_sure, novel = np.exp(judged.log_probs.max(axis=1)) >= least, is_novel(judged, reference)
    return is_sure if novel is None else is_sure & ~novel
