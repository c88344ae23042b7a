"""The table and the plot of several configs' results over seeds."""

import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure

from launch.experiments.sweep import Outcome, Results
from launch.inference.trained import Score
from launch.runs import kinds
from launch.runtime.storage import replacing, write_json

_SECONDS = Score("train_seconds", "Training seconds", decimals=0, is_plotted=True)
WITH_COPIES = {"error": "error_with_copies", "nlpd": "nlpd_with_copies"}
"""For a score without the test images that copy a training image, its key with them."""
_COPIES_NOTE = (
    'Some test images copy a training image. The columns "with copies" score every test image, as '
    "papers do. The other test scores leave the copies out."
)


def columns() -> dict[str, Score]:
    """Return the scores of every kind of model, by their keys."""
    scores = (score for kind in kinds.KINDS.values() for score in kind.trained.scores)
    return {score.key: score for score in [*scores, _SECONDS]}


def values_of(runs: list[dict[str, Any]], key: str) -> list[float]:
    """Each run's figure, in the unit of its column."""
    return [columns()[key].scale * run[key] for run in runs if run.get(key) is not None]


def standard_error(values: list[float]) -> float | None:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def summary(values: list[float], decimals: int) -> str:
    """The mean over seeds, and its standard error."""
    figures = (statistics.mean(values), standard_error(values)) if values else ()
    return " ± ".join(f"{figure:.{decimals}f}" for figure in figures if figure is not None)


def cell(runs: list[dict[str, Any]], key: str) -> str:
    values, decimals = values_of(runs, key), columns()[key].decimals
    if decimals is None:
        largest = max(map(abs, values), default=0) or 1
        decimals = max(2 - math.floor(math.log10(largest)), 0)
    return summary(values, decimals)


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """A table whose first row is its header."""
    cells = [[text.replace("|", r"\|") for text in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def _has_copies(results: Results) -> bool:
    return any(WITH_COPIES["error"] in run for runs in results.values() for run in runs)


def _with_both_scores(run: dict[str, Any]) -> dict[str, Any]:
    """Return `run` with its scores with copies, which are its plain ones if it found none."""
    if run.get("scored_by") or WITH_COPIES["error"] in run:
        return run
    return run | {with_copies: run.get(key) for key, with_copies in WITH_COPIES.items()}


def _title(key: str, results: Results) -> str:
    if key in WITH_COPIES and _has_copies(results):
        return f"{columns()[key].title} without copies"
    return columns()[key].title


def _keys_in(results: Results) -> list[str]:
    return [key for key in columns() if any(values_of(runs, key) for runs in results.values())]


def table(results: Results) -> str:
    """Return a Markdown table with a row for each config, and notes on what was scored."""
    if _has_copies(results):
        results = {label: list(map(_with_both_scores, runs)) for label, runs in results.items()}
    keys = _keys_in(results)
    rows = [
        [f"`{label}`", str(len(runs)), *(cell(runs, key) for key in keys)]
        for label, runs in results.items()
    ]
    notes = [
        f"`{label}` has no test images: its scores are by {by}, on its training images."
        for label, runs in results.items()
        if runs and (by := runs[0].get("scored_by"))
    ]
    if _has_copies(results):
        notes.append(_COPIES_NOTE)
    header = ["Config", "Seeds", *(_title(key, results) for key in keys)]
    return "\n\n".join([markdown([header, *rows]), *notes])


def plot(results: Results, keys: Sequence[str] = ()) -> Figure:
    """A panel for each key: a dot for each seed, and a bar for the mean and its standard error.

    By default the keys are the results' main scores.
    """
    keys = keys or [key for key in _keys_in(results) if columns()[key].is_plotted]
    keys = keys or [_SECONDS.key]  # No run has finished.
    width = 3 * len(keys) + 0.08 * max(map(len, results))
    figure = Figure((width, 1.2 + 0.4 * len(results)), layout="constrained")
    (panels,) = figure.subplots(1, len(keys), sharey=True, squeeze=False)
    for axes, key in zip(panels, keys, strict=True):
        for row, runs in enumerate(results.values()):
            if values := values_of(runs, key):
                axes.plot(values, [row] * len(values), ".", color="0.6")
                mean, error = statistics.mean(values), standard_error(values)
                axes.errorbar(mean, row, xerr=error, fmt="|", color="C0", ms=14, linewidth=2)
        axes.set(xlabel=_title(key, results), ylim=(len(results) - 0.5, -0.5))
        axes.set_yticks(range(len(results)), list(results), parse_math=False)
        axes.grid(color="0.92")
    return figure


def write(results: Results, text: str, draw: Callable[[], Figure], folder: Path) -> None:
    write_json(folder / "results.json", results)
    with replacing(folder / "table.md") as file:
        file.write(f"{text}\n".encode())
    with matplotlib.style.context("default"), replacing(folder / "plot.png") as file:
        draw().savefig(file, format="png", dpi=130)


def write_outcome(outcome: Outcome, folder: Path) -> str:
    """Write and return the table of the runs that finished, above a note for each that failed."""
    results, failures = outcome
    notes = [f"`{name}` failed, and is left out. {reason}" for name, reason in failures.items()]
    write(results, text := "\n\n".join([table(results), *notes]), lambda: plot(results), folder)
    return text
