"""`pretrained_tick` beside `pretrained_linear`, on seven tasks and three draws of the labels.

    python -m benchmarks.few_labels --trashnet=FOLDER --breastmnist=FILE.npz

The other benchmarks of pretrained configs draw from the same images, so they share cached tokens.
"""

import argparse
import functools
from typing import NamedTuple

import numpy as np

from bda_jax import metrics
from launch import configs
from launch.data import splits
from launch.estimator import ImageClassifier
from launch.experiments.comparison import markdown, summary
from launch.runtime import console, devices

# A set's name, the images of a class that the draws come from, and its test images of a class.
SETS = {
    "cifar10": ("CIFAR-10", 90, 50),
    "cifar100": ("CIFAR-100", 15, 7),
    "trashnet": ("TrashNet", 90, 47),
    "breastmnist": ("BreastMNIST", 147, 42),
    "mnist": ("MNIST", 90, 50),
}
TASKS = (
    ("cifar10", 10),
    ("cifar10", 30),
    ("cifar100", 5),
    ("trashnet", 10),
    ("trashnet", 30),
    ("breastmnist", 100),
    ("mnist", 30),
)
METHODS = "pretrained_linear", "pretrained_tick"
DRAWS = 3


class Labelled(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


def flat(by_class) -> Labelled:
    """From each class's images."""
    return Labelled(
        np.concatenate(by_class), np.repeat(range(len(by_class)), [*map(len, by_class)])
    )


def _rows(labels: np.ndarray, first: int, count: int) -> np.ndarray:
    """[K, count] of each class's rows, from a fixed shuffle."""
    random = np.random.RandomState(0)
    shuffled = [random.permutation(np.flatnonzero(labels == k)) for k in np.unique(labels)]
    return np.stack([rows[first : first + count] for rows in shuffled])


@functools.cache
def chosen_images(name: str, source: str) -> dict[str, np.ndarray]:
    """The pool and the test images, each [K, count, H, W, C]."""
    data = splits.load(configs.named("pretrained_tick", data=source))
    _, pool_size, test_size = SETS[name]
    test, first = (data.test, 0) if len(data.test) else (data.train, pool_size)
    return {
        "pool": data.train.images[_rows(data.train.labels, 0, pool_size)],
        "test": test.images[_rows(test.labels, first, test_size)],
    }


def drawn(pool: np.ndarray, draw: int) -> np.ndarray:
    """Each class's pool, turned so that draws overlap only where they must."""
    return np.roll(pool, -draw * (pool.shape[1] // DRAWS), axis=1)


def parser_of(name: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m benchmarks.{name}", description=description)
    for each in SETS:
        parser.add_argument(f"--{each}", default=each, help="its source, as config.data takes it")
    devices.set_up()
    console.mute()
    return parser


def _scores(method: str, pool: np.ndarray, test: np.ndarray, count: int) -> np.ndarray:
    """The error in percent and the NLPD, for each draw."""
    (images, labels), scores = flat(test), []
    for draw in range(DRAWS):
        model = ImageClassifier(method).fit(*flat(drawn(pool, draw)[:, :count]))
        scores.append(metrics.classification_scores(model.predict_log_proba(images), labels))
    return np.array([[100 * one["error"], one["nlpd"]] for one in scores])


def main() -> None:
    options = parser_of("few_labels", __doc__).parse_args()
    rows, means = [["Labels a class", *(f"`{method}`" for method in METHODS)]], []
    for name, count in TASKS:
        images = chosen_images(name, getattr(options, name))
        results = [_scores(method, **images, count=count) for method in METHODS]
        cells = [f"{summary(r[:, 0].tolist(), 1)} / {r[:, 1].mean():.3f}" for r in results]
        rows.append([f"{SETS[name][0]}, {count}", *cells])
        means.append(np.mean(results, axis=1))
    overall = np.exp(np.log(means).mean(axis=0))
    rows.append(["Geometric mean", *(f"{error:.1f} / {nlpd:.3f}" for error, nlpd in overall)])
    print(markdown(rows))


if __name__ == "__main__":
    main()
