"""The `Reference` by which a model judges new images, from its held-out predictions.

Those are the validation images', and a closed-form fit's own of its training images.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from bda_jax import heads, metrics
from bda_jax._core.groups import can_be_held_out
from bda_jax.gp.link import USUAL_SCALE, fit_link
from bda_jax.heads import Fit
from bda_jax.metrics.scores import outcomes
from launch.data import splits
from launch.data.examples import Dataset, Examples
from launch.features.outputs import Outputs
from launch.inference.scoring import Scorer, features_of, latent_of, novelty_of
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
    log_probs: Float[np.ndarray, "N K"]
    error: float | None


class _Part(NamedTuple):
    examples: Examples
    log_probs: Float[np.ndarray, "N K"]
    novelty: Float[np.ndarray, " N"]


def _outputs(scorer: Scorer, examples: Examples) -> Outputs:
    parts = (outputs for _, outputs in scorer.batches(examples.images))
    return jax.tree.map(lambda *each: np.concatenate(each), *parts)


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


def _of_fit(scorer: Scorer, fit: Fit, data: Dataset) -> tuple[Reference, Examined, _Part]:
    inputs, (rows, log_probs, novelty) = scorer.encoder.inputs(data.train.images), fit.held_out()
    if len(rows) == 0:  # Format 2's sparse fits kept none.
        rows, log_probs, novelty = fit.all_held_out(inputs, data.train.labels, data.train.groups)
    train, gp = data.train.take(rows), None
    if novelty is None:
        gp, novelty = _feature_gp(np.asarray(fit.features(inputs[rows])), train, log_probs.shape[1])
    is_fair = can_be_held_out(data.train.labels, data.train.groups)[rows]
    reference = Reference(logit_scale=float(np.exp((gp or fit).link.log_scale)), feature_gp=gp)
    examined, counts = Examined(rows[is_fair], log_probs[is_fair], None), is_fair & train.is_random
    return reference, examined, _Part(train.take(counts), log_probs[counts], novelty[counts])


def _of_steps(scorer: Scorer, data: Dataset) -> tuple[Reference, Examined, _Part]:
    train = data.train.take(rows := splits.stratified_rows(data.train.labels, _MOST_EXAMINED))
    outputs = _outputs(scorer, train)
    log_probs, novelty = (
        scorer.calibrated(outputs, reference := Reference()),
        novelty_of(outputs, None),
    )
    error = float(np.mean(log_probs.argmax(axis=1) != train.labels))
    if outputs.latent is None:
        gp, novelty = _feature_gp(features_of(outputs, train.images), train, log_probs.shape[1])
        scale = float(np.exp(gp.link.log_scale))
        # A network repeats its training labels, right or wrong, so the GP is asked instead.
        reference, log_probs = Reference(None, scale, feature_gp=gp), gp.held_out().log_probs
    return reference, Examined(rows, log_probs, error), _Part(train, log_probs, novelty)


def calibrated(
    scorer: Scorer, config: Any, fit: Fit | None, data: Dataset
) -> tuple[Reference, Examined]:
    reference, examined, own = _of_fit(scorer, fit, data) if fit else _of_steps(scorer, data)
    val, parts, gp = data.unseen(data.val), [], reference.feature_gp
    outputs = _outputs(scorer, val) if len(val) else None
    if not fit:
        reference = reference._replace(link=_link(scorer, config, outputs, val, data))
    if outputs:
        novelty = novelty_of(outputs, gp and latent_of(gp, features_of(outputs, val.images)))
        parts.append(_Part(val, scorer.calibrated(outputs, reference), novelty))
    if fit and len(val) < _ENOUGH_VALIDATION and len(own.examples):
        parts.append(own)

    def joined(parts: list[_Part], name: str) -> np.ndarray:
        return np.concatenate([getattr(p if name in p._fields else p[0], name) for p in parts])

    novelty, groups = (joined(parts or [own], name) for name in ("novelty", "groups"))
    if (is_known := np.isfinite(novelty)).any():
        # Too few images for that quantile pass a little less at their largest score.
        quantile = metrics.conformal_quantile(novelty[is_known], PASSING, groups[is_known])
        reference = reference._replace(novelty_threshold=min(quantile, float(np.nanmax(novelty))))
    if parts:
        seen = outcomes(joined(parts, "log_probs"), labels := joined(parts, "labels"))
        confidence = np.where(novelty > (reference.novelty_threshold or np.inf), 0, seen.confidence)
        held_out = HeldOutImages(seen.nll, seen.correct, confidence, labels, groups)
        reference = reference._replace(held_out=held_out)
    return reference.knowing(data), examined


def _link(
    scorer: Scorer, config: Any, outputs: Outputs | None, val: Examples, data: Dataset
) -> Any:
    """After gradient steps: a GP's fall back, a calibrated network's floor, and equal recall."""
    counts = np.array(data.description.class_counts)
    scores = (outputs.log_probs if outputs else np.zeros((0, len(counts)))) / USUAL_SCALE
    variance = outputs.latent[1] if outputs and outputs.latent else None
    options: Any = {"equal_recall": config.equal_recall, "scale": USUAL_SCALE}
    link = fit_link(
        scores / (scorer.temperature or 1), variance, val.labels, val.groups, counts, **options
    )
    return link if scorer.temperature else link.replace(floor=np.float32(0))
