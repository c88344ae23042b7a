"""`small_gmcem_warp` beside TrivialAugment with mixing, on three draws of the labels.

Beside the usual sets, the folder of data has fashion.npz (Fashion-MNIST, by Zalando Research),
rotated_180.npz from `benchmarks.derived_digits`, and cifake.npz, whose `x_train` and `y_train` are
the first 2,000 of CIFAKE's synthetic training images of each class (Bird and Lotfi, 2024).
"""

import functools
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.tables import (
    Rows,
    Run,
    Table,
    grouped,
    having,
    jobs_of,
    mean,
    mean_and_error,
    means_by,
)
from launch import configs
from launch.data import in_memory, splits
from launch.data.arrays import Raw, Source, Split
from launch.runs import run
from launch.training import run as training
from launch.workdir.own_data import Given
from launch.workdir.record import Record

_SEEDS = range(3)
_SHORT = {"steps": 800}
"""102,400 images."""
TASKS = {
    "CIFAR-10, 500": ("cifar10.npz", 50, _SHORT),
    "CIFAR-10, 4,000": ("cifar10.npz", 400, _SHORT),
    "CIFAR-100, 2,000": ("cifar100.npz", 20, _SHORT),
    "TrashNet, 300 a class": ("trashnet", 300, _SHORT),
    "MNIST, 1,000": ("mnist.npz", 100, {}),
    "Fashion-MNIST, 1,000": ("fashion.npz", 100, {}),
    "Turned digits, 1,000": ("rotated_180.npz", 100, {}),
}
"""By title: the source, the most labels of a class, and the settings."""
_PHOTOGRAPHS, _GREY = list(TASKS)[:4], list(TASKS)[4:]
_WARPS = "small_gmcem_warp"
METHODS: dict[str, tuple[str, dict[str, Any]]] = {
    "Baseline": ("small_trivial", {"mixed_share": 0.3}),
    "Learned": (_WARPS, {}),
    "Frozen": (_WARPS, {"frozen_generator": True}),
    "Without recombining": (_WARPS, {"recombine": False, "mixed_share": 0.75}),
    "No augmentation": ("small_plain", {}),
    "The paper's generator, from noise": ("small_gmcem", {}),
    "PMDA, the paper's fixed augmentation": ("small_pmda", {}),
    "Their own labels": (_WARPS, {"spoiled": 0.0}),
    "Two fifths spoiled": (_WARPS, {"spoiled": 0.4}),
    "Random labels": (_WARPS, {"spoiled": 1.0}),
}
"""By title: the config and its settings. `spoiled` adds CIFAKE's images."""


@functools.cache
def _load(source: Path) -> tuple[Split, Split]:
    """The training images that labels are drawn from, and the test images."""
    if source.is_dir():
        data = splits.load(configs.named(_WARPS, data=str(source), val_size=0))
        return data.train.split, data.test.split
    arrays = np.load(source)
    train, test = (
        Split(x.reshape(*x.shape[:3], -1), arrays[f"y_{name}"].ravel())
        for name in ("train", "test")
        for x in [arrays[f"x_{name}"]]
    )
    return train, test


def _write_spoiled(folder: Path, fraction: float, seed: int, file: Path) -> None:
    """Give that fraction of CIFAKE's images a random label.

    Unless all are spoiled, two fifths of those also become CIFAR-100 images, of no class.
    """
    arrays, random = np.load(folder / "cifake.npz"), np.random.RandomState(seed)
    images, labels = arrays["x_train"], arrays["y_train"]
    spoiled = random.permutation(len(labels))[: round(fraction * len(labels))]
    labels[spoiled] = random.randint(10, size=len(spoiled))
    if 0 < fraction < 1:
        foreign = spoiled[: 2 * len(spoiled) // 5]
        images[foreign] = _load(folder / "cifar100.npz")[0].images[: len(foreign)]
    np.savez(file, x_train=images, y_train=labels)


def measure(folder: Path, task: str, method: str, seed: int) -> dict[str, Any]:
    """Train on the labels that `seed` draws, and score every test image."""
    (source, per_class, length), (name, own) = TASKS[task], METHODS[method]
    train, test = _load(folder / source)
    shuffled = np.random.RandomState(seed).permutation(len(train.labels))
    rows = np.concatenate(
        [shuffled[train.labels[shuffled] == k][:per_class] for k in np.unique(train.labels)]
    )
    settings = length | own | {"data": in_memory.NAME, "use_all_labels": True, "seed": seed}
    with tempfile.TemporaryDirectory() as scratch:
        if "spoiled" in settings:
            settings["synthetic"] = str(file := Path(scratch, "synthetic.npz"))
            _write_spoiled(folder, settings.pop("spoiled"), seed, file)
        chosen = run.choose(name, settings)
        data = run.load_data(
            chosen, None, Given(Source({"train": Raw(*train.take(rows), task)}, None))
        )
    began = time.process_time()
    record, model, last = training.train(Record.new(chosen, data.description), data, None, 0)
    seconds = time.process_time() - began
    error = np.mean(model.log_probs(last.state, test.images).argmax(axis=1) != test.labels)
    learned = {}
    if generator := last.state.generator:
        ranges = chosen.config.describe_generator(generator.params, record.task)
        learned = {title: round(float(np.mean(values)), 1) for title, values in ranges.items()}
    return {"error": 100 * float(error), "cpu_seconds": seconds} | learned


def _rows_by_task(runs: list[Run]) -> Rows:
    """Each method's test error, and the learned probability of recombining."""
    methods = [method for (method,) in grouped(runs, "method")]
    rows = [["Test error %", *methods, "Recombined %"]]
    for (task,), own in grouped(runs, "task").items():
        columns = (having(own, method=method) for method in methods)
        errors = [mean_and_error(column, "error", 2) if column else "" for column in columns]
        recombined = mean(having(own, method="Learned"), "recombine_percent")
        rows.append([task, *errors, f"{recombined:.0f}"])
    return rows


def _table(tasks: list[str], baseline: str) -> Table:
    """The learned generator beside `baseline`, and on the first task the frozen one."""
    jobs = jobs_of(task=tasks, method=[baseline, "Learned"], seed=_SEEDS)
    jobs += jobs_of(task=tasks[:1], method=["Frozen"], seed=_SEEDS)
    return Table(jobs, measure, _rows_by_task)


def _table_by_method(heading: str, task: str, methods: list[str]) -> Table:
    rows = means_by("method", heading, error="Test error %")
    return Table(jobs_of(task=[task], method=methods, seed=_SEEDS), measure, rows)


_OUTSIDE = [title for title, (_, settings) in METHODS.items() if "spoiled" in settings]
_OF_THE_PAPER = [
    title
    for title, (name, _) in METHODS.items()
    if name in ("small_plain", "small_gmcem", "small_pmda")
]
TABLES = {
    "photographs": _table(_PHOTOGRAPHS, "Baseline"),
    "grey_images": _table(_GREY, "Without recombining"),
    "outside_generator": _table_by_method("CIFAKE's images, with", _PHOTOGRAPHS[0], _OUTSIDE),
    "noise_generator": _table_by_method(_GREY[0], _GREY[0], _OF_THE_PAPER),
}
