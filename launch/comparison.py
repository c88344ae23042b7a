"""The table and the plot of several configs' results over seeds."""

import math
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.figure import Figure

from launch.storage import replacing
from launch.workdir import write_json

Results = dict[str, list[dict[str, Any]]]
"""Each config's result.json objects, one for each seed."""


class _Column(NamedTuple):
    title: str
    scale: float
    decimals: int


_COLUMNS = {
    "val_error": _Column("Validation error %", 100, 2),
    "error": _Column("Test error %", 100, 2),
    "nlpd": _Column("NLPD", 1, 3),
    "ece": _Column("ECE", 1, 3),
    "neg_elbo": _Column("Negative ELBO", 1, 0),
    "train_seconds": _Column("Training seconds", 1, 0),
}
_PLOTTED = "error", "nlpd", "train_seconds"


def _values(runs: list[dict[str, Any]], key: str) -> list[float]:
    return [_COLUMNS[key].scale * run[key] for run in runs if run.get(key) is not None]


def _standard_error(values: list[float]) -> float | None:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def _cell(values: list[float], decimals: int) -> str:
    figures = (statistics.mean(values), _standard_error(values)) if values else ()
    return " ± ".join(f"{figure:.{decimals}f}" for figure in figures if figure is not None)


def table(results: Results) -> str:
    """In Markdown: the mean over seeds, and its standard error."""
    keys = [key for key in _COLUMNS if any(_values(runs, key) for runs in results.values())]
    rows = [["Config", "Seeds", *(_COLUMNS[key].title for key in keys)]]
    for label, runs in results.items():
        cells = [_cell(_values(runs, key), _COLUMNS[key].decimals) for key in keys]
        rows.append([f"`{label}`".replace("|", r"\|"), str(len(runs)), *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _plot(results: Results) -> Figure:
    """A dot for each seed, and a bar for the mean and its standard error."""
    width = 9 + 0.08 * max(map(len, results))
    figure = Figure((width, 1.2 + 0.4 * len(results)), layout="constrained")
    for axes, key in zip(figure.subplots(1, len(_PLOTTED), sharey=True), _PLOTTED, strict=True):
        for row, runs in enumerate(results.values()):
            values = _values(runs, key)
            axes.plot(values, [row] * len(values), ".", color="0.6")
            mean, error = statistics.mean(values), _standard_error(values)
            axes.errorbar(mean, row, xerr=error, fmt="|", color="C0", markersize=14, linewidth=2)
        axes.set(xlabel=_COLUMNS[key].title, ylim=(len(results) - 0.5, -0.5))
        axes.set_yticks(range(len(results)), list(results), parse_math=False)
        axes.grid(color="0.92")
    return figure


def write(results: Results, folder: Path) -> None:
    write_json(folder / "results.json", results)
    with replacing(folder / "table.md") as file:
        file.write(f"{table(results)}\n".encode())
    with matplotlib.style.context("default"), replacing(folder / "plot.png") as file:
        _plot(results).savefig(file, format="png", dpi=130)
