"""One side of a comparison, in a process of its own. It needs the standard library alone."""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.memory import status_bytes


class Work(NamedTuple):
    """`run` does the work `count` times and waits for it. An accelerator has `peak_bytes`."""

    run: Callable[[], object]
    count: float = 1
    peak_bytes: Callable[[], int | None] = lambda: None


def serve(*cases: Callable[..., Work]) -> None:
    """Set up the case that the arguments name, then time a turn for each line of input."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Libraries print to standard output too.
    name, settings = sys.argv[1], json.loads(sys.argv[2])
    work = {case.__name__: case for case in cases}[name](**settings)
    for _ in sys.stdin:
        start = time.perf_counter()
        work.run()
        seconds = (time.perf_counter() - start) / work.count
        peak = work.peak_bytes() or status_bytes("VmHWM")
        print(json.dumps([seconds, peak]), file=answers)
