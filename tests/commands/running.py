"""Running the commands, in this process or in one of their own."""

import contextlib
import json
import os
import resource
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from launch import export, predictor
from launch import train as train_command
from launch.configs import choice
from launch.data import in_memory, preparation
from launch.training.stepper import Stepper

ROOT = Path(__file__).parents[2]
TINY = Path(__file__).with_name("tiny_config.py")
QUICK = {"steps": 6, "batch_size": 10, "log_every": 2, "eval_every": 3, "checkpoint_every": 2}


def flags(config, data, workdir, **settings):
    fields = vars(choice.choose(str(config)).config)
    settings = {k: v for k, v in QUICK.items() if k in fields} | {"data": data} | settings
    overrides = [f"--config.{name}={value}" for name, value in settings.items()]
    return [f"--config={config}", f"--workdir={workdir}", *overrides]


def train(config, data, workdir, **settings):
    train_command.main(flags(config, data, workdir, **settings))
    return json.loads((workdir / "result.json").read_text())


def _start(module, arguments, devices, environment):
    return subprocess.Popen(
        [sys.executable, "-m", module, *arguments],
        cwd=ROOT,
        env=environment | {"JAX_NUM_CPU_DEVICES": str(devices)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def start(command, arguments, devices=1, **environment):
    return _start(f"launch.{command}", arguments, devices, os.environ | environment)


def start_together(*arguments_of_each, devices=1, module="tests.commands.on_loopback"):
    """The processes of one training run, which listen and talk on loopback only."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = [f"--coordinator=127.0.0.1:{port}", f"--num_processes={len(arguments_of_each)}"]
    direct = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    return [
        _start(module, [*arguments, *shared, f"--process_id={number}"], devices, direct)
        for number, arguments in enumerate(arguments_of_each)
    ]


def wait_for_step(process, workdir, step):
    deadline = time.monotonic() + 600
    log = workdir / "metrics.jsonl"
    while not (log.exists() and f'{{"step": {step},' in log.read_text()):
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def finish(process, status=0):
    output, messages = process.communicate(timeout=600)
    assert process.returncode == status, messages
    assert "Traceback" not in messages
    return output, messages


@contextlib.contextmanager
def files_limited_to(size):
    """As on a full disk, a write of this process past `size` bytes is cut short and then fails."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        # Some versions of Python would keep a cut .pyc file.
        with mock.patch.object(sys, "dont_write_bytecode", True):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@contextlib.contextmanager
def before_each_dispatch(action):
    def dispatch(self, state, steps, usual=Stepper.__call__):
        action(steps)
        return usual(self, state, steps)

    with mock.patch.object(Stepper, "__call__", dispatch):
        yield


def prepare_like(images, like):
    return preparation.prepared_like(in_memory.gathered(images), like.form, "The images")


def without_times(figures):
    return {name: value for name, value in figures.items() if not name.endswith("_seconds")}


def logged(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def saved_state(workdir):
    return predictor.load(workdir).model.state


def assert_exports(workdir):
    """The exported file gives the predictor's probabilities, at any batch size."""
    classifier = predictor.load(workdir, trust_code=True)
    images = np.uint8(np.random.RandomState(0).randint(256, size=(11, *classifier.image_shape)))
    export.main([f"--workdir={workdir}", "--output=exported", "--trust_code"])
    exported = jax.export.deserialize(bytearray(Path("exported").read_bytes()))
    np.testing.assert_allclose(exported.call(images), classifier(images), atol=1e-3)
