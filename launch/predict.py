"""Label images with a run's model.

    python -m launch.predict --workdir=DIR --data=SOURCE --output=FILE.csv [--uncertainty]

The file has a row for each image, in input order: id, label, confidence, entropy (in nats), and
p_NAME, the probability of each class. --uncertainty adds epistemic, novelty, is_novel and label_set
before the p_ columns, and --max_error=0.02 a decision: accept or review. A model of anomalies
writes id, novelty and is_novel. A regression writes id, value, lower and upper, and --uncertainty
adds novelty and is_novel. --maps=FOLDER writes each image with its map drawn over it.
"""

from collections.abc import Sequence

from absl import flags

from launch.data import sources
from launch.data.arrays import Columns
from launch.data.table_writing import write_table
from launch.inference import uncertainty
from launch.inference.trained import Request
from launch.report import overlays
from launch.runs import kinds
from launch.runtime import command
from launch.runtime.console import notice
from launch.runtime.storage import local_path
from launch.workdir import folder, outputs
from launch.workdir.outputs import Output


def main(arguments: Sequence[str]) -> None:
    values = flags.FlagValues()
    workdir, output = folder.define_flags(values), Output(values, "A .csv file.", ".csv")
    source = flags.DEFINE_string("data", None, "The images to label.", values, required=True)
    in_full = flags.DEFINE_bool(
        "uncertainty", False, "Add the columns epistemic, novelty, is_novel and label_set.", values
    )
    coverage = flags.DEFINE_float(
        "coverage", uncertainty.DEFAULT_COVERAGE, "Of label sets or intervals.", flag_values=values
    )
    max_error = flags.DEFINE_float(
        "max_error",
        None,
        "Add a decision, with this error among accepted images.",
        flag_values=values,
    )
    maps = flags.DEFINE_string("maps", None, "A new or empty folder for overlays.", values)
    command.parse(values, arguments, __doc__)
    uncertainty.require_fraction("coverage", coverage.value)
    if max_error.value is not None:
        uncertainty.require_fraction("max_error", max_error.value)
    output.require_free(workdir(), source.value)
    maps_folder = None if maps.value is None else local_path(maps.value, "--maps")
    if maps_folder:
        overlays.require_empty(maps_folder)
        outputs.require_outside_data(maps_folder, "--maps", workdir(), source.value)

    trained = kinds.load(workdir())
    request = Request(in_full.value, coverage.value if coverage.present else None, max_error.value)
    trained.check(request)
    if maps_folder:
        trained.require_maps()
    ids, images = trained.read(source.value)
    columns = {"id": ids} | trained.columns(images, request)
    with output.opened() as file:
        write_table(file, columns)
    notice(f"Wrote the predictions for {len(ids):,} images to {output.path}.")
    if maps_folder:
        named = Columns(trained.record.choice.config.file_column)
        originals = sources.read_unlabelled(source.value, columns=named)
        overlays.write(maps_folder, trained, originals, images)
        notice(f"Wrote the overlays to {maps.value}.")


if __name__ == "__main__":
    command.run(main)
