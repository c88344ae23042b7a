"""What a published result is made of: some runs, a table and a plot."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from matplotlib.figure import Figure

from launch.configs.presets import NAMES, PAPER
from launch.experiments.sweep import Entry, Results, Settings
from launch.workdir.folder import Workdir


class Scale(NamedTuple):
    """`dataset` is the name of a paper-size preset."""

    size: Literal["cpu", "paper"]
    dataset: str

    def entry(self, label: str, method: str, *, cpu: Settings, **settings: object) -> Entry:
        """A run of `method` with `settings`, and at the CPU's size with `cpu` too."""
        if self.size == "paper":
            name = f"{self.dataset}_{method}"
            return Entry(name + PAPER if name + PAPER in NAMES else name, settings, label)
        return Entry(f"small_{method}", settings | cpu, label)


class Finished(NamedTuple):
    """A study's runs, by label, with a result and a workdir for each seed."""

    dataset: str
    results: Results
    workdirs: dict[str, list[Workdir]]
    configs: dict[str, Any]


class Study(NamedTuple):
    """Studies share a run by giving it the same label."""

    title: str
    entries: Callable[[Scale], list[Entry]]
    table: Callable[[Finished], str]
    plot: Callable[[Finished], Figure]
