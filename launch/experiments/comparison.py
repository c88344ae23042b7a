"""The table and the plot of several configs' results over seeds."""

import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.figure import Figure

from launch.experiments.sweep import Results
from launch.runtime.storage import replacing, write_json


class Column(NamedTuple):
    title: str
    scale: float
    decimals: int


COLUMNS = {
    "val_error": Column("Validation error %", 100, 2),
    "error": Column("Test error %", 100, 2),
    "error_with_copies": Column("Test error % with copies", 100, 2),
    "nlpd": Column("NLPD", 1, 3),
    "nlpd_with_copies": Column("NLPD with copies", 1, 3),
    "nlpd_misclassified": Column("NLPD on mistakes", 1, 2),
    "ece": Column("ECE", 1, 3),
    "neg_elbo": Column("Negative ELBO", 1, 0),
    "neg_log_evidence": Column("Negative log evidence", 1, 0),
    "train_objective": Column("Training objective", 1, 0),
    "train_seconds": Column("Training seconds", 1, 0),
}
WITH_COPIES = {"error": "error_with_copies", "nlpd": "nlpd_with_copies"}
"""For a score without the test images that copy a training image, its key with them."""
_COPIES_NOTE = (
    'Some test images copy a training image. The columns "with copies" score every test image, as '
    "papers do. The other test scores leave the copies out."
)
_PLOTTED = "error", "nlpd", "train_seconds"


def values_of(runs: list[dict[str, Any]], key: str) -> list[float]:
    """Each run's figure, in the unit of its column."""
    return [COLUMNS[key].scale * run[key] for run in runs if run.get(key) is not None]


def standard_error(values: list[float]) -> float | None:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def summary(values: list[float], decimals: int) -> str:
    """The mean over seeds, and its standard error."""
    figures = (statistics.mean(values), standard_error(values)) if values else ()
    return " ± ".join(f"{figure:.{decimals}f}" for figure in figures if figure is not None)


def cell(runs: list[dict[str, Any]], key: str) -> str:
    return summary(values_of(runs, key), COLUMNS[key].decimals)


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
        return f"{COLUMNS[key].title} without copies"
    return COLUMNS[key].title


def table(results: Results) -> str:
    """Return a Markdown table with a row for each config, and notes on what was scored."""
    if _has_copies(results):
        results = {label: list(map(_with_both_scores, runs)) for label, runs in results.items()}
    keys = [key for key in COLUMNS if any(values_of(runs, key) for runs in results.values())]
    rows = [
        [f"`{label}`", str(len(runs)), *(cell(runs, key) for key in keys)]
        for label, runs in results.items()
    ]
    notes = [
        f"`{label}` has no test images: its scores are by {by}, on its training images."
        for label, runs in results.items()
        if (by := runs[0].get("scored_by"))
    ]
    if _has_copies(results):
        notes.append(_COPIES_NOTE)
    header = ["Config", "Seeds", *(_title(key, results) for key in keys)]
    return "\n\n".join([markdown([header, *rows]), *notes])


def plot(results: Results, keys: Sequence[str] = _PLOTTED) -> Figure:
    """A panel for each key: a dot for each seed, and a bar for the mean and its standard error."""
    width = 3 * len(keys) + 0.08 * max(map(len, results))
    figure = Figure((width, 1.2 + 0.4 * len(results)), layout="constrained")
    for axes, key in zip(figure.subplots(1, len(keys), sharey=True), keys, strict=True):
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
