"""Label images with a run's model.

    python -m launch.predict --workdir=DIR --data=SOURCE --output=FILE.csv [--uncertainty]

The file has a row for each image, in input order: id, label, confidence, entropy (in nats), and
p_NAME, the probability of each class. --uncertainty adds epistemic, novelty, is_novel and label_set
before the p_ columns, and --max_error=0.02 a decision: accept or review. A model of anomalies
writes id, novelty and is_novel. --maps=FOLDER writes each image with its map drawn over it.
"""

from collections.abc import Sequence

from absl import flags

from launch.data import sources
from launch.data.arrays import Columns
from launch.data.examples import Pixels
from launch.inference import anomalies, uncertainty
from launch.inference.predictor import Predictor
from launch.report import overlays
from launch.report.predictions import prediction_columns, write_table
from launch.runtime import command
from launch.runtime.console import UserError, notice
from launch.runtime.storage import local_path
from launch.workdir import folder
from launch.workdir.outputs import Output


def main(arguments: Sequence[str]) -> None:
    values = flags.FlagValues()
    workdir, output = folder.define_flags(values), Output(values, "A .csv file.", ".csv")
    source = flags.DEFINE_string("data", None, "The images to label.", values, required=True)
    in_full = flags.DEFINE_bool(
        "uncertainty", False, "Add the columns epistemic, novelty, is_novel and label_set.", values
    )
    coverage = flags.DEFINE_float(
        "coverage", uncertainty.DEFAULT_COVERAGE, "Of the label sets.", flag_values=values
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
    if coverage.present and not in_full.value:
        raise UserError("--coverage is that of the label sets, which need --uncertainty.")
    output.require_free(workdir(), source.value)
    if maps.value is not None:
        overlays.require_empty(local_path(maps.value, "--maps"))

    predictor = Predictor.load(workdir())
    if in_full.value or max_error.value:
        predictor.require_classes("--uncertainty" if in_full.value else "--max_error")
    if maps.value is not None:
        predictor.require_maps()
    ids, images = predictor.read(source.value)
    if predictor.finds_anomalies:
        _write_novelty(predictor, ids, images, output)
    else:
        _write_labels(
            predictor, ids, images, output, in_full.value and coverage.value, max_error.value
        )
    if maps.value is not None:
        columns = Columns(predictor.record.choice.config.file_column)
        originals = sources.read_unlabelled(source.value, columns=columns)
        overlays.write(local_path(maps.value, "--maps"), predictor, originals, images)
        notice(f"Wrote the overlays to {maps.value}.")


def _write_novelty(predictor: Predictor, ids: list[str], images: Pixels, output: Output) -> None:
    judged = predictor.judge(images)
    is_novel = uncertainty.is_novel(judged, predictor.reference)
    marks = [None] * len(ids) if is_novel is None else is_novel
    with output.opened() as file:
        write_table(file, {"id": ids, "novelty": judged.novelty, "is_novel": marks})  # type: ignore[dict-item]
    notice(f"Wrote the novelty of {len(ids):,} images to {output.path}.")
    if is_novel is None:
        notice(f"Warning: is_novel is left empty. {anomalies.too_few(predictor)}")
    else:
        rate = predictor.record.choice.config.false_alarm_rate
        notice(
            f"{is_novel.sum():,} ({is_novel.mean():.0%}) are flagged, where at most "
            f"{100 * rate:g}% of normal ones would be."
        )


def _write_labels(
    predictor: Predictor,
    ids: list[str],
    images: Pixels,
    output: Output,
    coverage: float | None,
    max_error: float | None,
) -> None:
    # Plain predictions must not need the run's own data.
    reference = predictor.reference if coverage or max_error else predictor.saved_reference
    judged, found, accepted = predictor.judge(images), None, None
    if reference and coverage:
        found = uncertainty.of(judged, reference, coverage)
    if reference and max_error:
        accepted = uncertainty.accepted(judged, reference, max_error)
    columns = prediction_columns(ids, predictor.class_names, judged.log_probs, found, accepted)
    with output.opened() as file:
        write_table(file, columns)
    notice(f"Wrote the predictions for {len(ids):,} images to {output.path}.")
    if accepted is not None:
        notice(
            f"{accepted.sum():,} ({accepted.mean():.0%}) are accepted, and the rest need review."
        )
    if reference and (is_novel := uncertainty.is_novel(judged, reference)) is not None:
        notice(
            f"{is_novel.sum():,} of {len(ids):,} images ({is_novel.mean():.0%}) look unlike the "
            "training set, where about 5% of familiar ones would. "
            f"{'is_novel marks' if found else '--uncertainty marks'} them."
        )
    elif not reference:
        notice(
            "The model has no threshold for images that are unlike the training set. The command "
            "that trained the run saves one when it finishes."
        )


if __name__ == "__main__":
    command.run(main)
