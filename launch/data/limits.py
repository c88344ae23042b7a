"""Limits on a run's data, each checked before the memory is allocated."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from launch.runtime.console import UserError

MOST_IMAGES = 2_000_000
MOST_CLASSES = 10_000
LONGEST_SIDE = 1024
"""Of an image after resizing, unless config.max_image_size is larger."""

MEMORY_VARIABLE = "BDA_JAX_MEMORY_GB"
"""The most memory that a command counts on, such as its share of a node."""

_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _cgroup_limits() -> Iterator[int]:
    """The memory limits of this process's cgroup and those above it, in cgroups v2 and v1."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own = Path(group.lstrip("/"))
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in own, *own.parents:
                # "max" means no limit, and a container does not see the groups above its own.
                with contextlib.suppress(OSError, ValueError):
                    yield int((_CGROUP_ROOT / controllers / folder / name).read_text())


def _stated_limits() -> list[int]:
    if not (text := os.environ.get(MEMORY_VARIABLE)):
        return []
    with contextlib.suppress(ValueError, OverflowError):
        if (size := round(float(text) * 1e9)) > 0:
            return [size]
    raise UserError(f"{MEMORY_VARIABLE} must be a positive number of gigabytes, given {text!r}.")


def host_memory() -> int:
    """The bytes of this machine, its container or Slurm job, or else those that the user states."""
    return min([psutil.virtual_memory().total, *_cgroup_limits(), *_stated_limits()])


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB"


def check_count(count: int, where: object) -> None:
    if count > MOST_IMAGES:
        raise UserError(f"{where} has more than {MOST_IMAGES:,} images, which is the limit.")


def check_saved(size: int, where: object) -> None:
    """For what is read whole."""
    if size > (limit := host_memory() // 2):
        raise UserError(
            f"{where} holds {gigabytes(size)} of arrays, and the limit is half of the memory, "
            f"{gigabytes(limit)}. Save them smaller or as uint8, or as a folder of image files."
        )


def is_large(size: int) -> bool:
    """Whether a set of that many bytes should stay on disk. A run copies one in memory thrice."""
    return size > host_memory() // 16


def most_in_memory() -> int:
    return host_memory() // 3


def check_in_memory(count: int, shape: tuple[int, int, int], where: str) -> None:
    check_count(count, where)
    if (size := count * math.prod(shape)) and size > (limit := most_in_memory()):
        raise UserError(
            f"{where}: {count:,} images of {shape[0]}x{shape[1]} take {gigabytes(size)}, and the "
            f"limit is a third of the memory, {gigabytes(limit)}. Give fewer at a time."
        )


def check_side(shape: tuple[int, int, int], longest: int, where: str) -> None:
    if max(shape[:2]) > longest:
        raise UserError(
            f"{where}: images of {shape[0]}x{shape[1]} are over the limit of {longest} a side. "
            "Train with --config.image_size=64."
        )
