"""Rare patches, anomalies and their maps, on a table of files, labels, masks and numbered groups.

    python -m benchmarks.defects --data=FOLDER --group=tile --normal=free

Unless a line says so, only odd groups are scored: settings were chosen on the even magnetic tiles.
"""

import argparse
import collections
import dataclasses
from typing import Any

import jax
import numpy as np

from bda_jax import heads, metrics
from bda_jax.heads import support
from bda_jax.heads.batches import in_batches
from bda_jax.kernels.rare_patches import unit
from bda_jax.metrics.diagnostics import auroc
from launch import configs
from launch.configs.choice import Choice
from launch.data import sources, splits
from launch.data.examples import Examples
from launch.features.encoders import encoder_of
from launch.inference.detector import located
from launch.runtime import devices
from launch.workdir.record import Record

DRAWS, THRESHOLD_DRAWS = 3, 50
MOST_OF_A_CLASS, NORMAL_IMAGES, RATE = 200, 16, 0.1


@dataclasses.dataclass
class Table:
    examples: Examples
    is_odd: np.ndarray
    is_bad: np.ndarray
    masks: np.ndarray
    config: Any
    encoder: Any

    def tokens(self, rows: np.ndarray) -> Any:
        return self.encoder.inputs(self.examples.images[rows])[np.arange(len(rows))]


def load(name: str, options: argparse.Namespace) -> Table:
    """Up to 200 images of each class, prepared as the config would."""
    config = configs.named(name, data=options.data, group_column=options.group)
    source = sources.read(options.data, splits.columns_of(config))
    data, raw = splits.load(config, source), source.splits["train"]
    shuffled = np.random.RandomState(0).permutation(len(data.train))
    labels = data.train.labels[shuffled]
    rows = np.concatenate([shuffled[labels == k][:MOST_OF_A_CLASS] for k in np.unique(labels)])
    examples, task = data.train.take(rows), Record.new(Choice(name, config), data.description).task
    is_bad = examples.labels != data.description.class_names.index(options.normal)
    is_odd, masks = (
        np.array(raw.groups, int)[rows] % 2 == 1,
        np.fromiter(raw.masks or (), object)[rows],
    )
    return Table(examples, is_odd, is_bad, masks, config, encoder_of(config, task))


def _log_probs(fit: Any, x: Any) -> Any:
    return fit.log_probs(x)


def classified(table: Table, count: int, seed: int) -> dict[str, float]:
    """The labels come from half of each class's groups."""
    labels, groups, random = (
        table.examples.labels,
        table.examples.groups,
        np.random.RandomState(seed),
    )
    classes = [labels == k for k in np.unique(labels)]
    own = [random.permutation(np.unique(groups[rows])) for rows in classes]
    in_half = np.isin(groups, np.concatenate([x[: len(x) // 2] for x in own]))
    train = np.concatenate(
        [random.permutation(np.flatnonzero(x & in_half))[:count] for x in classes]
    )
    test, figures = np.flatnonzero(~in_half), {}
    whole = table.tokens(train), table.tokens(test)
    inputs = {"pooled": [tokens.pooled for tokens in whole], "with rare patches": whole}
    for title, (x, new) in inputs.items():
        fit = heads.token_gp(x, labels[train], groups=groups[train])
        given = in_batches(_log_probs, fit, new, np.arange(len(test))).argmax(axis=1)
        for name, scored in (
            ("all", labels[test]),
            ("odd", np.where(table.is_odd, labels, -1)[test]),
        ):
            errors = [np.mean(given[scored == k] != k) for k in {*scored} - {-1}]
            figures[f"{count} labels, {title}: balanced error, {name} groups"] = np.mean(errors)
        bad, sides = (table.is_bad & table.is_odd)[test], np.array(table.examples.images.shape[1:3])
        shape = tuple(np.round(16 * sides / np.sqrt(sides.prod())).astype(int).tolist())
        none = np.zeros((bad.sum(), len(train)), bool)
        maps = support.support_maps(fit, new[bad], given[bad], none, shape)
        for name, rows in ("all", slice(None)), ("right", (given == labels[test])[bad]):
            found = located(maps[rows], table.masks[test][bad][rows].tolist())
            figures[f"{count} labels, {title}: peak on defect, {name}"] = found["peak_on_defect"]
    return figures


def _normal_rows(table: Table, is_allowed: np.ndarray, seed: int) -> np.ndarray:
    """Of different groups."""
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


def detected(table: Table, seed: int) -> dict[str, float]:
    train, groups = _normal_rows(table, ~table.is_odd, seed), table.examples.groups
    normal, test, figures = table.tokens(train), np.flatnonzero(~np.isin(groups, groups[train])), {}
    methods = {"GP": (_latent, heads.anomaly_gp(normal)), "nearest patch": (_nearest_patch, normal)}
    for title, method in methods.items():
        novelty, maps = _each(*method, table.tokens(test))
        for scored, own in ("all", test >= 0), ("odd", table.is_odd[test]):
            found = {"auroc": auroc(novelty[own], table.is_bad[test][own])}
            found |= located(maps[own], [*table.masks[test][own]])
            figures |= {f"{title}: {name}, {scored} groups": x for name, x in found.items()}
    return figures


def false_alarms(table: Table, seed: int) -> dict[str, float]:
    """On 30 normal images of other groups."""
    train, groups = _normal_rows(table, ~table.is_bad, seed), table.examples.groups
    fit = heads.anomaly_gp(table.tokens(train))
    others = np.flatnonzero(~table.is_bad & ~np.isin(groups, groups[train]))
    novelty, _ = _each(
        _latent, fit, table.tokens(np.random.RandomState(seed).permutation(others)[:30])
    )
    kept = np.delete(fit.held_out().variance, fit.outliers)
    threshold = metrics.conformal_quantile(kept, 1 - RATE)
    return {
        "false alarms at a rate of 10%": np.mean(novelty > threshold),
        "clean sets that lose an image": float(len(fit.outliers) > 0),
    }


def show(draws: list[dict[str, float]]) -> None:
    columns = collections.defaultdict(list)
    for draw in draws:
        for name, value in draw.items():
            columns[name].append(value)
    for name, values in columns.items():
        error = np.std(values, ddof=1) / len(values) ** 0.5
        print(f"{name}: {np.mean(values):.3f} ± {error:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.defects", description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--group", required=True, help="the heading of the groups")
    parser.add_argument("--normal", required=True, help="the class without defects")
    options = parser.parse_args()
    devices.set_up()
    table = load("pretrained_tick", options)
    for count in 5, 15:
        show([classified(table, count, seed) for seed in range(DRAWS)])
    table = load("pretrained_anomaly", options)
    show([detected(table, seed) for seed in range(DRAWS)])
    show([false_alarms(table, seed) for seed in range(THRESHOLD_DRAWS)])


if __name__ == "__main__":
    main()
