"""Choose the images to label next.

    python -m launch.suggest --workdir=DIR --data=SOURCE --count=N --output=FILE.csv

The file has one column, id, with the most useful image first. The images are uncertain and varied.
Those that the run has labels for, or that look unlike its training set, are left out.
"""

from collections.abc import Sequence

from absl import flags

from launch.inference import suggestions
from launch.inference.predictor import Predictor
from launch.report.predictions import write_table
from launch.runtime import command
from launch.runtime.console import notice
from launch.workdir import folder
from launch.workdir.outputs import Output


def main(arguments: Sequence[str]) -> None:
    values = flags.FlagValues()
    workdir, output = folder.define_flags(values), Output(values, "A .csv file.", ".csv")
    source = flags.DEFINE_string("data", None, "The images to choose from.", values, required=True)
    count = flags.DEFINE_integer("count", 20, "How many to choose.", flag_values=values)
    command.parse(values, arguments, __doc__)
    suggestions.require_count(count.value)
    output.require_free(workdir(), source.value)

    predictor = Predictor.load(workdir())
    ids, images = predictor.read(source.value)
    rows = predictor.suggest(images, count.value)
    with output.opened() as file:
        write_table(file, {"id": [ids[row] for row in rows]})
    notice(f"Wrote the ids of {len(rows):,} images to {output.path}.")


if __name__ == "__main__":
    command.run(main)
