"""The peak memory and the time of `launch.predict`, as a folder of 224-pixel files grows.

    python -m benchmarks.streaming [--sizes=20000,200000] [--backbone=NAME]

A `pretrained_tick` run learns from 60 of the files, and each size is a command of its own on one
flat folder. The files are distinct JPEGs of coloured squares. The default backbone is a DINOv2 of
two narrow layers with random weights, which sees the images at 28 pixels. So the model hides little
of what reading and writing cost.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from launch.experiments.comparison import markdown
from tests.pretrained import cases

SIDE, NUM_TRAIN = 224, 60


def write_images(folder: Path, numbers: range) -> None:
    """Write images of 7 x 7 squares. An odd number's is darker in red."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        squares = np.random.default_rng(number).integers(256, size=(7, 7, 3), dtype=np.uint8)
        squares[..., 0] >>= number % 2
        image = Image.fromarray(squares).resize((SIDE, SIDE), Image.Resampling.NEAREST)
        image.save(folder / f"image_{number:07}.jpg")


def write_backbone(folder: Path) -> Path:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(cases.RANDOM["dinov2"]))
    save_file(cases.random_arrays("dinov2"), folder / "model.safetensors")
    return folder


def measure(command: str, *flags: str) -> tuple[float, float, float]:
    """Run a command, and return its peak MB, its CPU seconds and its wall seconds."""
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", f"launch.{command}", *flags], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"launch.{command} failed.")
    megabytes = usage.ru_maxrss * 1024 / 1e6  # Linux counts in KiB.
    return megabytes, usage.ru_utime + usage.ru_stime, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.streaming", description=__doc__)
    parser.add_argument("--sizes", default="20000,200000")
    parser.add_argument("--backbone", help="a real one, which sees all 224 pixels")
    options = parser.parse_args()
    rows = [["Files", "Peak MB", "CPU seconds", "Wall seconds", "Tokens cached"]]
    with tempfile.TemporaryDirectory() as name:
        scratch, written = Path(name), 0
        os.environ["BDA_JAX_CACHE"] = str(cache := scratch / "cache")
        for label in 0, 1:
            write_images(scratch / "train" / str(label), range(label, NUM_TRAIN, 2))
        workdir = f"--workdir={scratch / 'run'}"
        settings = {"data": scratch / "train", "image_size": SIDE, "backbone": options.backbone}
        if not options.backbone:
            settings |= {"backbone": write_backbone(scratch / "backbone"), "resolution": 28}
        overrides = (f"--config.{field}={value}" for field, value in settings.items())
        measure("train", "--config=pretrained_tick", workdir, *overrides)
        # A first command compiles, so that no size is charged for that.
        flags = workdir, f"--output={scratch / 'found.csv'}"
        write_images(scratch / "first", range(100))
        measure("predict", *flags, f"--data={scratch / 'first'}")
        for size in sorted(map(int, options.sizes.split(","))):
            write_images(scratch / "new", range(written, size))
            written = size
            figures = measure("predict", *flags, f"--data={scratch / 'new'}")
            if (scratch / "found.csv").read_bytes().count(b"\n") != size + 1:
                raise SystemExit(f"The table does not have {size:,} rows.")
            cached = sum(1 for _ in cache.glob("tokens/*/*"))
            rows.append([f"{value:,.0f}" for value in (size, *figures, cached)])
    print(markdown(rows))


if __name__ == "__main__":
    main()
