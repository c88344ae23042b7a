"""Predict new images with a run's model.

    python -m launch.predict --workdir=DIR --data=SOURCE --output=FILE.csv [--uncertainty]

The file has a row for each image, in input order: id, label, confidence, entropy (in nats), and
p_NAME, the probability of each class. --uncertainty adds epistemic, novelty, is_novel and label_set
before the p_ columns, and --max_error=0.02 a decision: accept or review. A model of anomalies
writes id, novelty and is_novel. A regression writes id, value, lower and upper, and --uncertainty
adds novelty and is_novel. --maps=FOLDER writes each image with its map drawn over it.

Images are read and scored a batch at a time, and the file appears once it is whole. If the command
is stopped or killed, the same command goes on where it was.
"""

from collections.abc import Sequence

from absl import flags

from launch.inference import uncertainty
from launch.inference.trained import Request
from launch.report.overlay_folder import OverlayFolder
from launch.runs import kinds
from launch.runs.prediction import Prediction
from launch.runtime import command
from launch.runtime.console import notice
from launch.runtime.storage import local_path
from launch.workdir import folder, outputs, saved_batches
from launch.workdir.outputs import Output


def main(arguments: Sequence[str]) -> None:
    values = flags.FlagValues()
    workdir, output = folder.define_flags(values), Output(values, "A .csv file.", ".csv")
    source = flags.DEFINE_string("data", None, "The images to predict.", values, required=True)
    in_full = flags.DEFINE_bool(
        "uncertainty", False, "Add the columns epistemic, novelty, is_novel and label_set.", values
    )
    coverage = flags.DEFINE_float(
        "coverage",
        uncertainty.DEFAULT_COVERAGE,
        "The fraction of images whose label set or interval should contain the truth.",
        flag_values=values,
    )
    max_error = flags.DEFINE_float(
        "max_error",
        None,
        "Add the column decision, which accepts only so many predictions that at most this "
        "fraction of them is wrong.",
        flag_values=values,
    )
    maps = flags.DEFINE_string(
        "maps",
        None,
        "A new or empty folder, which gets each image with the model's map drawn over it.",
        values,
    )
    command.parse(values, arguments, __doc__)
    uncertainty.require_fraction("coverage", coverage.value)
    if max_error.value is not None:
        uncertainty.require_fraction("max_error", max_error.value)
    output.require_free(workdir(), source.value)
    overlays = None if maps.value is None else OverlayFolder(local_path(maps.value, "--maps"))
    if overlays:
        overlays.require_empty(output.path)
        outputs.require_outside_data(overlays.folder, "--maps", workdir(), source.value)

    trained = kinds.load(workdir())
    request = Request(in_full.value, coverage.value if coverage.present else None, max_error.value)
    trained.check(request)
    if overlays:
        trained.require_maps()
    images = trained.list_source(source.value)
    with saved_batches.beside(output.path) as saved:
        prediction = Prediction(trained, request, images, source.value, saved, overlays)
        prediction.score()
        # Hours may have passed, in which someone may have worked on an earlier output.
        output.require_free(workdir(), source.value)
        if overlays:
            overlays.require_empty(output.path)
        with output.opened() as file:
            prediction.write(file)
        notice(f"Wrote the predictions for {len(images):,} images to {output.path}.")
        if overlays:
            prediction.name_overlays()
            notice(f"Wrote the overlays to {maps.value}.")


if __name__ == "__main__":
    command.run(main)
