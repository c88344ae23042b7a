"""The object in result.json, which `launch.evaluate` prints too."""

from typing import Any

from launch import devices
from launch.checkpoints import Checkpoint
from launch.configs import GPConfig
from launch.data.arrays import Split
from launch.data.splits import Dataset
from launch.model import Model
from launch.workdir import Workdir, write_json


def result(
    model: Model, checkpoint: Checkpoint, scored: Split, train: Split | None
) -> dict[str, Any]:
    """Scores over every image of `scored`, and a GP's negative ELBO if `train` is at hand."""
    figures = {
        "step": int(checkpoint.state.step),
        "num_examples": len(scored.labels),
        **model.scores(checkpoint.state, scored),
        "train_seconds": checkpoint.train_seconds,
    }
    if isinstance(model.config, GPConfig) and train is not None:
        figures["neg_elbo"] = model.objective(checkpoint.state, train)
    return figures


def conclude(
    model: Model, checkpoint: Checkpoint, data: Dataset, workdir: Workdir
) -> dict[str, Any]:
    """Write what a finished run leaves beside its checkpoints, and return its result."""
    figures = result(model, checkpoint, data.test, data.train)
    if devices.is_writer():
        write_json(workdir.result_file, figures)
    return figures
