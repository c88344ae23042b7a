"""The process that downloads a TFDS set, and saves it so that runs need no TensorFlow.

Small images of one size are saved as arrays. Others stay encoded, end to end in a second file,
so that each run can decode them at the size it needs.
"""

import contextlib
import functools
import importlib.util
import math
import os
import re
import signal
import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import requests
import tensorflow_datasets as tfds
from requests.adapters import HTTPAdapter, Retry

from launch.data import limits
from launch.data.arrays import split_called
from launch.data.tfds import LOCAL_DATA, cached
from launch.runtime.command import suggestion
from launch.runtime.console import UserError, notice
from launch.runtime.storage import cache_dir, replacing

_PROBE_SECONDS, _STALL_SECONDS = 8, 120
_LOCK_SECONDS = 2 * 60 * 60  # CIFAR's server has taken 40 minutes and more.
_MAX_DECODED_BYTES = 1 << 30


def choose_splits(names: Iterable[str]) -> dict[str, str]:
    """TFDS's name for each of our splits: the shortest that matches, or its only split."""
    names = sorted(names, key=lambda name: (len(name), name))
    chosen = {ours: name for name in reversed(names) if (ours := split_called(name))}
    return {"train": names[0]} if len(names) == 1 and not chosen else chosen


def _feature(info: Any, kind: type, usual: str) -> str:
    """The set's supervised key of this kind, or else its usual or only one."""
    found = [key for key, feature in info.features.items() if isinstance(feature, kind)]
    preferred = [key for key in (*(info.supervised_keys or ())[:2], usual) if key in found]
    if not found:
        raise UserError(f"The TFDS set {info.name!r} is not one of images and class labels.")
    if not preferred and len(found) > 1:
        raise UserError(
            f"The TFDS set {info.name!r} does not say which of {', '.join(found)} is the {usual}. "
            "Save the ones you want as an .npz file."
        )
    return (preferred or found)[0]


def _probe(url: str) -> None:
    """Ask as TFDS will, which by itself would retry a refused connection for minutes."""
    retries = Retry(4, connect=0, read=0, backoff_factor=0.2, status_forcelist=[500, 502, 503, 504])
    with requests.Session() as session:
        session.mount(url, HTTPAdapter(max_retries=retries))
        with session.get(url, stream=True, timeout=_PROBE_SECONDS) as response:
            response.raise_for_status()


def _download(builder: Any) -> None:
    manual = cache_dir() / "tfds" / "downloads" / "manual"
    infos = (builder.url_infos or {}).items()
    absent = [url for url, info in infos if not (manual / str(info.filename)).exists()]
    for url in [url for url in absent if url.startswith("http")][:1]:
        try:
            _probe(url)
        except OSError as error:
            remedy = f"{LOCAL_DATA} Or put the official files in {manual}."
            raise UserError(f"Cannot download {builder.name} ({error}). {remedy}") from None
    notice(f"Downloading and preparing {builder.name} in {manual.parents[1]}. This happens once.")
    config = tfds.download.DownloadConfig(manual_dir=manual, try_download_gcs=False)
    # TFDS installs array_record on Linux only. Parquet keeps the order, but is read whole.
    file_format = "array_record" if importlib.util.find_spec("array_record") else "parquet"
    # TFDS takes no timeout, so this process gives one to every request.
    session: Any = requests.Session
    session.get = functools.partialmethod(session.get, timeout=_STALL_SECONDS)
    builder.download_and_prepare(download_config=config, file_format=file_format)


def _save(builder: Any, path: Path) -> None:
    image_key = _feature(builder.info, tfds.features.Image, "image")
    label_key = _feature(builder.info, tfds.features.ClassLabel, "label")
    if not builder.is_prepared():
        _download(builder)
    info = builder.info
    limits.check_count(info.splits.total_num_examples, builder.name)
    splits, image = choose_splits(map(str, info.splits)), info.features[image_key]
    if not splits:
        raise UserError(f"{builder.name} has no training split, only {', '.join(info.splits)}.")
    if unused := sorted({*map(str, info.splits)} - {*splits.values()}):
        notice(f"Not using the split(s) {', '.join(unused)} of {builder.name}.")
    count = sum(info.splits[name].num_examples for name in splits.values())
    is_small = None not in image.shape and count * math.prod(image.shape) <= _MAX_DECODED_BYTES
    # TFDS packs float pixels into colour channels, which only it can undo.
    as_arrays = image.np_dtype == np.float32 or (image.np_dtype == np.uint8 and is_small)
    skipped = {
        key: tfds.decode.SkipDecoding()
        for key, feature in info.features.items()
        if isinstance(feature, tfds.features.Image) and not (as_arrays and key == image_key)
    }
    arrays = {"class_names": np.array(info.features[label_key].names)}
    with replacing(path.with_suffix(".images")) as encoded:
        for ours, theirs in splits.items():
            images, labels, offsets = [], [], [encoded.tell()]
            for example in builder.as_data_source(split=theirs, decoders=skipped):
                labels.append(example[label_key])
                if as_arrays:
                    images.append(example[image_key])
                else:
                    offsets.append(offsets[-1] + encoded.write(example[image_key]))
            if len({array.shape for array in images}) > 1:
                raise UserError(f"The float images of {builder.name} differ in size.")
            arrays[f"y_{ours}"] = np.array(labels)
            arrays[f"{'x' if as_arrays else 'offsets'}_{ours}"] = np.array(images or offsets)
    with replacing(path) as file:
        np.savez(file, allow_pickle=False, **arrays)


def _locked(path: Path) -> contextlib.AbstractContextManager:
    """Spare concurrent jobs a download each. The system frees the lock of a job that is killed."""
    lock = filelock.FileLock(path, fallback_to_soft=False)
    for seconds in 0, _LOCK_SECONDS:
        try:
            return lock.acquire(timeout=seconds)
        except filelock.Timeout:
            if not seconds:
                notice(f"Waiting for another job, which is preparing {path.stem}.")
        except OSError:  # No locks here, or another user's lock file. Every write is atomic.
            return contextlib.nullcontext()
    raise UserError(
        f"Another job still holds {path} after {_LOCK_SECONDS / 60:.0f} minutes. "
        "Let it finish or stop it, or set BDA_JAX_CACHE to another folder."
    )


def make(name: str) -> None:
    known, path = tfds.list_builders(with_community_datasets=False), cached(name)
    if re.split("[/:]", name)[0] not in known:
        raise UserError(f"{name!r} is neither a path nor a TFDS name.{suggestion(name, known)}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise UserError(
            f"{name} is not in the cache, and {path.parent} cannot be written. Set BDA_JAX_CACHE "
            f"to a folder of your own, or have its owner run python -m launch.fetch --data={name}."
        )
    try:
        with _locked(path.with_suffix(".lock")):
            if not path.exists():
                _save(tfds.builder(name, data_dir=cache_dir() / "tfds"), path)
    except UserError:
        raise
    except Exception as error:  # TFDS's builders and their libraries share no base class.
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", 800)
        raise UserError(
            f"TFDS could not prepare {name} in {cache_dir()}. {cause}\n"
            "The same command tries again, and keeps the files that arrived whole."
        ) from None


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            make(sys.argv[1])
    except UserError as error:
        print(error, flush=True)
        os._exit(1)  # Python would wait for the other downloads.
