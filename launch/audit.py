"""List a run's training images, with the labels that are most probably wrong first.

    python -m launch.audit --workdir=DIR --output=FILE.csv

The columns are id, label, suggested and suspicion, from predictions that never saw the image's
group. A closed-form fit has those. Any other model is trained again, once for each fold.
"""

from collections.abc import Sequence

from absl import flags

from launch.data.table_writing import write_table
from launch.inference.audit import DEFAULT_FOLDS
from launch.runs import kinds
from launch.runtime import command
from launch.runtime.console import notice
from launch.workdir import folder
from launch.workdir.outputs import Output


def main(arguments: Sequence[str]) -> None:
    values = flags.FlagValues()
    workdir, output = folder.define_flags(values), Output(values, "A .csv file.", ".csv")
    moved = flags.DEFINE_string(
        "data", None, "The new place of the run's training images, if they have moved.", values
    )
    folds = flags.DEFINE_integer(
        "folds",
        DEFAULT_FOLDS,
        "How many times a model of gradient steps is trained again, each without one fold.",
        flag_values=values,
    )
    command.parse(values, arguments, __doc__)
    output.require_free(workdir(), moved.value)

    trained = kinds.load(workdir())
    found = trained.audit(moved.value, folds.value)
    with output.opened() as file:
        write_table(file, found._asdict())
    notice(f"Wrote {output.path}. {trained.audit_summary(found)}")


if __name__ == "__main__":
    command.run(main, every_device=True)
