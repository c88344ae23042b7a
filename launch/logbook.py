"""metrics.jsonl, and the same figures as TensorBoard events."""

import contextlib
import json
from collections.abc import Mapping

from tensorboardX import SummaryWriter

from launch.storage import replacing
from launch.workdir import Workdir


class Logbook:
    """Opening it at a step forgets what a dead run logged after that step."""

    def __init__(self, workdir: Workdir, step: int) -> None:
        self._path = workdir.metrics_file
        lines = self._path.read_bytes().splitlines(keepends=True) if self._path.exists() else []
        with replacing(self._path) as file:
            for line in lines:
                # A kill or a power cut can tear a line.
                with contextlib.suppress(ValueError):
                    if line.endswith(b"\n") and json.loads(line)["step"] <= step:
                        file.write(line)
        self._events = SummaryWriter(str(workdir.tensorboard), purge_step=step + 1)

    def write(self, step: int, figures: Mapping[str, float | None]) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps({"step": step, **figures}) + "\n")
        for name, value in figures.items():
            if value is not None:
                self._events.add_scalar(name, value, step)
        self._events.flush()

    def close(self) -> None:
        self._events.close()
