"""A process of `launch.train` that first meets several mishaps, and prints how each one ended.

They share one pair of processes, since starting a process is what takes the time.
"""

import dataclasses
import json
import signal
import sys

import jax

from launch.runs import run
from launch.runtime.console import UserError
from launch.workdir.folder import Workdir
from tests.commands import on_loopback, running

real_train = run.train


def attempt(name, chosen, workdir, **changes):
    try:
        config = dataclasses.replace(chosen.config, **changes)
        ending = real_train(chosen._replace(config=config), workdir)[1]
    except (UserError, OSError, SystemExit) as error:
        ending = str(error)
    print("Mishap:", json.dumps([name, ending]), file=sys.stderr)


def train_after_mishaps(chosen, workdir, overwrite):
    number = jax.process_index()

    def signal_the_second_process(steps):
        if steps.stop == 3 and number == 1:
            signal.raise_signal(signal.SIGTERM)

    attempt("unequal", chosen, workdir, seed=number)
    attempt("no data", chosen, workdir, **({"data": "./absent.npz"} if number else {}))
    rare = dict.fromkeys(["log_every", "eval_every", "checkpoint_every"], 1000)
    with running.before_each_dispatch(signal_the_second_process):
        attempt("signal", chosen, workdir, **rare)
    attempt("refused", chosen, workdir, seed=1)
    with running.files_limited_to(2000):
        attempt("full", chosen, workdir, log_every=1000, eval_every=1000, checkpoint_every=1)
    attempt("unopened", chosen, Workdir(workdir.config_file / "run"))
    return real_train(chosen, workdir)


if __name__ == "__main__":
    run.train = train_after_mishaps
    on_loopback.main()
