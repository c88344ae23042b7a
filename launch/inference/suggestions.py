"""Which images to label next, by a run's model or by a quick one on their class tokens."""

from typing import Any

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from bda_jax import metrics
from bda_jax.gp.held_out import blocks_of, leave_groups_out
from bda_jax.gp.link import USUAL_SCALE
from bda_jax.heads import text
from bda_jax.heads.exact import solved
from launch.data import splits
from launch.data.examples import Pixels, digests_of
from launch.features import near_copies
from launch.inference import scoring, uncertainty
from launch.models.base import Model
from launch.runtime.console import UserError, notice
from launch.workdir.reference import Reference

_MOST_LABELS = 1000
_NOISE = 0.05


def require_count(count: int) -> None:
    if not isinstance(count, int | np.integer) or count < 1:
        raise UserError(f"The count must be a whole number from 1, given {count!r}.")


def standardised(
    vectors: Float[np.ndarray, "N D"], embedding_size: int = 0
) -> Float[np.ndarray, "N D"]:
    """Of norm 1, in which the token and any embedding after it have equal shares."""
    x = np.asarray(vectors, np.float32)
    x = (x - x.mean(axis=0)) / (x.std(axis=0) + 1e-6)
    parts = np.split(x, [-embedding_size] if embedding_size else [], axis=1)
    for part in parts:
        part /= np.sqrt(len(parts) * np.vecdot(part, part) + 1e-12)[:, None]
    return x


def zero_shot(vectors: Float[np.ndarray, "N D"], directions: Any) -> Any:
    """`text.zero_shot` of vectors that end in their embeddings; None without `directions`."""
    if directions is None:
        return None
    return text.zero_shot(vectors[:, -directions.shape[1] :], directions)


def guessed(
    features: Float[np.ndarray, "N D"],
    labels: Int[np.ndarray, " N"],
    num_classes: int,
    scores: Float[np.ndarray, "N K"] | None = None,
    held_out_by: Int[np.ndarray, " N"] | None = None,
) -> Float[np.ndarray, "N K"] | None:
    """Log probabilities by a GP with the kernel exp(a.b - 1), given the labels that are not -1.

    The `zero_shot` scores are its prior mean, and serve alone until there are as many labels as
    classes. Without them, it is None until two classes have a label. Given the groups
    `held_out_by`, a labelled image is predicted without its own group's labels.
    """
    rows = np.flatnonzero(labels >= 0)
    if scores is not None and len(rows) < num_classes:
        return np.log(np.maximum(scores + 1 / num_classes, 1e-9))
    if scores is None and len(np.unique(labels[rows])) < 2:
        return None
    rows = rows[splits.stratified_rows(labels[rows], _MOST_LABELS)]
    cross, count = np.exp(features @ features[rows].T - 1), len(rows)
    targets = np.eye(num_classes, dtype=np.float32)[labels[rows]] - 1 / num_classes
    precision = solved(cross[rows] + _NOISE * np.eye(count), targets).precision
    prior = np.zeros((len(labels), num_classes), np.float32)
    if scores is not None:
        prior += scores * text.coefficient(scores[rows], targets, precision / targets.var())
    mean = prior + cross @ (alpha := precision @ (targets - prior[rows]))
    if held_out_by is not None:
        mean[rows] = leave_groups_out(targets, alpha, blocks_of(precision), held_out_by[rows])[0]
    if scores is None:
        mean[:, np.bincount(labels[rows], minlength=num_classes) == 0] = -1
    return scipy.special.log_softmax(USUAL_SCALE * mean, axis=1)


def chosen(
    log_probs: Float[np.ndarray, "N K"] | None,
    features: Float[np.ndarray, "N D"],
    groups: Int[np.ndarray, " N"],
    is_done: Bool[np.ndarray, " N"],
    count: int,
    labelled: Float[np.ndarray, "L D"] | None = None,
) -> Int[np.ndarray, " M"]:
    """Up to `count` rows, best first: one of a group, and none of a group with one that is done.

    Once every group has such a one, any other row may follow. Without labels, the forms of one
    template are a group, and each still needs a label.
    """
    rows = np.sort(np.unique(groups, return_index=True)[1])
    rows = rows[~np.isin(groups[rows], groups[is_done])]
    if len(rows) == 0:
        rows = np.flatnonzero(~is_done)
    if len(rows) == 0:
        return rows
    labelled = features[is_done] if labelled is None else np.vstack([features[is_done], labelled])
    own = None if log_probs is None else log_probs[rows]
    return rows[metrics.select_batch(own, features[rows], min(count, len(rows)), labelled=labelled)]


def checked(rows: Int[np.ndarray, " M"], count: int) -> Int[np.ndarray, " M"]:
    if len(rows) == 0:
        raise UserError("Every image has a label already. Give images that have none.")
    if len(rows) < count:
        notice(
            f"Warning: there are {len(rows):,} images to choose from, fewer than the {count:,} "
            "asked for. Labelled images and near copies do not count."
        )
    return rows


def suggest(
    model: Model, reference: Reference, images: Pixels, count: int
) -> Int[np.ndarray, " M"]:
    """Rows of `images`, by a run's model. An unfamiliar image counts as wholly uncertain."""
    require_count(count)
    judged = scoring.judge(model, images, reference, with_features=True)
    assert judged.features is not None
    log_probs = judged.log_probs
    if (is_novel := uncertainty.is_novel(judged, reference)) is not None:
        log_probs = np.where(is_novel[:, None], -np.log(log_probs.shape[1]), log_probs)
    return covering(model, reference, images, judged.features, log_probs, count)


def covering(
    model: Model,
    reference: Reference,
    images: Pixels,
    features: Float[np.ndarray, "N D"],
    log_probs: Float[np.ndarray, "N K"] | None,
    count: int,
) -> Int[np.ndarray, " M"]:
    """Rows of `images` that cover what the model's training images do not, by its `features`."""
    groups = near_copies.of_unlabelled(images, model.record.choice.config, model.encoder)
    is_own = np.isin(digests_of(images), reference.digests)
    gp = reference.feature_gp
    labelled: Any = gp.posterior.inputs if gp else model.training_features()
    return checked(chosen(log_probs, features, groups, is_own, count, labelled), count)
