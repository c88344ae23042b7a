"""Rare patches, anomalies and their maps, on the magnetic tiles. Figures are in per cent.

Errors and maps are scored on the odd-numbered tiles alone: settings were chosen on the even ones.
"""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bda_jax import heads, metrics
from bda_jax.heads import support
from bda_jax.heads.batches import in_batches
from bda_jax.kernels.rare_patches import unit
from bda_jax.metrics.diagnostics import auroc
from benchmarks.samples import SEEDS, SOURCES
from benchmarks.tables import Rows, Run, Table, grouped, jobs_of, mean_and_error, means_by
from launch import configs
from launch.configs.choice import Choice
from launch.data import sources, splits
from launch.data.examples import Examples
from launch.features.encoders import encoder_of
from launch.inference.detector import located
from launch.workdir.record import Record

THRESHOLD_DRAWS = 20
MOST_OF_A_CLASS, NORMAL_IMAGES = 200, 16
_NEAREST_PATCH = "Nearest patch"


@dataclasses.dataclass
class Tiles:
    examples: Examples
    is_odd: np.ndarray
    is_bad: np.ndarray
    masks: np.ndarray
    encoder: Any

    def tokens(self, rows: np.ndarray) -> Any:
        return self.encoder.inputs(self.examples.images[rows])[np.arange(len(rows))]


@functools.cache
def load(folder: Path, name: str) -> Tiles:
    """Return up to 200 images of each class, prepared as the config of that name would."""
    config = configs.named(name, data=str(folder / SOURCES["Magnetic tiles"]), group_column="tile")
    source = sources.read(config.data, splits.columns_of(config))
    data, raw = splits.load(config, source), source.splits["train"]
    shuffled = np.random.RandomState(0).permutation(len(data.train))
    labels = data.train.labels[shuffled]
    rows = np.concatenate([shuffled[labels == k][:MOST_OF_A_CLASS] for k in np.unique(labels)])
    examples, task = data.train.take(rows), Record.new(Choice(name, config), data.description).task
    is_bad = examples.labels != data.description.class_names.index("free")
    is_odd, masks = (
        np.array(raw.groups, int)[rows] % 2 == 1,
        np.fromiter(raw.masks or (), object)[rows],
    )
    return Tiles(examples, is_odd, is_bad, masks, encoder_of(config, task))


def _log_probs(fit: Any, x: Any) -> Any:
    return fit.log_probs(x)


