"""What a SOURCE can be: the shipped sample, a path, or a TFDS name."""

import re
from pathlib import Path

from launch.configs.base import SHIPPED_SAMPLE
from launch.console import UserError
from launch.data import array_files, tfds
from launch.data.arrays import Source

_TFDS_NAME = re.compile(r"[a-z]\w*(/\w+)?(:[\d.*]+)?")


def canonical(source: str) -> str:
    """A spelling of `source` that means the same from any folder."""
    path = Path(source).expanduser()
    if source and path.exists():
        return str(path.resolve())
    return source


def read(source: str) -> Source:
    path = Path(source).expanduser()
    if source == SHIPPED_SAMPLE:
        return array_files.read_npz(Path(__file__).parent / "sample" / f"{SHIPPED_SAMPLE}.npz")
    if source and path.is_dir():
        return array_files.read_idx_folder(path)
    if path.is_file():
        return array_files.read_npz(path)
    if _TFDS_NAME.fullmatch(source):
        return array_files.read_npz(tfds.cached_npz(source))
    raise UserError(f"There is no data at {source!r}.")
