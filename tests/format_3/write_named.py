"""Write format 3's workdirs with class names: python -m tests.format_3.write_named

That release stored rare patches and embeddings as rows of the tokens. The saved ones never change.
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
from tests.pretrained import cases

SAVED = Path(__file__).with_name("named")
_SHARED = {
    "data": "./stripes.npz",
    "backbone": "./backbone",
    "resolution": 84,
    "train_size": 12,
    "text_prior": True,
    "text_backbone": "./siglip",
}
RUNS = {
    "pooled": {"unlabelled": "./pool.npy"},
    "sparse": {"num_inducing": 6},
    "without_rare_patches": {"rare_patches": False},
}


def write_backbones():
    second.write_backbone()
    Path("siglip").mkdir()
    cases.write_siglip(Path("siglip"))


def outputs(name):
    images, model = np.load("stripes.npz")["x_test"][..., None], predictor.load(name)
    found = model.uncertainty(images)
    return {"log_probs": found.log_probs, "novelty": found.novelty, "maps": model.maps(images[:3])}


def _write_here():
    # Of the random SigLIP's names, these happen to earn a prior mean.
    np.savez_compressed("stripes.npz", **tiny.arrays(side=6), class_names=["lion", "a", "café"])
    np.save("pool.npy", tiny.stripes(12, seed=2, side=6)[0])
    write_backbones()
    pinned = {
        "backbone_sha256": backbones.digest("backbone"),
        "text_backbone_sha256": backbones.digest("siglip"),
    }
    for name, settings in RUNS.items():
        run.train(choice.choose("pretrained_tick", **_SHARED, **settings, **pinned), Workdir(name))
        np.savez_compressed(f"{name}_outputs.npz", **outputs(name))
        first.tidy(Workdir(name))
    for folder in "backbone", "siglip":
        shutil.rmtree(folder)


if __name__ == "__main__":
    first.save(_write_here, SAVED)
