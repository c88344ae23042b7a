"""The devices of a run, and how arrays are placed on them."""

import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Int

from launch.runtime import compilation_cache, heap

AXIS = "batch"
PADDING = -1
"""The row number of an image that only pads a batch."""
GPU_OPTIONS = "jax_cuda_visible_devices", "jax_rocm_visible_devices"
"""JAX's settings that name the GPUs which a process opens."""
_MEMORY_VARIABLES = (
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
)

Tree = TypeVar("Tree")


def set_up() -> None:
    """Configure the process for a command. Call it before anything runs on a device."""
    compilation_cache.enable()
    heap.tune()
    # After each Cholesky or solve, OpenBLAS's threads would spin on the cores that XLA needs.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")


def allocate_on_demand() -> None:
    """Take a GPU's memory as it is needed, unless the environment says how to take it.

    JAX would take 75% of every GPU at the start. Call it before anything runs on a device.
    """
    if not any(os.environ.get(name) for name in _MEMORY_VARIABLES):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def use_only_the_first() -> None:
    """Open one GPU, or one simulated device, unless JAX's own variable names the GPUs.

    Call it before anything runs on a device.
    """
    for option in GPU_OPTIONS:
        if option.upper() not in os.environ:
            jax.config.update(option, "0")
    jax.config.update("jax_num_cpu_devices", 1)


def has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def with_products_in(dtype: DTypeLike, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` with its matrix products in full precision, if `dtype` is float32.

    By default an accelerator rounds a product's float32 operands to TF32 or bfloat16.
    """

    def exact(*arguments: Any, **keywords: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*arguments, **keywords)

    return exact if dtype == jnp.float32 else function


def is_writer() -> bool:
    """Whether this is the one process of a run that writes its files."""
    return jax.process_index() == 0


def steps_per_dispatch() -> int:
    """An accelerator's step is about as short as the host's call. A CPU's is far longer."""
    return 10 if has_accelerator() else 1


def dispatches_in_flight() -> int:
    """How far the host may run ahead of the devices.

    A second dispatch keeps an accelerator busy. On a CPU it would take its scratch memory before
    the first gave any back, and fault all of it in again: a fifth of a large step's time.
    """
    return 2 if has_accelerator() else 1


def overlaps_with_host() -> bool:
    """Whether steps should go on while the host scores and writes.

    On a CPU that work would share their cores, and a checkpoint would add to their memory.
    """
    return has_accelerator()


def cores() -> list[int]:
    """The numbers of the CPU cores that this process may run on."""
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def busy_threads() -> int:
    """How many small computations at once keep the devices busy: on a CPU, one for each core."""
    if has_accelerator() or jax.local_device_count() > 1:
        return 1
    return len(cores())


def describe() -> dict[str, Any]:
    return {
        "platform": jax.default_backend(),
        "kind": jax.devices()[0].device_kind,
        "count": jax.device_count(),
        "processes": jax.process_count(),
    }


def memory_limit() -> int | None:
    """The bytes that one accelerator has; None for a CPU."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def resident_bytes() -> int:
    """The largest training set to keep on each device: a quarter of its memory, or 4 GiB."""
    return (memory_limit() or 16 << 30) // 4


def local_mesh() -> Mesh:
    return Mesh(np.array(jax.local_devices()), (AXIS,))


def _sharding(*axes: str) -> NamedSharding:
    return NamedSharding(local_mesh(), PartitionSpec(*axes))


def replicate(tree: Tree) -> Tree:
    """A copy on each of this process's devices, without a device axis."""
    return jax.device_put(tree, _sharding())


def replicated_shapes(tree: Tree) -> Tree:
    """The shapes and types of `replicate(tree)`, for lowering a function that will take it."""
    sharding = _sharding()

    def shape_of(leaf: Any) -> jax.ShapeDtypeStruct:
        weak = getattr(leaf, "weak_type", False)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=weak)

    return jax.tree.map(shape_of, tree)


def shard(tree: Tree) -> Tree:
    """Each entry of the leading axis on its own device of this process."""
    return jax.device_put(tree, _sharding(AXIS))


def deal(rows: Int[np.ndarray, "*T N"], size: int) -> Int[np.ndarray, "D *T B"]:
    """Pad each batch of row numbers at its end, to at least `size`, and split it over devices."""
    count = jax.device_count()
    missing = -(-size // count) * count - rows.shape[-1]
    padded = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, missing)], constant_values=PADDING)
    return np.stack(np.split(padded.astype(np.int32), count, axis=-1))


def own(dealt: Int[np.ndarray, "D *rest"]) -> Int[np.ndarray, "local *rest"]:
    """This process's part of what `deal` gave. `pmap` orders the devices by process."""
    return np.split(dealt, jax.process_count())[jax.process_index()]
