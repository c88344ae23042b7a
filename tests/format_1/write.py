"""Write the workdirs that every later release must open: python -m tests.format_1.write

The saved ones never change. A new format gets a folder of its own.
"""

import contextlib
import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np

from launch import configs, predictor
from launch.configs import choice
from launch.runs import run
from launch.training.compiled import Compiled
from launch.workdir.folder import Workdir
from launch.workdir.record import Record
from tests import tiny

SAVED = Path(__file__).with_name("saved")
_SETTINGS = {"data": "./stripes.npz", "steps": 20, "batch_size": 10}
_SMALL_GP = {"num_inducing": (4,), "patch_size": (3,)}
_DEEP_GP = _SMALL_GP | {"depth": 2, "hidden_maps": (2,)}
_FIRST_WARPS = {"recombine": False, "learn_turns": False, "held_out_fraction": 0.0}
# By each one's name in the first release, today's config with its networks and optimisers.
_SHIPPED_NETWORKS = {
    "small_gmcem": configs.named("small_gmcem", classifier="small"),
    "small_gmcem_warp": configs.named("small_gmcem_warp", classifier="small", **_FIRST_WARPS),
    "small_cnn": configs.named("small_cnn"),
    "cifar100_gmcem": configs.named("cifar100_gmcem_paper", generator="paper"),
    "mnist_acgan": configs.named("mnist_acgan_paper", classifier="resnetpa"),
}


def outputs(workdir):
    """What a run's models make of its test images."""
    classifier = predictor.load(workdir.path, trust_code=True)
    test, model = classifier.own_data().test, classifier.model
    found = {"log_probs": classifier.judge(test.images).raw}
    if model.sampler:
        found["samples"] = model.sampler.draw(0, test.split).images
    return found


def layouts(description, named_configs=_SHIPPED_NETWORKS):
    """A digest of the checkpoint's names and shapes, for networks that are too large to keep."""
    digests = {}
    for name, config in named_configs.items():
        chosen = choice.Choice(name, config)
        state = Compiled(chosen.config, Record(chosen, description, 1, "cpu").task).template()
        leaves = sorted(
            f"{jax.tree_util.keystr(path, simple=True, separator='-')} {leaf.dtype} {leaf.shape}"
            for path, leaf in jax.tree.leaves_with_path(state)
        )
        digests[name] = hashlib.sha256("\n".join(leaves).encode()).hexdigest()[:16]
    return digests


def tidy(workdir):
    """Remove what names the machine."""
    shutil.rmtree(workdir.tensorboard, ignore_errors=True)
    for unneeded in ".lock", "report.html":
        (workdir.path / unneeded).unlink(missing_ok=True)
    for mark in workdir.checkpoints.rglob("commit_success.txt"):
        mark.write_text(mark.read_text().replace(f"{Path.cwd()}/", ""))


def _write_here():
    np.savez_compressed("stripes.npz", **tiny.arrays(side=6), class_names=["top", "mid", "low"])
    code = Path(shutil.copy(Path(__file__).with_name("network.py"), "network.py"))
    runs = {
        "network": choice.choose(str(code), **_SETTINGS)._replace(file=code),
        "warps": choice.choose("small_gmcem_tick", generator="warp", **_SETTINGS, **_SMALL_GP),
        "gp": choice.choose("small_tick", stride=(1,), **_SETTINGS, **_DEEP_GP),
    }
    for name, chosen in runs.items():
        workdir = Workdir(name)
        run.train(chosen, workdir)
        np.savez_compressed(f"{name}_outputs.npz", **outputs(workdir))
        tidy(workdir)
    Path("layouts.json").write_text(json.dumps(layouts(workdir.read().data), indent=2) + "\n")
    code.unlink()


def save(write_here, destination):
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.chdir(folder):
            write_here()
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            for local in Path(folder).name, str(SAVED.parents[2]):
                assert local.encode() not in path.read_bytes(), f"{path} holds {local}"
        shutil.rmtree(destination, ignore_errors=True)
        shutil.copytree(folder, destination)


if __name__ == "__main__":
    save(_write_here, SAVED)
