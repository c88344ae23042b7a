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

from launch.configs import choice
from launch.runs import run as training
from launch.runtime import command
from launch.runtime.console import UserError, notice
from launch.workdir.folder import Workdir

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

    def overrides_at(self, offset: int, folder: Path) -> Settings:
        """Return the settings of the run whose seed is `offset` past the entry's own."""
        seed = choice.choose(self.name, **self.settings).config.seed + offset
        settings = self.settings | {"seed": seed}
        if self.starts_from:
            settings["warm_start"] = str(_path(folder, self.starts_from, seed))
        return settings

    def run_at(self, offset: int, folder: Path) -> tuple[choice.Choice, Workdir]:
        """Return that run's config and workdir."""
        settings = self.overrides_at(offset, folder)
        workdir = Workdir(_path(folder, self.label, settings["seed"]))
        return training.choose(self.name, settings), workdir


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


def _finished(chosen: choice.Choice, workdir: Workdir) -> dict[str, Any] | None:
    """Return the result that `workdir` already has for `chosen`. Another run there is refused."""
    if (begun := workdir.begun()) is None:
        return None
    data = training.load_data(chosen, workdir)
    record = training.admitted(chosen, data, workdir)
    if not begun.data.is_of_same_data(data.description):
        return None
    steps = chosen.config.schedule_steps(len(data.train))
    # An extended run began on other schedules, so it is not the run that its row would claim.
    if (first_steps := record.first_steps or record.schedule_steps) != steps:
        raise UserError(
            f"{workdir.path} holds another run: steps was {first_steps}, and is now "
            f"{steps}. Choose a new workdir."
        )
    # Training writes a damaged or incomplete result again, and a report that a kill left out.
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        result = json.loads(workdir.result_file.read_bytes())
        if result["step"] == steps and "wall_seconds" in result and workdir.report_file.exists():
            return result
    return None


def _result(entry: Entry, offset: int, folder: Path) -> dict[str, Any]:
    chosen, workdir = entry.run_at(offset, folder)
    if finished := _finished(chosen, workdir):
        return finished
    notice(f"\n{entry.label}, seed {chosen.config.seed}")
    _, result = training.train(chosen, workdir)
    # JAX would keep every run's executables, each with hundreds of memory maps. The next seed
    # loads its own from the persistent cache.
    jax.clear_caches()
    gc.collect()
    return result


def run(entries: Sequence[Entry], seeds: int, folder: Path) -> Results:
    """Run every entry with each seed, and return the results.

    It goes seed by seed, so that a change in the machine's speed affects every config alike.
    """
    for entry in entries:
        entry.run_at(0, folder)  # A bad setting is refused before any run.
        choice.announce_implied(entry.name, entry.overrides_at(0, folder), entry.label)
    results: Results = {entry.label: [] for entry in entries}
    for offset in range(seeds):
        for entry in entries:
            results[entry.label].append(_result(entry, offset, folder))
    return results
