"""What a person sees of a run while it trains."""

import contextlib
import math
import sys

import jax
from tqdm import tqdm

from bda_jax import TrainState
from launch.configs import Config, Task, presets
from launch.runtime import devices

_FORMAT = "{n_fmt}/{total_fmt}{postfix}, {remaining} left |{bar}|"
"""A narrow terminal cuts the end off, so the bar comes last."""
_LEAST_PIXELS = 64 * 32 * 32
"""A rule of thumb for the least work, in each device's images, that is worth an all-reduce."""


def parameter_counts(state: TrainState) -> str:
    """Say how many parameters each of the run's models has."""
    learners = {name: getattr(state, name) for name in ("classifier", "generator", "authenticator")}
    counts = {
        name: sum(leaf.size for leaf in jax.tree.leaves(learner.params))
        for name, learner in learners.items()
        if learner
    }
    return f"Parameters: {', '.join(f'{name} {n:,}' for name, n in counts.items() if n)}."


def small_batch_warning(name: str, config: Config, task: Task) -> str | None:
    """Say that a batch leaves each of several devices too little to do, and what would help."""
    count, least = jax.device_count(), math.ceil(_LEAST_PIXELS / math.prod(task.image_shape[:2]))
    if count == 1 or config.batch_size >= least * count:
        return None
    remedy = f"Raise config.batch_size to {least * count:,}, with rates and steps that suit it"
    if name + presets.LARGE in presets.ROWS:
        remedy = f"Use --config={name}{presets.LARGE}, which is sized for a node"
    noisy = " Their batch statistics are noisy too." * (config.batch_statistics == "device")
    return (
        f"Warning: config.batch_size={config.batch_size:,} gives each of {count} devices "
        f"{config.batch_size / count:.3g} images, and with fewer than {least:,} they mostly wait "
        f"for each other.{noisy} {remedy}. Or use fewer devices, as CUDA_VISIBLE_DEVICES=0 does, "
        "or give each a run of its own with launch.compare."
    )


class Progress(contextlib.AbstractContextManager):
    """A line with the step, epoch, learning rate, images a second and validation error."""

    def __init__(self, config: Config, task: Task, step: int) -> None:
        self._config, self._task = config, task
        self._parts = dict.fromkeys(["epoch", "rate", "speed", "error"], "")
        self._bar = tqdm(
            total=config.steps,
            initial=step,
            bar_format=_FORMAT,
            dynamic_ncols=True,
            mininterval=0.2 if sys.stderr.isatty() else 15,
            disable=not devices.is_writer(),
        )

    def advance(self, count: int) -> None:
        with contextlib.suppress(OSError):  # As in `notice`.
            self._bar.update(count)

    def show(self, step: int, step_seconds: float | None) -> None:
        """Take in a logged step."""
        config, task = self._config, self._task
        schedule = config.rate(config.learning_rate, task)
        rate = schedule(step - 1) if callable(schedule) else schedule
        labelled = config.batch_size - (config.unlabelled_per_batch if task.num_unlabelled else 0)
        self._update(
            epoch=f"epoch {step * labelled / task.num_train:.1f}",
            rate=f"rate {float(rate):.2g}",
            speed=f"{config.batch_size / step_seconds:,.0f} images/s" if step_seconds else "",
        )

    def show_error(self, error: float) -> None:
        """Take in a validation error, which stays until the next one."""
        self._update(error=f"val error {error:.1%}")

    def _update(self, **parts: str) -> None:
        self._parts.update(parts)
        self._bar.set_postfix_str(", ".join(filter(None, self._parts.values())), refresh=False)

    def __exit__(self, *error: object) -> None:
        self._bar.close()
