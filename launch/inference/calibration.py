"""The `Reference` by which a model judges new images, from its held-out predictions.

Those are the validation images', and a closed-form fit's own of its training images.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bda_jax import heads, metrics
from bda_jax._core.groups import can_be_held_out
from bda_jax.heads import Fit, HeldOut
from bda_jax.metrics.scores import outcomes
from launch.data import splits
from launch.data.examples import Dataset, Examples
from launch.inference import scoring
from launch.inference.scoring import features_of, latent_of, novelty_of
from launch.models.base import Model
from launch.workdir.reference import HeldOutImages, Reference

PASSING = 0.95
_MOST_EXAMINED = 1000
"""Training images that the GP on a model's features holds."""
_ENOUGH_VALIDATION = 200
"""With fewer validation images, a fit's own held-out predictions join theirs."""


class Examined(NamedTuple):
    """Some training images. `log_probs` are as far out of sample as they can be without training.

    `error` is that of the model's own predictions for them, or None if it left each one out.
    """

    rows: Int[np.ndarray, " N"]
    labels: Int[np.ndarray, " N"]
    log_probs: Float[np.ndarray, "N K"]
    error: float | None

    @property
    def doubted(self) -> Int[np.ndarray, " M"]:
        """The places of those that get another label than theirs, with the most suspect first."""
        wrong = np.flatnonzero(self.log_probs.argmax(axis=1) != self.labels)
        return wrong[np.argsort(self.log_probs[wrong, self.labels[wrong]], kind="stable")]


class _Part(NamedTuple):
    examples: Examples
    log_probs: Float[np.ndarray, "N K"]
    novelty: Float[np.ndarray, " N"]


def _feature_gp(features: np.ndarray, train: Examples, num_classes: int) -> tuple[Fit, np.ndarray]:
    """The GP on up to 1,000 of them, and each one's novelty without its group, or else NaN."""
    rows, novelty = (
        splits.stratified_rows(train.labels, _MOST_EXAMINED),
        np.full(len(train), np.nan),
    )
    options: Any = {"groups": train.groups[rows], "num_classes": num_classes}
    gp = heads.feature_gp(features[rows], train.labels[rows], **options)
    novelty[rows] = gp.held_out().variance
    if (is_apart := ~np.isin(train.groups, train.groups[rows])).any():
        novelty[is_apart] = latent_of(gp, features[is_apart])[1].mean(axis=1)
    return gp, novelty


def _left_out(
    model: Model, data: Dataset, held_out: HeldOut, reference: Reference
) -> tuple[Reference, Examined, _Part]:
    """Examine the training images by the model's own held-out predictions."""
    rows, log_probs, novelty = held_out
    train, gp, scale = data.train.take(rows), None, model.logit_scale
    if novelty is None:
        features = features_of(model.joined_outputs(train.images), train.images)
        gp, novelty = _feature_gp(features, train, log_probs.shape[1])
        scale = float(np.exp(gp.link.log_scale))
    is_fair = can_be_held_out(data.train.labels, data.train.groups)[rows]
    counts = is_fair & train.is_random
    return (
        reference._replace(logit_scale=scale, feature_gp=gp),
        Examined(rows[is_fair], train.labels[is_fair], log_probs[is_fair], None),
        _Part(train.take(counts), log_probs[counts], novelty[counts]),
    )


def _in_sample(
    model: Model, data: Dataset, reference: Reference
) -> tuple[Reference, Examined, _Part]:
    """Examine training images that the model has seen, for want of held-out predictions."""
    train = data.train.take(rows := splits.stratified_rows(data.train.labels, _MOST_EXAMINED))
    outputs = model.joined_outputs(train.images)
    log_probs = scoring.calibrated(outputs, Reference(temperature=reference.temperature))
    novelty = novelty_of(outputs, None)
    error = float(np.mean(log_probs.argmax(axis=1) != train.labels))
    if novelty is None:
        gp, novelty = _feature_gp(features_of(outputs, train.images), train, log_probs.shape[1])
        reference = reference._replace(logit_scale=float(np.exp(gp.link.log_scale)), feature_gp=gp)
        # A network repeats its training labels, right or wrong, so the GP is asked instead.
        log_probs = gp.held_out().log_probs
    return (
        reference,
        Examined(rows, train.labels, log_probs, error),
        _Part(train, log_probs, novelty),
    )


def novelty_threshold(
    novelty: Float[np.ndarray, " N"], groups: Int[np.ndarray, " N"]
) -> float | None:
    """Return the threshold that passes 95% of these held-out images. NaN stands for unknown."""
    if not (is_known := np.isfinite(novelty)).any():
        return None
    quantile = metrics.conformal_quantile(novelty[is_known], PASSING, groups[is_known])
    # Too few images for that quantile pass a little less at their largest score.
    return min(quantile, float(np.nanmax(novelty)))


def _novelty_threshold(parts: list[_Part]) -> float | None:
    novelty = np.concatenate([part.novelty for part in parts])
    return novelty_threshold(novelty, np.concatenate([part.examples.groups for part in parts]))


def _held_out_images(parts: list[_Part], threshold: float | None) -> HeldOutImages:
    labels = np.concatenate([part.examples.labels for part in parts])
    groups = np.concatenate([part.examples.groups for part in parts])
    novelty = np.concatenate([part.novelty for part in parts])
    seen = outcomes(np.concatenate([part.log_probs for part in parts]), labels)
    confidence = np.where(novelty > (threshold or np.inf), 0, seen.confidence)
    return HeldOutImages(seen.nll, seen.correct, confidence, labels, groups)


def calibrated(
    model: Model, data: Dataset, scaling: Reference | None = None
) -> tuple[Reference, Examined]:
    """Fit a classifier's thresholds, and unless they are given its temperature and its link."""
    val = data.unseen(data.val)
    outputs = model.joined_outputs(val.images) if len(val) else None
    scaling = scaling or model.scaling(outputs, val)
    held_out = model.held_out(data.train)
    if len(held_out.rows):
        reference, examined, own = _left_out(model, data, held_out, scaling)
    else:
        reference, examined, own = _in_sample(model, data, scaling)

    parts, gp = [], reference.feature_gp
    if outputs:
        on_features = latent_of(gp, features_of(outputs, val.images)) if gp else None
        log_probs = scoring.calibrated(outputs, reference)
        parts.append(_Part(val, log_probs, novelty_of(outputs, on_features)))
    if len(held_out.rows) and len(val) < _ENOUGH_VALIDATION and len(own.examples):
        parts.append(own)
    threshold = _novelty_threshold(parts or [own])
    reference = reference._replace(novelty_threshold=threshold)
    if parts:
        reference = reference._replace(held_out=_held_out_images(parts, threshold))
    return reference.knowing(data), examined
