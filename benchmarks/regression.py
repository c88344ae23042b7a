"""`pretrained_regression` beside ridge probes, on two sets of counted cells.

Each draw labels some images at random, and is scored on all those of other groups.
"""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy
from PIL import Image
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.tables import Rows, Run, Table, grouped, jobs_of, mean, mean_and_error
from launch import configs
from launch.data import in_memory, targets
from launch.data.arrays import Raw, Source
from launch.estimator import ImageRegressor
from launch.features import encoders
from launch.runs import run
from launch.workdir.record import Record

SIZES = 10, 30, 100
DRAWS = 10
PENALTIES = np.logspace(-2, 6, 33)
CONFIG = "pretrained_regression"


class Counted(NamedTuple):
    files: list[Path]
    counts: np.ndarray
    groups: np.ndarray


def _first_channel(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        return np.asarray(image)[..., 0]


def nuclei(folder: Path) -> Counted:
    """Touching nuclei have different values in their mask."""
    files = sorted(folder.glob("images/*.tif"))
    masks = (_first_channel(folder / "masks" / f"{file.stem}.png") for file in files)
    counts = [sum(scipy.ndimage.label(x == k)[1] for k in np.unique(x[x > 0])) for x in masks]
    return Counted(files, np.array(counts), np.arange(len(files)))


def adipocytes(folder: Path) -> Counted:
    """A red pixel marks each cell, and a file's name has its donor."""
    files = sorted(folder.glob("images/*.jpeg"))
    counts = [np.sum(_first_channel(folder / "annotations" / file.name) > 127) for file in files]
    return Counted(files, np.array(counts), np.array([file.name.split("_")[1] for file in files]))


SETS = {"Nuclei": nuclei, "Adipocytes": adipocytes}


@functools.cache
def _prepared(data: Path, name: str) -> tuple[Counted, np.ndarray, np.ndarray]:
    """Prepare the images once, as the config does. Every fit finds their tokens in the cache."""
    counted = SETS[name](data / name.lower())
    raw = Raw(in_memory.gathered(counted.files), counted.counts, "The images")
    source = targets.with_targets(Source({"train": raw}))
    whole = targets.load(configs.named(CONFIG, data=in_memory.NAME), source, None)
    record = Record.new(run.choose(CONFIG, {}), whole.description)
    encoder, images = encoders.encoder_of(record.choice.config, record.task), whole.train.images
    return counted, images, np.float32(encoder.inputs(images)[np.arange(len(images))])


def _probe(tokens: np.ndarray, counts: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Ridge regression on the layers' class and mean patch tokens, tuned by leave-one-out."""
    features = np.stack([tokens[:, :, 0], tokens[:, :, 1:].mean(axis=2)], axis=1)
    features = features.reshape(len(tokens), -1).astype(float)
    probe = make_pipeline(StandardScaler(), RidgeCV(PENALTIES))
    return probe.fit(features[train], counts[train]).predict(features)


def scores(data: Path, name: str, size: int, seed: int) -> dict[str, float]:
    """Return each method's mean absolute error, and the GP's intervals' coverage and width."""
    (_, counts, groups), images, tokens = _prepared(data, name)
    train = np.random.RandomState([size, seed]).permutation(len(counts))[:size]
    test = ~np.isin(groups, groups[train])
    model = ImageRegressor().fit(images[train], counts[train], groups[train])
    values = {
        "last_layer": _probe(tokens[:, -1:], counts, train)[test],
        "four_layers": _probe(tokens, counts, train)[test],
        "gp": model.predict(images[test]),
    }
    lower, upper = model.predict_interval(images[test]).T
    is_covered = (lower <= counts[test]) & (counts[test] <= upper)
    errors = {method: np.abs(own - counts[test]).mean() for method, own in values.items()}
    return errors | {"coverage": 100 * is_covered.mean(), "width": np.mean(upper - lower)}


def _rows(runs: list[Run]) -> Rows:
    rows = [["Data, labels", "Probe", "Probe, four layers", "GP", "Coverage %", "Width"]]
    for (name, size), own in grouped(runs, "name", "size").items():
        cells = [mean_and_error(own, x) for x in ("last_layer", "four_layers", "gp", "coverage")]
        rows.append([f"{name}, {size}", *cells, f"{mean(own, 'width'):.0f}"])
    return rows


TABLES = {"counts": Table(jobs_of(name=SETS, size=SIZES, seed=range(DRAWS)), scores, _rows)}
