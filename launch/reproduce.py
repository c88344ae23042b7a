"""Run one of the papers' experiments, and tabulate and plot it.

    python -m launch.reproduce --result=NAME [--size=paper] [--dataset=cifar10] [--seeds=3]

A --config.FIELD=VALUE goes to every run that has the field, as in launch.compare:
--config.data=FILE reads the data set from a file, in place of TFDS. The runs go side by side. The
same command resumes, and results with runs in common share them.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from absl import flags

from launch.configs import presets
from launch.experiments import augmentation, comparison, conv_gps, shares, sweep
from launch.experiments.study import Finished, Scale, Study
from launch.experiments.sweep import Entry
from launch.runtime.console import notice
from launch.runtime.storage import local_path

STUDIES = conv_gps.STUDIES | augmentation.STUDIES
_DATASETS = [preset for preset in presets.SOURCES if preset != "small"]
_SIZES = {"cpu": "for two CPU cores, not the paper's", "paper": "the paper's"}


def _entries(study: Study, scale: Scale, shared: Sequence[str]) -> list[Entry]:
    entries, data = study.entries(scale), {"data": presets.SOURCES[scale.dataset]}
    given = sweep.shared_settings([entry.name for entry in entries], shared)
    return [
        dataclasses.replace(entry, settings=data | entry.settings | settings)
        for entry, settings in zip(entries, given, strict=True)
    ]


def _as_published(result: dict[str, Any]) -> dict[str, Any]:
    """Return `result` with the scores of every test image, copies too, as the papers have them."""
    published = dict(result)
    for key, with_copies in comparison.WITH_COPIES.items():
        if with_copies in published:
            published[key] = published.pop(with_copies)
    return published


def _heading(study: Study, scale: Scale, finished: Finished, shared: Sequence[str]) -> str:
    workdirs = next(iter(finished.workdirs.values()))
    record, changes = workdirs[0].read(), "".join(f", with `{argument}`" for argument in shared)
    return (
        f"# {study.title}\n\nSize: {_SIZES[scale.size]}{changes}. Data: {scale.dataset}, "
        f"{sum(record.data.class_counts):,} training images. Seeds: {len(workdirs)}. "
        f"Platform: {record.platform}."
    )


def _budgets(finished: Finished) -> str:
    rows = [
        [f"`{label}`", f"{finished.results[label][0]['step']:,}", str(config.batch_size)]
        + [comparison.cell(finished.results[label], key) for key in ("train_seconds", "val_error")]
        for label, config in finished.configs.items()
    ]
    header = ["Run", "Steps", "Batch", "Training seconds", "Validation error %"]
    return comparison.markdown([header, *rows])


def main(arguments: Sequence[str]) -> None:
    values = flags.FlagValues()

    def one_of(name: str, default: str | None, choices: Any, help: str) -> Any:
        return flags.DEFINE_enum(name, default, list(choices), help, values, required=not default)

    result = one_of("result", None, STUDIES, "The table or figure.")
    size = one_of("size", "cpu", _SIZES, "The paper's size is meant for an accelerator.")
    dataset = one_of("dataset", "mnist", _DATASETS, "The data set.")
    seeds = flags.DEFINE_integer(
        "seeds", 1, "How many runs of each model to train.", 1, flag_values=values
    )
    where = flags.DEFINE_string(
        "workdir",
        None,
        "The folder that holds all the runs. By default it is runs/DATASET-SIZE.",
        values,
    )
    jobs = sweep.define_jobs(values)
    listing = "\n".join(f"  {name:10} {study.title}" for name, study in STUDIES.items())
    shared = sweep.parse(values, arguments, f"{__doc__}\nResults:\n{listing}")

    study, scale = STUDIES[result.value], Scale(size.value, dataset.value)
    folder = local_path(where.value or f"runs/{scale.dataset}-{scale.size}", "The workdir")
    entries = _entries(study, scale, shared)
    if scale.size == "paper" and shares.machine().platform == "cpu":
        notice("No accelerator was found: on a CPU, the paper's size takes days to weeks.")
    machine = shares.divide(jobs.value, is_timed=result.value == "time")
    outcome, output = sweep.run(entries, seeds.value, folder, machine), folder / result.value
    if outcome.failures:  # A study's own table needs every run.
        print(comparison.write_outcome(outcome, output))
    outcome.require_complete()
    finished = Finished(
        scale.dataset,
        {label: [*map(_as_published, runs)] for label, runs in outcome.results.items()},
        {e.label: [e.run_at(offset, folder)[1] for offset in range(seeds.value)] for e in entries},
        {e.label: e.run_at(0, folder)[0].config for e in entries},
    )
    parts = _heading(study, scale, finished, shared), study.table(finished), _budgets(finished)
    text = "\n\n".join(parts)
    comparison.write(finished.results, text, lambda: study.plot(finished), output)
    print(text)
    notice(f"\nThe table and the plot are in {output}.")


if __name__ == "__main__":
    sweep.run_command(main)
