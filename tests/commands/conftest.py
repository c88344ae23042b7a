import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from tests import tiny


@pytest.fixture(scope="package", autouse=True)
def private_caches(tmp_path_factory):
    """Nothing goes to the user's cache, and a step that many tests share compiles once."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BDA_JAX_CACHE", str(folder))
        jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        compilation_cache.reset_cache()
        yield
        jax.config.update("jax_compilation_cache_dir", None)
        compilation_cache.reset_cache()


@pytest.fixture(scope="package")
def stripes(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "stripes.npz"
    np.savez(path, **tiny.arrays(), class_names=["top", "middle", "bottom"])
    return path
