"""The results of Dutordoir et al. (2020), with the figures that their slides give."""

import dataclasses
import itertools
import statistics

import scipy
from matplotlib.figure import Figure

from launch.experiments import comparison
from launch.experiments.comparison import columns
from launch.experiments.study import Finished, Scale, Study
from launch.experiments.sweep import Entry, Results

_SHALLOW_KEYS = "error", "nlpd", "nlpd_misclassified"
_GRID_KEYS = "error", "nlpd"
_DEPTH_KEYS = "error", "nlpd", "neg_elbo"
# As printed, for the keys above.
_PUBLISHED = {
    "mnist": {
        "shallow-convgp": ("1.70", "0.057", "1.97"),
        "shallow-cnn": ("0.81", "0.030", "12.52"),
        "shallow-tick": ("0.83", "0.029", "1.70"),
        "convgp-depth-1": ("1.87", "0.06", "8290"),
        "tick-depth-1": ("1.19", "0.04", "5830"),
        "convgp-depth-2": ("0.96", "0.04", "5370"),
        "tick-depth-2": ("0.67", "0.02", "4250"),
        "convgp-depth-3": ("0.93", "0.03", "5045"),
        "tick-depth-3": ("0.64", "0.02", "4190"),
        "grid-depth-1": ("0.83", "0.029"),
        "grid-depth-2": ("0.67", "0.02"),
    },
    "cifar10": {
        "convgp-depth-1": ("41.06", "1.17", "65720"),
        "tick-depth-1": ("37.10", "1.08", "63510"),
        "convgp-depth-2": ("28.60", "0.84", "52810"),
        "tick-depth-2": ("25.59", "0.75", "48310"),
        "convgp-depth-3": ("25.33", "0.74", "49380"),
        "tick-depth-3": ("23.83", "0.69", "47530"),
        "grid-depth-1": ("37.10", "1.08"),
        "grid-depth-2": ("25.59", "0.75"),
    },
}
_KERNELS = "convgp", "tick"


def _shallow(scale: Scale) -> list[Entry]:
    # The published model. The small preset's rates suit 2,000 steps, and are too noisy for more.
    gp = {"steps": 12_000, "eval_every": 2000, "num_inducing": (1000,), "stride": (1,)}
    gp |= {"learning_rate": 0.01, "mean_rate": 0.03, "factor_rate": 0.001, "location_rate": 0.05}
    return [
        scale.entry("shallow-convgp", "convgp", cpu=gp),
        scale.entry("shallow-cnn", "cnn", cpu={"steps": 4000, "eval_every": 2000}),
        scale.entry("shallow-tick", "tick", cpu=gp),
    ]


def _depths(scale: Scale) -> list[Entry]:
    # At the paper's size, this table's depth 1 has the deep models' set-up.
    paper = {"steps": 300_000, "batch_size": 32, "num_inducing": (384,)}
    entries = []
    for depth, kernel in itertools.product((1, 2, 3), _KERNELS):
        settings = paper if scale.size == "paper" else {}
        entry = scale.entry(f"{kernel}-depth-{depth}", kernel, cpu={}, depth=depth, **settings)
        if depth == 3 and scale.size == "paper":
            entry = dataclasses.replace(entry, starts_from=f"{kernel}-depth-2")
        entries.append(entry)
    return entries


def _grids(title: str, *depths: int) -> Study:
    """These run in minutes on a CPU, so they have one size."""

    def entries(scale: Scale) -> list[Entry]:
        name = f"{scale.dataset}_tick_grid"
        return [Entry(name, {"depth": depth}, f"grid-depth-{depth}") for depth in depths]

    return Study(
        title,
        entries,
        lambda finished: _beside_published(finished, _GRID_KEYS),
        lambda finished: _plot_beside_published(finished, _GRID_KEYS),
    )


