"""Which training labels are probably wrong."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from bda_jax import metrics
from bda_jax._core import groups as grouping
from bda_jax.heads import Fit
from bda_jax.metrics.uncertainty import label_suspicion
from launch.data.examples import Dataset
from launch.inference.scoring import Scorer
from launch.runtime.console import UserError, notice
from launch.training import run
from launch.workdir.record import Record

DEFAULT_FOLDS = 5


class Audit(NamedTuple):
    """The columns of `launch.audit`, with the most suspect training image first.

    Attributes:
        id: A file's name or a row's number; from the estimator, the image's place in `X`.
        label: The label that it was trained with.
        suggested: The likeliest class, by a fit that never saw the image's group.
        suspicion: 1 minus that fit's probability of `label`; 0 if no other group has the label.
    """

    id: np.ndarray
    label: np.ndarray
    suggested: np.ndarray
    suspicion: Float[np.ndarray, " N"]


def _cross_validated(record: Record, data: Dataset, folds: int) -> Float[np.ndarray, "N K"]:
    """Each training image's log probabilities, from a new run on the other folds."""
    chosen, train, num_classes = record.choice, data.train, record.task.num_classes
    chosen = chosen._replace(config=chosen.config.for_cross_validation())
    fold_of = grouping.folds(train.labels, train.groups, folds)
    log_probs = np.zeros((len(train), num_classes))
    for fold in range(count := fold_of.max() + 1):
        notice(f"Training without fold {fold + 1} of {count}, for {chosen.config.steps:,} steps.")
        kept, left_out = train.take(fold_of != fold), train.take(fold_of == fold)
        counts = tuple(np.bincount(kept.labels, minlength=num_classes).tolist())
        part = data._replace(train=kept, description=data.description._replace(class_counts=counts))
        model, checkpoint = run.in_memory(Record.new(chosen, part.description), part)
        log_probs[fold_of == fold] = model.log_probs(checkpoint.state, left_out.images)
    temperature = metrics.fit_temperature(log_probs, train.labels, grouping.shares(train.groups))
    return metrics.apply_temperature(log_probs, temperature)


def require_folds(folds: int) -> None:
    if not isinstance(folds, int | np.integer) or folds < 2:
        raise UserError(f"The number of folds must be a whole number from 2, given {folds!r}.")


def audit(record: Record, scorer: Scorer, fit: Fit | None, data: Dataset, folds: int) -> Audit:
    """By a fit's own held-out predictions, or else by training the model `folds` times."""
    labels, groups = data.train.labels, data.train.groups
    if fit:
        inputs = scorer.encoder.inputs(data.train.images)
        log_probs = fit.all_held_out(inputs, labels, groups).log_probs
    else:
        log_probs = _cross_validated(record, data, folds)
    is_fair, names = (
        grouping.can_be_held_out(labels, groups),
        np.array(record.data.class_names, object),
    )
    suggested = np.where(is_fair, log_probs.argmax(axis=1), labels)
    # By the logarithm, which still differs where the suspicion has rounded to 1.
    order = np.argsort(is_fair * log_probs[np.arange(len(labels)), labels], kind="stable")
    columns = (
        data.train.ids,
        names[labels],
        names[suggested],
        is_fair * label_suspicion(log_probs, labels),
    )
    return Audit(*(column[order] for column in columns))
