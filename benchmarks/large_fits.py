"""The time, peak memory and error of `pretrained_tick` on either side of `num_inducing` images.

    python -m benchmarks.large_fits --data=FOLDER --sizes=2000,2500

Each size is a `launch.train` of its own on that many images of the class folders, from the command
to the report. A first run on all of them fills the cache of tokens, so the sizes' times are those
of refits, in which the GP has its largest share. Errors are on the images that no size trains on.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from launch import predictor
from launch.experiments.comparison import markdown


def train(files: list[Path], folder: Path) -> list[str]:
    """Train on those files, and return their number, the CPU seconds and the peak GB."""
    for file in files:
        (folder / "images" / file.parent.name).mkdir(parents=True, exist_ok=True)
        (folder / "images" / file.parent.name / file.name).symlink_to(file)
    command = [sys.executable, "-m", "launch.train", "--config=pretrained_tick"]
    command += [f"--config.data={folder / 'images'}", f"--workdir={folder / 'run'}"]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise SystemExit(f"launch.train failed on {len(files):,} images.")
    gigabytes = usage.ru_maxrss * 1024 / 1e9  # Linux counts in KiB.
    return [f"{len(files):,}", f"{usage.ru_utime + usage.ru_stime:.0f}", f"{gigabytes:.2f}"]


def error(workdir: Path, files: list[Path]) -> float:
    """Return the percentage of those files that the run gets wrong."""
    model = predictor.load(workdir)
    guesses = model.uncertainty(model.prepare(files)).log_probs.argmax(axis=1)
    return 100 * np.mean(np.array(model.class_names)[guesses] != [x.parent.name for x in files])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.large_fits", description=__doc__)
    parser.add_argument("--data", required=True, help="a folder of class folders")
    parser.add_argument("--sizes", default="2000,2500")
    options = parser.parse_args()
    sizes = [int(size) for size in options.sizes.split(",")]
    files = sorted(Path(options.data).resolve().glob("*/*"))
    files = [files[row] for row in np.random.RandomState(0).permutation(len(files))]
    new = files[max(sizes) :]
    rows = [["Images", "CPU seconds", "Peak GB", f"Error % on {len(new):,} others"]]
    with tempfile.TemporaryDirectory() as scratch:
        rows.append([*train(files, Path(scratch, "all")), ""])
        costs = [train(files[:size], Path(scratch, str(size))) for size in sizes]
        for size, cost in zip(sizes, costs, strict=True):
            rows.append([*cost, f"{error(Path(scratch, str(size), 'run'), new):.1f}"])
    print(markdown(rows))


if __name__ == "__main__":
    main()
