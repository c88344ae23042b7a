"""Sources, as earlier releases read them."""

from typing import Any

from launch.configs import RunConfig
from launch.data import array_files, entries, folders, sources, splits
from launch.data.arrays import Source
from launch.data.examples import Description
from launch.data.files import Tree

_FIRST_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
)


def described(fields: dict[str, Any], version: int, first_version: int) -> Description:
    if version < 3:
        fields |= {"former_reading": first_version, "is_split_by_group": False}
    return Description(**fields)


def source(config: RunConfig, last: Description | None) -> Source:
    """The config's data, as a run that keeps its former split read them.

    Format 1 took a folder's labels from class folders alone, masks and all.
    """
    if last is None or last.is_split_by_group:
        return sources.read(config.data, splits.columns_of(config), config.needs_classes)
    path = sources.locate(config.data)
    if not (last.former_reading == 1 and path and path.is_dir() and not array_files.find_idx(path)):
        return sources.read(config.data, as_released=True)
    tree = Tree(path, as_released=True)
    images = [file for file in tree.images if file.name.lower().endswith(_FIRST_SUFFIXES)]
    return entries.as_source(folders.read(tree, images, keep_masks=True), path, None)
