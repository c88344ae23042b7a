"""`pretrained_regression` beside ridge probes, on two sets of counted cells.

    python -m benchmarks.regression --nuclei=FOLDER --adipocytes=FOLDER

The first folder is `cell nuclei` of github.com/DeepTrackAI/cell_counting_dataset, and the second
`adipocyte_data` of github.com/ieee8023/countception. Each draw labels some images at random, and
is scored on all those of other groups.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy
from PIL import Image
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from launch import configs
from launch.data import in_memory, targets
from launch.data.arrays import Raw, Source
from launch.estimator import ImageRegressor
from launch.experiments.comparison import markdown, summary
from launch.features import encoders
from launch.runs import run
from launch.runtime import console, devices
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


def _images_and_tokens(counted: Counted) -> tuple[np.ndarray, np.ndarray]:
    """Prepare the images once, as the config does. Every fit finds their tokens in the cache."""
    raw = Raw(in_memory.gathered(counted.files), counted.counts, "The images")
    source = targets.with_targets(Source({"train": raw}))
    data = targets.load(configs.named(CONFIG, data=in_memory.NAME), source, None)
    record = Record.new(run.choose(CONFIG, {}), data.description)
    encoder, images = encoders.encoder_of(record.choice.config, record.task), data.train.images
    return images, np.float32(encoder.inputs(images)[np.arange(len(images))])


def _probe(tokens: np.ndarray, counts: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Ridge regression on the layers' class and mean patch tokens, tuned by leave-one-out."""
    features = np.stack([tokens[:, :, 0], tokens[:, :, 1:].mean(axis=2)], axis=1)
    features = features.reshape(len(tokens), -1).astype(float)
    probe = make_pipeline(StandardScaler(), RidgeCV(PENALTIES))
    return probe.fit(features[train], counts[train]).predict(features)


def _draws(counted: Counted, images: np.ndarray, tokens: np.ndarray, size: int) -> np.ndarray:
    """For each draw: the probes' and the GP's mean absolute errors, the coverage and the width."""
    _, counts, groups = counted
    scores = []
    for draw in range(DRAWS):
        train = np.random.RandomState([size, draw]).permutation(len(counts))[:size]
        test = ~np.isin(groups, groups[train])
        model = ImageRegressor().fit(images[train], counts[train], groups[train])
        values = [_probe(x, counts, train)[test] for x in (tokens[:, -1:], tokens)]
        values.append(model.predict(images[test]))
        lower, upper = model.predict_interval(images[test]).T
        is_covered = (lower <= counts[test]) & (counts[test] <= upper)
        errors = np.abs(np.array(values) - counts[test]).mean(axis=1)
        scores.append([*errors, 100 * is_covered.mean(), np.mean(upper - lower)])
    return np.array(scores)


def table(counted: Counted) -> str:
    images, tokens = _images_and_tokens(counted)
    scores = {str(size): _draws(counted, images, tokens, size) for size in SIZES}
    scores["All"] = np.mean([*scores.values()], axis=0)
    rows = [["Labels", "Probe", "Probe, four layers", "GP", "Below probe", "Coverage %", "Width"]]
    for size, draws in scores.items():
        probe, layers, gp, coverage, width = draws.T
        errors = [summary(x.tolist(), 1) for x in (probe, layers, gp)]
        gain = f"{1 - gp.mean() / probe.mean():.0%}"
        rows.append([size, *errors, gain, summary(coverage.tolist(), 1), f"{width.mean():.0f}"])
    return markdown(rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.regression", description=__doc__)
    for read in nuclei, adipocytes:
        parser.add_argument(f"--{read.__name__}", type=Path, help="its folder")
    options = parser.parse_args()
    devices.set_up()
    console.mute()
    for read in nuclei, adipocytes:
        if folder := getattr(options, read.__name__):
            counted = read(folder)
            print(
                f"{len(counted.files)} images of {read.__name__} in {len({*counted.groups})} "
                f"groups, with {counted.counts.mean():.0f} on average and a deviation of "
                f"{counted.counts.std():.0f}.\n\n{table(counted)}\n"
            )


if __name__ == "__main__":
    main()
