"""Score a run's newest checkpoint, and print the object of result.json.

python -m launch.evaluate --workdir=DIR [--data=SOURCE] [--split=val]
"""

import json
from collections.abc import Sequence

from absl import flags

from launch.runs import kinds
from launch.runtime import command
from launch.runtime.console import notice
from launch.workdir import folder


def main(arguments: Sequence[str]) -> None:
    values = flags.FlagValues()
    workdir = folder.define_flags(values)
    other = flags.DEFINE_string(
        "data", None, "The labelled images to score. By default they are the run's own.", values
    )
    split = flags.DEFINE_enum(
        "split", "test", ["test", "val", "train"], "The split to score.", values
    )
    command.parse(values, arguments, __doc__)

    trained = kinds.load(workdir())
    result = trained.rescored(split.value, other.value)
    print(json.dumps(result, indent=2))
    notice(trained.summary(result))


if __name__ == "__main__":
    command.run(main)
