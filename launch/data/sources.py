"""What a SOURCE can be: the shipped sample, a path, or a TFDS name."""

import re
from pathlib import Path

from launch.configs.base import SHIPPED_SAMPLE
from launch.configs.presets import SOURCES
from launch.console import UserError
from launch.data import array_files, tfds
from launch.data.arrays import Source

_TFDS_NAME = re.compile(r"[a-z]\w*(/\w+)?(:[\d.*]+)?")


def _as_path(source: str) -> Path | None:
    """The presets' names are never paths, or a folder called mnist would hide that data set."""
    path = Path(source).expanduser()
    return path if source and source not in SOURCES.values() and path.exists() else None


def canonical(source: str) -> str:
    """A spelling of `source` that means the same from any folder."""
    path = _as_path(source)
    return str(path.resolve()) if path else source


def read(source: str) -> Source:
    if path := _as_path(source):
        return array_files.read_idx_folder(path) if path.is_dir() else array_files.read_npz(path)
    if source == SHIPPED_SAMPLE:
        return array_files.read_npz(Path(__file__).parent / "sample" / f"{SHIPPED_SAMPLE}.npz")
    if _TFDS_NAME.fullmatch(source):
        return array_files.read_npz(tfds.cached_npz(source))
    raise UserError(f"There is no data at {source!r}.")
