"""Figures 3 to 7 of Tran et al. (2017). They are plots, so there is no figure to quote."""

import dataclasses
import statistics
from functools import partial

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from launch.experiments import comparison
from launch.experiments.study import Finished, Scale, Study
from launch.experiments.sweep import Entry, Settings
from launch.workdir import logbook
from launch.workdir.folder import Workdir

_SIZES = 2, 5, 10
"""The enlarged training set over the real one, (N + M) / N."""
_METHODS = {
    "plain": "No augmentation",
    "pmda": "PMDA",
    "gmcem": "GMCEM, equation 12's weight",
    "pooled": "GMCEM, pooled weight",
    "acgan": "AC-GAN",
}
_AGAINST_PMDA = "plain", "pmda", "gmcem", "pooled"
_AGAINST_ACGAN = "plain", "acgan", "gmcem"
# Augmentation can help only a run that repeats its images. At 10x, a CPU needs a subset for that.
_CPU_SUBSET: Settings = {"train_size": 2000, "steps": 1000, "batch_size": 32, "eval_every": 1000}
# In place of the small preset's settings for the fast network.
_CPU_RESNET: Settings = {"optimizer": "adam", "width_multiplier": 1.0}
_CPU_WHOLE: Settings = {"train_size": 0, "steps": 4000, "batch_size": 64, "eval_every": 250}


def _label(network: str, method: str, size: int) -> str:
    if method == "plain":
        return f"{network}-plain"
    # At 2x, pooling gives the equation's weight.
    return f"{network}-{'gmcem' if (method, size) == ('pooled', 2) else method}-{size}x"


def _entry(scale: Scale, network: str, method: str, size: int) -> Entry:
    label = _label(network, method, size)
    settings: Settings = {"classifier": network}
    cpu = _CPU_SUBSET | _CPU_RESNET | {"classifier": f"small_{network}"}
    if method != "plain":
        settings["synthetic_ratio"] = size - 1
    if method == "pmda":
        cpu |= {"fresh": False, "max_degrees": 10.0, "max_shift": 0.1}
    if method in ("gmcem", "pooled"):
        settings |= {"synthetic_weight": 0.5, "pooled": "pooled" in label}
        cpu["sample_shift"] = 0.0
        method = "gmcem"
    return scale.entry(label, method, cpu=cpu, **settings)


def _entries(
    network: str, methods: tuple[str, ...], sizes: tuple[int, ...], scale: Scale
) -> list[Entry]:
    entries = [_entry(scale, network, method, size) for size in sizes for method in methods]
    return list({entry.label: entry for entry in entries}.values())


def _at_2x_on_all_images(methods: tuple[str, ...], scale: Scale) -> list[Entry]:
    entries = _entries("resnet18", methods, (2,), scale)
    if scale.size == "paper":
        return entries
    return [
        dataclasses.replace(entry, label=f"{entry.label}-all", settings=entry.settings | _CPU_WHOLE)
        for entry in entries
    ]


def _accuracies(finished: Finished, label: str) -> list[float]:
    return [100 - error for error in comparison.values_of(finished.results[label], "error")]


def _size_table(network: str, methods: tuple[str, ...], finished: Finished) -> str:
    rows = [["Test accuracy %", *(f"{size}x" for size in _SIZES)]]
    for method in methods:
        scores = [_accuracies(finished, _label(network, method, size)) for size in _SIZES]
        rows.append([_METHODS[method], *(comparison.summary(values, 2) for values in scores)])
    return comparison.markdown(rows)


def _size_plot(network: str, methods: tuple[str, ...], finished: Finished) -> Figure:
    figure = Figure((6.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for method in methods:
        scores = [_accuracies(finished, _label(network, method, size)) for size in _SIZES]
        axes.errorbar(
            [f"{size}x" for size in _SIZES],
            list(map(statistics.mean, scores)),
            [comparison.standard_error(values) or 0 for values in scores],
            marker="o",
            capsize=3,
            label=_METHODS[method],
        )
    axes.set(xlabel="Size of the enlarged training set", ylabel="Test accuracy %", title=network)
    axes.legend()
    return figure


def _by_size(title: str, network: str, methods: tuple[str, ...]) -> Study:
    return Study(
        title,
        partial(_entries, network, methods, _SIZES),
        partial(_size_table, network, methods),
        partial(_size_plot, network, methods),
    )


def _learning_curve(workdir: Workdir) -> list[tuple[float, float]]:
    """Training seconds and validation accuracy, at each evaluation."""
    lines = logbook.read(workdir.metrics_file)
    steps = np.diff([line["step"] for line in lines], prepend=0)
    seconds = np.cumsum(steps * [line["step_seconds"] for line in lines])
    return [
        (elapsed, 100 - 100 * line["val_error"])
        for elapsed, line in zip(seconds, lines, strict=True)
        if "val_error" in line
    ]


def _time_plot(finished: Finished) -> Figure:
    """A line for each seed. The curves are validation images', since only a run's end is tested."""
    figure = Figure((6.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for number, (label, workdirs) in enumerate(finished.workdirs.items()):
        for seed, workdir in enumerate(workdirs):
            seconds, accuracy = np.reshape(_learning_curve(workdir), (-1, 2)).T
            axes.plot(seconds, accuracy, ".-", color=f"C{number}", label=None if seed else label)
    axes.set(xlabel="Training seconds", ylabel="Validation accuracy %")
    axes.legend()
    return figure


def _samples_table(finished: Finished) -> str:
    rows = [["Run", "Test accuracy %", "Samples' spread within a class, over real images'"]]
    for label, workdirs in finished.workdirs.items():
        last = [logbook.read(workdir.metrics_file)[-1] for workdir in workdirs]
        spreads = [line["sample_diversity"] for line in last if "sample_diversity" in line]
        figures = _accuracies(finished, label), spreads
        rows.append([f"`{label}`", *(comparison.summary(values, 2) for values in figures)])
    return comparison.markdown(rows)


def _samples_plot(finished: Finished) -> Figure:
    """The first seed's last grid, with a row for each class."""
    ((label, workdirs),) = finished.workdirs.items()
    with Image.open(workdirs[0].grid_file(finished.configs[label].steps)) as file:
        grid = np.asarray(file.convert("RGB"))
    figure = Figure(np.array(grid.shape[1::-1]) / 65)
    figure.add_axes((0, 0, 1, 1), frameon=False).imshow(grid, interpolation="nearest")
    return figure


STUDIES = {
    "resnet18": _by_size("Figure 3: ResNet18 at 2x, 5x and 10x", "resnet18", _AGAINST_PMDA),
    "resnetpa": _by_size("Figure 4: ResNetpa at 2x, 5x and 10x", "resnetpa", _AGAINST_PMDA),
    "acgan": _by_size("Figure 5: against AC-GAN", "resnetpa", _AGAINST_ACGAN),
    "time": Study(
        "Figure 6: accuracy against training time, at 2x",
        partial(_at_2x_on_all_images, ("plain", "pmda", "gmcem")),
        lambda finished: comparison.table(finished.results),
        _time_plot,
    ),
    "samples": Study(
        "Figure 7: the generator's samples",
        partial(_at_2x_on_all_images, ("gmcem",)),
        _samples_table,
        _samples_plot,
    ),
}
