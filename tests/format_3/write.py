"""Write format 3's workdirs, which every later release must open: python -m tests.format_3.write

Once that format is released, the saved ones never change.
"""

from pathlib import Path

import numpy as np

from launch import predictor
from tests.format_1 import write as first
from tests.format_2 import write as second

SAVED = Path(__file__).with_name("saved")
_GRID = {"num_inducing": 4, "grid_size": 2, "num_ridges": 2}
_BACKBONE = {"backbone": "./backbone", "resolution": 28, "train_size": 12}
RUNS = {
    "network": ("network.py", {"steps": 20}),
    "deep_grid": ("small_tick_grid", _GRID | {"depth": 2, "hidden_inducing": 4, "hidden_maps": 2}),
    "edges": ("small_tick_grid", _GRID | {"contrast": True, "patch_size": 2}),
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


if __name__ == "__main__":
    first.save(lambda: second.write_runs(RUNS, outputs, 12), SAVED)
