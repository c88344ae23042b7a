"""Gathers what page.html shows, and writes the report."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy
from jaxtyping import Float, Int

from bda_jax.metrics import diagnostics
from bda_jax.metrics.scores import outcomes
from launch.data.arrays import Split
from launch.data.examples import Dataset, Examples
from launch.inference.predictor import Predictor
from launch.inference.results import Scored
from launch.inference.trained import Evaluation
from launch.report import (
    gp_layers,
    learning,
    overlays,
    plots,
    rendering,
    synthetic,
    uncertainty_sections,
)
from launch.report.run import Run, cards
from launch.runtime.storage import write_json
from launch.training.sample_watch import one_of_each, rows_by_class
from launch.workdir.folder import Workdir

_FEW_CLASSES = 20
"""Up to here, the confusion matrix names its classes and each class gets more pictures."""
_MOST_PICTURED_CLASSES = 100
_MOST_MISTAKES = 24
_MOST_NOVEL = 4
_MOST_CONFUSIONS = 12


def _gallery(run: Run) -> list[dict[str, Any]]:
    """Training images of each class, and what the generator, if any, makes when given them."""
    num_classes, train = len(run.predictor.class_names), run.data.train.split
    per_class = 8 if num_classes <= _FEW_CLASSES else 3
    rows = rows_by_class(train, min(num_classes, _MOST_PICTURED_CLASSES), per_class)
    samples = Split(train.images[:0], train.labels[:0])
    if sampler := run.predictor.model.sampler:
        samples = sampler.draw(0, one_of_each(np.arange(len(rows)).repeat(per_class), train))
    return [
        {"real": train.images[row], "generated": samples.images[samples.labels == k][:per_class]}
        for k, row in enumerate(rows)
    ]


def _by_class(columns: Mapping[str, list[float]], names: Sequence[str]) -> dict[str, Any]:
    """From each title's values to each class's."""
    if not columns:
        return {}
    return {
        name: {title: float(values[k]) for title, values in columns.items()}
        for k, name in enumerate(names)
    }


def _stage(log_probs: Float[np.ndarray, "N K"], examples: Examples) -> dict[str, Any]:
    """The scores and the reliability diagram, before calibration or after it."""
    seen = outcomes(log_probs, examples.labels)
    return diagnostics.scores(seen, examples.groups) | {
        "ece": seen.ece,
        "ece_if_calibrated": diagnostics.ece_if_calibrated(seen),
        "chart": plots.reliability(diagnostics.reliability(seen, examples.groups)),
    }


def _worst_mistakes(scored: Scored) -> Int[np.ndarray, " M"]:
    """The rows of the most confident mistakes."""
    wrong = np.flatnonzero(scored.log_probs.argmax(axis=1) != scored.examples.labels)
    # By the rest's probability, which still differs where the top one has rounded to 1.
    remainder = np.logaddexp.reduce(np.sort(scored.log_probs[wrong], axis=1)[:, :-1], axis=1)
    return wrong[np.argsort(remainder, kind="stable")[:_MOST_MISTAKES]]


def _explained(run: Run, scored: Scored, rows: Int[np.ndarray, " M"]) -> list[dict[str, Any]]:
    examples, log_probs = scored.examples, scored.log_probs
    labels = log_probs[rows].argmax(axis=1)
    extras = overlays.cards(run.predictor, examples.take(rows), run.data.train, labels)
    return [a | b for a, b in zip(cards(rows, log_probs, examples), extras, strict=True)]


def _cards(run: Run) -> dict[str, Any]:
    """The most confident mistakes and the most novel images, which are explained in one batch."""
    rows = worst = _worst_mistakes(run.scored)
    if run.scored.novelty is not None and run.predictor.has_maps:
        rows = np.append(worst, np.argsort(-run.scored.novelty, kind="stable")[:_MOST_NOVEL])
    shown = _explained(run, run.scored, rows)
    return {"mistakes": shown[: len(worst)], "most_novel": shown[len(worst) :]}


def _chosen(run: Run) -> dict[str, Any] | None:
    """The images that were picked for labelling, which no score counts."""
    if (chosen := run.scored.chosen) is None:
        return None
    return {
        "count": len(chosen.examples),
        "wrong": int(np.sum(chosen.log_probs.argmax(axis=1) != chosen.examples.labels)),
        "mistakes": _explained(run, chosen, _worst_mistakes(chosen)),
    }


def _commonest_confusions(counts: Int[np.ndarray, "K K"]) -> list[tuple[int, int]]:
    pairs = [(true, given) for true, given in np.argwhere(counts).tolist() if true != given]
    return sorted(pairs, key=lambda pair: -counts[pair])[:_MOST_CONFUSIONS]


def _scores(run: Run) -> dict[str, Any]:
    examples, log_probs = run.scored[:2]
    predicted, num_classes = log_probs.argmax(axis=1), log_probs.shape[1]
    counts = scipy.sparse.coo_array(
        (np.ones_like(predicted), (examples.labels, predicted)), [num_classes] * 2
    ).toarray()
    seen = predicted == examples.labels, examples.labels, examples.groups
    many, recalls = (
        num_classes > _FEW_CLASSES,
        [*enumerate(diagnostics.recalls(*seen, num_classes))],
    )
    if many:
        recalls.sort(key=lambda entry: entry[1].value if entry[1] else np.inf)
    link = run.predictor.reference.link
    return {
        "scores": _stage(log_probs, examples),
        "before": _stage(run.scored.raw, examples) if run.predictor.temperature else None,
        "most_confidence": 1 - link.floor * (1 - 1 / num_classes) if link else 1,
        "balanced_error": diagnostics.balanced_error(*seen),
        "recalls": recalls,
        "counts": counts,
        "confusion_chart": plots.confusion(counts) if many else None,
        "confusions": _commonest_confusions(counts),
    } | _cards(run)


def write(predictor: Predictor, data: Dataset, workdir: Workdir, evaluation: Evaluation) -> None:
    """Write report.html, and any learned_ranges.json."""
    result, scored = evaluation
    run = Run(predictor, data, workdir, result, scored, predictor.examined)
    config, names = predictor.record.choice.config, predictor.class_names
    insights = predictor.model.insights()
    if ranges := _by_class(insights.generator_ranges, names):
        write_json(workdir.ranges_file, ranges)
    curves = predictor.model.curves(workdir)
    contents = {
        "names": names,
        "many": len(names) > _FEW_CLASSES,
        "result": result,
        "chosen": _chosen(run),
        "held_out": insights.calibrated_by,
        "has_generator": predictor.model.sampler is not None,
        "gallery": _gallery(run),
        "ranges": ranges,
        "synthetic": synthetic.least_trusted(run),
        "panels": None if curves is None else learning.panels(curves),
        "colours": plots.COLOURS,
        "layers": gp_layers.describe(insights),
        "ridges": insights.ridges,
        "responses": gp_layers.patch_responses(insights, scored.examples.split, scored.log_probs),
    }
    contents |= _scores(run) if len(scored.examples) else {"scores": None}
    contents |= uncertainty_sections.contents(run)
    rendering.render("page.html", contents, config, data, workdir)