def _gps_and_networks(scale: Scale) -> list[Entry]:
    widths = (2, 4, 8) if scale.size == "cpu" else (8, 16, 32)
    networks = [
        scale.entry(
            f"cnn-width-{width}-dropout-{rate}",
            "cnn",
            cpu={},
            width=width,
            dropout_rate=rate,
            dropout_samples=32,
            l2=1e-4,
        )
        for width, rate in itertools.product(widths, (0.1, 0.5))
    ]
    return _depths(scale) + networks


def _beside_published(finished: Finished, keys: tuple[str, ...]) -> str:
    published = _PUBLISHED.get(finished.dataset, {})
    rows = [["Run", *itertools.chain(*((columns()[key].title, "Published") for key in keys))]]
    for label, runs in finished.results.items():
        ours = [comparison.cell(runs, key) for key in keys]
        theirs = published.get(label, ["none"] * len(keys))
        rows.append([f"`{label}`", *itertools.chain(*zip(ours, theirs, strict=True))])
    return comparison.markdown(rows)


def _plot_beside_published(finished: Finished, keys: tuple[str, ...]) -> Figure:
    figure, published = (
        comparison.plot(finished.results, keys),
        _PUBLISHED.get(finished.dataset, {}),
    )
    rows = {row: published[name] for row, name in enumerate(finished.results) if name in published}
    if rows:
        for axes, figures in zip(figure.axes, zip(*rows.values(), strict=True), strict=True):
            marks = axes.plot(list(map(float, figures)), list(rows), "x", color="C1")
        figure.legend(marks, ["Published"], loc="outside upper right")
    return figure


_FAMILIES = {"GPs": "neg_elbo", "Dropout networks": "train_objective"}


def _objectives_and_nlpds(results: Results, key: str) -> dict[str, list[float]]:
    """Means over seeds, for the models whose objective is `key`."""
    return {
        label: [statistics.mean(run[name] for run in runs) for name in (key, "nlpd")]
        for label, runs in results.items()
        if key in runs[0]
    }


def _selection_table(finished: Finished) -> str:
    parts = []
    for family, key in _FAMILIES.items():
        models = _objectives_and_nlpds(finished.results, key)
        ranked, keys = sorted(models, key=models.__getitem__), (key, "nlpd", "error")
        rows = [
            [f"`{label}`", *(comparison.cell(finished.results[label], key) for key in keys)]
            for label in ranked
        ]
        correlation = scipy.stats.spearmanr(list(models.values())).statistic
        parts += [
            comparison.markdown([[family, *(columns()[key].title for key in keys)], *rows]),
            f"Spearman's rank correlation of the objective with test NLPD: {correlation:.2f}.",
        ]
    return "\n\n".join([*parts, "The slides show this result as a plot, without figures."])


def _selection_plot(finished: Finished) -> Figure:
    figure = Figure((11, 4.2), layout="constrained")
    for axes, (family, key) in zip(figure.subplots(1, 2), _FAMILIES.items(), strict=True):
        for label, point in _objectives_and_nlpds(finished.results, key).items():
            axes.plot(*point, "o", label=label)
        axes.set(title=family, xlabel=columns()[key].title, ylabel="Test NLPD")
        axes.legend()
    return figure


STUDIES = {
    "shallow": Study(
        "Shallow GPs against a CNN",
        _shallow,
        lambda finished: _beside_published(finished, _SHALLOW_KEYS),
        lambda finished: _plot_beside_published(finished, _SHALLOW_KEYS),
    ),
    "depth": Study(
        "Conv-GP and TICK at depths 1 to 3",
        _depths,
        lambda finished: _beside_published(finished, _DEPTH_KEYS),
        lambda finished: _plot_beside_published(finished, _DEPTH_KEYS),
    ),
    "selection": Study(
        "Model selection by the training objective",
        _gps_and_networks,
        _selection_table,
        _selection_plot,
    ),
    "grid": _grids("TICK with a grid of inducing variables, against the published TICK", 1),
    "deep_grid": _grids("The grid at depths 1 and 2, against the published TICK", 1, 2),
}
