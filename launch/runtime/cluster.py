"""The flags that join several processes into one run."""

import ipaddress
import json
import os
import socket
from pathlib import Path
from typing import Any

import jax
from absl import flags
from jax._src import distributed

from launch.runtime import console, devices, hosts
from launch.runtime.console import UserError, notice

_SHUTDOWN_SECONDS = 30
"""How long an ending process waits for the others, before JAX ends those too."""
_MESSAGE_MILLISECONDS = 60_000
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_VISIBILITY_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "JAX_CUDA_VISIBLE_DEVICES",
    "JAX_LOCAL_DEVICE_IDS",
)


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_bool(
        "distributed", False, "Join the other processes of this Slurm job or TPU slice.", values
    )
    flags.DEFINE_string(
        "coordinator",
        None,
        "Join the other processes by hand, at process 0's address HOST:PORT.",
        values,
    )
    flags.DEFINE_integer(
        "num_processes", None, "With --coordinator, the number of processes.", 1, flag_values=values
    )
    flags.DEFINE_integer(
        "process_id",
        None,
        "With --coordinator, this process's number, counted from 0.",
        0,
        flag_values=values,
    )


def _by_hand(coordinator: str, count: int, number: int) -> dict[str, Any]:
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise UserError(f"--coordinator must be HOST:PORT, given {coordinator!r}.")
    if number >= count:
        raise UserError(f"--process_id must be below --num_processes={count}, given {number}.")
    arguments: dict[str, Any] = {
        "coordinator_address": coordinator,
        "num_processes": count,
        "process_id": number,
        "cluster_detection_method": "deactivate",
    }
    try:
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host.strip("[]"))
    except ValueError:
        # A machine's own name often resolves to loopback, so JAX listens on every interface.
        return arguments
    if number == 0:
        family = socket.AF_INET if address.version == 4 else socket.AF_INET6
        try:  # JAX crashes on an address that it cannot have.
            socket.create_server((str(address), int(port)), family=family).close()
        except OSError as error:
            raise UserError(f"Process 0 cannot listen on {coordinator}: {error}.") from None
    return arguments | {"coordinator_bind_address": coordinator}


def _gpus_in_view() -> str:
    """Return a text that two processes share if they see the same GPUs of the same machine."""
    # Two machines may have one name.
    boot_id = _BOOT_ID.read_text() if _BOOT_ID.exists() else ""
    return json.dumps([socket.gethostname(), boot_id, *map(os.getenv, _VISIBILITY_VARIABLES)])


def _take_own_gpu(count: int, number: int) -> None:
    """Give one GPU to each of several processes that see the same ones, as JAX does under Slurm.

    This is what `local_device_ids` sets, but only the processes together know their layout. They
    talk through JAX's coordinator, since a collective would already open the GPUs.
    """
    if (client := distributed.global_state.client) is None:
        return
    own = _gpus_in_view()
    client.key_value_set(f"bda_jax/gpus/{number}", own)
    sharers = [
        other
        for other in range(count)
        if client.blocking_key_value_get(f"bda_jax/gpus/{other}", _MESSAGE_MILLISECONDS) == own
    ]
    if len(sharers) > 1 and not os.getenv("JAX_LOCAL_DEVICE_IDS"):
        for option in devices.GPU_OPTIONS:
            jax.config.update(option, str(sharers.index(number)))


def join(values: flags.FlagValues) -> None:
    """Connect to the other processes, if the flags ask for it. Call it before using a device."""
    coordinator: Any = values["coordinator"].value
    count: Any = values["num_processes"].value
    number: Any = values["process_id"].value
    given = [coordinator, count, number]
    if given.count(None) == len(given):
        if not values["distributed"].value:
            return
        arguments = {}
    elif None in given or values["distributed"].value:
        raise UserError(
            "Give either --distributed, or all of --coordinator, --num_processes and --process_id."
        )
    else:
        arguments = _by_hand(coordinator, count, number)
    # That service would take SIGTERM for itself.
    jax.config.update("jax_enable_preemption_service", False)
    notice("Waiting up to 5 minutes for the other processes.")
    try:
        jax.distributed.initialize(**arguments, shutdown_timeout_seconds=_SHUTDOWN_SECONDS)
    except ValueError as error:
        raise UserError(
            f"JAX found no cluster to join ({error}) Start the processes with srun, or give "
            "--coordinator, --num_processes and --process_id in place of --distributed."
        ) from None
    if coordinator:
        _take_own_gpu(count, number)
    counts = [len(jax.local_devices(process)) for process in range(jax.process_count())]
    if len(set(counts)) > 1:
        raise UserError(f"Every process needs as many devices, but they have {counts}.")
    if hosts.several():
        # Only process 0 fills that cache. Under JAX 0.12, a collective that it loads from there
        # deadlocks with the one that another process has compiled.
        jax.config.update("jax_enable_compilation_cache", False)
    if not devices.is_writer():
        console.mute()
    # The first collective connects the devices, and waits only half a minute for the last one.
    hosts.exchange()
