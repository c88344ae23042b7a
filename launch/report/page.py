"""Gathers what page.html shows, and writes the report."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import jinja2
import numpy as np
import scipy
from jaxtyping import Float, Int

from bda_jax.metrics import diagnostics
from bda_jax.metrics.scores import outcomes
from launch.data.arrays import Split
from launch.data.examples import Examples
from launch.report import gp_layers, learning, overlays, pictures, plots, uncertainty_sections
from launch.report.run import Run, cards
from launch.runtime.console import notice
from launch.runtime.storage import replacing, write_json
from launch.training.sample_watch import one_of_each, rows_by_class

_FEW_CLASSES = 20
"""Up to here, the confusion matrix names its classes and each class gets more pictures."""
_MOST_PICTURED_CLASSES = 100
_MOST_MISTAKES = 24
_MOST_NOVEL = 4
_MOST_CONFUSIONS = 12

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("launch.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.filters["thumbnail"] = pictures.thumbnail
_TEMPLATES.filters["enlarged"] = pictures.enlarged


def _has_generator(run: Run) -> bool:
    return bool(run.predictor.state and run.predictor.model.algorithm.sample)


def _gallery(run: Run) -> list[dict[str, Any]]:
    """Training images of each class, and what the generator, if any, makes when given them."""
    num_classes, train = len(run.predictor.class_names), run.data.train.split
    per_class = 8 if num_classes <= _FEW_CLASSES else 3
    rows = rows_by_class(train, min(num_classes, _MOST_PICTURED_CLASSES), per_class)
    samples = Split(train.images[:0], train.labels[:0])
    if _has_generator(run):
        sources = one_of_each(np.arange(len(rows)).repeat(per_class), train)
        samples = run.predictor.model.sampler()(run.predictor.state, sources)
    return [
        {"real": train.images[row], "generated": samples.images[samples.labels == k][:per_class]}
        for k, row in enumerate(rows)
    ]


def _learned_ranges(run: Run) -> dict[str, dict[str, float]]:
    """What the config says of its trained generator, by class name and then by title."""
    if not (run.predictor.state and run.predictor.state.generator):
        return {}
    params = jax.device_get(run.predictor.state.generator.params)
    columns = run.predictor.model.config.describe_generator(params, run.predictor.record.task)
    return {
        name: {title: float(values[k]) for title, values in columns.items()}
        for k, name in enumerate(run.data.description.class_names)
        if columns
    }


def _stage(log_probs: Float[np.ndarray, "N K"], examples: Examples) -> dict[str, Any]:
    """The scores and the reliability diagram, before calibration or after it."""
    seen = outcomes(log_probs, examples.labels)
    return diagnostics.scores(seen, examples.groups) | {
        "ece": seen.ece,
        "ece_if_calibrated": diagnostics.ece_if_calibrated(seen),
        "chart": plots.reliability(diagnostics.reliability(seen, examples.groups)),
    }


def _cards(run: Run) -> dict[str, Any]:
    """The most confident mistakes and the most novel images, which are explained in one batch."""
    examples, log_probs, novelty = *run.scored[:2], run.scored.novelty
    wrong = np.flatnonzero(log_probs.argmax(axis=1) != examples.labels)
    # By the rest's probability, which still differs where the top one has rounded to 1.
    remainder = np.logaddexp.reduce(np.sort(log_probs[wrong], axis=1)[:, :-1], axis=1)
    rows = worst = wrong[np.argsort(remainder, kind="stable")[:_MOST_MISTAKES]]
    if novelty is not None and run.predictor.has_maps:
        rows = np.append(worst, np.argsort(-novelty, kind="stable")[:_MOST_NOVEL])
    labels = log_probs[rows].argmax(axis=1)
    extras = overlays.cards(run.predictor, examples.take(rows), run.data.train, labels)
    shown = [a | b for a, b in zip(cards(rows, log_probs, examples), extras, strict=True)]
    return {"mistakes": shown[: len(worst)], "most_novel": shown[len(worst) :]}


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
    return {
        "scores": _stage(log_probs, examples),
        "before": _stage(run.scored.raw, examples) if run.predictor.temperature else None,
        "balanced_error": diagnostics.balanced_error(*seen),
        "recalls": recalls,
        "counts": counts,
        "confusion_chart": plots.confusion(counts) if many else None,
        "confusions": _commonest_confusions(counts),
    } | _cards(run)


def _contents(run: Run) -> dict[str, Any]:
    config, fit, names = (
        run.predictor.record.choice.config,
        run.predictor.fit,
        run.predictor.class_names,
    )
    params = fit or run.predictor.state.classifier.params
    return (_scores(run) if len(run.scored.examples) else {"scores": None}) | {
        "name": run.workdir.path.resolve().name,
        "settings": dataclasses.asdict(config),
        "data": run.data,
        "names": names,
        "many": len(names) > _FEW_CLASSES,
        "result": run.result,
        "held_out": fit and config.held_out_name,
        "has_generator": _has_generator(run),
        "gallery": _gallery(run),
        "panels": [] if fit else learning.panels(run.workdir.metrics_file),
        "colours": plots.COLOURS,
        "layers": gp_layers.describe(params),
        "ridges": gp_layers.ridge_search(params),
        "responses": gp_layers.patch_responses(
            config, params, run.scored.examples.split, run.scored.log_probs
        ),
    }


def write(run: Run) -> None:
    """Write report.html, and any learned_ranges.json."""
    if ranges := _learned_ranges(run):
        write_json(run.workdir.ranges_file, ranges)
    contents = _contents(run) | uncertainty_sections.contents(run) | {"ranges": ranges}
    render("page.html", contents, run.workdir.report_file)


def render(template: str, contents: dict[str, Any], path: Path) -> None:
    html = _TEMPLATES.get_template(template).render(contents)
    with replacing(path) as file:
        # A file's name need not be valid Unicode.
        file.write(html.encode(errors="backslashreplace"))
    notice(f"The report is {path}")
