"""Time bda_jax beside its peers, in turn on the same work, and print Markdown tables."""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import environment
from benchmarks.turns import ROOT, Side, Timing, take_turns

_MB = 1e6
_RACE_CAP = 60
"""GPflow is stopped after this many times our time."""


def _ours(case: str, **settings: Any) -> Side:
    return Side(sys.executable, "ours", case, settings)


def _seconds(*arguments: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=ROOT, check=True, capture_output=True)
    return time.perf_counter() - began


def _command(name: str, *arguments: str) -> float:
    return _seconds("-m", f"launch.{name}", *arguments)


def _time(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.1 else f"{1000 * seconds:.3g} ms"


def _table(title: str, columns: list[str], rows: list[list[str]]) -> None:
    lines = [title, *columns], ["---"] * (1 + len(columns)), *rows
    print("", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


class Benchmarks:
    """Each public method is a part that `--only` can name."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self._options, self._folder = options, folder
        self._grey, self._colour = environment.write_data(folder)
        # In a process of its own, so that this one leaves the GPU's memory alone.
        probe = "import jax; print(jax.devices()[0].device_kind, jax.__version__)"
        machine = subprocess.check_output([sys.executable, "-c", probe], text=True).strip()
        self._on_cpu = machine.startswith("cpu")
        self._has_gpflow = self._on_cpu or options.gpflow_python
        print(f"Device and JAX: {machine}; {os.cpu_count()} CPU cores; {options.rounds} rounds.\n")

    def _peer(self, peer: str, case: str, **settings: Any) -> Side:
        python = getattr(self._options, f"{peer}_python") or environment.peer_python(peer)
        return Side(python, f"{peer}_peer", case, settings)

    def _compare(self, title: str, sides: dict[str, Side]) -> None:
        """Times are also given as multiples of the first side's."""
        product = _ours("matrix_product", side=2048 if self._on_cpu else 8192)
        timings = take_turns(sides | {"product": product}, self._options.rounds)
        product, first = timings.pop("product"), next(iter(timings.values()))

        def row(name: str, timing: Timing) -> list[str]:
            cells = [name, _time(timing.median), f"{timing.over(first):.2f}"]
            share = (timing.operations or 0) / product.operations * product.over(timing)
            return [*cells, f"{timing.peak_bytes / _MB:,.0f}", f"{share:.0%}" if share else ""]

        rate = f"Share of {product.operations / product.median / 1e9:,.0f} GFLOP/s"
        _table(title, ["Median", "Ratio", "Peak MB", rate], [row(*t) for t in timings.items()])

    def precision(self) -> None:
        command = [sys.executable, "-m", "benchmarks.precision", self._grey]
        if subprocess.run(command, cwd=ROOT).returncode:
            raise SystemExit(1)

    def gp(self) -> None:
        data = self._grey
        sides = {f"`{n}`": _ours("step", name=n, data=data) for n in ("mnist_convgp", "mnist_tick")}
        if self._has_gpflow:
            for dtype, xla in ("float64", False), ("float32", True):
                side = self._peer("gpflow", "step", data=data, dtype=dtype, xla=xla)
                sides[f"GPflow, {dtype}{', XLA' * xla}"] = side
        else:
            sides["PyTorch, TICK"] = self._peer("torch", "tick", data=data)
        self._compare("Convolutional GP step", sides)
        again = take_turns({"": sides["`mnist_convgp`"]}, self._options.rounds)[""]
        print(f"\nOn a second start, `mnist_convgp` peaks at {again.peak_bytes / _MB:.0f} MB.")

    def predict(self) -> None:
        sides = {
            f"`mnist_convgp`{note}": _ours(
                "predict", name="mnist_convgp", data=self._grey, test_size=n
            )
            for note, n in (("", 10_000), (", 1,000 images", 1000))
        }
        if self._has_gpflow:
            sides["GPflow, float32, XLA"] = self._peer("gpflow", "predict", data=self._grey)
        self._compare("Predicting 10,000 images", sides)

    def grid(self) -> None:
        for name, data in ("mnist_tick_grid", self._grey), ("cifar10_tick_grid", self._colour):
            sides = {
                title: _ours("grid_features", name=name, data=data, statistics=statistics)
                for title, statistics in (("Features", False), ("With their Gram matrix", True))
            }
            self._compare(f"`{name}`, an image", sides)

    def grid_predict(self) -> None:
        settings = {"data": self._grey, "train_size": 10_000, "val_size": 0}
        sides = {
            title: _ours(case, name="mnist_tick_grid", **settings)
            for title, case in (("Fitting", "grid_fit"), ("Predicting", "grid_predict"))
        }
        self._compare("`mnist_tick_grid`, 10,000 images", sides)

    def exact(self) -> None:
        # GPflow holds all pairs of patches at once, so more images would not fit in memory.
        settings = {"data": self._grey, "count": 20}
        sides = {"`gp.ExactGP`": _ours("exact", **settings)}
        for xla in (False, True) if self._has_gpflow else ():
            sides[f"GPflow, float32{', XLA' * xla}"] = self._peer(
                "gpflow", "exact", xla=xla, **settings
            )
        self._compare("An exact GP's evidence and gradient, 20 images", sides)

    def race(self) -> None:
        if not (data := self._options.mnist):
            print("\nThe race to 2% error needs --mnist.")
            return
        settings = {"train_size": 5000, "num_inducing": 128, "num_ridges": 1}
        side = _ours("race", data=data, **settings)
        seconds = take_turns({"": side}, self._options.rounds)[""].median
        command = [self._peer("gpflow", "race").python, "-m", "benchmarks.gpflow_peer", "race"]
        command += data, str(_RACE_CAP * seconds)
        reached = subprocess.check_output(command, cwd=ROOT, text=True).strip()
        rows = [
            ["`mnist_tick_grid`, cut down", _time(seconds), "under 2% error"],
            ["GPflow, float32, XLA", _time(_RACE_CAP * seconds), reached],
        ]
        _table("To 2% error on MNIST", ["Time", "Reached"], rows)

    def deep(self) -> None:
        settings = {"name": "mnist_tick", "data": self._grey, "depth": 2}
        sides = {
            "`mnist_tick`, `depth=2`": _ours("step", **settings),
            "JAX, whole tensors": _ours("step", whole_tensors=True, **settings),
        }
        self._compare("Depth-2 step", sides)

    def gmcem(self) -> None:
        data = self._colour
        sides = {
            "`cifar100_gmcem_paper`, `generator=paper`": _ours(
                "step", name="cifar100_gmcem_paper", data=data, generator="paper"
            ),
            "PyTorch, the authors' procedure": self._peer(
                "torch", "gmcem", data=data, shared=False
            ),
            "PyTorch, sharing samples as we do": self._peer(
                "torch", "gmcem", data=data, shared=True
            ),
        }
        self._compare("GMCEM step", sides)

    def fast_gmcem(self) -> None:
        settings = {"name": "cifar100_gmcem", "data": self._colour}
        sides = {
            "`cifar100_gmcem`, once its samples count": _ours("step", ramp_delay=0.0, **settings),
            "Before then": _ours("step", **settings),
        }
        for title, compiled in ("Eager PyTorch", False), ("`torch.compile`", True):
            for precision, bfloat16 in ("float32", False), ("bfloat16 where it can", True):
                options = {"data": self._colour, "compiled": compiled, "bfloat16": bfloat16}
                sides[f"{title}, {precision}"] = self._peer("torch", "fast_gmcem", **options)
        self._compare("The fast network's GMCEM step", sides)

    def plain(self) -> None:
        sides = {
            "`cifar100_plain_paper`": _ours("step", name="cifar100_plain_paper", data=self._colour),
            "PyTorch": self._peer("torch", "plain", data=self._colour),
        }
        self._compare("ResNet18 step", sides)

    @functools.cached_property
    def _pretrained(self) -> str:
        """The workdir of a `pretrained_tick` run on 100 images."""
        data = environment.write_photographs(self._folder / "labelled", 0, 100)
        workdir = str(self._folder / "pretrained")
        _command(
            "train", "--config=pretrained_tick", f"--config.data={data}", f"--workdir={workdir}"
        )
        return workdir

    def backbone(self) -> None:
        python = self._options.torch_python or environment.peer_python("torch")
        new = {"folder": environment.write_photographs(self._folder / "new", 100, 64)}
        sides = {
            "`predict`": Side(
                sys.executable, "backbone", "ours", new | {"workdir": self._pretrained}
            ),
            "`transformers`": Side(python, "backbone", "transformers", new),
            "ONNX Runtime": Side(python, "backbone", "onnx_runtime", new),
        }
        self._compare("DINOv2-small, each of 64 images", sides)

    def one_image(self) -> None:
        """Each image is new, so only what is compiled comes from the cache."""
        seconds = []
        for turn in range(self._options.rounds + 1):
            data = environment.write_photographs(self._folder / f"one{turn}", 200 + turn, 1)
            given = f"--workdir={self._pretrained}", f"--data={data}", f"--output={data}.csv"
            seconds.append([_seconds("-c", "import jax"), _command("predict", *given)])
        bare, whole = (Timing([*each], 0, None) for each in zip(*seconds[1:], strict=True))
        row = [
            "`launch.predict`",
            _time(whole.median),
            _time(bare.median),
            f"{whole.over(bare):.1f}",
        ]
        _table("One image", ["The command", "`import jax`", "Ratio"], [row])

    def scaling(self) -> None:
        base = {"train_size": 5800, "num_inducing": 100, "batch_size": 128}
        sides = {"5,800 images, 100 inducing patches, batch 128": base}
        sides |= {f"10x `{name}`": base | {name: 10 * size} for name, size in base.items()}
        timings = take_turns(
            {n: _ours("step", name="mnist_tick", data=self._grey, **s) for n, s in sides.items()},
            self._options.rounds,
        )
        first = next(iter(timings.values()))
        rows = [
            [
                name,
                _time(timing.median),
                f"{timing.operations / first.operations:.1f}x",
                f"{timing.over(first):.1f}x",
                f"{timing.peak_bytes / first.peak_bytes:.1f}x",
            ]
            for name, timing in timings.items()
        ]
        _table("`mnist_tick` step", ["Median", "Arithmetic", "Time", "Peak memory"], rows)

    def start(self) -> None:
        rows = []
        for name, data in [
            ("small_gmcem_warp", "fashion_sample"),
            ("mnist_tick", self._grey),
            ("cifar100_gmcem_paper", self._colour),
        ]:
            _, second = (self._seconds_to_first_step(name, data) for _ in range(2))
            rows.append([f"`{name}`", _time(second)])
        _table("Second start", ["Until the first step has ended"], rows)

    def _seconds_to_first_step(self, name: str, data: str) -> float:
        workdir = Path(tempfile.mkdtemp(dir=self._folder))
        log = workdir / "metrics.jsonl"
        command = [sys.executable, "-m", "launch.train", f"--config={name}", f"--workdir={workdir}"]
        command += f"--config.data={data}", "--config.log_every=1"
        began = time.perf_counter()
        with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
            try:
                while not (log.exists() and log.stat().st_size):
                    if process.poll() is not None:
                        raise SystemExit(f"{name} failed:\n{process.stderr.read()}")
                    time.sleep(0.05)
                return time.perf_counter() - began
            finally:
                process.kill()


def main() -> None:
    parts: dict[str, Callable] = {n: f for n, f in vars(Benchmarks).items() if n[0] != "_"}
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="parts to run")
    parser.add_argument("--rounds", type=int, default=5, help="timed turns of each side")
    parser.add_argument("--mnist", help="an .npz file with x_train, y_train, x_test and y_test")
    for peer in environment.REQUIREMENTS:
        parser.add_argument(f"--{peer}-python", help=f"a Python with {peer}, to install none")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # An empty cache, so that our peak memory includes compiling, as the peers' does.
        os.environ["BDA_JAX_CACHE"] = folder
        benchmarks = Benchmarks(options, Path(folder))
        for name in options.only:
            parts[name](benchmarks)


if __name__ == "__main__":
    main()
