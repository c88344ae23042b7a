"""The object in result.json, which `launch.evaluate` prints too."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from bda_jax import metrics
from bda_jax._core.groups import can_be_held_out
from bda_jax.metrics import diagnostics
from launch.data.examples import Dataset, Examples
from launch.inference import anomalies, uncertainty
from launch.inference.predictor import Predictor
from launch.runtime.console import UserError, notice

_SCORES = "error", "nlpd", "nlpd_misclassified", "ece"


class Scored(NamedTuple):
    """Images with their log probabilities, calibrated and `raw`.

    Attributes:
        by: How training images were held out; None for others.
        with_copies: The scores with the images that were left out as seen, if there are any.
    """

    examples: Examples
    log_probs: Float[np.ndarray, "N K"]
    raw: Float[np.ndarray, "N K"]
    is_novel: Bool[np.ndarray, " N"] | None = None
    by: str | None = None
    with_copies: dict[str, Any] | None = None
    novelty: Float[np.ndarray, " N"] | None = None


def scored(predictor: Predictor, examples: Examples, is_seen: Bool[np.ndarray, " N"]) -> Scored:
    """Without the images that training has seen a copy of, or that a model chose."""
    if len(examples) == 0:
        return Scored(examples, none := np.zeros((0, len(predictor.class_names))), none)
    judged, with_copies = predictor.judge(examples.images), None
    if is_seen.any():
        scores = metrics.classification_scores(judged.log_probs, examples.labels)
        with_copies = {f"{name}_with_copies": scores[name] for name in _SCORES[:2]}
        with_copies |= {"num_copies": int(is_seen.sum())}
    is_fair = ~is_seen & examples.is_random
    judged = jax.tree.map(lambda rows: rows[is_fair], judged)
    is_novel = predictor.saved_reference and uncertainty.is_novel(judged, predictor.saved_reference)
    return Scored(
        examples.take(is_fair),
        judged.log_probs,
        judged.raw,
        is_novel,
        None,
        with_copies,
        judged.novelty,
    )


def held_out(predictor: Predictor, data: Dataset) -> Scored:
    """The test images; without any, a closed-form fit's training images, or else no image."""
    test, train = scored(predictor, data.test, data.is_seen(data.test)), data.train
    if len(test.examples) or not predictor.fit:
        if len(test.examples) == 0:
            notice("Warning: no test image is held out from training, so there are no test scores.")
        return test
    inputs = predictor.encoder.inputs(train.images)
    _, log_probs, novelty = predictor.fit.all_held_out(inputs, train.labels, train.groups)
    is_fair = can_be_held_out(train.labels, train.groups)
    if alone := [predictor.class_names[k] for k in np.unique(train.labels[~is_fair])]:
        notice(
            f"{len(alone):,} classes, such as {alone[0]!r}, have one image or one group of them. "
            "They are learned, but cannot be scored until they have two."
        )
    if not train.is_random.all():
        notice(
            f"The scores rest on the {train.is_random.sum():,} labels that were drawn at random."
        )
    is_fair &= train.is_random
    by = predictor.record.choice.config.held_out_name
    kept, novelty = log_probs[is_fair], None if novelty is None else novelty[is_fair]
    return Scored(train.take(is_fair), kept, kept, None, by, test.with_copies, novelty)


def validated(predictor: Predictor, data: Dataset) -> dict[str, Any]:
    """The validation images' scores, from before any temperature."""
    val = data.unseen(data.val)
    scores = (
        metrics.classification_scores(predictor.judge(val.images).raw, val.labels)
        if len(val)
        else {}
    )
    return {f"val_{name}": scores.get(name) for name in _SCORES[:2]}


def _closer_look(names: tuple[str, ...], scored: Scored) -> dict[str, Any]:
    labels, groups = scored.examples.labels, scored.examples.groups
    is_correct = scored.log_probs.argmax(axis=1) == labels
    figures: dict[str, Any] = {}
    if len(labels):
        balanced = diagnostics.balanced_error(is_correct, labels, groups)
        figures = {
            "error_interval": [*diagnostics.fraction(~is_correct, groups)[1:]],
            "balanced_error": balanced.value,
            "balanced_error_interval": [*balanced[1:]],
        }
    if len(names) == 2:
        figures["auroc"] = diagnostics.auroc(np.diff(scored.log_probs)[:, 0], labels == 1)
    recalls = diagnostics.recalls(is_correct, labels, groups, len(names))
    figures["classes"] = {
        name: {"num_examples": int(np.sum(labels == k)), "recall": recall and recall.value}
        for k, (name, recall) in enumerate(zip(names, recalls, strict=True))
    }
    return figures


def result(
    predictor: Predictor, scored: Scored, validated: dict[str, Any], train: Examples | None
) -> dict[str, Any]:
    """The scores, and the model's objective if `train` is at hand."""
    labels, learned = scored.examples.labels, predictor.learned

    def scores(log_probs: np.ndarray) -> dict[str, float | None]:
        return (
            metrics.classification_scores(log_probs, labels)
            if len(labels)
            else dict.fromkeys(_SCORES)
        )

    figures: dict[str, Any] = {"step": predictor.step, "num_examples": len(labels)}
    figures |= scores(scored.log_probs) | (scored.with_copies or {})
    figures |= {"train_seconds": learned.train_seconds, "wall_seconds": learned.wall_seconds}
    figures |= validated
    if predictor.temperature is not None:
        figures["temperature"] = predictor.temperature
        figures |= {f"{k}_uncalibrated": v for k, v in scores(scored.raw).items() if k != "error"}
    if (name := predictor.record.choice.config.objective_name) and train is not None:
        fit: Any = predictor.fit
        figures[name] = (
            -float(fit.log_evidence)
            if fit
            else predictor.model.objective(predictor.state, train.split)
        )
    for name, value in figures.items():
        if value is not None and not math.isfinite(value):
            raise UserError(f"At step {figures['step']}, {name} is {value}, so there is no result.")
    figures |= {"scored_by": scored.by} if scored.by else {}
    return figures | _closer_look(predictor.class_names, scored)


def summary(result: dict[str, Any]) -> str:
    """The headline, for a person."""
    if "error" not in result:
        return anomalies.summary(result)
    if result["error"] is None:
        return "There are no held-out scores."
    low, high = result["error_interval"]
    auroc = f", AUROC {result['auroc']:.3f}" if result.get("auroc") is not None else ""
    return (
        f"Error {result['error']:.1%} (95% interval {low:.1%} to {high:.1%}), balanced error "
        f"{result['balanced_error']:.1%}{auroc}, on {result['num_examples']:,} held-out images."
    )
