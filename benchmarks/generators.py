"""`small_gmcem_warp` beside TrivialAugment with mixing, on three draws of the labels.

    python -m benchmarks.generators --data=FOLDER --results=FILE.jsonl

The folder has cifar10.npz, cifar100.npz, trashnet/, mnist.npz, fashion.npz and rotated_180.npz,
and for the outside generator cifake.npz, with the first 2,000 of CIFAKE's images of each class.
Each run adds a line to the results, and is not run again. Several processes may share them.
"""

import argparse
import functools
import itertools
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from launch import configs
from launch.data import in_memory, splits
from launch.data.arrays import Raw, Source, Split
from launch.experiments.comparison import markdown, summary
from launch.runs import run
from launch.runtime import console, devices
from launch.training import run as training
from launch.workdir.own_data import Given
from launch.workdir.record import Record

DRAWS = 3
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
METHODS: dict[str, tuple[str, dict[str, Any], list[str]]] = {
    "baseline": ("small_trivial", {"mixed_share": 0.3}, _PHOTOGRAPHS),
    "learned": (_WARPS, {}, list(TASKS)),
    "frozen": (_WARPS, {"frozen_generator": True}, [_PHOTOGRAPHS[0], _GREY[0]]),
    "no recombining": (_WARPS, {"recombine": False, "mixed_share": 0.75}, _GREY),
    "CIFAKE": (_WARPS, {"spoiled": 0.0}, _PHOTOGRAPHS[:1]),
    "CIFAKE, spoiled": (_WARPS, {"spoiled": 0.4}, _PHOTOGRAPHS[:1]),
    "CIFAKE, random": (_WARPS, {"spoiled": 1.0}, _PHOTOGRAPHS[:1]),
}
"""By title: the config, its settings, and the tasks that it runs on."""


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


def measure(folder: Path, task: str, method: str, draw: int) -> dict[str, Any]:
    """Train on one draw of the labels, with that draw as the seed, and score every test image."""
    (source, per_class, length), (name, own, _) = TASKS[task], METHODS[method]
    train, test = _load(folder / source)
    shuffled = np.random.RandomState(draw).permutation(len(train.labels))
    rows = np.concatenate(
        [shuffled[train.labels[shuffled] == k][:per_class] for k in np.unique(train.labels)]
    )
    settings = length | own | {"data": in_memory.NAME, "use_all_labels": True, "seed": draw}
    with tempfile.TemporaryDirectory() as scratch:
        if "spoiled" in settings:
            settings["synthetic"] = str(file := Path(scratch, "synthetic.npz"))
            _write_spoiled(folder, settings.pop("spoiled"), draw, file)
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
    return {"error": 100 * float(error), "cpu_seconds": seconds, "learned": learned}


def table(results: list[dict[str, Any]]) -> str:
    """The mean test error in per cent, with its standard error over the draws."""

    def cell(task: str, method: str) -> str:
        errors = [x["error"] for x in results if (x["task"], x["method"]) == (task, method)]
        return summary(errors, 2) if errors else ""

    rows = [[task, *(cell(task, method) for method in METHODS)] for task in TASKS]
    return markdown([["Test error %", *METHODS], *rows])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.generators", description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    options = parser.parse_args()
    devices.set_up()
    console.mute()
    options.results.touch()

    def results() -> list[dict[str, Any]]:
        return [json.loads(line) for line in options.results.read_text().splitlines()]

    for task, method, draw in itertools.product(options.tasks, options.methods, range(DRAWS)):
        job = {"task": task, "method": method, "draw": draw}
        if task in METHODS[method][2] and not any(job.items() <= x.items() for x in results()):
            line = json.dumps(job | measure(options.data, task, method, draw))
            with options.results.open("a") as file:
                print(line, file=file)
    print(table(results()))


if __name__ == "__main__":
    main()
