"""The report's charts, as data URIs.

None holds a user's text, which Matplotlib might read as mathematics or lack the glyphs for: names
and legends belong to the page.
"""

import functools
import io
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec

import matplotlib.style
import numpy as np
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from bda_jax.metrics.diagnostics import Bin
from launch.report.pictures import data_uri

COLOURS = ("#2563a8", "#d9771e", "#2e8b6a", "#9457a8", "#c4453c", "#6b7280")
_STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3af",
    "axes.labelcolor": "#4b5563",
    "axes.prop_cycle": f"cycler(color={list(COLOURS)})",
    "xtick.color": "#4b5563",
    "ytick.color": "#4b5563",
    "grid.color": "#e8ebef",
    "svg.hashsalt": "report",
}
_MOST_MARKED_POINTS = 30

Inputs = ParamSpec("Inputs")
Draw = Callable[Concatenate[Axes, Inputs], None]


def _chart(width: float, height: float) -> Callable[[Draw[Inputs]], Callable[Inputs, str]]:
    """Turn a function that draws on axes into one that gives a chart of this size, in inches."""

    def decorate(draw: Draw[Inputs]) -> Callable[Inputs, str]:
        @functools.wraps(draw)
        def chart(*inputs: Inputs.args, **options: Inputs.kwargs) -> str:
            # "default" sets a user's matplotlibrc aside, which may ask for LaTeX.
            with matplotlib.style.context(["default", _STYLE]):
                figure, content = Figure((width, height)), io.BytesIO()
                # Fixed margins, because a layout engine draws everything twice.
                box = 0.62 / width, 0.45 / height, 1 - 0.85 / width, 1 - 0.62 / height
                draw(figure.add_axes(box), *inputs, **options)
                figure.savefig(content, format="svg", metadata={"Date": None})
            return data_uri(content.getvalue(), "svg+xml")

        return chart

    return decorate


def _whole_ticks(axes: Axes) -> None:
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


@_chart(3.6, 2.4)
def curves(axes: Axes, lines: Sequence[dict[int, float]], percent: bool) -> None:
    """Each line's values by step, in the order of `COLOURS`."""
    for line in lines:
        marker = "o" if len(line) <= _MOST_MARKED_POINTS else ""
        axes.plot(list(line), list(line.values()), marker=marker, markersize=3, linewidth=1.3)
    axes.update_datalim([(0, 0)])
    axes.set(xlabel="step", xlim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.locator_params("y", nbins=5)
    if not any(value < 0 for line in lines for value in line.values()):
        axes.set_ylim(bottom=0)
    if percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y")


@_chart(3.4, 3.2)
def reliability(axes: Axes, bins: Sequence[Bin]) -> None:
    sizes = np.array([one.size for one in bins])
    confidence = [one.confidence for one in bins]
    accuracy, low, high = np.array([one.accuracy for one in bins]).T
    axes.plot([0, 1], [0, 1], color="#9aa3af", linestyle="--", linewidth=1)
    axes.vlines(confidence, low, high, alpha=0.4)
    axes.scatter(confidence, accuracy, s=8 + 250 * sizes / sizes.sum(), clip_on=False, zorder=3)
    axes.set(xlabel="confidence", ylabel="accuracy", xlim=(0, 1), ylim=(0, 1))
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(PercentFormatter(1))
    axes.grid()


@_chart(5.4, 5.0)
def predicted_against_true(
    axes: Axes,
    targets: Float[np.ndarray, " N"],
    values: Float[np.ndarray, " N"],
    bounds: Float[np.ndarray, "N 2"] | None,
) -> None:
    colours = np.full(len(targets), COLOURS[0])
    if bounds is not None:
        lower, upper = bounds.T
        colours[(targets < lower) | (targets > upper)] = COLOURS[1]
        axes.vlines(targets, lower, upper, colours.tolist(), alpha=0.3, linewidth=1)
    axes.scatter(targets, values, s=12, c=colours, linewidths=0, zorder=3)
    ends = [targets.min(), targets.max()]
    axes.plot(ends, ends, color="#9aa3af", linestyle="--", linewidth=1)
    axes.set(xlabel="true", ylabel="predicted")
    axes.locator_params(nbins=6)
    axes.grid()


@_chart(4.6, 3.0)
def rejection(axes: Axes, errors: Float[np.ndarray, " N"]) -> None:
    """The error on what is kept. The last tenth has too few images to show."""
    rejected = np.unique(np.linspace(0, 0.9 * len(errors), 200).astype(int))
    fractions = rejected / len(errors)
    axes.plot(fractions, errors[rejected], linewidth=1.6, clip_on=False, zorder=3)
    best = np.maximum(errors[0] - fractions, 0) / (1 - fractions)
    axes.plot(fractions, best, color="#9aa3af", linestyle="--", linewidth=1)
    axes.set(xlabel="images rejected", ylabel="error on the rest", xlim=(0, 0.9))
    axes.set_ylim(0, 1.08 * errors[rejected].max() or 0.01)
    axes.locator_params(nbins=5)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.labelpad = 1
    axes.grid()


@_chart(6.4, 5.4)
def confusion(axes: Axes, counts: Int[np.ndarray, "K K"]) -> None:
    """For too many classes to name. They are numbered from 1."""
    shares, end = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1), len(counts) + 0.5
    # The square root lets a class's rarer mistakes show beside its diagonal entry.
    image = axes.imshow(
        shares, "Blues", PowerNorm(0.5, 0, 1), extent=(0.5, end, end, 0.5), interpolation="none"
    )
    axes.set(xlabel="predicted class", ylabel="true class")
    _whole_ticks(axes)
    axes.figure.colorbar(image, format=PercentFormatter(1))


@_chart(3.9, 3.3)
def patch_weights(axes: Axes, weights: Float[np.ndarray, "rows cols"]) -> None:
    reach = np.abs(weights).max()
    signed = {"cmap": "RdBu", "vmin": -reach, "vmax": reach}
    image = axes.imshow(
        weights, interpolation="none", **(signed if weights.min() < 0 else {"cmap": "Blues"})
    )
    axes.set(xlabel="column of patches", ylabel="row of patches")
    _whole_ticks(axes)
    axes.figure.colorbar(image)


@_chart(3.6, 3.3)
def locations(axes: Axes, points: Float[np.ndarray, "M 2"], lengthscale: float | None) -> None:
    """Inducing locations, given as (row, column), and a circle with the lengthscale as radius."""
    axes.scatter(points[:, 1], points[:, 0], s=7, alpha=0.6, linewidths=0)
    if lengthscale is not None:
        row, column = (points.min(axis=0) + points.max(axis=0)) / 2
        axes.add_patch(Circle((column, row), lengthscale, fill=False, color=COLOURS[1], lw=1.5))
    axes.set(xlabel="column, in pixels", ylabel="row, in pixels", aspect="equal")
    axes.invert_yaxis()
    _whole_ticks(axes)
