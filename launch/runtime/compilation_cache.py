"""JAX's persistent cache of compiled steps. A fault in it costs a compilation, never a run."""

import contextlib
import re
import warnings
from pathlib import Path
from typing import Any

import jax

from launch.runtime.storage import cache_dir

_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '([\w.-]+)'")


def _delete_unreadable_entries(folder: Path) -> None:
    """Have a function's entries deleted when JAX warns that it cannot read one of them.

    JAX then compiles the function, and writes the entry, which it would not write over a damaged
    one. Its warning names the function, and not the file.
    """
    show = warnings.showwarning

    def delete_and_show(message: Warning | str, *place: Any, **options: Any) -> None:
        if found := _UNREADABLE.match(str(message)):
            for entry in folder.glob(f"{found[1]}-*-cache"):
                with contextlib.suppress(OSError):
                    entry.unlink()
        show(message, *place, **options)

    warnings.showwarning = delete_and_show


def enable() -> None:
    """Keep compiled steps in the project's cache, unless JAX has been given another folder."""
    folder = cache_dir() / "compiled"
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        _delete_unreadable_entries(folder)
    # JAX then warns of an entry that it cannot read or write, and compiles.
    jax.config.update("jax_raise_persistent_cache_errors", False)
    # A failed write to XLA's autotune cache, in the same folder, is a compile error on a GPU.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
