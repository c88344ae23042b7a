"""Train a classifier, or resume its training.

    python -m launch.train --config=NAME [--workdir=DIR] [--config.FIELD=VALUE ...]

With --config, --help lists that config's fields.
"""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import jax
from absl import flags

from bda_jax import TrainState, gp
from launch import checkpoints, command, devices, loop, results
from launch.checkpoints import Checkpoint
from launch.configs import GPConfig, choice, presets
from launch.configs.choice import Choice
from launch.console import UserError, notice
from launch.data import sources, splits
from launch.workdir import Workdir, default_path


def _warm_started(state: TrainState, source: str) -> TrainState:
    model, checkpoint = Workdir(source).load()
    if not isinstance(model.config, GPConfig):
        raise UserError(f"config.warm_start must be a GP's workdir, and {source} is not.")
    shallower = jax.device_get(checkpoint.state.classifier.params)
    try:
        params = gp.warm_start(shallower, state.classifier.params)
    except ValueError as error:
        raise UserError(f"Cannot start from {source}: {error}.") from None
    return state._replace(classifier=state.classifier._replace(params=params))


def train(chosen: Choice, workdir: Workdir) -> dict[str, Any]:
    """Bring the run in `workdir` to `config.steps`, and write and return its result."""
    config = chosen.config
    data = splits.load(config)
    notice(
        f"{len(data.train.labels):,} training, {len(data.val.labels):,} validation and "
        f"{len(data.test.labels):,} test images of {len(data.description.class_names)} classes, "
        f"on {jax.device_count()} {jax.default_backend()} device(s). Workdir: {workdir.path}"
    )
    with workdir.locked():
        record = workdir.admit(chosen, data.description)
        model = record.model()
        state = model.init(data.train)
        checkpoints.require_savable(state)
        checkpoint = checkpoints.restore(workdir.checkpoints, state)
        if checkpoint is None:
            if isinstance(config, GPConfig) and config.warm_start:
                state = _warm_started(state, config.warm_start)
            checkpoint = Checkpoint(state, 0.0)
        del state
        step = int(checkpoint.state.step)
        if step > config.steps:
            raise UserError(f"{workdir.path} is at step {step}, past config.steps={config.steps}.")
        workdir.write(record)

        if step == config.steps:
            notice(
                f"The run has finished its {step} steps. A larger config.steps, with "
                f"--workdir={workdir.path}, extends it."
            )
            checkpoint = checkpoint._replace(state=devices.replicate(checkpoint.state))
        else:
            if step:
                notice(f"Resuming from step {step}.")
            if config.steps > record.schedule_steps and config.schedule != "constant":
                notice(
                    f"Warning: the learning rate has decayed to nothing by step "
                    f"{record.schedule_steps}. To learn for longer, start in a new workdir."
                )
            workdir.result_file.unlink(missing_ok=True)
            checkpoint = loop.train(model, data, checkpoint, workdir)
        return results.conclude(model, checkpoint, data, workdir)


def main(arguments: Sequence[str]) -> None:
    values = flags.FlagValues()
    name = flags.DEFINE_string("config", None, "A config's name, or your own .py file.", values)
    folder = flags.DEFINE_string("workdir", None, "By default runs/NAME-HASH.", values)
    try:
        values(["", *arguments], known_only=True)
    except flags.Error as error:
        raise UserError(str(error)) from None
    if name.value is not None:
        choice.define_flags(choice.choose(name.value).config, values)
    elif not command.HELP & set(arguments):
        raise UserError(f"Give --config=FILE.py, or --config= and one of:\n{presets.listing()}")
    command.parse(values, arguments, f"{__doc__}\nConfigs:\n{presets.listing()}")
    assert name.value is not None

    chosen = choice.choose(name.value, **choice.overrides(values))
    located = dataclasses.replace(chosen.config, data=sources.canonical(chosen.config.data))
    chosen = chosen._replace(config=located)
    if not (chosen.file or chosen.name.startswith("small_") or devices.has_accelerator()):
        notice(
            f"No accelerator was found, and {chosen.name} has the paper's size: on a CPU it takes "
            f"hours to days. small_{chosen.name.partition('_')[2]} takes minutes."
        )
    print(json.dumps(train(chosen, Workdir(folder.value or default_path(chosen))), indent=2))


if __name__ == "__main__":
    command.run(main)
