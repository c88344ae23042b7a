"""Pictures of a generator's samples, and a check that it has not collapsed."""

import statistics
from collections.abc import Callable

import numpy as np
from jaxtyping import Int

from bda_jax import TrainState
from bda_jax.metrics.samples import class_spreads
from launch.data.arrays import Split
from launch.data.examples import Dataset
from launch.runtime import devices
from launch.runtime.console import notice
from launch.runtime.storage import replacing
from launch.training.compiled import Compiled
from launch.workdir.folder import Workdir
from launch.workdir.grids import write_grid

_COLLAPSE_BELOW = 0.3
_MOST_CLASSES = 100
_MOST_NAMED = 10


def rows_by_class(
    train: Split, num_classes: int, most: int, seed: int = 0
) -> list[Int[np.ndarray, " _"]]:
    """The rows of up to `most` images of each of the first classes, the same at every call."""
    shuffled = np.random.RandomState(seed).permutation(len(train.labels))
    return [shuffled[train.labels[shuffled] == k][:most] for k in range(num_classes)]


def one_of_each(labels: Int[np.ndarray, " N"], train: Split, seed: int = 0) -> Split:
    """A training image for each label. They repeat only once a class has run out."""
    rows, counts = np.empty(len(labels), int), np.bincount(labels)
    for label, found in enumerate(rows_by_class(train, len(counts), counts.max(), seed)):
        rows[labels == label] = np.resize(found, counts[label])
    return train.take(rows)


class SampleWatch:
    """Draws the same noise at every evaluation, so that grids can be compared over a run."""

    def __init__(self, model: Compiled, data: Dataset, workdir: Workdir) -> None:
        train, self._names = data.train.split, data.description.class_names
        num_classes = min(model.task.num_classes, _MOST_CLASSES)
        per_class = 20 if num_classes <= 20 else 10
        rows = rows_by_class(train, num_classes, per_class)
        self._real_spreads = class_spreads(*train.take(np.concatenate(rows)))
        self._sources = one_of_each(np.arange(num_classes).repeat(per_class), train)
        self._start, self._workdir = model.sample_starter(), workdir

    def look(self, state: TrainState, step: int) -> Callable[[], dict[str, float]]:
        """Start the samples, and return what waits for them and does the host's part."""
        drawn = self._start(state, self._sources)
        return lambda: self._reviewed(*drawn(), step)

    def _reviewed(
        self, samples: Split, predicted: Int[np.ndarray, " N"], step: int
    ) -> dict[str, float]:
        """Save a grid, warn of collapsed classes, and give the samples' accuracy and diversity.

        The accuracy is by the run's classifier. The diversity is the samples' spread within a
        class, over the real images'.
        """
        if devices.is_writer():
            with replacing(self._workdir.grid_file(step)) as file:
                write_grid(samples, file)
        figures = {"sample_accuracy": float(np.mean(predicted == samples.labels))}
        spreads, real = class_spreads(*samples), self._real_spreads
        if not (spreads and any(real.values())):
            return figures
        names = self._names
        collapsed = [names[k] for k in real if spreads.get(k, np.inf) < _COLLAPSE_BELOW * real[k]]
        if collapsed:
            more = f" and {len(collapsed) - _MOST_NAMED} more" * (len(collapsed) > _MOST_NAMED)
            notice(
                f"Warning: at step {step} the generator looks collapsed in the class(es) "
                f"{', '.join(map(repr, collapsed[:_MOST_NAMED]))}{more}: their samples vary under "
                f"{_COLLAPSE_BELOW:.0%} as much as their real images. See {self._workdir.samples}."
            )
        diversity = statistics.mean(spreads.values()) / statistics.mean(real.values())
        return figures | {"sample_diversity": diversity}
