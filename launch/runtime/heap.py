"""glibc's heap, tuned for training steps that run on the CPU.

XLA allocates a CPU step's temporaries as one block, and frees it when the step ends. By default
glibc unmaps that block, and every step pays for its page faults again: a fifth of its time.
"""

import contextlib
import ctypes
import importlib.util
import platform
from collections.abc import Iterator

import jax

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8  # From malloc.h.
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_tuned: ctypes.CDLL | None = None


def _runs_on_cpu() -> bool:
    """Found without starting a backend, whose threads would each take an arena of their own."""
    if platforms := jax.config.jax_platforms:  # type: ignore[attr-defined]
        return platforms.startswith("cpu")
    return not any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))


def tune() -> None:
    """Keep freed memory for the next step. Call it before anything runs on a device."""
    global _tuned
    if _GLIBC and _runs_on_cpu():
        _tuned = _GLIBC
        _GLIBC.mallopt(_M_ARENA_MAX, 1)
        _GLIBC.mallopt(_M_MMAP_MAX, 0)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, -1)


@contextlib.contextmanager
def unmapping_large_blocks() -> Iterator[None]:
    """For work whose large arrays change in size, and would leave holes in a tuned heap."""
    if _tuned:
        _tuned.mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        _tuned.mallopt(_M_MMAP_MAX, 65536)
    try:
        yield
    finally:
        if _tuned:
            _tuned.mallopt(_M_MMAP_MAX, 0)
        trim()


def trim() -> None:
    """Release free pages. Call it between kinds of large work, and now and then between steps.

    The step's block sometimes moves, and each old place stays resident until then.
    """
    if _GLIBC:
        _GLIBC.malloc_trim(0)
