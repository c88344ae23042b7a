"""Several configs by several seeds, each run in a workdir of its own under one folder."""

import contextlib
import dataclasses
import gc
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jax
from absl import flags

from launch.configs import Config, choice
from launch.runs import run as training
from launch.runtime import command
from launch.runtime.console import UserError, notice
from launch.workdir.folder import Workdir
from launch.workdir.migrations import settings as former_settings

Settings = dict[str, Any]
Results = dict[str, list[dict[str, Any]]]
"""Each entry's result.json objects, one for each seed."""


@dataclasses.dataclass(frozen=True)
class Entry:
    """One row of a table.

    Attributes:
        starts_from: The label of an earlier entry, whose run of the same seed is the warm start.
    """

    name: str
    settings: Settings
    label: str
    starts_from: str | None = None

    def run_at(self, offset: int, folder: Path) -> tuple[choice.Choice, Workdir]:
        """The config and the workdir of the run whose seed is `offset` past the entry's own."""
        seed = choice.choose(self.name, **self.settings).config.seed + offset
        settings, path = self.settings | {"seed": seed}, _path(folder, self.label, seed)
        if self.starts_from:
            settings["warm_start"] = str(_path(folder, self.starts_from, seed))
        # A new seed follows the row's other seeds, so that a row never mixes two configs.
        for run in sorted(path.parent.glob("seed-*")):
            if begun := Workdir(run).begun():
                settings = former_settings.as_begun(
                    self.name, settings, begun.settings, begun.first_format_version
                )
                break
        return training.choose(self.name, settings), Workdir(path)


def _path(folder: Path, label: str, seed: int) -> Path:
    return folder / quote(label, safe="=,+").replace("%3A", "+") / f"seed-{seed}"


def _field(argument: str) -> str | None:
    found = re.match(rf"--(?:no)?{re.escape(choice.PREFIX)}(\w+)", argument)
    return found[1] if found else None


def parse(values: flags.FlagValues, arguments: Sequence[str], usage: str) -> list[str]:
    """Fill `values` from the command line, and return its `--config.FIELD=VALUE` arguments."""
    command.parse(values, [argument for argument in arguments if not _field(argument)], usage)
    return [argument for argument in arguments if _field(argument)]


def settings_of(name: str, arguments: Sequence[str]) -> Settings:
    """The values of `--config.FIELD=VALUE` arguments, all of which must be fields of `name`."""
    values = flags.FlagValues()
    choice.define_flags(choice.choose(name).config, values)
    command.parse(values, arguments, "")
    return choice.overrides(values)


def shared_settings(names: Sequence[str], arguments: Sequence[str]) -> list[Settings]:
    """For each config, those of the arguments that are its fields."""
    fields = [vars(choice.choose(name).config) for name in names]
    unused = [one for one in arguments if not any(_field(one) in own for own in fields)]
    settings_of(names[0], unused)  # Refuses a field that no config has.
    return [
        settings_of(name, [argument for argument in arguments if _field(argument) in own])
        for name, own in zip(names, fields, strict=True)
    ]


def _result(entry: Entry, offset: int, folder: Path) -> dict[str, Any]:
    chosen, workdir = entry.run_at(offset, folder)
    if workdir.config_file.exists() and isinstance(chosen.config, Config):
        data = training.load_data(chosen, workdir)
        steps, record = chosen.config.steps, training.admitted(chosen, data, workdir)
        # An extended run began on other schedules, so it is not the run that its row would claim.
        if (first_steps := record.first_steps or record.schedule_steps) != steps:
            raise UserError(
                f"{workdir.path} holds another run: steps was {first_steps}, and is now "
                f"{steps}. Choose a new workdir."
            )
        # Training writes a damaged result again, and a report that a kill left out.
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            finished = json.loads(workdir.result_file.read_bytes())
            # Format 1's results lack this key. Their deep GPs' neg_elbo is not a bound.
            is_current = "wall_seconds" in finished
            if finished["step"] == steps and is_current and workdir.report_file.exists():
                return finished
    notice(f"\n{entry.label}, seed {chosen.config.seed}")
    _, result = training.train(chosen, workdir)
    # JAX would keep every run's executables, each with hundreds of memory maps. The next seed
    # loads its own from the persistent cache.
    jax.clear_caches()
    gc.collect()
    return result


def run(entries: Sequence[Entry], seeds: int, folder: Path) -> Results:
    """Seed by seed, so that a change in the machine's speed affects every config alike."""
    for entry in entries:
        entry.run_at(0, folder)  # A bad setting is refused before any run.
    results: Results = {entry.label: [] for entry in entries}
    for offset in range(seeds):
        for entry in entries:
            results[entry.label].append(_result(entry, offset, folder))
    return results
