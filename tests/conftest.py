import atexit
import gc
import importlib.metadata
import os
import shutil
import sys
import tempfile
from pathlib import Path

MEMORY_MAPS = Path("/proc/self/maps")
MAX_MEMORY_MAPS = 30_000  # Linux allows 65,530, and one file's tests must fit in the rest.


def quick_compilation_flags():
    """Return XLA's flags for tiny programs, which take far longer to compile than to run."""
    flags = ["--xla_backend_optimization_level=0", "--xla_llvm_disable_expensive_passes=true"]
    has_older_generator = importlib.metadata.version("jaxlib").startswith("0.10.")
    if has_older_generator and os.environ.get("BDA_JAX_TEST_QUICK"):
        # It takes a third of the time, but miscompiles a few of the slow tests' programs.
        flags.append("--xla_cpu_use_fusion_emitters=false")
    return " ".join(flags)


# Set before JAX starts. Workers, and the commands that tests run, inherit all of these.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
if "PYTEST_XDIST_WORKER" not in os.environ:
    cache = tempfile.mkdtemp(prefix="bda-jax-tests-")
    atexit.register(shutil.rmtree, cache, ignore_errors=True)
    os.environ["BDA_JAX_CACHE"] = cache
    os.environ["XDG_STATE_HOME"] = f"{cache}/state"
    os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{cache}/compiled"
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"  # Only XLA's dumps would show them.
    os.environ["XLA_FLAGS"] = quick_compilation_flags()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its idle threads spin on the other worker's core.
    if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
        # Without bytecode, each process would spend seconds on compiling the libraries.
        sys.pycache_prefix = os.environ["PYTHONPYCACHEPREFIX"] = f"{cache}/bytecode"
        sys.dont_write_bytecode = False

# Tracing makes many objects that live long. Python's default is to collect after every 700.
gc.set_threshold(100_000)

import jax  # noqa: E402
import jaxtyping  # noqa: E402
import pytest  # noqa: E402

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
    """Drop the compiled programs between two files, if they hold too many memory mappings."""
    if nextitem is None or nextitem.path == item.path or not MEMORY_MAPS.exists():
        return
    if MEMORY_MAPS.read_bytes().count(b"\n") > MAX_MEMORY_MAPS:
        jax.clear_caches()
        gc.collect()
