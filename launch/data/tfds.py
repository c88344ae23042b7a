"""TensorFlow Datasets: prepared once by `tfds_worker`, then read from a cache of our own."""

import contextlib
import importlib.util
import io
import os
import re
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from launch.data import extras
from launch.data.arrays import SPLITS, Images, Pictures, Raw, Source
from launch.data.labels import as_text
from launch.runtime.console import UserError, notice
from launch.runtime.storage import cache_dir

LOCAL_DATA = (
    "To work offline, run python -m launch.fetch --data=NAME beforehand where there is a network, "
    "or give local data: --config.data=FILE.npz (with x_train, y_train, x_test and y_test), a CSV, "
    "or a folder of class folders or of IDX files, such as ./mnist."
)


def cached(name: str) -> Path:
    return cache_dir() / "arrays" / (re.sub(r"\W", "-", name) + ".npz")


def _run_worker(name: str) -> None:
    """In a process of its own, so that Ctrl-C ends TFDS's threads, and TensorFlow gets no GPU."""
    if not all(map(importlib.util.find_spec, ["tensorflow", "tensorflow_datasets"])):
        remedy = f"{extras.how_to_install('tfds')} {LOCAL_DATA}"
        raise UserError(f"{name!r} is no path, so it is taken for a TFDS name. {remedy}")
    own = {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": "-1"}
    done = subprocess.run(
        [sys.executable, "-P", "-m", "launch.data.tfds_worker", name],
        env={"TF_CPP_MIN_LOG_LEVEL": "3"} | dict(os.environ) | own,
        stdout=subprocess.PIPE,
        text=True,
    )
    if done.returncode:
        raise UserError(done.stdout.strip() or f"TFDS ended with the status {done.returncode}.")


@contextlib.contextmanager
def _opened(name: str) -> Iterator[Any]:
    """The saved data set, made first if need be. One that exists needs no lock and no write."""
    if not (path := cached(name)).exists():
        _run_worker(name)
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            yield archive
    except (EOFError, ValueError, zipfile.BadZipFile):
        raise UserError(f"The cached {path} is damaged. Delete it, and it is made again.") from None


def _images(name: str, archive: Any, split: str, rows: np.ndarray) -> Images:
    if f"x_{split}" in archive:
        images = archive[f"x_{split}"]
        return images if len(rows) == len(images) else images[rows]
    offsets, path = archive[f"offsets_{split}"], cached(name).with_suffix(".images")

    def open_image(place: int) -> io.BytesIO:
        start, stop = offsets[rows[place] : rows[place] + 2]
        return io.BytesIO(np.fromfile(path, np.uint8, stop - start, offset=start).tobytes())

    ids = [str(row) for row in rows]
    return Pictures(ids, [f"{name}, {split} split, image {row}" for row in ids], open_image)


def read(name: str) -> Source:
    """The labelled images. TFDS gives -1 for a label that is withheld."""
    splits = {}
    with _opened(name) as archive:
        for split in filter(lambda split: f"y_{split}" in archive, SPLITS):
            labels, where = archive[f"y_{split}"], f"{name}, {split} split"
            rows = np.flatnonzero(labels >= 0)
            if len(rows) < len(labels):
                notice(f"{where}: not using {len(labels) - len(rows):,} images without a label.")
            if len(rows):
                splits[split] = Raw(_images(name, archive, split, rows), labels[rows], where)
        return Source(splits, as_text(archive["class_names"]).tolist())


def read_unlabelled(name: str, preferred: str) -> Images:
    """The `preferred` split, or else the test, validation or training split."""
    with _opened(name) as archive:
        split = next(split for split in (preferred, *reversed(SPLITS)) if f"y_{split}" in archive)
        if split != preferred:
            notice(f"{name} has no {preferred} split: using its {split} split.")
        return _images(name, archive, split, np.arange(len(archive[f"y_{split}"])))


def every_image(name: str) -> Iterator[Images]:
    """Yield each split, with any images whose labels are withheld."""
    with _opened(name) as archive:
        for split in filter(lambda split: f"y_{split}" in archive, SPLITS):
            yield _images(name, archive, split, np.arange(len(archive[f"y_{split}"])))
