"""Train several configs with several seeds, and tabulate and plot their scores.

    python -m launch.compare --configs=A,B --seeds=3 --workdir=DIR [--config.FIELD=VALUE ...]

A setting goes to every config that has the field. NAME:FIELD=VALUE:... sets one config's own.
The same command resumes, and one with more seeds or configs reuses the finished runs.
"""

import contextlib
import dataclasses
import json
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from absl import flags

from launch import command, comparison, train
from launch.configs import choice
from launch.console import UserError, notice
from launch.data import splits
from launch.workdir import Workdir

Settings = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class _Entry:
    """One row of the table."""

    name: str
    settings: Settings
    label: str

    @property
    def folder(self) -> str:
        return quote(self.label, safe="=,+").replace("%3A", "+")


def _field(argument: str) -> str | None:
    found = re.match(rf"--(?:no)?{re.escape(choice.PREFIX)}(\w+)", argument)
    return found[1] if found else None


def _parsed(name: str, arguments: Sequence[str]) -> Settings:
    values = flags.FlagValues()
    choice.define_flags(choice.choose(name).config, values)
    command.parse(values, arguments, __doc__)
    return choice.overrides(values)


def _entries(listed: str, shared: Sequence[str]) -> list[_Entry]:
    """`shared` are the command line's `--config.FIELD=VALUE` arguments."""
    entries: list[_Entry] = []
    unused = set(shared)
    # A comma ahead of a number is part of a per-layer value.
    for text in re.split(r",(?!\s*\d+\s*(?:[],:)]|$))", listed.strip(", ")):
        name, *own = re.split(r":(?=\w+=)", text.strip())
        fields = vars(choice.choose(name).config)
        taken = [argument for argument in shared if _field(argument) in fields]
        unused -= set(taken)
        settings = _parsed(name, [*taken, *(f"--{choice.PREFIX}{setting}" for setting in own)])
        label = ":".join([choice.choose(name, **settings).name, *own])
        if label in (entry.label for entry in entries):
            raise UserError(f"--configs names {label} twice.")
        entries.append(_Entry(name, settings, label))
    _parsed(entries[0].name, sorted(unused))  # Refuses a field that no config has.
    return entries


def _result(entry: _Entry, offset: int, folder: Path) -> dict[str, Any]:
    seed = choice.choose(entry.name, **entry.settings).config.seed + offset
    chosen = train.located(choice.choose(entry.name, **entry.settings | {"seed": seed}))
    workdir = Workdir(folder / entry.folder / f"seed-{seed}")
    if workdir.result_file.exists():
        workdir.admit(chosen, splits.load(chosen.config).description)
        # Training writes a damaged result again, and a report that a kill left out.
        with contextlib.suppress(ValueError, KeyError):
            finished = json.loads(workdir.result_file.read_bytes())
            if finished["step"] == chosen.config.steps and workdir.report_file.exists():
                return finished
    notice(f"\n{entry.label}, seed {seed}")
    return train.train(chosen, workdir)


def _results(entries: Sequence[_Entry], seeds: int, folder: Path) -> comparison.Results:
    """Seed by seed, so that every config meets the machine in much the same state."""
    results: comparison.Results = {entry.label: [] for entry in entries}
    for offset in range(seeds):
        for entry in entries:
            results[entry.label].append(_result(entry, offset, folder))
    return results


def _at_equal_time(entries: Sequence[_Entry], results: comparison.Results) -> list[_Entry]:
    """Each quicker config, with as many steps as fill the slowest one's training time."""
    seconds = {
        label: statistics.mean(run["train_seconds"] for run in runs)
        for label, runs in results.items()
    }
    longer = []
    for entry in entries:
        steps = results[entry.label][0]["step"]
        filled = round(float(f"{steps * max(seconds.values()) / seconds[entry.label]:.2g}"))
        if filled > 1.05 * steps:
            label = f"{entry.label}:steps={filled}"
            longer.append(_Entry(entry.name, entry.settings | {"steps": filled}, label))
    return longer


def main(arguments: Sequence[str]) -> None:
    values = flags.FlagValues()
    listed = flags.DEFINE_string("configs", None, "Names or .py files.", values, required=True)
    seeds = flags.DEFINE_integer("seeds", 3, "Runs of each config.", 1, flag_values=values)
    where = flags.DEFINE_string("workdir", None, "The runs' folder.", values, required=True)
    equal_time = flags.DEFINE_bool(
        "equal_time", False, "Also give every config the slowest one's training time.", values
    )
    shared = [argument for argument in arguments if _field(argument)]
    command.parse(values, [argument for argument in arguments if argument not in shared], __doc__)

    entries, folder = _entries(listed.value, shared), Path(where.value).expanduser()
    results = _results(entries, seeds.value, folder)
    if equal_time.value:
        results |= _results(_at_equal_time(entries, results), seeds.value, folder)
    comparison.write(results, folder)
    print(comparison.table(results))


if __name__ == "__main__":
    command.run(main)
