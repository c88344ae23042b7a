"""glibc's heap, tuned for training steps that run on the CPU.

XLA allocates a CPU step's temporaries as one block, and frees it when the step ends. By default
glibc unmaps that block, and every step pays for its page faults again: a fifth of its time.
"""

import ctypes
import importlib.util
import platform
import threading
import time
from collections.abc import Callable
from typing import NoReturn

import jax
import psutil

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From malloc.h.
_SLACK_BYTES = 250 << 20
"""More than the free memory that a step reuses, which a trim would make it fault in again."""
_POLL_SECONDS = 0.02
_peak_is_stale = threading.Event()


def _runs_on_cpu() -> bool:
    """Found without starting a backend, whose threads would each take an arena of their own."""
    if platforms := jax.config.jax_platforms:  # type: ignore[attr-defined]
        return platforms.startswith("cpu")
    return not any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))


def _limit_growth(trim: Callable[[int], int], is_stale: threading.Event) -> NoReturn:
    """Release free pages whenever the process outgrows the most memory that it has had in use.

    The step's block sometimes moves, and each old place would stay resident. The process grows
    while the new place is in use, so a trim at that moment releases only the old one.
    """
    process, peak_in_use = psutil.Process(), 0
    while True:
        time.sleep(_POLL_SECONDS)
        if is_stale.is_set():
            is_stale.clear()
            peak_in_use = 0
        if process.memory_info().rss > peak_in_use + _SLACK_BYTES:
            trim(0)
            peak_in_use = max(peak_in_use, process.memory_info().rss)


def forget_peak() -> None:
    """Start again from the memory in use: call it between training steps and other large work."""
    _peak_is_stale.set()


def tune() -> None:
    """Keep freed memory for the next step. Call it before anything runs on a device."""
    if platform.libc_ver()[0] != "glibc" or not _runs_on_cpu():
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_ARENA_MAX, 1)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    arguments = libc.malloc_trim, _peak_is_stale
    threading.Thread(target=_limit_growth, args=arguments, daemon=True).start()
