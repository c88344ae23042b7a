"""The memory and the time of `predict` and `train`, on large folders of generated JPEG files.

The backbone is a DINOv2 of two narrow layers with random weights, which sees the images at 28
pixels. So the model hides little of what reading and writing cost. The temporary folder must lie on
a disk, with 5 GB free.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from benchmarks.commands import measured, trained
from benchmarks.tables import Rows, Run, Table, jobs_of
from tests.pretrained import cases

_CLASSES, _PREDICTED_SIDE, _TRAINED_SIDE = 3, 224, 256
_NETWORK = {
    "max_image_size": _TRAINED_SIDE,
    "classifier": "small_resnet18",
    "steps": 20,
    "batch_size": 8,
    "val_size": 200,
    "test_size": 200,
}


def _write_images(folder: Path, count: int, side: int, seed: int) -> Path:
    """Write images of 32 x 32 coloured squares. Each class has a folder, and more of one colour."""
    random = np.random.default_rng([seed, count])
    for row in range(count):
        squares = random.integers(200, size=(32, 32, 3), dtype=np.uint8)
        squares[..., row % _CLASSES] += 50
        path = folder / f"class_{row % _CLASSES}" / f"{row}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(squares).resize((side, side), Image.Resampling.NEAREST).save(path)
    return folder


def _tiny_backbone(folder: Path) -> dict[str, Any]:
    """Write the backbone, and return the settings that choose it."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(cases.RANDOM["dinov2"]))
    save_file(cases.random_arrays("dinov2"), folder / "model.safetensors")
    return {"backbone": folder, "resolution": 28}


def predicting(data: Path, count: int, seed: int) -> dict[str, float]:
    """Fit `pretrained_tick` to 60 files, and return the costs of predicting `count` others."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        workdir, cache, table = scratch / "run", scratch / "cache", scratch / "found.csv"
        labelled = _write_images(scratch / "labelled", 60, _PREDICTED_SIDE, seed)
        settings = _tiny_backbone(scratch / "backbone") | {"image_size": _PREDICTED_SIDE}
        trained("pretrained_tick", workdir, cache, data=labelled, **settings)
        for size in 100, count:  # The first command compiles, so that the second need not.
            new = _write_images(scratch / f"new_{size}", size, _PREDICTED_SIDE, seed)
            flags = f"--workdir={workdir}", f"--data={new}", f"--output={table}"
            costs = measured("predict", *flags, cache=cache)
        if table.read_bytes().count(b"\n") != count + 1:
            raise SystemExit(f"The table does not have {count:,} rows.")
    return costs


def training(data: Path, config: str, count: int, seed: int) -> dict[str, float]:
    """Return the costs of training on `count` files, which includes decoding them."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        images = _write_images(scratch / "images", count, _TRAINED_SIDE, seed)
        settings = _NETWORK if config == "small_plain" else _tiny_backbone(scratch / "backbone")
        return trained(config, scratch / "run", scratch / "cache", data=images, **settings)


def _predicting_rows(runs: list[Run]) -> Rows:
    rows = [
        [f"{run['count']:,}", f"{run['peak_bytes'] / 1e6:.0f}", f"{run['cpu_seconds']:.0f}"]
        for run in runs
    ]
    return [["Files", "Peak MB", "CPU seconds"], *rows]


def _training_rows(runs: list[Run]) -> Rows:
    rows = [["Config", "Decoded GB", "Peak anonymous GB", "CPU seconds"]]
    for run in runs:
        sizes = run["count"] * _TRAINED_SIDE**2 * 3, run["peak_anonymous_bytes"]
        cells = (f"{size / 1e9:.2f}" for size in sizes)
        rows.append([f"`{run['config']}`", *cells, f"{run['cpu_seconds']:.0f}"])
    return rows


TABLES = {
    "streaming": Table(jobs_of(count=[20_000, 200_000], seed=[0]), predicting, _predicting_rows),
    "large_sets": Table(
        jobs_of(config=["small_plain", "pretrained_tick"], count=[20_000], seed=[0]),
        training,
        _training_rows,
    ),
}
