"""The `*_tick_grid` configs on whole data sets, beside the published TICK."""

import tempfile
from pathlib import Path
from typing import Any

from benchmarks.commands import trained
from benchmarks.tables import Rows, Run, Table
from launch.experiments.conv_gps import _PUBLISHED

TITLES = {"mnist": "MNIST", "cifar10": "CIFAR-10"}


def measure(data: Path, name: str, depth: int, seed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as workdir:
        settings = {"data": data / f"{name}.npz", "depth": depth, "seed": seed}
        return trained(f"{name}_tick_grid", Path(workdir), **settings)


def _rows(runs: list[Run]) -> Rows:
    rows = [
        ["Data", "Depth", "Error %", "Published", "NLPD", "Published", "Core-minutes", "Peak GB"]
    ]
    for run in runs:
        error, nlpd = _PUBLISHED[run["name"]][f"grid-depth-{run['depth']}"]
        scores = f"{100 * run['error']:.2f}", error, f"{run['nlpd']:.3f}", nlpd
        costs = f"{run['cpu_seconds'] / 60:.1f}", f"{run['peak_bytes'] / 1e9:.1f}"
        rows.append([TITLES[run["name"]], str(run["depth"]), *scores, *costs])
    return rows


_MODELS = ("mnist", 1), ("mnist", 2), ("cifar10", 1)
_JOBS = [{"name": name, "depth": depth, "seed": 0} for name, depth in _MODELS]
TABLES = {"grid": Table(_JOBS, measure, _rows)}
