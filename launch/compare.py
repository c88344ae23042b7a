"""Train several configs with several seeds, and tabulate and plot their scores.

    python -m launch.compare --configs=A,B --seeds=3 --workdir=DIR [--jobs=N] [--config.FIELD=VALUE]

A setting goes to every config that has the field. NAME:FIELD=VALUE:... sets one config's own.
The runs go side by side, one to a device, or to a core on a CPU. The same command resumes, and one
with more seeds or configs reuses the finished runs.
"""

import re
import statistics
from collections.abc import Sequence

from absl import flags

from launch.configs import choice
from launch.experiments import comparison, shares, sweep
from launch.experiments.sweep import Entry, Outcome, Results
from launch.runtime.console import UserError
from launch.runtime.storage import local_path


def _entries(listed: str, shared: Sequence[str]) -> list[Entry]:
    """`shared` are the command line's `--config.FIELD=VALUE` arguments."""
    # A comma ahead of a number is part of a per-layer value.
    texts = re.split(r",(?!\s*\d+\s*(?:[],:)]|$))", listed.strip(", "))
    parts = [re.split(r":(?=\w+=)", text.strip()) for text in texts]
    common = sweep.shared_settings([name for name, *_ in parts], shared)
    entries: list[Entry] = []
    for (name, *own), settings in zip(parts, common, strict=True):
        settings |= sweep.settings_of(name, [f"--{choice.PREFIX}{setting}" for setting in own])
        label = ":".join([choice.choose(name, **settings).name, *own])
        if label in (entry.label for entry in entries):
            raise UserError(f"--configs names {label} twice.")
        entries.append(Entry(name, settings, label))
    return entries


def _at_equal_time(entries: Sequence[Entry], results: Results) -> list[Entry]:
    """Each quicker config, with as many steps as fill the slowest one's training time.

    A closed-form fit has no use for more steps.
    """
    seconds = {
        label: statistics.mean(run["train_seconds"] for run in runs)
        for label, runs in results.items()
    }
    longer = []
    for entry in entries:
        steps = results[entry.label][0]["step"]
        filled = round(float(f"{steps * max(seconds.values()) / seconds[entry.label]:.2g}"))
        overrides = choice.choose(entry.name, **entry.settings).config.overrides_for_length(filled)
        if overrides and filled > 1.05 * steps:
            label = f"{entry.label}:steps={filled}"
            longer.append(Entry(entry.name, entry.settings | overrides, label))
    return longer


def main(arguments: Sequence[str]) -> None:
    values = flags.FlagValues()
    listed = flags.DEFINE_string(
        "configs",
        None,
        "The configs to compare, as names or .py files between commas.",
        values,
        required=True,
    )
    seeds = flags.DEFINE_integer(
        "seeds", 3, "How many runs of each config to train.", 1, flag_values=values
    )
    where = flags.DEFINE_string(
        "workdir",
        None,
        "The folder that holds all the runs, and their table.",
        values,
        required=True,
    )
    equal_time = flags.DEFINE_bool(
        "equal_time", False, "Also give every config the slowest one's training time.", values
    )
    jobs = sweep.define_jobs(values)
    shared = sweep.parse(values, arguments, __doc__)

    entries, folder = _entries(listed.value, shared), local_path(where.value, "The workdir")
    parts = shares.divide(jobs.value, is_timed=equal_time.value)
    outcome = sweep.run(entries, seeds.value, folder, parts)
    # The longer runs' lengths follow from the times of all the others.
    if equal_time.value and not outcome.failures:
        longer = sweep.run(_at_equal_time(entries, outcome.results), seeds.value, folder, parts)
        outcome = Outcome(outcome.results | longer.results, longer.failures)
    print(comparison.write_outcome(outcome, folder))
    outcome.require_complete()


if __name__ == "__main__":
    sweep.run_command(main)
