"""Train a classifier, or resume its training.

    python -m launch.train --config=NAME [--workdir=DIR] [--config.FIELD=VALUE ...]
    python -m launch.train --workdir=DIR [--config.steps=N]

The second resumes the run in DIR with its own settings, or extends it. With --config,
--help lists that config's fields.
"""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from absl import flags

from launch.configs import choice, presets
from launch.configs.choice import Choice
from launch.data import in_memory
from launch.runtime import cluster, command, devices, hosts
from launch.runtime.console import UserError, notice
from launch.training import run
from launch.workdir import migrations, record
from launch.workdir.folder import Workdir, default_path


def _as_begun(name: str, overrides: dict[str, Any], folder: str | None) -> dict[str, Any]:
    """`overrides`, with the former defaults if an earlier release began this command's run."""
    if folder:
        begun = Workdir(folder).begun()
        return migrations.as_begun(name, overrides, begun) if begun else overrides
    for version in range(1, record.FORMAT_VERSION):
        former = migrations.former_defaults(name, overrides, version) | overrides
        if former == overrides:
            continue
        begun = Workdir(default_path(run.choose(name, former))).begun()
        if begun and begun.first_format_version == version:
            return former
    return overrides


def _resolve(name: str, overrides: dict[str, Any], folder: str | None) -> tuple[Choice, Workdir]:
    """The config and its workdir. Only the writer looks at the folders."""
    with hosts.together():
        found = _as_begun(name, overrides, folder) if devices.is_writer() else None
        settings = record.with_tuples(hosts.exchange(found)[0]) | overrides
        chosen = run.choose(name, settings)
    if settings != overrides and chosen.config != run.choose(name, overrides).config:
        notice(f"The run keeps the settings that {chosen.name} had in the release that began it.")
    return chosen, Workdir(folder or default_path(chosen))


def _saved_choice(workdir: Workdir) -> Choice:
    with hosts.together():
        saved = record.read(workdir.config_file) if devices.is_writer() else None
        parsed = record.parse(workdir.config_file, hosts.exchange(saved)[0])
        if parsed.settings.get("data") == in_memory.NAME:
            raise UserError(
                f"{workdir.path} was fitted to images in memory: ImageClassifier.fit resumes it."
            )
        return parsed.record(workdir.code_file).choice


def _warn_if_slow(chosen: Choice) -> None:
    preset, _, method = chosen.name.removesuffix(presets.PAPER).partition("_")
    is_quick = preset in ("small", "pretrained") or method == "tick_grid"
    is_quick |= getattr(chosen.config, "classifier", None) == "fast"
    if not (chosen.file or is_quick or devices.has_accelerator()):
        notice(
            f"No accelerator was found, and {chosen.name} has the paper's size: on a CPU it takes "
            f"hours to days. small_{method} takes minutes."
        )


def main(arguments: Sequence[str]) -> None:
    values = flags.FlagValues()
    name = flags.DEFINE_string("config", None, "A config's name, or your own .py file.", values)
    folder = flags.DEFINE_string("workdir", None, "By default runs/NAME-HASH.", values)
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
        chosen, workdir = _resolve(name.value, choice.overrides(values), folder.value)
    elif folder.value:
        workdir = Workdir(folder.value)
        saved = _saved_choice(workdir)
        choice.define_flags(saved.config, values)
        command.parse(values, arguments, usage)
        config = dataclasses.replace(saved.config, **choice.overrides(values))
        chosen = run.located(saved._replace(config=config))
    else:
        if wants_help:
            command.parse(values, arguments, usage)
        raise UserError(
            "Give --workdir=DIR to resume a run, --config=FILE.py, or --config= and one of:\n"
            + presets.listing()
        )
    _warn_if_slow(chosen)
    result = run.train(chosen, workdir)
    if devices.is_writer():
        print(json.dumps(result, indent=2))


if __name__ == "__main__":
    command.run(main)
