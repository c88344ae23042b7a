"""Write format 3's workdirs, which every later release must open: python -m tests.format_3.write

Once that format is released, the saved ones never change.
"""

import shutil
from pathlib import Path

import numpy as np

from launch import predictor
from launch.configs import choice
from launch.runs import run
from launch.runtime import backbones
from launch.workdir.folder import Workdir
from tests import tiny
from tests.format_1 import write as first
from tests.format_2 import write as second

SAVED = Path(__file__).with_name("saved")
_DATA = {"data": "./stripes.npz", "batch_size": 20}
_GRID = {"num_inducing": 4, "grid_size": 2, "num_ridges": 2}
_BACKBONE = {"backbone": "./backbone", "resolution": 28, "train_size": 12}
RUNS = {
    "network": ("network.py", {"steps": 20}),
    "deep_grid": ("small_tick_grid", _GRID | {"depth": 2, "hidden_inducing": 4, "hidden_maps": 2}),
    "invariant": ("small_tick_grid", _GRID | {"num_warps": 2}),
    "pooled": ("pretrained_tick", _BACKBONE | {"unlabelled": "./pool.npy"}),
    "sparse": ("pretrained_tick", _BACKBONE | {"num_inducing": 6}),
    "linear": ("pretrained_linear", _BACKBONE),
    "anomaly": ("pretrained_anomaly", _BACKBONE | {"normal_class": "top"}),
}


def outputs(name):
    if name != "anomaly":
        return second.outputs(name)
    model = predictor.load(name)
    novelty = model.novelty(np.load("stripes.npz")["x_test"][..., None])
    return {"novelty": novelty, "is_novel": novelty > model.reference.novelty_threshold}


def _write_here():
    np.savez_compressed("stripes.npz", **tiny.arrays(side=6), class_names=["top", "mid", "low"])
    np.save("pool.npy", tiny.stripes(12, seed=2, side=6)[0])
    code = Path(shutil.copy(first.SAVED.with_name("network.py"), "network.py"))
    second.write_backbone()
    for name, (config, settings) in RUNS.items():
        pinned = {"backbone_sha256": backbones.digest("backbone")} if "backbone" in settings else {}
        chosen = choice.choose(config, **_DATA, **settings, **pinned)
        run.train(chosen._replace(file=chosen.file and code), Workdir(name))
        np.savez_compressed(f"{name}_outputs.npz", **outputs(name))
        first.tidy(Workdir(name))
    code.unlink()
    shutil.rmtree("backbone")


if __name__ == "__main__":
    first.save(_write_here, SAVED)
