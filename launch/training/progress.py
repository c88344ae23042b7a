"""What a person sees of a run while it trains."""

import contextlib
import sys

import jax
from tqdm import tqdm

from bda_jax import TrainState
from launch.configs import Config, Task
from launch.runtime import devices
from launch.training.loop import Figures

_FORMAT = "{n_fmt}/{total_fmt}{postfix}, {remaining} left |{bar}|"
"""A narrow terminal cuts the end off, so the bar comes last."""


def parameter_counts(state: TrainState) -> str:
    """Say how many parameters each of the run's models has."""
    learners = {name: getattr(state, name) for name in ("classifier", "generator", "authenticator")}
    counts = {
        name: sum(leaf.size for leaf in jax.tree.leaves(learner.params))
        for name, learner in learners.items()
        if learner
    }
    return f"Parameters: {', '.join(f'{name} {n:,}' for name, n in counts.items() if n)}."


class Progress(contextlib.AbstractContextManager):
    """A line with the step, epoch, learning rate, images a second and validation error."""

    def __init__(self, config: Config, task: Task, step: int) -> None:
        self._config, self._task = config, task
        self._measured: dict[str, str] = {}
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

    def show(self, step: int, figures: Figures) -> None:
        """Take in a logged step's figures. The validation error stays until the next one."""
        config, task = self._config, self._task
        schedule = config.rate(config.learning_rate, task)
        rate = schedule(step - 1) if callable(schedule) else schedule
        labelled = config.batch_size - (config.unlabelled_per_batch if task.num_unlabelled else 0)
        if seconds := figures.get("step_seconds"):
            self._measured["speed"] = f"{config.batch_size / seconds:,.0f} images/s"
        if (error := figures.get("val_error")) is not None:
            self._measured["error"] = f"val error {error:.1%}"
        parts = f"epoch {step * labelled / task.num_train:.1f}", f"rate {float(rate):.2g}"
        self._bar.set_postfix_str(", ".join([*parts, *self._measured.values()]), refresh=False)

    def __exit__(self, *error: object) -> None:
        self._bar.close()
