"""A table of the manual: its runs, the record of those that have finished, and its file."""

import functools
import itertools
import json
import os
import platform
import re
import statistics
import time
import tomllib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from benchmarks.turns import ROOT
from launch.experiments.comparison import markdown, summary
from launch.runtime import devices

Run = dict[str, Any]
"""A job's arguments with the figures that it measured, all of which JSON can hold."""
Rows = Sequence[Sequence[str]]


class Table(NamedTuple):
    """How to measure a table.

    Attributes:
        jobs: The keyword arguments of each run. Those named `seed` are listed under the table.
        measure: From the folder of data and a job's arguments to that run's figures.
        rows: From the runs, in the order of their jobs, to the cells. The first row is the header.
    """

    jobs: Sequence[dict[str, Any]]
    measure: Callable[..., dict[str, Any]]
    rows: Callable[[list[Run]], Rows]


def jobs_of(**choices: Iterable[Any]) -> list[dict[str, Any]]:
    """Return a job for each combination of the arguments' values. The last varies fastest."""
    combinations = itertools.product(*choices.values())
    return [dict(zip(choices, values, strict=True)) for values in combinations]


def grouped(runs: list[Run], *arguments: str) -> dict[tuple, list[Run]]:
    """Return the runs by their values of those arguments, in the order of their first runs."""
    groups: dict[tuple, list[Run]] = {}
    for run in runs:
        groups.setdefault(tuple(run[name] for name in arguments), []).append(run)
    return groups


def having(runs: list[Run], **arguments: Any) -> list[Run]:
    """Return the runs with those arguments."""
    return [run for run in runs if arguments.items() <= run.items()]


def mean(runs: list[Run], figure: str) -> float:
    return statistics.fmean(run[figure] for run in runs)


def mean_and_error(runs: list[Run], figure: str, decimals: int = 1) -> str:
    """Return a figure's mean over the runs, with its standard error if there are several."""
    return summary([run[figure] for run in runs], decimals)


def means_by(argument: str, heading: str, /, **headings: str) -> Callable[[list[Run]], Rows]:
    """Return a `Table.rows` of the figures' means, with a row for each value of `argument`."""

    def rows(runs: list[Run]) -> Rows:
        cells = [
            [str(value), *(mean_and_error(own, figure) for figure in headings)]
            for (value,), own in grouped(runs, argument).items()
        ]
        return [[heading, *headings.values()], *cells]

    return rows


def _processor() -> str:
    if devices.has_accelerator():
        return jax.devices()[0].device_kind
    if platform.system() != "Linux":
        return platform.processor()
    details = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", details)
    return (name[1] if name else platform.machine()) + (" with AVX-512" * ("avx512f" in details))


@functools.cache
def stamp() -> str:
    """Return the versions and the processor, which all of a table's runs share."""
    # An editable install keeps the version that it was installed with.
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    return f"bda_jax {version}, JAX {jax.__version__}, {_processor()}"


def _cpu_seconds() -> float:
    return time.process_time() + os.times().children_user + os.times().children_system


def finished_runs(table: Table, data: Path, record: Path) -> list[Run]:
    """Measure each job that `record` lacks for this stamp, append it, and return every job's run.

    A run also gets its `cpu_seconds`, unless it measures its own.
    """
    record.parent.mkdir(parents=True, exist_ok=True)
    record.touch()

    def recorded(job: dict[str, Any]) -> Run | None:
        lines = [json.loads(line) for line in record.read_text().splitlines()]
        found = having(lines, stamp=stamp(), job=json.loads(json.dumps(job)))
        return job | found[0]["figures"] if found else None

    for job in table.jobs:
        if recorded(job) is None:
            began = _cpu_seconds()
            figures = table.measure(data, **job)
            figures = {"cpu_seconds": _cpu_seconds() - began} | figures
            line = json.dumps({"stamp": stamp(), "job": job, "figures": figures}, default=float)
            with record.open("a") as file:
                print(line, file=file)
    return [recorded(job) for job in table.jobs]


def _seeds(jobs: Sequence[dict[str, Any]]) -> str:
    seeds = sorted({job["seed"] for job in jobs if "seed" in job})
    if len(seeds) > 1 and seeds == [*range(seeds[0], seeds[-1] + 1)]:
        return f", seeds {seeds[0]} to {seeds[-1]}"
    return f", seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}" if seeds else ""


def text_of(table: Table, runs: list[Run]) -> str:
    """Return the table in Markdown, above its stamp and its seeds."""
    return f"{markdown(table.rows(runs))}\n\n*{stamp()}{_seeds(table.jobs)}.*\n"
