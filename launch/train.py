"""Train a classifier, or resume its training.

    python -m launch.train --config=NAME [--workdir=DIR] [--config.FIELD=VALUE ...]
    python -m launch.train --workdir=DIR [--config.steps=N]

The second form resumes or extends the run in DIR, with the settings that it saved. A closed-form
run is fitted again if its data have changed. With --config, --help lists that config's fields.
"""

import dataclasses
import json
import sys
from collections.abc import Sequence

from absl import flags

from launch.configs import choice, presets
from launch.configs.choice import Choice
from launch.data import in_memory
from launch.runs import run
from launch.runtime import cluster, command, devices, hosts
from launch.runtime.console import UserError, notice
from launch.workdir import record
from launch.workdir.folder import Workdir, define_trust


def _saved_choice(workdir: Workdir) -> Choice:
    with hosts.together():
        saved = record.read(workdir.config_file) if devices.is_writer() else None
        parsed = record.parse(workdir.config_file, hosts.exchange(saved)[0])
        if parsed.settings.get("data") == in_memory.NAME:
            raise UserError(
                f"{workdir.path} was fitted to images in memory: its estimator's fit resumes it."
            )
        return workdir.read(parsed).choice


def _warn_if_slow(chosen: Choice) -> None:
    # A user's file may bring a model of any size.
    if not (chosen.file or devices.has_accelerator()) and (slowness := chosen.config.slowness()):
        notice(f"No accelerator was found, and {slowness}. The small preset takes minutes.")


def main(arguments: Sequence[str]) -> None:
    values = flags.FlagValues()
    name = flags.DEFINE_string("config", None, "A config's name, or your own .py file.", values)
    folder = flags.DEFINE_string(
        "workdir", None, "The run's folder. By default it is runs/NAME-HASH.", values
    )
    trust = define_trust(values)
    overwrite = flags.DEFINE_bool(
        "overwrite",
        False,
        "Replace a closed-form fit, even if most of its images are gone.",
        values,
    )
    cluster.define_flags(values)
    try:
        values(["", *arguments], known_only=True)
    except flags.Error as error:
        raise UserError(str(error)) from None
    wants_help, usage = command.HELP & set(arguments), f"{__doc__}\nConfigs:\n{presets.listing()}"
    if not wants_help:
        cluster.join(values)  # Before a user's config file can touch a device.
    if name.value is not None:
        choice.define_flags(choice.choose(name.value).config, values)
        command.parse(values, arguments, usage)
        chosen, path = run.resolve(name.value, choice.overrides(values), folder.value)
        choice.announce_implied(name.value, choice.overrides(values))
        workdir = Workdir(path, trust.value)
    elif folder.value:
        workdir = Workdir(folder.value, trust.value)
        saved = _saved_choice(workdir)
        choice.define_flags(saved.config, values)
        command.parse(values, arguments, usage)
        config = dataclasses.replace(saved.config, **choice.overrides(values))
        chosen = record.located(saved._replace(config=config))
    else:
        if wants_help:
            command.parse(values, arguments, usage)
        raise UserError(
            "Give --workdir=DIR to resume a run, --config=FILE.py, or --config= and one of:\n"
            + presets.listing()
        )
    _warn_if_slow(chosen)
    trained, result = run.train(chosen, workdir, overwrite=overwrite.value)
    is_read_by_person = sys.stdout.isatty()
    if devices.is_writer() and not is_read_by_person:
        print(json.dumps(result, indent=2))
    notice(trained.summary(result))
    if is_read_by_person:
        notice(
            f"Every figure is in {workdir.result_file}, and the report is {workdir.report_file}."
        )


if __name__ == "__main__":
    command.run(main, preallocate=True)
