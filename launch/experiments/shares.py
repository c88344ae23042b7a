"""How a machine is divided among jobs that run side by side."""

import functools
import json
import os
import subprocess
import sys
from typing import NamedTuple

from launch.data import limits
from launch.runtime import devices
from launch.runtime.console import UserError

_LEAST_BYTES = 4 * 10**9
"""By default, no more jobs share a CPU than can have this much memory each."""
_LIST_DEVICES = (
    "import jax, json; "
    "print(json.dumps([jax.default_backend(), [x.local_hardware_id for x in jax.devices()]]))"
)


class Share(NamedTuple):
    """One job's part of the machine, and the variables that confine a process to it."""

    name: str
    environment: dict[str, str]


class Machine(NamedTuple):
    """`device_numbers` count the devices that the environment makes visible."""

    platform: str
    device_numbers: list[int]


@functools.cache
def machine() -> Machine:
    """Ask a process of its own, since one that has listed the GPUs keeps memory on each."""
    done = subprocess.run(
        [sys.executable, "-P", "-c", _LIST_DEVICES],
        env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise UserError(f"JAX cannot list the devices:\n{done.stderr.strip()}")
    return Machine(*json.loads(done.stdout.splitlines()[-1]))


def _parts(units: list[int], count: int) -> list[list[int]]:
    """Return `count` parts of equal size, which overlap only if there are fewer units."""
    size = max(len(units) // count, 1)
    return [units[part * size % len(units) :][:size] for part in range(count)]


def _of_simulated_devices(numbers: list[int]) -> Share:
    return Share(
        f"device {','.join(map(str, numbers))}", {"JAX_NUM_CPU_DEVICES": str(len(numbers))}
    )


def _of_gpus(numbers: list[int], is_shared: bool) -> Share:
    variable = f"{'HIP' if 'HIP_VISIBLE_DEVICES' in os.environ else 'CUDA'}_VISIBLE_DEVICES"
    visible = os.environ.get(variable)
    names = [visible.split(",")[number].strip() if visible else str(number) for number in numbers]
    environment = {variable: ",".join(names), "JAX_CUDA_VISIBLE_DEVICES": "all"}
    if is_shared:
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return Share(f"GPU {','.join(names)}", environment)


def divide(jobs: int | None, *, is_timed: bool = False) -> list[Share]:
    """Return a share for each job that may run at once.

    Args:
        jobs: How many; by default one for each device, or on a CPU for each core.
        is_timed: The runs' times are the result. Jobs on a CPU slow each other unevenly, so the
            default there is then one.
    """
    platform, numbers = machine()
    if platform == "gpu":
        jobs = jobs or len(numbers)
        return [_of_gpus(part, jobs > len(numbers)) for part in _parts(numbers, jobs)]
    if platform != "cpu":
        if (jobs or 1) > 1:
            raise UserError(f"--jobs must be 1 on a {platform.upper()}, given {jobs}.")
        return [Share("every device", {})]
    if len(numbers) > 1:
        return [*map(_of_simulated_devices, _parts([*range(len(numbers))], jobs or len(numbers)))]
    fitting = max(min(len(devices.cores()), limits.host_memory() // _LEAST_BYTES), 1)
    # XLA's rounding follows the cores that a process may use, and steps magnify it. So no job is
    # pinned: each sees what a lone run does, and the system deals the cores.
    return [Share("the CPU", {})] * (jobs or (1 if is_timed else fitting))
