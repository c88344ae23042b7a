"""How far the frozen configs' predictions move when the backbone's sums are in another order.

    python -m benchmarks.rounding --data=FOLDER

A copy of DINOv2-small has its hidden units permuted, so it differs from the original only by
rounding. Each figure is the largest change of a probability, or of an anomaly's novelty.
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file

from bda_jax.heads.batches import in_batches
from bda_jax.heads.sparse import summed
from launch import configs
from launch.configs.choice import Choice
from launch.configs.one_pass import TrainingSet
from launch.data import splits
from launch.data.examples import Dataset
from launch.experiments.comparison import markdown
from launch.features.encoders import encoder_of
from launch.runtime import devices
from launch.workdir.record import Record

BACKBONE = "facebook/dinov2-small"
SIZES = {
    "pretrained_tick": (250, 200),
    "pretrained_linear": (250, 200),
    "pretrained_anomaly": (30, 30),
}
"""Each config's training images, and its new ones."""


def write_permuted(original: Path, folder: Path) -> None:
    """Write a copy of a DINOv2 with the hidden units of each block's MLP in another order."""
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    arrays, random = load_file(original / "model.safetensors"), np.random.RandomState(0)
    for mlp in [name.removesuffix("fc1.bias") for name in sorted(arrays) if "fc1.bias" in name]:
        order = random.permutation(len(arrays[f"{mlp}fc1.bias"]))
        for name, axis in ("fc1.bias", 0), ("fc1.weight", 0), ("fc2.weight", 1):
            arrays[mlp + name] = np.take(arrays[mlp + name], order, axis)
    save_file(arrays, folder / "model.safetensors")


def _probabilities(fit: Any, x: Any) -> Any:
    return jnp.exp(fit.log_probs(x))


def _novelty(fit: Any, x: Any) -> Any:
    return fit.latent(x)[1]


def fitted(name: str, backbone: str, data: Dataset) -> tuple[Any, Any]:
    """Return the config's fit to a random draw of the data, and the inputs of other images."""
    config, (num_train, num_new) = configs.named(name, backbone=backbone), SIZES[name]
    rows = np.random.RandomState(0).permutation(len(data.train))
    train, new = data.train.take(rows[:num_train]), data.train.take(rows[-num_new:])
    description = data.description._replace(class_counts=tuple(np.bincount(train.labels)))
    task = Record.new(Choice(name, config), description).task
    encoder = encoder_of(config, task)
    given = TrainingSet(encoder.inputs(train.images), train.labels, train.groups, None, summed)
    return config.make_fit(task, given), encoder.inputs(new.images)


def changes(name: str, permuted: str, data: Dataset) -> list[str]:
    """Return the largest change with the same fit, and with a new one."""
    (fit, x), (refit, other) = fitted(name, BACKBONE, data), fitted(name, permuted, data)
    output = _novelty if name == "pretrained_anomaly" else _probabilities
    before, same, again = (
        in_batches(output, model, inputs, np.arange(len(x)), model.batch_size or len(x))
        for model, inputs in ((fit, x), (fit, other), (refit, other))
    )
    return [f"{abs(after - before).max():.5f}" for after in (same, again)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.rounding", description=__doc__)
    parser.add_argument("--data", required=True, help="450 or more labelled photographs")
    source = parser.parse_args().data
    devices.set_up()
    data = splits.load(configs.named("pretrained_tick", data=source))
    original = snapshot_download(BACKBONE, allow_patterns=["*.json", "*.safetensors"])
    rows = [["Config", "The same fit", "Fitted again"]]
    with tempfile.TemporaryDirectory() as scratch:
        write_permuted(Path(original), Path(scratch, "permuted"))
        for name in SIZES:
            rows.append([f"`{name}`", *changes(name, f"{scratch}/permuted", data)])
    print(markdown(rows))


if __name__ == "__main__":
    main()
