"""A model's compiled training steps, joined to the feed of batches."""

from typing import Any

import jax
import psutil

from bda_jax import TrainState
from bda_jax.interfaces import Metrics
from launch.configs import Task
from launch.data import feed, limits
from launch.data.arrays import Split
from launch.runtime import devices
from launch.runtime.console import LESS_MEMORY, UserError
from launch.training.compiled import Compiled, CompiledSteps


def available_bytes(state_bytes: int) -> int:
    """The memory that one device has for a step, with its arguments."""
    if stated := devices.memory_limit():
        return stated - state_bytes  # A state that is being saved has a copy there.
    # CPU devices share the host's memory with this process, and with a state that is being saved.
    free = limits.host_memory() - psutil.Process().memory_info().rss - state_bytes
    return max(free, 0) // jax.local_device_count()


def require_memory(lowered: Any, task: Task) -> None:
    """Compile a step, and refuse it if it will not fit, by the compiler's own count."""
    sizes = lowered.compile().memory_analysis()
    new_outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    needed = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + new_outputs
    if needed > (available := available_bytes(sizes.output_size_in_bytes)):
        height, width, _ = task.image_shape
        raise UserError(
            f"On images of {height}x{width} in {task.num_classes:,} classes, a "
            f"training step needs {limits.gigabytes(needed)} of memory on each device, which has "
            f"{limits.gigabytes(available)} for it. {LESS_MEMORY}"
        )


class Stepper:
    """`stepper(state, steps)` dispatches a range of steps, and donates `state`."""

    def __init__(self, model: Compiled, train: Split) -> None:
        self._model, self._config = model, model.config
        self._batches = feed.choose(train, model.plan)
        self._by_count: dict[int, CompiledSteps] = {}

    def _compiled(self, count: int) -> CompiledSteps:
        if count not in self._by_count:
            self._by_count[count] = self._model.compile_steps(self._batches, count)
        return self._by_count[count]

    def next_steps(self, step: int) -> range:
        """A full dispatch if it fits before the next interval, else one step: two compilations."""
        config, count = self._config, devices.steps_per_dispatch()
        intervals = config.log_every, config.eval_every, config.checkpoint_every, config.steps
        free = min(interval - step % interval for interval in intervals)
        return range(step, step + (count if free >= count else 1))

    def __call__(self, state: TrainState, steps: range) -> tuple[TrainState, Metrics]:
        return self._compiled(len(steps))(state, self._batches.shared, self._batches.inputs(steps))

    def compile(self, state: TrainState, step: int) -> None:
        """Compile the dispatch that follows `step`, and refuse it if it will not fit in memory.

        With one process, `state` may hold only shapes, so that nothing is allocated yet.
        """
        steps = self.next_steps(step)
        arguments = state, self._batches.shared, self._batches.inputs(steps)
        try:
            lowered = self._compiled(len(steps)).lower(*arguments)
        except ValueError as error:  # Models check their shapes when the step is traced.
            raise UserError(f"The config's model does not fit this data: {error}.") from None
        require_memory(lowered, self._model.task)
