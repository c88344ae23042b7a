"""TensorFlow Datasets: downloaded, prepared and decoded once, then read from an .npz."""

import importlib.util
import os
import re
import threading
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from launch.command import suggestion
from launch.console import UserError, notice
from launch.data import array_files
from launch.data.arrays import Images, Source
from launch.storage import cache_dir, replacing

_PATIENCE_SECONDS = 8
_LOCAL_DATA = (
    "To work offline, give local data: --config.data=FILE.npz (with x_train, y_train, x_test and "
    "y_test), or a folder of IDX files, such as ./mnist."
)


def read(name: str) -> Source:
    return array_files.read_npz(cached_npz(name))


def read_unlabelled(name: str) -> Images:
    return array_files.read_npz_images(cached_npz(name))


def cached_npz(name: str) -> Path:
    """The decoded data set, made first if need be."""
    path = cache_dir() / "arrays" / (re.sub(r"\W", "-", name) + ".npz")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                arrays = _decode(_prepared_builder(name))
                with replacing(path) as file:
                    np.savez(file, allow_pickle=False, **arrays)
    return path


def _prepared_builder(name: str) -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    missing = [m for m in ("tensorflow", "importlib_resources") if not importlib.util.find_spec(m)]
    if missing:
        raise UserError(
            f"To fetch {name!r} as a data set, TFDS needs {missing[0]}: install "
            f'this package with its tfds extra, as in pip install ".[tfds]". {_LOCAL_DATA}'
        )
    import tensorflow_datasets as tfds

    known = tfds.list_builders(with_community_datasets=False)
    if re.split("[/:]", name)[0] not in known:
        raise UserError(f"{name!r} is neither a path nor a TFDS name.{suggestion(name, known)}")
    root = cache_dir() / "tfds"
    try:
        builder = tfds.builder(name, data_dir=root, file_format="array_record")
    except (ValueError, AssertionError) as error:
        raise UserError(f"TFDS cannot make {name!r}: {error}") from None
    image_key, label_key = (*(builder.info.supervised_keys or ()), None, None)[:2]
    features = builder.info.features
    if not (
        isinstance(image_key, str)
        and isinstance(label_key, str)
        and isinstance(features[image_key], tfds.features.Image)
        and isinstance(features[label_key], tfds.features.ClassLabel)
    ):
        raise UserError(f"The TFDS set {name!r} is not one of images and class labels.")
    if builder.is_prepared():
        return builder

    by_hand = root / "downloads" / "manual"
    urls = builder.url_infos or {}
    if absent := [url for url, info in urls.items() if not (by_hand / info.filename).exists()]:
        _require_reachable(name, absent[0], by_hand)
    notice(f"Downloading and preparing {name} in {root}. This happens once.")
    try:
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(manual_dir=by_hand, try_download_gcs=False)
        )
    except (OSError, tfds.download.DownloadError, tfds.download.NonMatchingChecksumError) as error:
        raise UserError(f"TFDS could not prepare {name}: {error}\n{_LOCAL_DATA}") from None
    return builder


def _require_reachable(name: str, url: str, by_hand: Path) -> None:
    """TFDS retries a refused connection for minutes, and waits for a silent server for ever."""
    outcome: list[Exception | None] = []

    def probe() -> None:
        try:
            urllib.request.urlopen(url, timeout=_PATIENCE_SECONDS).close()
            outcome.append(None)
        except (urllib.error.URLError, OSError) as error:
            outcome.append(error)

    # A thread, because a socket's timeout does not cover looking up the host's name.
    thread = threading.Thread(target=probe, daemon=True)
    thread.start()
    thread.join(_PATIENCE_SECONDS)
    if outcome != [None]:
        cause = outcome[0] if outcome else "no answer"
        raise UserError(
            f"Cannot download {name} from {url} ({cause}). {_LOCAL_DATA} "
            f"Or put the official files in {by_hand}."
        )


def _decode(builder: Any) -> dict[str, np.ndarray]:
    image_key, label_key = builder.info.supervised_keys[:2]
    arrays = {"class_names": np.array(builder.info.features[label_key].names)}
    for theirs, ours in ("train", "train"), ("validation", "val"), ("test", "test"):
        if theirs in builder.info.splits:
            examples = list(builder.as_data_source(split=theirs))
            if len({example[image_key].shape for example in examples}) > 1:
                raise UserError(f"The images of {builder.name} differ in size.")
            arrays[f"x_{ours}"] = np.stack([example[image_key] for example in examples])
            arrays[f"y_{ours}"] = np.array([example[label_key] for example in examples])
    return arrays
