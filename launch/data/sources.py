"""What a SOURCE can be: the shipped sample, a path, or a TFDS name."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from launch.configs.presets import SOURCES
from launch.configs.shared import SHIPPED_SAMPLE
from launch.data import (
    array_files,
    decoding,
    dicom,
    entries,
    files,
    labels,
    layouts,
    page_labels,
    patients,
    tfds,
)
from launch.data.arrays import GUESSED, Columns, Images, Pictures, Raw, Source
from launch.data.table_files import SUFFIXES
from launch.runtime.console import UserError

_TFDS_NAME = re.compile(r"[a-z]\w*(/[\w-]+(\.\d[\w-]*)*)?(:[\d.*]+)?")
_SAMPLE_FILE = Path(__file__).parent / "sample" / f"{SHIPPED_SAMPLE}.npz"


def _as_path(source: str) -> Path | None:
    """The presets' names are never paths, or a folder called mnist would hide that data set."""
    path = Path(source).expanduser()
    return path if source and source not in SOURCES.values() and path.exists() else None


def canonical(source: str) -> str:
    """A spelling of `source` that means the same from any folder."""
    path = _as_path(source)
    return str(path.resolve()) if path else source


def locate(source: str) -> Path | None:
    """The file or folder of a source, or None for a TFDS name."""
    path = _SAMPLE_FILE if source == SHIPPED_SAMPLE else _as_path(source)
    if path is None and not _TFDS_NAME.fullmatch(source):
        raise UserError(f"There is no data at {source!r}.")
    return path


def _as_npz(path: Path) -> Path:
    """A file of no other known kind."""
    if dicom.is_other_object(path):
        raise UserError(f"{path} is a DICOM file that is no picture, such as a report.")
    cause = files.why_not_read(path)
    if cause or not (path.suffix.lower() == ".npz" or zipfile.is_zipfile(path)):
        raise UserError(f"{cause or f'{path} is in no format that is read here.'} {files.FORMS}")
    return path


def is_folder(path: Path) -> bool:
    """Whether a source is a folder of image files or tables, and not of IDX files."""
    return path.is_dir() and not array_files.find_idx(path)


def is_table(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in SUFFIXES


def root_of(source: str) -> Path | None:
    """Return the folder from which a source's files are named, if it is a folder or a table."""
    path = locate(source)
    if path and is_table(path):
        folders = page_labels.folders_of(path)
        return folders.present if folders else layouts.root_of_table(path)
    return path if path and is_folder(path) else None


def read(
    source: str,
    columns: Columns = GUESSED,
    needs_classes: bool = True,
    layout: type[layouts.Folder] = layouts.Folder,
) -> Source:
    """Images with their labels. Unless it `needs_classes`, a flat folder is the class "normal".

    `layout` reads a folder, and has the type that reads a table.
    """
    path = locate(source)
    if path and is_folder(path):
        found = layout(files.Tree(path), columns).read(needs_classes)
    elif path and (folders := page_labels.folders_of(path)):
        return page_labels.as_source(path, folders, columns)
    elif path and is_table(path):
        found = layouts.read_table(layouts.lone_table(path, columns, layout.tables_type.table_type))
    elif columns.named:
        raise UserError(f"config.{min(columns.named)}_column is set, but {source} has no table.")
    elif path is None:
        found = tfds.read(source)
    elif path.is_dir():
        found = array_files.read_idx_folder(path)
    elif array_files.is_idx_name(path.name):
        raise UserError(f"{path} is one IDX file. Give the folder with the images and the labels.")
    elif path.suffix.lower() == ".npy" or decoding.is_image(path):
        raise UserError(f"{path} has no labels. {files.FORMS}")
    else:
        found = array_files.read_npz(_as_npz(path))
    return found if columns.group else patients.as_groups(found)


def read_unlabelled(source: str, preferred: str = "test", columns: Columns = GUESSED) -> Images:
    """Every image of a folder or a table, and of other sources the `preferred` split, if any."""
    if (path := locate(source)) is None:
        return tfds.read_unlabelled(source, preferred)
    if path.is_dir():
        idx = array_files.find_idx(path)
        found = [idx[x, "images"] for x in (preferred, "test", "train") if (x, "images") in idx]
        if not found:
            return layouts.read_unlabelled_folder(files.Tree(path))
        path = found[0]
    if folders := page_labels.folders_of(path):
        return page_labels.as_source(path, folders).splits["train"].images
    if path.suffix.lower() in SUFFIXES:
        return entries.images_of(layouts.lone_table(path, Columns(columns.file)).unlabelled())
    if array_files.is_idx_name(path.name):
        return array_files.read_idx(path)
    if decoding.is_image(path):
        return files.Tree(path.parent).pictures([path])
    if path.suffix.lower() == ".npy":
        return array_files.read_npy(path)
    return array_files.read_npz_images(_as_npz(path), preferred)


def every_image(source: str) -> Iterator[Images]:
    """Yield all the images that a source holds, part by part, whatever their labels and splits.

    Among a folder's or a table's files may be masks, and files that cannot be decoded.
    """
    if (path := locate(source)) is None:
        yield from tfds.every_image(source)
    elif is_folder(path):
        yield from layouts.every_image_in_folder(files.Tree(path))
    elif folders := page_labels.folders_of(path):
        yield from layouts.every_image_in_folder(files.Tree(folders.present))
    elif is_table(path):
        yield from layouts.every_image_of_table(path)
    elif path.is_dir():
        for (_, part), file in array_files.find_idx(path).items():
            if part == "images":
                yield array_files.read_idx(file)
    elif zipfile.is_zipfile(path):
        yield from array_files.every_npz_image(_as_npz(path))
    else:
        yield read_unlabelled(source)


def groups_of(source: str, images: Pictures, columns: Columns) -> dict[str, str]:
    """By their places, the groups of those of a source's unlabelled files that have one."""
    path = Path(source)
    has_table = path.is_dir() or path.suffix.lower() in SUFFIXES
    if has_table and (found := layouts.groups_by_file(path, columns)):
        return {str(file): group for file, group in found.items()}
    whole = Source({"train": Raw(images, np.zeros(len(images)), source)}, None)
    groups = None if columns.group else patients.as_groups(whole).splits["train"].groups
    return {} if groups is None else dict(zip(images.places, groups.tolist(), strict=True))


def _labels_in_words(raw: Raw, class_names: Sequence[str] | None) -> str:
    if (targets := raw.targets) is not None:
        return f"targets from {targets.min():g} to {targets.max():g}, with mean {targets.mean():g}"
    classes = labels.find_classes(raw, class_names)
    sizes = np.bincount(classes.of_image)
    counts = [f"{name} {size:,}" for name, size in zip(classes.names, sizes, strict=True)]
    return ", ".join(counts[:20]) + f" and {len(counts) - 20:,} more classes" * (len(counts) > 20)


def summary(source: Source) -> str:
    """What was understood: a line for each split, with its images by class, and its groups."""
    lines = []
    for split, raw in source.splits.items():
        groups = "" if raw.groups is None else f" in {len({*raw.groups} - {''}):,} groups"
        masks = f", {sum(map(bool, raw.masks)):,} with masks" if raw.masks else ""
        total = f"{len(raw.images):,} images{groups}{masks}"
        lines.append(f"{split}: {total}: {_labels_in_words(raw, source.class_names)}")
    if source.pool is not None:
        lines.append(f"unlabelled: {len(source.pool):,}")
    return "\n".join(lines)
