"""Which rows of the training data each step takes. They depend on the seed and the step alone."""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from launch.runtime.devices import PADDING

_PARTNERS, _SYNTHETIC = range(2)


class Plan(NamedTuple):
    """What a batch holds. The data are labelled images, then any pool, then any synthetic images.

    Attributes:
        unlabelled: The rows at a batch's end that come from the pool, whose labels are -1.
        num_synthetic: How many of the data are an outside generator's samples.
    """

    batch_size: int
    seed: int
    unlabelled: int = 0
    with_partners: bool = False
    num_synthetic: int = 0


class Rows(NamedTuple):
    """For each place in a batch, its image's row and those of its companions. See `Batch`."""

    own: np.ndarray
    same_class: np.ndarray | None = None
    other: np.ndarray | None = None
    synthetic: np.ndarray | None = None


@functools.lru_cache(maxsize=8)
def epoch_order(seed: int, epoch: int, count: int) -> Int[np.ndarray, " N"]:
    return np.random.RandomState([seed, epoch]).permutation(count)


def rows_of(steps: range, batch_size: int, count: int, seed: int) -> Int[np.ndarray, "T B"]:
    """Batches cut from an endless line of shuffled epochs, so that no image is ever dropped."""
    first, stop = steps.start * batch_size, steps.stop * batch_size
    pieces = [
        epoch_order(seed, epoch, count)[max(first - epoch * count, 0) : stop - epoch * count]
        for epoch in range(first // count, (stop - 1) // count + 1)
    ]
    return np.concatenate(pieces).reshape(len(steps), batch_size)


class _ByClass:
    """Draws images of given classes from those that have the `labels`, from row `first` on."""

    def __init__(self, labels: Int[np.ndarray, " N"], first: int = 0) -> None:
        order = np.argsort(labels, kind="stable")
        self._labels, self._rows = labels[order], first + order

    def counts(self, wanted: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._labels, wanted + 1) - np.searchsorted(self._labels, wanted)

    def __call__(
        self, wanted: np.ndarray, uniform: np.ndarray, otherwise: np.ndarray
    ) -> np.ndarray:
        counts = self.counts(wanted)
        places = np.searchsorted(self._labels, wanted) + (uniform * counts).astype(int)
        return np.where(counts > 0, self._rows.take(places, mode="clip"), otherwise)


class RowChooser:
    """Call it with a range of steps for their `Rows`, each [T, B]."""

    def __init__(self, labels: Int[np.ndarray, " N"], plan: Plan) -> None:
        self._labels, self._plan = labels, plan
        self._num_real = len(labels) - plan.num_synthetic
        self._num_labelled = int(np.sum(labels[: self._num_real] >= 0))
        self._real = _ByClass(labels[: self._num_labelled])
        self._synthetic = _ByClass(labels[self._num_real :], self._num_real)

    def __call__(self, steps: range) -> Rows:
        size, seed, unlabelled = self._plan[:3]
        own = rows_of(steps, size - unlabelled, self._num_labelled, seed)
        if unlabelled:
            pool = rows_of(steps, unlabelled, self._num_real - self._num_labelled, seed)
            own = np.hstack([own, self._num_labelled + pool])
        return self.with_companions(own, steps)

    def with_companions(self, own: Int[np.ndarray, "T B"], steps: range) -> Rows:
        """Draw each image's partners, and a synthetic image that was given its label."""
        rows, labels = Rows(own), self._labels[own]

        def uniform(stream: int, count: int) -> np.ndarray:
            states = (np.random.RandomState([self._plan.seed, step, stream]) for step in steps)
            return np.stack([state.rand(count, own.shape[1]) for state in states], axis=1)

        if self._plan.with_partners:
            of_class, of_all = uniform(_PARTNERS, 2)
            other = (of_all * self._num_labelled).astype(int)
            rows = rows._replace(same_class=self._real(labels, of_class, own), other=other)
        if self._plan.num_synthetic:
            of_class, offers = uniform(_SYNTHETIC, 2)
            synthetic = self._synthetic(labels, of_class, np.array(PADDING))
            # A class's few samples must not be seen more often than its real images were.
            made, real = self._synthetic.counts(labels), self._real.counts(labels)
            rows = rows._replace(
                synthetic=np.where(offers * (made + real) < made, synthetic, PADDING)
            )
        return rows
