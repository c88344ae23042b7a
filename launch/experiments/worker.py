"""The process of one run of a sweep. Its arguments are a config, settings as JSON and a workdir."""

import json
from collections.abc import Sequence

from launch.experiments import jobs
from launch.runs import run
from launch.runtime import command
from launch.workdir import record
from launch.workdir.folder import Workdir


def main(arguments: Sequence[str]) -> None:
    name, settings, path = arguments
    with jobs.serving():
        run.train(run.choose(name, record.with_tuples(json.loads(settings))), Workdir(path))


if __name__ == "__main__":
    command.run(main, preallocate=True)
