"""Our side: the compiled functions that `launch.train` calls, with its settings."""

import itertools
from typing import Any

import jax

from benchmarks.worker import Work, serve
from launch import configs
from launch.configs.choice import Choice
from launch.data import feed, splits
from launch.runtime import devices
from launch.training.compiled import Compiled
from launch.workdir.record import Record


def _peak_bytes() -> int | None:
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def step(name: str, **settings: Any) -> Work:
    data = splits.load(config := configs.named(name, **settings))
    model = Compiled(config, Record.new(Choice("", config), data.description).task)
    state = devices.replicate(model.init(data.train.split))
    batches = feed.choose(data.train.split, model.plan)
    count = devices.steps_per_dispatch()
    advance, starts = model.compile_steps(batches, count), itertools.count(0, count)
    dispatches = 2 if devices.has_accelerator() else 1

    def run() -> None:
        nonlocal state
        for at in itertools.islice(starts, dispatches):
            state, metrics = advance(state, batches.shared, batches.inputs(range(at, at + count)))
        if not float(jax.block_until_ready((state, metrics))[1]["classifier_loss"]) < float("inf"):
            raise FloatingPointError(f"{name} diverged")

    return Work(run, dispatches * count, _peak_bytes)


if __name__ == "__main__":
    devices.set_up()
    serve(step)
