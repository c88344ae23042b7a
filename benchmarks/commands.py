"""Run a command of `launch` as a process of its own, and measure what it costs."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.memory import status_bytes
from benchmarks.turns import ROOT
from launch.experiments.comparison import WITH_COPIES
from launch.workdir.folder import Workdir

_PEAKS = {"peak_bytes": "VmHWM", "peak_anonymous_bytes": "RssAnon"}


def measured(command: str, *flags: str, cache: Path | None = None) -> dict[str, float]:
    """Return the command's CPU seconds, and its peaks of memory, which are sampled every 20 ms."""
    process = subprocess.Popen(
        [sys.executable, "-m", f"launch.{command}", *flags],
        cwd=ROOT,
        env=os.environ | ({"BDA_JAX_CACHE": str(cache)} if cache else {}),
        stdout=subprocess.DEVNULL,
    )
    peaks = dict.fromkeys(_PEAKS, 0)
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        peaks = {name: max(peaks[name], status_bytes(_PEAKS[name], process.pid)) for name in peaks}
        time.sleep(0.02)
    _, status, usage = ended
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"launch.{command} {' '.join(flags)} failed.")
    return peaks | {"cpu_seconds": usage.ru_utime + usage.ru_stime}


def trained(
    config: str, workdir: Path, cache: Path | None = None, **settings: Any
) -> dict[str, Any]:
    """Run `launch.train`, and return its costs, its error and its NLPD.

    The scores are on every test image, as papers give them.
    """
    overrides = (f"--config.{field}={value}" for field, value in settings.items())
    costs = measured("train", f"--config={config}", f"--workdir={workdir}", *overrides, cache=cache)
    result = json.loads(Workdir(workdir).result_file.read_text())
    scores = {key: result.get(with_copies, result[key]) for key, with_copies in WITH_COPIES.items()}
    return costs | scores
