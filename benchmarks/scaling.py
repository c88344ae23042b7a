"""Which learning rates suit `cifar100_standard` as its width and its batch grow.

The `_large` configs rest on these runs. They have CIFAR-100 at half its resolution, and are scored
on 5,000 of its training images, which they do not see.
"""

import copy
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bda_jax import Algorithm, Batch, TrainState, metrics
from benchmarks.tables import Rows, Run, Table
from launch import configs

_NAME, _STEPS, _NUM_VAL, _SIDE = "cifar100_standard", 400, 5000, 16


@functools.cache
def _examples(data: Path) -> tuple[np.ndarray, np.ndarray]:
    with np.load(data / "cifar100.npz") as arrays:
        cells = arrays["x_train"].reshape(-1, _SIDE, 2, _SIDE, 2, 3)
        return cells.mean(axis=(2, 4), dtype=np.float32) / 127.5 - 1, arrays["y_train"].ravel()


def _algorithm(width: float, rates: Any) -> Algorithm:
    config = copy.copy(configs.named(_NAME, width_multiplier=width))
    # Past the config's checks, so that the rates can be arguments of one compiled step.
    vars(config).update(muon_rate=rates[0], learning_rate=rates[1])
    task = configs.Task(
        image_shape=(_SIDE, _SIDE, 3),
        class_counts=(450,) * 100,
        schedule_steps=_STEPS,
        dtype=jnp.float32,
        axis_name=None,
    )
    return config.make_algorithm(task)


@functools.cache
def _compiled(width: float) -> tuple[Callable[..., TrainState], ...]:
    def step(rates: Any, *arguments: Any) -> TrainState:
        return _algorithm(width, rates).step(*arguments)[0]

    fixed = _algorithm(width, (0.0, 0.0))
    return jax.jit(fixed.init), jax.jit(step), jax.jit(fixed.predict)


def validated(
    data: Path, width: float, batch: int, muon_rate: float, learning_rate: float, seed: int
) -> dict[str, Any]:
    """Train with those settings, and return the calibrated scores on the validation images."""
    (images, labels), (init, step, predict) = _examples(data), _compiled(width)
    key, order = jax.random.key(seed), np.random.RandomState(seed)
    num_train = len(labels) - _NUM_VAL
    epochs = [order.permutation(num_train) for _ in range(_STEPS * batch // num_train + 1)]
    state = init(key, Batch.of(images[:1000], labels[:1000]))
    for rows in np.concatenate(epochs)[: _STEPS * batch].reshape(_STEPS, batch):
        state = step((muon_rate, learning_rate), key, state, Batch.of(images[rows], labels[rows]))
    parts = np.split(images[num_train:], _NUM_VAL // 250)
    log_probs = np.concatenate([predict(key, state, part) for part in parts])
    temperature = metrics.fit_temperature(log_probs, labels[num_train:])
    calibrated = metrics.apply_temperature(log_probs, temperature)
    return metrics.classification_scores(calibrated, labels[num_train:])


def _rows(runs: list[Run]) -> Rows:
    cells = [
        [f"{run[name]:g}" for name in _SETTINGS]
        + [f"{100 * run['error']:.1f}", f"{run['nlpd']:.3f}"]
        for run in runs
    ]
    header = ["Width", "Batch", "Muon's rate", "Adam's rate", "Seed", "Validation error %", "NLPD"]
    return [header, *cells]


_SETTINGS = "width", "batch", "muon_rate", "learning_rate", "seed"
_SIZES = (0.25, 50), (1.0, 50), (0.25, 500)
_RATES = (0.04, 0.015), (0.08, 0.015), (0.16, 0.015), (0.08, 0.0075), (0.08, 0.03)
_RUNS = [(*size, *rates, 0) for size in _SIZES for rates in _RATES]
_RUNS += [(0.25, 50, 0.08, 0.015, seed) for seed in (1, 2)]
# Both changes at once: the first size's best rates as they are, and as the rules scale them.
_RUNS += [(1.0, 500, 0.08, 0.03, 0), (1.0, 500, 0.17, 0.016, 0)]
_JOBS = [dict(zip(_SETTINGS, run, strict=True)) for run in sorted(_RUNS)]
TABLES = {"scaling": Table(_JOBS, validated, _rows)}
