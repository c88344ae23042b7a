"""Keras-style .npz files, and folders of IDX files."""

import gzip
import re
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np

from launch.console import UserError, notice
from launch.data.arrays import Raw, Source, as_text

_UNREADABLE = (OSError, EOFError, ValueError, struct.error, zipfile.BadZipFile, zlib.error)
_IDX_NAME = re.compile(
    r"(?!\.).*?(?P<split>train|t10k|test)[-_.](?P<part>images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?",
    re.IGNORECASE,
)
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def read_npz(path: Path) -> Source:
    """`x_train` and `y_train`, likewise for `val` and `test`, and optionally `class_names`."""
    wanted = {f"{part}_{split}" for part in "xy" for split in ("train", "val", "test")}
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            keys = {re.sub("valid(ation)?$", "val", key.lower()): key for key in archive.files}
            arrays = {name: archive[keys[name]] for name in keys.keys() & {*wanted, "class_names"}}
    except _UNREADABLE as error:
        hint = " Save plain arrays of numbers or strings." if "pickle" in str(error) else ""
        raise UserError(f"{path} is not a readable .npz file: {error}.{hint}") from None
    splits = {}
    for split in "train", "val", "test":
        images, labels = arrays.get(f"x_{split}"), arrays.get(f"y_{split}")
        if images is not None and labels is not None:
            splits[split] = Raw(images, labels, f"{path}, {split} split")
        elif images is not None or labels is not None:
            raise UserError(f"{path} needs both x_{split} and y_{split}, and has only one.")
    if not splits:
        found = ", ".join(keys.values()) or "nothing"
        raise UserError(f"{path}: expected x_train, y_train, x_test and y_test, found {found}.")
    if unused := [key for name, key in keys.items() if name not in arrays]:
        notice(f"Not using {', '.join(unused)} of {path}. A split's arrays are x_NAME and y_NAME.")
    names = arrays.get("class_names")
    return Source(splits, None if names is None else as_text(names).ravel().tolist())


def _read_idx(path: Path) -> np.ndarray:
    try:
        content = path.read_bytes()
        if path.suffix.lower() == ".gz":
            content = gzip.decompress(content)
        zero, code, rank = struct.unpack_from(">HBB", content)
        if zero or code not in _IDX_TYPES:
            raise ValueError("it has no IDX header (a compressed file's name must end in .gz)")
        shape = struct.unpack_from(f">{rank}I", content, 4)
        return np.frombuffer(content, _IDX_TYPES[code], offset=4 + 4 * rank).reshape(shape)
    except _UNREADABLE as error:
        raise UserError(f"{path} is damaged, cut short or not an IDX file: {error}.") from None


def read_idx_folder(folder: Path) -> Source:
    """Files named like MNIST's, such as train-images-idx3-ubyte, compressed or not."""
    found: dict[tuple[str, str], Path] = {}
    # Also a level down: torchvision keeps the files in raw/, and Kaggle each in its own folder.
    for path in sorted([*folder.glob("*"), *folder.glob("*/*")]):
        if path.is_file() and (match := _IDX_NAME.fullmatch(path.name)):
            split = "train" if match["split"].lower() == "train" else "test"
            first = found.setdefault((split, match["part"].lower()), path)
            if first != path and not np.array_equal(_read_idx(first), _read_idx(path)):
                raise UserError(f"{first} and {path} differ, and both claim the {split} split.")
    if not found:
        raise UserError(f"{folder} holds no IDX files, such as train-images-idx3-ubyte.gz.")
    splits = {}
    for split in sorted({split for split, _ in found}):
        for part in "images", "labels":
            if (split, part) not in found:
                raise UserError(f"{folder} lacks the IDX file of the {split} {part}.")
        images, labels = found[split, "images"], found[split, "labels"]
        splits[split] = Raw(_read_idx(images), _read_idx(labels), str(images))
    return Source(splits)
