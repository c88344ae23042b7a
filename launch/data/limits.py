"""Limits on a run's data, each checked before the memory is allocated."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import psutil

from launch.runtime.console import UserError

MOST_IMAGES = 2_000_000
MOST_CLASSES = 10_000
LONGEST_SIDE = 1024
"""Of an image after resizing, unless config.max_image_size is larger."""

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


def host_memory() -> int:
    """The bytes of this machine, or of the container or Slurm job that the command runs in."""
    return min([psutil.virtual_memory().total, *_cgroup_limits()])


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB"


def check_count(count: int, where: object) -> None:
    if count > MOST_IMAGES:
        raise UserError(f"{where} has more than {MOST_IMAGES:,} images, which is the limit.")


def check_saved(size: int, where: object) -> None:
    """Arrays are read whole."""
    if size > (limit := host_memory() // 2):
        raise UserError(
            f"{where} holds {gigabytes(size)} of arrays, and the limit is half of the memory, "
            f"{gigabytes(limit)}. Save them smaller or as uint8, or as a folder of image files."
        )


def check_prepared(
    count: int, shape: tuple[int, int, int], where: str, longest: float = math.inf
) -> None:
    """Prepared images are held twice while they are divided into splits."""
    check_count(count, where)
    size, limit = count * math.prod(shape), host_memory() // 3
    if max(shape[:2]) > longest:
        cause = f"images of {shape[0]}x{shape[1]} are over the limit of {longest} a side"
    elif size > limit:
        cause = (
            f"{count:,} images of {shape[0]}x{shape[1]} take {gigabytes(size)}, and the limit is "
            f"a third of the memory, {gigabytes(limit)}"
        )
    else:
        return
    side = min(math.isqrt(limit // (count * shape[2])), 64)
    raise UserError(f"{where}: {cause}. Give fewer, or train with --config.image_size={side}.")