def classified(data: Path, count: int, has_rare_patches: bool, seed: int) -> dict[str, float]:
    """Label `count` images of each class, from half of its tiles, and score the other tiles."""
    table, random = load(data, "pretrained_tick"), np.random.RandomState(seed)
    labels, groups = table.examples.labels, table.examples.groups
    classes = [labels == k for k in np.unique(labels)]
    own = [random.permutation(np.unique(groups[rows])) for rows in classes]
    in_half = np.isin(groups, np.concatenate([x[: len(x) // 2] for x in own]))
    train = np.concatenate(
        [random.permutation(np.flatnonzero(x & in_half))[:count] for x in classes]
    )
    test = np.flatnonzero(~in_half & table.is_odd)
    x, new = table.tokens(train), table.tokens(test)
    if not has_rare_patches:
        x, new = x.pooled, new.pooled
    fit = heads.token_gp(x, labels[train], groups=groups[train])
    given = in_batches(_log_probs, fit, new, np.arange(len(test))).argmax(axis=1)
    errors = [np.mean(given[labels[test] == k] != k) for k in np.unique(labels[test])]
    bad, sides = table.is_bad[test], np.array(table.examples.images.shape[1:3])
    shape = tuple(np.round(16 * sides / np.sqrt(sides.prod())).astype(int).tolist())
    none = np.zeros((bad.sum(), len(train)), bool)
    maps = support.support_maps(fit, new[bad], given[bad], none, shape)
    found = located(maps, table.masks[test][bad].tolist())
    return {"error": 100 * np.mean(errors), "peak_on_defect": 100 * found["peak_on_defect"]}


def _classified_rows(runs: list[Run]) -> Rows:
    rows = [["Labels per class", "Rare patches", "Balanced error %", "Peak on the defect %"]]
    for (count, has_rare_patches), own in grouped(runs, "count", "has_rare_patches").items():
        cells = (mean_and_error(own, figure, 0) for figure in ("error", "peak_on_defect"))
        rows.append([str(count), "Yes" if has_rare_patches else "No", *cells])
    return rows


def _normal_rows(table: Tiles, is_allowed: np.ndarray, seed: int) -> np.ndarray:
    """Return normal images of different tiles."""
    rows = np.random.RandomState(seed).permutation(np.flatnonzero(is_allowed & ~table.is_bad))
    firsts = np.unique(table.examples.groups[rows], return_index=True)[1]
    return rows[np.sort(firsts)[:NORMAL_IMAGES]]


_latent = jax.jit(lambda fit, x: (fit.latent(x)[1][0, 0], fit.maps(x)[0]))


@jax.jit
def _nearest_patch(normal: Any, x: Any) -> tuple[Any, Any]:
    """AnomalyDINO's score: the mean of the highest 1% of cosine distances to the nearest patch."""
    distances = 1 - (unit(x[0]) @ unit(normal).reshape(-1, x.shape[3]).T).max(axis=2)
    return jax.lax.top_k(distances.ravel(), round(distances.size / 100))[0].mean(), distances


def _each(score: Any, model: Any, tokens: np.ndarray) -> list[np.ndarray]:
    model = jax.device_put(model)
    return [np.array(x) for x in zip(*(score(model, x[None]) for x in tokens), strict=True)]


def detected(data: Path, method: str, seed: int) -> dict[str, float]:
    """Learn from normal images of even tiles, and score the odd ones."""
    table = load(data, "pretrained_anomaly")
    train, groups = _normal_rows(table, ~table.is_odd, seed), table.examples.groups
    normal, test = (
        table.tokens(train),
        np.flatnonzero(table.is_odd & ~np.isin(groups, groups[train])),
    )
    if method == _NEAREST_PATCH:
        novelty, maps = _each(_nearest_patch, normal, table.tokens(test))
    else:
        novelty, maps = _each(_latent, heads.anomaly_gp(normal), table.tokens(test))
    found = {"auroc": auroc(novelty, table.is_bad[test])} | located(maps, [*table.masks[test]])
    return {name: 100 * value for name, value in found.items()}


def false_alarms(data: Path, rate: float, seed: int) -> dict[str, float]:
    """Return how many of 30 normal images of other tiles are flagged at a stated rate."""
    table = load(data, "pretrained_anomaly")
    train, groups = _normal_rows(table, ~table.is_bad, seed), table.examples.groups
    fit = heads.anomaly_gp(table.tokens(train))
    others = np.flatnonzero(~table.is_bad & ~np.isin(groups, groups[train]))
    novelty, _ = _each(
        _latent, fit, table.tokens(np.random.RandomState(seed).permutation(others)[:30])
    )
    kept = np.delete(fit.held_out().variance, fit.outliers)
    threshold = metrics.conformal_quantile(kept, 1 - rate)
    return {"flagged": 100 * np.mean(novelty > threshold)}


TABLES = {
    "defects": Table(
        jobs_of(count=(5, 15), has_rare_patches=(False, True), seed=SEEDS),
        classified,
        _classified_rows,
    ),
    "anomalies": Table(
        jobs_of(method=("`pretrained_anomaly`", _NEAREST_PATCH), seed=SEEDS),
        detected,
        means_by(
            "method",
            "Method",
            auroc="AUROC %",
            pixel_auroc="Pixel AUROC %",
            peak_on_defect="Peak on the defect %",
        ),
    ),
    "false_alarms": Table(
        jobs_of(rate=[0.1], seed=range(THRESHOLD_DRAWS)),
        false_alarms,
        means_by("rate", "`false_alarm_rate`", flagged="Normal images flagged %"),
    ),
}
