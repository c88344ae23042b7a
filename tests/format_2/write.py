"""Write format 2's workdirs, which every later release must open: python -m tests.format_2.write

The saved ones never change. A new format gets a folder of its own.
"""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from launch import predictor
from launch.configs import choice
from launch.runs import run
from launch.runtime import backbones
from launch.workdir.folder import Workdir
from tests import tiny
from tests.format_1 import write as first
from tests.pretrained import cases

SAVED = Path(__file__).with_name("saved")
_DATA = {"data": "./stripes.npz", "batch_size": 20}
_GRID = {"num_inducing": 4, "grid_size": 2, "num_ridges": 2}
_BACKBONE = {"backbone": "./backbone", "resolution": 28, "train_size": 12}
RUNS = {
    "network": ("network.py", {"steps": 20, "weight_averaging": 0.9, "unlabelled": "./pool.npy"}),
    "deep_grid": ("small_tick_grid", _GRID | {"depth": 2, "hidden_inducing": 4, "hidden_maps": 2}),
    "invariant": ("small_tick_grid", _GRID | {"num_warps": 2}),
    "exact": ("pretrained_tick", _BACKBONE),
    "sparse": ("pretrained_tick", _BACKBONE | {"num_inducing": 6}),
    "linear": ("pretrained_linear", _BACKBONE),
}


def write_backbone():
    """Random weights, which are made again and not kept."""
    Path("backbone").mkdir()
    Path("backbone/config.json").write_text(json.dumps(cases.RANDOM["dinov2"]))
    save_file(cases.random_arrays("dinov2"), "backbone/model.safetensors")


def outputs(name):
    images = np.load("stripes.npz")["x_test"][..., None]
    return predictor.load(name, trust_code=True).uncertainty(images, coverage=0.7)._asdict()


def write_runs(runs, outputs, pool_size):
    np.savez_compressed("stripes.npz", **tiny.arrays(side=6), class_names=["top", "mid", "low"])
    np.save("pool.npy", tiny.stripes(pool_size, seed=2, side=6)[0])
    code = Path(shutil.copy(first.SAVED.with_name("network.py"), "network.py"))
    write_backbone()
    for name, (config, settings) in runs.items():
        pinned = {"backbone_sha256": backbones.digest("backbone")} if "backbone" in settings else {}
        chosen = choice.choose(config, **_DATA, **settings, **pinned)
        run.train(chosen._replace(file=chosen.file and code), Workdir(name))
        np.savez_compressed(f"{name}_outputs.npz", **outputs(name))
        first.tidy(Workdir(name))
    code.unlink()
    shutil.rmtree("backbone")


if __name__ == "__main__":
    first.save(lambda: write_runs(RUNS, outputs, 30), SAVED)
