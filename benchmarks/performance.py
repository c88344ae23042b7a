"""Time bda_jax beside GPflow and PyTorch, on the same work. It needs no real data."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import gp_fit
from benchmarks.environment import peer_python, write_data
from benchmarks.tables import Rows, Run, Table
from benchmarks.turns import ROOT, Side, take_turns

ROUNDS = 9


def _our_step(**settings: Any) -> Side:
    return Side(sys.executable, "ours", "step", settings)


def _peer(peer: str, case: str, **settings: Any) -> Side:
    return Side(peer_python(peer), f"{peer}_peer", case, settings)


def _sparse_gp_sides(grey: str, colour: str) -> dict[str, Side]:
    sides = {
        f"`{name}`": _our_step(name=name, data=grey) for name in ("mnist_convgp", "mnist_tick")
    }
    for dtype, xla in ("float64", False), ("float32", True):
        side = _peer("gpflow", "step", data=grey, dtype=dtype, xla=xla)
        sides[f"GPflow, {dtype}{', XLA' * xla}"] = side
    return sides


def _fast_gmcem_sides(grey: str, colour: str) -> dict[str, Side]:
    settings = {"name": "cifar100_gmcem", "data": colour}
    sides = {
        "`cifar100_gmcem`, once its samples count": _our_step(ramp_delay=0.0, **settings),
        "Before then": _our_step(**settings),
    }
    for title, compiled in ("Eager PyTorch", False), ("`torch.compile`", True):
        for precision, bfloat16 in ("float32", False), ("bfloat16 where it can", True):
            options = {"data": colour, "compiled": compiled, "bfloat16": bfloat16}
            sides[f"{title}, {precision}"] = _peer("torch", "fast_gmcem", **options)
    return sides


STEPS = {"sparse_gp_step": _sparse_gp_sides, "fast_gmcem_step": _fast_gmcem_sides}


def timed_steps(data: Path, step: str, rounds: int) -> dict[str, Any]:
    """Return each side's median seconds, its time over the first side's, and its peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        # An empty cache, so that our peak memory includes compiling, as the peers' does.
        timings = take_turns(STEPS[step](*write_data(Path(folder))), rounds, Path(folder))
    first = next(iter(timings.values()))
    sides = {title: [x.median, x.over(first), x.peak_bytes] for title, x in timings.items()}
    return {"sides": sides, "cores": os.cpu_count()}


def _step_rows(runs: list[Run]) -> Rows:
    (run,) = runs
    rows = [
        [title, f"{seconds:.3g}", f"{ratio:.2f}", f"{peak / 1e9:.1f}"]
        for title, (seconds, ratio, peak) in run["sides"].items()
    ]
    return [[f"On {run['cores']} cores", "Seconds", "Ratio", "Peak GB"], *rows]


_FITS = {
    "`ExactGP.fit`, float32": None,
    "GPflow's defaults, float64": {"dtype": "float64", "xla": False},
    "GPflow, float32, XLA, our start": {"dtype": "float32", "xla": True},
}


def timed_fit(data: Path, side: str) -> dict[str, Any]:
    """Fit twice in a new process, and return the CPU seconds, the steps and the evidence."""
    python, settings = sys.executable, {}
    if peer := _FITS[side]:
        start = gp_fit.ours(steps=0)()[0] if peer["xla"] else None
        python, settings = peer_python("gpflow"), peer | {"start": start}
    command = [python, "-m", "benchmarks.gp_fit", json.dumps(settings)]
    result = json.loads(subprocess.check_output(command, cwd=ROOT, text=True).splitlines()[-1])
    return result | {"evidence": gp_fit.log_evidence(**result["found"])}


def _fit_rows(runs: list[Run]) -> Rows:
    rows = [
        [run["side"], *(f"{x:.1f}" for x in run["seconds"]), f"{run['evidence']:.3f}"]
        for run in runs
    ]
    return [["CPU seconds", "First fit", "Second fit", "Log evidence"], *rows]


TABLES = {
    **{step: Table([{"step": step, "rounds": ROUNDS}], timed_steps, _step_rows) for step in STEPS},
    "exact_gp_fit": Table([{"side": side} for side in _FITS], timed_fit, _fit_rows),
}
