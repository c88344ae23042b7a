"""Which training labels are probably wrong."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from bda_jax._core.groups import can_be_held_out
from bda_jax.metrics.uncertainty import label_suspicion
from launch.data.examples import Dataset
from launch.models.base import Model
from launch.runtime.console import UserError

DEFAULT_FOLDS = 5


class Audit(NamedTuple):
    """The columns of `launch.audit`, with the most suspect training image first.

    Attributes:
        id: A file's name or a row's number; from the estimator, the image's place in `X`.
        label: The label that it was trained with.
        suggested: The likeliest class, or the value, by a fit that never saw the image's group.
        suspicion: 1 minus that fit's probability of `label`; 0 if no other group has the label.
            For a number, that fit's probability of a value nearer to `suggested` than `label` is.
    """

    id: np.ndarray
    label: np.ndarray
    suggested: np.ndarray
    suspicion: Float[np.ndarray, " N"]


def require_folds(folds: int) -> None:
    if not isinstance(folds, int | np.integer) or folds < 2:
        raise UserError(f"The number of folds must be a whole number from 2, given {folds!r}.")


def audit(model: Model, data: Dataset, folds: int, load_whole: Callable[[], Dataset]) -> Audit:
    """Rank the training images by the probability of their labels, given the other groups."""
    labels, names = data.train.labels, np.array(data.description.class_names, object)
    log_probs = model.cross_validated(data, folds, load_whole)
    is_fair = can_be_held_out(labels, data.train.groups)
    suggested = np.where(is_fair, log_probs.argmax(axis=1), labels)
    suspicion = np.where(is_fair, label_suspicion(log_probs, labels), 0)
    # By the logarithm, which still differs where the suspicion has rounded to 1.
    of_label = np.where(is_fair, log_probs[np.arange(len(labels)), labels], 0)
    order = np.argsort(of_label, kind="stable")
    return Audit(
        data.train.ids[order], names[labels[order]], names[suggested[order]], suspicion[order]
    )
