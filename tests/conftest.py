import atexit
import os
import shutil
import tempfile

# Set before JAX starts. Workers, and the commands that tests run, inherit all of these.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
if "PYTEST_XDIST_WORKER" not in os.environ:
    # The suite's time goes on compiling, so do it once, and without LLVM's optimisations.
    cache = tempfile.mkdtemp(prefix="bda-jax-tests-")
    atexit.register(shutil.rmtree, cache, ignore_errors=True)
    os.environ["BDA_JAX_CACHE"] = cache
    os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{cache}/compiled"
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"

import jax
import pytest


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield
