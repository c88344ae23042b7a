"""Write what users store in format 4: workdirs, a labelling workdir and pickled estimators.

It ran on the release of that format, whose names it uses, in an empty folder called /project. The
saved files never change.
"""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np

from launch import configs, estimator, predictor, train
from launch.workdir.folder import Workdir
from tests import tiny
from tests.format_1 import write as first
from tests.format_2 import write as second
from tests.format_3 import write_more as third
from tests.pretrained import onnx_files

SAVED = Path(__file__).with_name("saved")
PLACE = "/project"
_STEPS = {"steps": 4, "batch_size": 10}
_GRID = {"num_inducing": 4, "grid_size": 2, "num_ridges": 2}
_DEEP_GP = {"depth": 2, "num_inducing": 4, "patch_size": 3, "hidden_maps": 2, "stride": 1}
_BACKBONE = {"backbone": "./backbone", "resolution": 28, "batch_size": 10}
_ALL_APART = {"near_copies": False}
_FEW = _BACKBONE | {"train_size": 12}
STEPPED = {
    "network": ("network.py", _STEPS | {"weight_averaging": 0.9, "unlabelled": "./pool.npy"}),
    "warps": ("warps.py", _STEPS | {"synthetic": "./generated.npz"}),
    "deep_gp": ("small_tick", _STEPS | _DEEP_GP),
}
RUNS = STEPPED | {
    "deep_grid": ("small_tick_grid", _GRID | {"depth": 2, "hidden_inducing": 4, "hidden_maps": 2}),
    "edges": ("small_tick_grid", _GRID | {"contrast": True, "patch_size": 2}),
    "invariant": ("small_tick_grid", _GRID | {"num_warps": 2}),
    "pooled": ("pretrained_tick", _FEW | {"unlabelled": "./pool.npy"}),
    "sparse": ("pretrained_tick", _FEW | {"num_inducing": 6, "unlabelled": "./pool.npy"}),
    "onnx": ("pretrained_tick", _FEW | {"backbone": "./backbone.onnx"}),
    "linear": ("pretrained_linear", _FEW),
    "anomaly": ("pretrained_anomaly", _FEW | {"normal_class": "top"}),
    "regression": ("pretrained_regression", _FEW | {"data": "./brightness.npz"} | _ALL_APART),
}
PICKLED = {
    "classifier": (estimator.ImageClassifier, "pretrained_tick", _BACKBONE),
    "regressor": (estimator.ImageRegressor, "pretrained_regression", _BACKBONE | _ALL_APART),
    "detector": (estimator.AnomalyDetector, "pretrained_anomaly", _BACKBONE),
    "stepped": (estimator.ImageClassifier, "small_tick", _STEPS | _DEEP_GP | {"depth": 1}),
}
SHIPPED_NETWORKS = "small_gmcem", "small_gmcem_warp", "cifar100_gmcem", "cifar100_acgan"
MARKS = {
    "day 2/green 10.png": ("green", "grid", None),
    "day 2/blue 11.png": ("blue", "picked", "red"),
    "day 2/red 12.png": ("n/a", "chosen", None),
    "blue 08.png": ("", "chosen", None),
    "day 2/red 09.png": ("blue", "chosen", None),
}
"""After six random labels: every other kind of mark, and last a wrong label, to be undone."""
TARGET = 3

_WARPS_CONFIG = """\
import dataclasses

from bda_jax import nets
from launch import configs


@dataclasses.dataclass(frozen=True, kw_only=True)
class NarrowConfig(configs.GmcemConfig):
    def make_network(self, task, num_outputs):
        return nets.FastCNN(num_outputs, width=1)

    def make_authenticator(self, task):
        return nets.as_authenticator(nets.SmallAuthenticator(task.num_classes, width=1))


def get_config():
    return NarrowConfig(**dataclasses.asdict(configs.named("small_gmcem_warp", classifier="fast")))
"""


def images():
    return np.load("stripes.npz")["x_test"][..., None]


def outputs(name):
    """What a run's models make of the test images."""
    model = predictor.load(name, trust_code=True)
    if isinstance(model, predictor.Predictor):
        found = model.uncertainty(images(), coverage=0.7)._asdict()
    elif isinstance(model, predictor.Regressor):
        found = model.estimate(images())._asdict() | {"factor": model.interval_factor(0.7)}
    else:
        found = {"novelty": model.novelty(images()), "threshold": model.reference.novelty_threshold}
    if name in STEPPED and model.model.sampler:
        found["samples"] = model.model.sampler.draw(0, model.own_data().test.split).images
    return found


def estimated(fitted):
    for method in "predict_proba", "decision_function", "predict":
        if hasattr(fitted, method):
            return getattr(fitted, method)(images())


def layouts():
    """Of networks that are too large to keep, on colour images."""
    description = Workdir("linear").read().data
    named = {name: configs.named(name) for name in SHIPPED_NETWORKS}
    return first.layouts(description._replace(image_shape=(32, 32, 3)), named)


def sitting():
    from launch.label_page import opening

    return opening.opened("photos", Workdir("labelled"), _BACKBONE, [*third.COLOURS], True, 0.05)


def _write_sources():
    arrays, class_names = tiny.arrays(side=6), ["top", "mid", "low"]
    np.savez_compressed("stripes.npz", **arrays, class_names=class_names)
    top_rows = {f"y_{x}": arrays[f"x_{x}"][:, :2].mean(axis=(1, 2)) for x in ("train", "test")}
    np.savez_compressed("brightness.npz", **arrays | top_rows)
    generated, labels = tiny.stripes(15, seed=3, side=6)
    np.savez_compressed("generated.npz", x=generated, y=labels, class_names=class_names)
    np.save("pool.npy", tiny.stripes(12, seed=2, side=6)[0])
    third.write_photos(Path("photos"))
    shutil.copy(first.SAVED.with_name("network.py"), "network.py")
    Path("warps.py").write_text(_WARPS_CONFIG)
    second.write_backbone()
    onnx_files.write(Path("backbone.onnx"))


def _train(name, config, settings):
    flags = [f"--config.{x}={value}" for x, value in ({"data": "./stripes.npz"} | settings).items()]
    train.main([f"--config={config}", f"--workdir={name}", *flags])
    first.tidy(Workdir(name))


def _label():
    from launch.label_page.store import Mark

    models = sitting()
    drawn = {f"{x} {row:02}.png": (x, "random") for row, x in enumerate(2 * third.COLOURS)}
    for name, mark in (drawn | MARKS).items():
        models.store.mark({name: Mark(*mark)})
    models.store.set_target(TARGET)
    models.start()
    models.close()
    assert not models.problem, models.problem
    first.tidy(Workdir("labelled"))
    model = predictor.load("labelled")
    return np.asarray(model(model.read("photos")[1]))


def _write_here():
    _write_sources()
    for name, (config, settings) in RUNS.items():
        _train(name, config, settings)
        np.savez_compressed(f"{name}_outputs.npz", **outputs(name))
    Path("layouts.json").write_text(json.dumps(layouts(), indent=2) + "\n")
    expected = {"labelled": _label()}

    stripes, labels = tiny.stripes(15, side=6)
    for name, (kind, config, settings) in PICKLED.items():
        fitted = kind(config, settings).fit(stripes, labels)
        expected[name] = estimated(fitted)
        Path(f"{name}.pickle").write_bytes(pickle.dumps(fitted))
    np.savez_compressed("expected.npz", **expected)
    for unneeded in "network.py", "warps.py":
        Path(unneeded).unlink()
    shutil.rmtree("backbone")


if __name__ == "__main__":
    _write_here()
