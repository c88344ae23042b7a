"""metrics.jsonl, and the same figures as TensorBoard events."""

import json
from collections.abc import Mapping

from tensorboardX import SummaryWriter

from launch.storage import replacing
from launch.workdir import Workdir


class Logbook:
    """Opening it at a step forgets what a dead run logged after that step."""

    def __init__(self, workdir: Workdir, step: int) -> None:
        self._path = workdir.metrics_file
        # What follows the last newline is nothing, or a line that a kill tore.
        lines = self._path.read_bytes().split(b"\n")[:-1] if self._path.exists() else []
        with replacing(self._path) as file:
            file.writelines(line + b"\n" for line in lines if json.loads(line)["step"] <= step)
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
