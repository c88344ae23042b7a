"""Running the commands, in this process or in one of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax

from launch import train as train_command
from launch.workdir import Workdir

ROOT = Path(__file__).parents[2]
QUICK = {"steps": 6, "batch_size": 10, "log_every": 2, "eval_every": 3, "checkpoint_every": 2}


def flags(config, data, workdir, **settings):
    settings = QUICK | {"data": data} | settings
    overrides = [f"--config.{name}={value}" for name, value in settings.items()]
    return [f"--config={config}", f"--workdir={workdir}", *overrides]


def train(config, data, workdir, **settings):
    train_command.main(flags(config, data, workdir, **settings))
    return json.loads((workdir / "result.json").read_text())


def start(command, arguments, devices=1, **environment):
    return subprocess.Popen(
        [sys.executable, "-m", f"launch.{command}", *arguments],
        cwd=ROOT,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    output, messages = process.communicate(timeout=600)
    assert process.returncode == status, messages
    assert "Traceback" not in messages
    return output, messages


def logged(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def saved_state(workdir):
    return jax.device_get(Workdir(workdir).load()[1].state)
