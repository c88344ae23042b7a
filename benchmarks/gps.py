"""The `*_tick_grid` configs on whole data sets, beside the published TICK."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.tables import Rows, Run, Table
from benchmarks.turns import ROOT
from launch.experiments.comparison import WITH_COPIES
from launch.experiments.conv_gps import _PUBLISHED

TITLES = {"mnist": "MNIST", "cifar10": "CIFAR-10"}


def trained(data: Path, name: str, depth: int, seed: int) -> dict[str, Any]:
    """Run `launch.train`, and return its scores on every test image and its peak memory."""
    with tempfile.TemporaryDirectory() as workdir:
        command = [sys.executable, "-m", "launch.train", f"--config={name}_tick_grid"]
        command += f"--config.data={data / name}.npz", f"--config.depth={depth}"
        command += f"--config.seed={seed}", f"--workdir={workdir}"
        process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"{' '.join(command)} failed.")
        result = json.loads(Path(workdir, "result.json").read_text())
    scores = {key: result.get(with_copies, result[key]) for key, with_copies in WITH_COPIES.items()}
    return scores | {"peak_bytes": 1024 * usage.ru_maxrss}  # Linux counts in KiB.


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
TABLES = {"grid": Table(_JOBS, trained, _rows)}
