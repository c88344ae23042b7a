"""metrics.jsonl, and the same figures as TensorBoard events."""

import contextlib
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launch.runtime.storage import naming, replacing
from launch.workdir.folder import Workdir


def read(path: Path) -> list[dict[str, Any]]:
    """The lines of a metrics.jsonl, without any that a crash has truncated."""
    entries = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):
            entries.append(json.loads(line))
    return entries


def figures(path: Path) -> dict[str, dict[int, float]]:
    """Each logged figure's values by step."""
    by_name: dict[str, dict[int, float]] = {}
    for entry in read(path):
        for name, value in entry.items():
            if value is not None:
                by_name.setdefault(name, {})[entry["step"]] = value
    return by_name


def rewind(workdir: Workdir, step: int) -> int:
    """Delete the lines and sample grids after `step`, and return the last step that was logged."""
    path, last, kept = workdir.metrics_file, 0, []
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    for line in lines:
        # A kill or a power cut can truncate a line.
        with contextlib.suppress(ValueError, KeyError, TypeError):
            last = max(last, logged := json.loads(line)["step"])
            if line.endswith(b"\n") and logged <= step:
                kept.append(line)
    if kept != lines:
        with replacing(path) as file:
            file.writelines(kept)
    for grid in workdir.samples.glob("step_*.png"):
        if (drawn := grid.stem.removeprefix("step_")).isdecimal() and int(drawn) > step:
            grid.unlink()
    return last


def append(workdir: Workdir, step: int, figures: Mapping[str, float | None]) -> None:
    """A line of metrics.jsonl, whole or not at all."""
    with naming(path := workdir.metrics_file):
        path.touch()
        whole = path.stat().st_size
        try:
            with path.open("ab") as file:
                file.write(json.dumps({"step": step, **figures}).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            os.truncate(path, whole)
            raise


class Logbook:
    """The log of a run that goes on from `step`."""

    def __init__(self, workdir: Workdir, step: int) -> None:
        self._workdir, self._first_step = workdir, step + 1
        self._events: Any = None

    def write(self, step: int, figures: Mapping[str, float | None]) -> None:
        append(self._workdir, step, figures)
        with naming(self._workdir.tensorboard):
            self._add_event(step, figures)

    def _add_event(self, step: int, figures: Mapping[str, float | None]) -> None:
        # Imported late, since it loads cloud storage clients. Its usual `SummaryWriter` writes
        # from a thread, which a full disk kills, and the run then hangs on that thread's queue.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto import event_pb2, summary_pb2

        def add(**fields: Any) -> None:
            self._events.write_event(event_pb2.Event(wall_time=time.time(), **fields))

        if self._events is None:
            folder = self._workdir.tensorboard.absolute()
            folder.mkdir(exist_ok=True)
            self._events = EventsWriter(str(folder / "events"), f".{self._first_step:010d}")
            # This tells TensorBoard to drop what earlier files hold from that step on.
            add(step=self._first_step, session_log={"status": "START"})
        values = [{"tag": k, "simple_value": v} for k, v in figures.items() if v is not None]
        add(step=step, summary=summary_pb2.Summary(value=values))
        self._events.flush()

    def close(self) -> None:
        if self._events is not None:
            with contextlib.suppress(OSError):  # Only after a failed write, which has been raised.
                self._events.close()
