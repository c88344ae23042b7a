"""NumPy's .npz and .npy files, and IDX files."""

import contextlib
import gzip
import math
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from launch.data import limits
from launch.data.arrays import SPLITS, Raw, Source, split_called
from launch.data.labels import as_groups, as_text
from launch.runtime.console import UserError, notice

_UNREADABLE = (OSError, EOFError, ValueError, struct.error, zipfile.BadZipFile, zlib.error)
_PARTS = {"x": "x", "images": "x", "y": "y", "labels": "y", "groups": "groups", "group": "groups"}
_IDX_NAME = re.compile(
    r"(?!\.).*?(?P<split>train|t10k|test)[-_.](?P<part>images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?",
    re.IGNORECASE,
)
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


@contextlib.contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        cause = "save plain arrays of numbers or strings" if "bject" in str(error) else error
        raise UserError(f"{path} is damaged, or not a readable {kind} file: {cause}.") from None


def _usual_name(key: str) -> str:
    """x_val for X_valid or val_images, and x_train for a bare x."""
    words = key.lower().split("_")
    parts = [_PARTS[word] for word in words if word in _PARTS]
    splits = [split_called(word) for word in words if word not in _PARTS] or ["train"]
    is_usual = len(parts) == len(splits) == 1 and splits[0]
    return f"{parts[0]}_{splits[0]}" if is_usual else key.lower()


def _is_mapped(entry: zipfile.ZipInfo) -> bool:
    return entry.compress_type == zipfile.ZIP_STORED and limits.is_large(entry.file_size)


def _array(archive: Any, key: str) -> np.ndarray:
    """Read one of an open .npz file's arrays, or map it if it is large and not compressed."""
    if not _is_mapped(entry := archive.zip.getinfo(f"{key}.npy")):
        return archive[key]
    file = archive.zip.fp
    # The entry's own header ends with the lengths of its name and of its extra field.
    file.seek(entry.header_offset + 26)
    file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)
    npy, version = np.lib.format, np.lib.format.read_magic(file)
    read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    if dtype.hasobject or math.prod(shape) * dtype.itemsize > entry.file_size:
        raise ValueError("it holds objects" if dtype.hasobject else f"{key} is cut short")
    return np.asarray(np.memmap(file, dtype, "r", file.tell(), shape, "F" if is_fortran else "C"))


@contextlib.contextmanager
def _archive(path: Path) -> Iterator[tuple[np.lib.npyio.NpzFile, dict[str, str]]]:
    """An open .npz file, and its keys by their usual names."""
    with _reading(path, "npz"), path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        assert archive.zip is not None
        if not all(name.endswith(".npy") for name in archive.zip.namelist()):
            raise UserError(f"{path} is an archive of other files than arrays. Unpack it first.")
        entries = archive.zip.infolist()
        limits.check_saved(sum(x.file_size for x in entries if not _is_mapped(x)), path)
        keys: dict[str, str] = {}
        for key in archive.files:
            if (first := keys.setdefault(_usual_name(key), key)) != key:
                raise UserError(f"{path} has both {first} and {key}, which mean the same.")
        yield archive, keys


def read_npz(path: Path) -> Source:
    """`x_train` and `y_train`, likewise for `val` and `test`, perhaps groups and names."""
    wanted = {f"{part}_{split}" for part in _PARTS.values() for split in SPLITS}
    with _archive(path) as (archive, keys):
        arrays = {
            name: _array(archive, keys[name]) for name in keys.keys() & {*wanted, "class_names"}
        }
    splits = {}
    for split in SPLITS:
        images, labels, groups = (arrays.get(f"{part}_{split}") for part in ("x", "y", "groups"))
        if images is not None and labels is not None:
            if groups is not None and (groups := as_groups(groups)).shape != images.shape[:1]:
                raise UserError(f"{path}: groups_{split} needs one value for each image.")
            splits[split] = Raw(images, labels, f"{path}, {split} split", groups)
        elif images is not None or labels is not None:
            raise UserError(f"{path} needs both x_{split} and y_{split}, and has only one.")
    if not splits:
        found = ", ".join(keys.values()) or "nothing"
        raise UserError(f"{path}: expected x_train, y_train, x_test and y_test, found {found}.")
    if unused := [key for name, key in keys.items() if name not in arrays]:
        notice(f"Not using {', '.join(unused)} of {path}. A split's arrays are x_NAME and y_NAME.")
    names = arrays.get("class_names")
    return Source(splits, None if names is None else as_text(names).tolist())


def read_npz_images(path: Path, preferred: str = "test") -> np.ndarray:
    """The `preferred` split's images, or else `x_test`, or else the only images."""
    with _archive(path) as (archive, keys):
        names = [name for name in keys if name.startswith("x_")] or list(keys)
        wanted = [name for name in (f"x_{preferred}", "x_test") if name in names] or names
        if wanted is names and len(names) != 1:
            found = ", ".join(keys.values()) or "nothing"
            raise UserError(f"{path}: expected x_{preferred} or one array, found {found}.")
        if len(names) > 1:
            notice(f"Using {keys[wanted[0]]} of {path}.")
        return _array(archive, keys[wanted[0]])


def every_npz_image(path: Path) -> Iterator[np.ndarray]:
    """Yield each array that is named as images are, or else the only one."""
    with _archive(path) as (archive, keys):
        for name, key in keys.items():
            if name.startswith("x_") or len(keys) == 1:
                yield _array(archive, key)


def read_npy(path: Path) -> np.ndarray:
    with _reading(path, "npy"):
        return np.lib.format.open_memmap(path, mode="r")


def is_idx_name(name: str) -> bool:
    return re.search(r"idx\d[-_.]ubyte(\.gz)?$|\.idx$", name, re.IGNORECASE) is not None


def read_idx(path: Path) -> np.ndarray:
    opened = gzip.open if path.suffix.lower() == ".gz" else open
    with _reading(path, "IDX"), opened(path, "rb") as file:
        zero, code, rank = struct.unpack(">HBB", file.read(4))
        if zero or code not in _IDX_TYPES:
            raise ValueError("it has no IDX header (a compressed file's name must end in .gz)")
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        size = math.prod(shape) * np.dtype(_IDX_TYPES[code]).itemsize
        limits.check_saved(size, path)
        return np.frombuffer(file.read(size + 1), _IDX_TYPES[code]).reshape(shape)


def find_idx(folder: Path) -> dict[tuple[str, str], Path]:
    """Files named like MNIST's, such as train-images-idx3-ubyte.gz, by their split and part."""
    found: dict[tuple[str, str], Path] = {}
    # Also a level down: torchvision keeps the files in raw/, and Kaggle each in its own folder.
    for path in sorted([*folder.glob("*[bB][yY][tT][eE]*"), *folder.glob("*/*[bB][yY][tT][eE]*")]):
        if path.is_file() and (match := _IDX_NAME.fullmatch(path.name)):
            split = "train" if match["split"].lower() == "train" else "test"
            first = found.setdefault((split, match["part"].lower()), path)
            if first != path and not np.array_equal(read_idx(first), read_idx(path)):
                raise UserError(f"{first} and {path} differ, and both claim the {split} split.")
    return found


def read_idx_folder(folder: Path) -> Source:
    found, splits = find_idx(folder), {}
    for split in sorted({split for split, _ in found}):
        for part in "images", "labels":
            if (split, part) not in found:
                raise UserError(f"{folder} lacks the IDX file of the {split} {part}.")
        images, labels = found[split, "images"], found[split, "labels"]
        splits[split] = Raw(read_idx(images), read_idx(labels), str(images))
    return Source(splits)
