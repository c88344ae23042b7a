"""What the benchmarks need: the peers' virtual environments, and data of the papers' shapes."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np

from benchmarks.turns import ROOT

REQUIREMENTS = {
    "gpflow": ["gpflow==2.11.2", "tensorflow==2.19.*", "tf-keras==2.19.*", "setuptools<80"],
    "torch": ["torch==2.13.0", "numpy"],
}


def peer_python(peer: str) -> str:
    """Return `GPFLOW_PYTHON` or `TORCH_PYTHON`, or else install an environment for the peer."""
    if given := os.environ.get(f"{peer.upper()}_PYTHON"):
        return given
    folder = ROOT / f".venv-{peer}"
    python, installed = folder / "bin" / "python", folder / "installed"
    if not installed.exists():
        print(f"Installing {peer} in {folder}", file=sys.stderr)
        venv.create(folder, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *REQUIREMENTS[peer]], check=True)
        installed.touch()
    return str(python)


def write_data(folder: Path) -> tuple[str, str]:
    """Files shaped as MNIST and as CIFAR-100. No side's time depends on the pixels' values."""
    sample = np.load(ROOT / "launch" / "data" / "sample" / "fashion_sample.npz")
    random = np.random.default_rng(0)
    grey, colour = {}, {}
    for split, count, colour_count in ("train", 60_000, 50_000), ("test", 10_000, 10_000):
        grey[f"x_{split}"] = np.resize(sample[f"x_{split}"], (count, 28, 28, 1))
        grey[f"y_{split}"] = np.resize(sample[f"y_{split}"], count)
        colour[f"x_{split}"] = random.integers(256, size=(colour_count, 32, 32, 3), dtype=np.uint8)
        colour[f"y_{split}"] = np.arange(colour_count) % 100
    np.savez(folder / "grey.npz", **grey)
    np.savez(folder / "colour.npz", **colour)
    return str(folder / "grey.npz"), str(folder / "colour.npz")
