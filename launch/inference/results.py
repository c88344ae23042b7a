"""A classifier's result.json, which `launch.evaluate` prints too."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from bda_jax import metrics
from bda_jax._core.groups import can_be_held_out
from bda_jax.metrics import diagnostics
from launch.data.examples import Dataset, Examples
from launch.inference import scoring, uncertainty
from launch.inference.scoring import Judged
from launch.models.base import Model
from launch.runtime.console import UserError, notice
from launch.workdir.reference import Reference

_SCORES = "error", "nlpd", "nlpd_misclassified", "ece"
_CLASSES_FOR_TOP_5 = 10


class Scored(NamedTuple):
    """Images with their log probabilities, calibrated and `raw`.

    Attributes:
        by: How training images were held out; None for others.
        with_copies: The scores with the images that were left out as seen, if there are any.
        chosen: The held-out images that were picked for labelling, if any. No score counts them.
    """

    examples: Examples
    log_probs: Float[np.ndarray, "N K"]
    raw: Float[np.ndarray, "N K"]
    is_novel: Bool[np.ndarray, " N"] | None = None
    by: str | None = None
    with_copies: dict[str, Any] | None = None
    novelty: Float[np.ndarray, " N"] | None = None
    chosen: "Scored | None" = None


def _chosen(
    examples: Examples, log_probs: Float[np.ndarray, "N K"], is_held_out: Bool[np.ndarray, " N"]
) -> Scored | None:
    rows = is_held_out & ~examples.is_random
    return Scored(examples.take(rows), log_probs[rows], log_probs[rows]) if rows.any() else None


def scored(
    model: Model, reference: Reference, examples: Examples, is_seen: Bool[np.ndarray, " N"]
) -> Scored:
    """Predict the images, without those that training has seen a copy of, or that a model chose."""
    if len(examples) == 0:
        none = np.zeros((0, model.record.task.num_classes))
        return Scored(examples, none, none)
    judged = scoring.judge(model, examples.images, reference)
    return of_judged(judged, reference, examples, is_seen)


def of_judged(
    judged: Judged, reference: Reference, examples: Examples, is_seen: Bool[np.ndarray, " N"]
) -> Scored:
    """`scored`, given the model's outputs for all the images."""
    with_copies = None
    if is_seen.any():
        scores = metrics.classification_scores(judged.log_probs, examples.labels)
        with_copies = {f"{name}_with_copies": scores[name] for name in ("error", "nlpd")}
        with_copies |= {"num_copies": int(is_seen.sum())}
    is_fair, chosen = ~is_seen & examples.is_random, _chosen(examples, judged.log_probs, ~is_seen)
    judged = jax.tree.map(lambda rows: rows[is_fair], judged)
    return Scored(
        examples.take(is_fair),
        judged.log_probs,
        judged.raw,
        is_novel=uncertainty.is_novel(judged, reference),
        with_copies=with_copies,
        novelty=judged.novelty,
        chosen=chosen,
    )


def held_out(model: Model, reference: Reference, data: Dataset) -> Scored:
    """Predict the test images; without any, the training images that the model can leave out."""
    test, train = scored(model, reference, data.test, data.is_seen(data.test)), data.train
    if len(test.examples):
        return test
    rows, log_probs, novelty = model.held_out(train, every_image=True)
    if len(rows) == 0:
        notice("Warning: no test image is held out from training, so there are no test scores.")
        return test
    is_fair = can_be_held_out(train.labels, train.groups)
    if alone := [data.description.class_names[k] for k in np.unique(train.labels[~is_fair])]:
        notice(
            f"{len(alone):,} classes, such as {alone[0]!r}, have one image or one group of them. "
            "They are learned, but cannot be scored until they have two."
        )
    if not train.is_random.all():
        notice(
            f"The scores rest on the {train.is_random.sum():,} labels that were drawn at random."
        )
    chosen = _chosen(train, log_probs, is_fair)
    is_fair &= train.is_random
    return Scored(
        train.take(is_fair),
        log_probs[is_fair],
        log_probs[is_fair],
        by=model.record.choice.config.held_out_name,
        with_copies=test.with_copies,
        novelty=None if novelty is None else novelty[is_fair],
        chosen=chosen,
    )


def validated(model: Model, data: Dataset) -> dict[str, Any]:
    """Score the validation images, before any temperature."""
    val, scores = data.unseen(data.val), {}
    if len(val):
        log_probs = model.joined_outputs(val.images).log_probs
        scores = metrics.classification_scores(log_probs, val.labels)
    return {f"val_{name}": scores.get(name) for name in ("error", "nlpd")}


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
    if len(labels) and len(names) >= _CLASSES_FOR_TOP_5:
        likeliest = np.argsort(-scored.log_probs, axis=1, kind="stable")[:, :5]
        figures["top_5_error"] = float(np.mean((likeliest != labels[:, None]).all(axis=1)))
    if len(names) == 2:
        figures["auroc"] = diagnostics.auroc(np.diff(scored.log_probs)[:, 0], labels == 1)
    recalls = diagnostics.recalls(is_correct, labels, groups, len(names))
    figures["classes"] = {
        name: {"num_examples": int(np.sum(labels == k)), "recall": recall and recall.value}
        for k, (name, recall) in enumerate(zip(names, recalls, strict=True))
    }
    return figures


def result(
    model: Model,
    reference: Reference,
    scored: Scored,
    validated: dict[str, Any],
    train: Examples | None,
) -> dict[str, Any]:
    """Gather the scores, and the model's objective if `train` is at hand."""
    labels = scored.examples.labels

    def scores(log_probs: np.ndarray) -> dict[str, float | None]:
        if len(labels) == 0:
            return dict.fromkeys(_SCORES)
        return metrics.classification_scores(log_probs, labels)

    figures: dict[str, Any] = {"step": model.step, "num_examples": len(labels)}
    figures |= scores(scored.log_probs) | (scored.with_copies or {}) | model.times() | validated
    if reference.temperature is not None:
        figures["temperature"] = reference.temperature
        figures |= {f"{k}_uncalibrated": v for k, v in scores(scored.raw).items() if k != "error"}
    if (name := model.record.choice.config.objective_name) and train is not None:
        figures[name] = model.objective(train)
    for name, value in figures.items():
        if value is not None and not math.isfinite(value):
            raise UserError(f"At step {figures['step']}, {name} is {value}, so there is no result.")
    if scored.by:
        figures["scored_by"] = scored.by
    return figures | _closer_look(model.record.data.class_names, scored)


def scored_images(result: dict[str, Any]) -> str:
    """Say which images a result's scores are from."""
    if by := result.get("scored_by"):
        return f"{result['num_examples']:,} training images, by {by}"
    return f"{result['num_examples']:,} held-out images"


def summary(result: dict[str, Any]) -> str:
    """The headline, for a person. Papers score every test image, so that figure is given too."""
    sentences = ["There are no held-out scores."]
    if result["error"] is not None:
        low, high = result["error_interval"]
        auroc = f", AUROC {result['auroc']:.3f}" if result.get("auroc") is not None else ""
        top_5 = f", top-5 error {result['top_5_error']:.1%}" if "top_5_error" in result else ""
        sentences = [
            f"Error {result['error']:.1%} (95% interval {low:.1%} to {high:.1%}), balanced error "
            f"{result['balanced_error']:.1%}{auroc}{top_5}, on {scored_images(result)}."
        ]
    if "num_copies" in result:
        sentences.append(
            f"On all test images, with the {result['num_copies']:,} that copy a training image or "
            f"share its group, the error is {result['error_with_copies']:.1%}."
        )
    return " ".join(sentences)
