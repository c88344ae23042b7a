"""JAX's persistent cache of compiled steps. A fault in it costs a compilation, never a run."""

import jax

from launch.runtime.storage import cache_dir


def enable() -> None:
    folder = cache_dir() / "compiled"
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    # JAX then warns of an entry that it cannot read or write, and compiles.
    jax.config.update("jax_raise_persistent_cache_errors", False)
    # A failed write to XLA's autotune cache, in the same folder, is a compile error on a GPU.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
