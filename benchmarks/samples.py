"""The fixed samples of images that the pretrained tables share, and with them cached tokens."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from launch import configs
from launch.data import splits

SOURCES = {
    "CIFAR-10": "cifar10.npz",
    "CIFAR-100": "cifar100.npz",
    "TrashNet": "trashnet",
    "BreastMNIST": "breastmnist.npz",
    "MNIST": "mnist.npz",
    "Magnetic tiles": "magnetic_tile/labels.csv",
}
"""Each set's place in the folder of data."""
SIZES = {
    "CIFAR-10": (90, 50),
    "CIFAR-100": (15, 7),
    "TrashNet": (90, 47),
    "BreastMNIST": (147, 42),
    "MNIST": (90, 50),
}
"""Of each class: the images that labels are drawn from, and the test images."""
SEEDS = range(3)


class Labelled(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


class Sample(NamedTuple):
    """Images [K, count, H, W, C], by class."""

    pool: np.ndarray
    test: np.ndarray


def flat(by_class) -> Labelled:
    """Join each class's images, and label them with the class's place."""
    return Labelled(
        np.concatenate(by_class), np.repeat(range(len(by_class)), [*map(len, by_class)])
    )


def _rows(labels: np.ndarray, first: int, count: int) -> np.ndarray:
    """Return [K, count] of each class's rows, from a fixed shuffle."""
    random = np.random.RandomState(0)
    shuffled = [random.permutation(np.flatnonzero(labels == k)) for k in np.unique(labels)]
    return np.stack([rows[first : first + count] for rows in shuffled])


@functools.cache
def sample_of(data: Path, name: str) -> Sample:
    """Return a set's sample. Without a test split, further training images are the test images."""
    whole = splits.load(configs.named("pretrained_tick", data=str(data / SOURCES[name])))
    pool_size, test_size = SIZES[name]
    test, first = (whole.test, 0) if len(whole.test) else (whole.train, pool_size)
    return Sample(
        whole.train.images[_rows(whole.train.labels, 0, pool_size)],
        test.images[_rows(test.labels, first, test_size)],
    )


def drawn(pool: np.ndarray, seed: int) -> np.ndarray:
    """Return each class's pool, turned so that the seeds' draws overlap only where they must."""
    return np.roll(pool, -seed * (pool.shape[1] // len(SEEDS)), axis=1)


def draw_of(data: Path, name: str, seed: int) -> tuple[np.ndarray, Labelled]:
    """Return each class's images in the order in which they get labels, and the test images."""
    sample = sample_of(data, name)
    return drawn(sample.pool, seed), flat(sample.test)
