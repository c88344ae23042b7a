import atexit
import os
import shutil
import sys
import tempfile

# Set before JAX starts. Workers, and the commands that tests run, inherit all of these.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
if "PYTEST_XDIST_WORKER" not in os.environ:
    # The suite's time goes on compiling, so do it once, and without LLVM's optimisations.
    cache = tempfile.mkdtemp(prefix="bda-jax-tests-")
    atexit.register(shutil.rmtree, cache, ignore_errors=True)
    os.environ["BDA_JAX_CACHE"] = cache
    os.environ["XDG_STATE_HOME"] = f"{cache}/state"
    os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{cache}/compiled"
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
        # Without bytecode, each process would spend seconds on compiling the libraries.
        sys.pycache_prefix = os.environ["PYTHONPYCACHEPREFIX"] = f"{cache}/bytecode"
        sys.dont_write_bytecode = False

import jax
import jaxtyping
import pytest

jaxtyping.install_import_hook("bda_jax", "tests.shapes.after_the_call")
import tests.shapes  # noqa: E402, F401

DEVICE_QUERIES = {
    name: getattr(jax, name)
    for name in ("devices", "local_devices", "device_count", "local_device_count")
}


@pytest.fixture(scope="session", autouse=True)
def one_device():
    """A process cannot change its number of devices, so the code under test is shown the first."""
    first = jax.devices()[:1]
    with pytest.MonkeyPatch.context() as patch:
        for name in DEVICE_QUERIES:
            patch.setattr(jax, name, lambda *_, count="count" in name, **__: 1 if count else first)
        yield


@pytest.fixture
def eight_devices(monkeypatch):
    for name, query in DEVICE_QUERIES.items():
        monkeypatch.setattr(jax, name, query)


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


def pytest_runtest_teardown(item, nextitem):
    """Compiled programs map memory, and the whole suite's would pass Linux's 65,530 mappings."""
    if nextitem and nextitem.path.parent != item.path.parent:
        jax.clear_caches()
