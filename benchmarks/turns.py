"""Sides take turns, so that a machine whose speed drifts treats them alike."""

import contextlib
import json
import os
import statistics
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]


class Side(NamedTuple):
    """A case of one of this package's worker modules, and the Python that runs it."""

    python: str
    module: str
    case: str
    settings: Mapping[str, Any]


class Timing(NamedTuple):
    seconds: list[float]
    peak_bytes: int

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def over(self, other: "Timing") -> float:
        """The median, over the rounds, of this side's time divided by the other's."""
        return statistics.median(a / b for a, b in zip(self.seconds, other.seconds, strict=True))


class _Worker:
    def __init__(self, side: Side, cache: Path, stack: contextlib.ExitStack) -> None:
        self._log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        module, settings = f"benchmarks.{side.module}", json.dumps(side.settings)
        self._process = subprocess.Popen(
            [side.python, "-m", module, side.case, settings],
            cwd=ROOT,
            env=os.environ
            | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "BDA_JAX_CACHE": str(cache)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            bufsize=1,
        )
        stack.enter_context(self._process)
        stack.callback(self._process.kill)

    def begin_turn(self) -> None:
        print(file=self._process.stdin)

    def receive(self) -> Any:
        if answer := self._process.stdout.readline():
            return json.loads(answer)
        self._log.seek(0)
        raise SystemExit(f"{self._process.args} failed:\n{self._log.read()[-3000:]}")


def take_turns(sides: Mapping[str, Side], rounds: int, cache: Path) -> dict[str, Timing]:
    """All sides compile and warm up together. Then one runs at a time."""
    with contextlib.ExitStack() as stack:
        workers = {name: _Worker(side, cache, stack) for name, side in sides.items()}
        for worker in workers.values():
            worker.begin_turn()
        for worker in workers.values():
            worker.receive()
        turns: dict[str, list] = {name: [] for name in workers}
        for _ in range(rounds):
            for name, worker in workers.items():
                worker.begin_turn()
                turns[name].append(worker.receive())
        return {name: Timing([s for s, _ in own], own[-1][1]) for name, own in turns.items()}
