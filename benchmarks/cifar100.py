"""One whole run of `cifar100_gmcem`, and the manual's picture of its samples."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.commands import measured, trained
from benchmarks.tables import Rows, Run, Table
from benchmarks.turns import ROOT
from launch.workdir.folder import Workdir
from launch.workdir.grids import grid

PICTURE = ROOT / "docs" / "results" / "cifar100_samples.png"
_CLASSES, _EVERY, _PER_CLASS = 100, 5, 8


def _draw_samples(workdir: Path, file: Path) -> None:
    """Draw every fifth class, with the first half of them beside the second."""
    measured(
        "sample", f"--workdir={workdir}", f"--count={_CLASSES * _PER_CLASS}", f"--output={file}"
    )
    with np.load(file) as samples:
        rows = [samples["x_train"][samples["y_train"] == k] for k in range(0, _CLASSES, _EVERY)]
    left, right = np.split(np.stack(rows), 2)
    gap = np.full_like(left[:, :1], 255)
    grid([*np.concatenate([left, gap, right], axis=1)], gap=2).save(PICTURE)


def measure(data: Path, seed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        workdir = Path(scratch, "run")
        figures = trained("cifar100_gmcem", workdir, data=data / "cifar100.npz", seed=seed)
        logged = map(json.loads, Workdir(workdir).metrics_file.read_text().splitlines())
        diversities = [line["sample_diversity"] for line in logged if "sample_diversity" in line]
        _draw_samples(workdir, Path(scratch, "samples.npz"))
    return figures | {"diversity": diversities[-1]}


def _rows(runs: list[Run]) -> Rows:
    (run,) = runs
    scores = f"{100 * run['error']:.1f}", f"{run['nlpd']:.2f}", f"{run['diversity']:.2f}"
    costs = f"{run['cpu_seconds'] / 60:.0f}", f"{run['peak_bytes'] / 1e9:.1f}"
    return [
        ["Test error %", "NLPD", "Samples' diversity", "Core-minutes", "Peak GB"],
        [*scores, *costs],
    ]


TABLES = {"cifar100_run": Table([{"seed": 0}], measure, _rows)}
