"""The peak of anonymous memory while a network and `pretrained_tick` train on a set on disk.

    python -m benchmarks.large_sets --scratch=FOLDER [--count=20000] [--configs=NAME,NAME]

It writes `count` JPEG files of 256 pixels, and trains each config in a process of its own. They
share one store, so only the first decodes. The backbone is the tests' tiny one. It needs Linux, and
200 kB in the scratch folder for each image.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.streaming import write_backbone
from launch.experiments.comparison import markdown

SIDE, CLASSES = 256, 3
SETTINGS = {
    "small_plain": {
        "max_image_size": SIDE,
        "classifier": "small_resnet18",
        "steps": 20,
        "batch_size": 8,
        "val_size": 200,
        "test_size": 200,
    },
    "pretrained_tick": {"backbone": "backbone", "resolution": 28},
}


def write_files(folder: Path, count: int) -> None:
    """Write the backbone, and smooth noise in which each class has more of one colour."""
    write_backbone(folder / "backbone")
    random = np.random.default_rng(0)
    for row in range(count):
        coarse = random.integers(200, size=(32, 32, 3), dtype=np.uint8)
        coarse[..., row % CLASSES] += 50
        path = folder / "images" / f"class_{row % CLASSES}" / f"{row}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(coarse).resize((SIDE, SIDE), Image.Resampling.NEAREST).save(path)


def train(config: str, folder: Path) -> tuple[int, float]:
    """Return the run's peak of RssAnon in bytes, sampled every 20 ms, and its CPU seconds."""
    command = [sys.executable, "-m", "launch.train", f"--config={config}", f"--workdir={config}"]
    settings = SETTINGS[config] | {"data": folder / "images"}
    command += [f"--config.{name}={value}" for name, value in settings.items()]
    own = {"BDA_JAX_CACHE": str(folder / "cache"), "PYTHONPATH": str(Path(__file__).parents[1])}
    process = subprocess.Popen(command, cwd=folder, env=os.environ | own, stdout=sys.stderr)
    peak = 0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        if found := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            peak = max(peak, 1024 * int(found[1]))
        time.sleep(0.02)
    if ended[1]:
        raise SystemExit(f"launch.train failed on {config}.")
    return peak, ended[2].ru_utime + ended[2].ru_stime


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.large_sets", description=__doc__)
    parser.add_argument("--scratch", required=True, help="a folder on a disk, and not in memory")
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--configs", default=",".join(SETTINGS))
    options = parser.parse_args()
    decoded = options.count * SIDE**2 * 3
    rows = [["Config", "Decoded GB", "Peak anonymous GB", "Ratio", "CPU seconds"]]
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        write_files(folder := Path(scratch).resolve(), options.count)
        for config in options.configs.split(","):
            peak, seconds = train(config, folder)
            figures = f"{decoded / 1e9:.2f}", f"{peak / 1e9:.2f}", f"{peak / decoded:.2f}"
            rows.append([config, *figures, f"{seconds:.0f}"])
    print(markdown(rows))


if __name__ == "__main__":
    main()
