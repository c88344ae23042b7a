"""Several configs by several seeds, each run in a workdir of its own under one folder."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from urllib.parse import quote

import jax
from absl import flags

from launch.configs import choice
from launch.configs.one_pass import OnePassConfig
from launch.experiments import jobs
from launch.experiments.shares import Share
from launch.runs import run as training
from launch.runtime import command, console
from launch.runtime.console import UserError
from launch.workdir.folder import Workdir

Settings = dict[str, Any]
Results = dict[str, list[dict[str, Any]]]
"""Each entry's result.json objects, one for each seed."""


class Outcome(NamedTuple):
    """The results of the runs that finished, and why the others failed, by their names."""

    results: Results
    failures: dict[str, str]

    def require_complete(self) -> None:
        if self.failures:
            total = len(self.failures) + sum(map(len, self.results.values()))
            raise UserError(
                f"{len(self.failures)} of {total} runs failed, and the table names them. The same "
                "command tries them again, from their last checkpoints."
            )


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


class _Run(NamedTuple):
    label: str
    job: jobs.Job
    chosen: choice.Choice
    workdir: Workdir


def _path(folder: Path, label: str, seed: int) -> Path:
    return folder / quote(label, safe="=,+").replace("%3A", "+") / f"seed-{seed}"


def _field(argument: str) -> str | None:
    found = re.match(rf"--(?:no)?{re.escape(choice.PREFIX)}(\w+)", argument)
    return found[1] if found else None


def define_jobs(values: flags.FlagValues) -> flags.FlagHolder[int | None]:
    help = "Runs at once, which divide the devices evenly. By default one to a device or core."
    return flags.DEFINE_integer("jobs", None, help, 1, flag_values=values)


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


def _is_finished(chosen: choice.Choice, workdir: Workdir) -> bool:
    """Whether `workdir` already has the result of `chosen`. Another run there is refused."""
    if (begun := workdir.begun()) is None:
        return False
    with console.muted():  # If there is work to do, its job says the same.
        data = training.load_data(chosen, workdir)
        record = training.admitted(chosen, data, workdir)
    if not begun.data.is_of_same_data(data.description):
        return False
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
        return result["step"] == steps and "wall_seconds" in result and workdir.report_file.exists()
    return False


def _job(entry: Entry, offset: int, folder: Path) -> jobs.Job:
    settings = entry.overrides_at(offset, folder)
    seed = settings["seed"]
    arguments = entry.name, json.dumps(settings), str(_path(folder, entry.label, seed))
    return jobs.Job(
        f"{entry.label}, seed {seed}",
        ["-m", "launch.experiments.worker", *arguments],
        entry.starts_from and f"{entry.starts_from}, seed {seed}",
    )


def _sharing_tokens(runs: Sequence[_Run]) -> Iterator[jobs.Job]:
    """Yield the jobs, in such turns that a frozen backbone encodes an image only once.

    Each config's first run fills the cache, which one of another config may also read. Side by
    side on one device, all would encode the same images, and take as many times as long.
    """
    firsts: dict[str, str] = {}
    for label, job, chosen, _ in runs:
        if not (isinstance(chosen.config, OnePassConfig) and hasattr(chosen.config, "backbone")):
            yield job
        else:
            yield job._replace(behind=firsts.get(label) or next(reversed(firsts.values()), None))
            firsts.setdefault(label, job.name)


def run(entries: Sequence[Entry], seeds: int, folder: Path, shares: Sequence[Share]) -> Outcome:
    """Run every entry with each seed, one on each share of the machine at a time.

    It goes seed by seed, so that a change in the machine's speed affects every config alike.
    """
    for entry in entries:
        entry.run_at(0, folder)  # A bad setting is refused before any run.
        choice.announce_implied(entry.name, entry.overrides_at(0, folder), entry.label)
    runs = [
        _Run(entry.label, _job(entry, offset, folder), *entry.run_at(offset, folder))
        for offset in range(seeds)
        for entry in entries
    ]
    unfinished = [one for one in runs if not _is_finished(one.chosen, one.workdir)]
    have_own_devices = len({share.name for share in shares}) == len(shares)
    pending = (
        [one.job for one in unfinished] if have_own_devices else [*_sharing_tokens(unfinished)]
    )
    failures = jobs.run(pending, shares)
    results: Results = {entry.label: [] for entry in entries}
    for label, job, _, workdir in runs:
        if job.name not in failures:
            results[label].append(json.loads(workdir.result_file.read_bytes()))
    return Outcome(
        results, {job.name: failures[job.name] for job in pending if job.name in failures}
    )


def run_command(main: Callable[[Sequence[str]], None]) -> NoReturn:
    """Run a command that leaves the accelerators, and how their memory is taken, to its jobs."""
    jax.config.update("jax_platforms", "cpu")
    command.run(main, preallocate=True)
