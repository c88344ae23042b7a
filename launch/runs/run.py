"""One run from start to end: load the data, learn, calibrate, and write the result."""

import contextlib
import dataclasses
import shutil
import time
import zlib
from typing import Any

import jax

from bda_jax import metrics
from bda_jax._core.groups import shares
from launch.configs import OnePassConfig, choice
from launch.configs.choice import Choice
from launch.data import grouping
from launch.data.arrays import Source
from launch.data.examples import Dataset, Description
from launch.features import encoders
from launch.fitting import fit as fitting
from launch.inference import anomalies, calibration, results
from launch.inference.calibration import Examined
from launch.inference.predictor import Predictor
from launch.runtime import devices, hosts, stops
from launch.runtime.console import UserError, notice
from launch.runtime.storage import write_json
from launch.training import run as training
from launch.workdir import folder, logbook, own_data, record
from launch.workdir.folder import Workdir
from launch.workdir.record import Record
from launch.workdir.reference import SavedFit


def choose(name: str, overrides: dict[str, Any]) -> Choice:
    return record.located(choice.choose(name, **overrides))


def resolve(name: str, overrides: dict[str, Any], path: str | None) -> tuple[Choice, str]:
    """A command's config and workdir. Only the writer looks at the folders."""
    with hosts.together():
        found = folder.resolve(name, overrides, path) if devices.is_writer() else None
        settings, path = hosts.exchange(found)[0]
        chosen = choose(name, record.with_tuples(settings) | overrides)
    if settings.keys() != overrides.keys() and chosen.config != choose(name, overrides).config:
        notice(f"The run keeps the settings that {chosen.name} had in the release that began it.")
    return chosen, str(path)


def _require_same_run(chosen: Choice, data: Dataset) -> None:
    """Each process has its own command line and its own copy of the data."""
    settings = dataclasses.asdict(chosen.config)
    for path in *record.SOURCES, "backbone", "backbone_revision", "text_backbone":
        settings.pop(path, None)
    hosts.require_same(
        {f"config.{name}": value for name, value in settings.items()}
        | {
            "the config file's checksum": zlib.crc32(chosen.code().encode()),
            "the data's digest": data.description.fingerprint[:16],
            "the unlabelled images' digest": data.description.unlabelled_fingerprint[:16],
        }
    )


def load_data(
    chosen: Choice, workdir: Workdir | None, source: Source | None = None, pool: Any = None
) -> Dataset:
    begun = workdir and devices.is_writer() and workdir.begun()
    if begun:
        workdir.require_same_settings(begun, chosen)  # type: ignore[union-attr]
    fields = hosts.exchange(begun.data._asdict() if begun else None)[0]
    last = fields and Description(**record.with_tuples(fields))
    if last and isinstance(chosen.config, OnePassConfig):
        last = last._replace(is_split_by_group=True)
    return own_data.load(chosen.config, last, source, pool)


def _last_fit(run: Record, data: Dataset, workdir: Workdir) -> SavedFit | None:
    if not (devices.is_writer() and (begun := workdir.begun())):
        return None
    try:
        last = workdir.read_fit(begun.record(run.choice))
    except UserError as error:
        notice(f"Fitting again. {error}")
        return None
    if last:
        fitting.require_overlap(last, data, workdir)
    return last


def _fitted(
    run: Record, data: Dataset, workdir: Workdir | None, started: float
) -> tuple[Predictor, Dataset]:
    last = workdir and _last_fit(run, data, workdir)
    if workdir and devices.is_writer() and not last:
        workdir.write(run)
    encoder, begun = encoders.encoder_of(run.choice.config, run.task), time.perf_counter()
    data = fitting.grouped(data, encoder)
    if last and last.reference and fitting.is_current(last, data) and not hosts.several():
        notice("The data are as they were, so the run's fit stands.")
        fitted = last.fitted
    else:
        del last
        fitted = fitting.fit(run, data, encoder, workdir, (started, begun))
    predictor = Predictor(run, fitted)
    predictor.encoder = encoder
    return predictor, data


def _trained(run: Record, data: Dataset, workdir: Workdir | None, started: float) -> Predictor:
    if workdir:
        run, model, checkpoint = training.train(run, data, workdir, started)
    else:
        model, checkpoint = training.in_memory(run, data)
    if model.config.calibrate and not checkpoint.temperature:
        if len(val := data.unseen(data.val)):
            log_probs = model.log_probs(checkpoint.state, val.images)
            temperature = metrics.fit_temperature(log_probs, val.labels, shares(val.groups))
            checkpoint = checkpoint._replace(temperature=temperature)
        else:
            notice("Warning: without validation images, the probabilities stay uncalibrated.")
    predictor = Predictor(run, checkpoint)
    predictor.model = model
    return predictor


def learn(
    run: Record, data: Dataset, workdir: Workdir | None = None, started: float | None = None
) -> tuple[Predictor, Dataset, Examined]:
    """The calibrated classifier, and the data with all their groups."""
    started = started or time.perf_counter()
    if isinstance(run.choice.config, OnePassConfig):
        predictor, data = _fitted(run, data, workdir, started)
    else:
        predictor = _trained(run, data, workdir, started)
    if predictor.finds_anomalies:
        anomalies.calibrate(predictor, data)
        rows, log_probs, _ = predictor.fit.held_out()  # type: ignore[union-attr]
        return predictor, data, Examined(rows, log_probs, None)
    grouping.announce_seen(data)
    predictor.saved_reference, examined = calibration.calibrated(
        predictor.scorer, run.choice.config, predictor.fit, data
    )
    return predictor, data, examined


def _save(predictor: Predictor, workdir: Workdir, result: dict[str, Any]) -> None:
    """At no moment does a result describe another model than the saved one."""
    for path in workdir.final_files:
        path.unlink(missing_ok=True)
    predictor.save(workdir)
    if fit := predictor.fit:
        workdir.sums_file.unlink(missing_ok=True)
        shutil.rmtree(workdir.checkpoints, ignore_errors=True)  # Format 2's model.
        logbook.rewind(workdir, predictor.step - 1)
        figures = {
            k: v for k, v in result.items() if k.startswith("val_") or k.endswith("_seconds")
        }
        logbook.append(
            workdir, predictor.step, figures | predictor.record.choice.config.describe_fit(fit)
        )
    write_json(workdir.result_file, result)


def _finished(
    predictor: Predictor, data: Dataset, workdir: Workdir, examined: Examined
) -> dict[str, Any]:
    """The result. The writer saves it with the model, and then writes the report."""
    scored: Any = (anomalies.scored if predictor.finds_anomalies else results.held_out)(
        predictor, data
    )
    if predictor.finds_anomalies:
        result = anomalies.result(predictor, data, scored)
    else:
        result = results.result(predictor, scored, results.validated(predictor, data), data.train)
    if devices.is_writer():
        _save(predictor, workdir, result)
        from launch.report import anomaly_page, page  # Matplotlib is slow to import.

        if predictor.finds_anomalies:
            anomaly_page.write(predictor, data, workdir, result, scored)
        else:
            page.write(page.Run(predictor, data, workdir, result, scored, examined))
    return result


def train(
    chosen: Choice, workdir: Workdir, source: Source | None = None, pool: Any = None
) -> tuple[Predictor, dict[str, Any]]:
    """Bring the run in `workdir` to its end, and write its result and its report.

    Every process of a run calls it, and only the writer opens `workdir`. `source` and `pool` take
    the place of the config's own.
    """
    started = time.perf_counter()
    # One of several processes cannot just end on a signal, even when it has nothing to save.
    signals = stops.deferred() if hosts.several() else contextlib.nullcontext()
    with signals, hosts.together(), contextlib.ExitStack() as stack:
        data = load_data(chosen, workdir, source, pool)
        _require_same_run(chosen, data)
        notice(
            f"{len(data.train):,} training, {len(data.val):,} validation and "
            f"{len(data.test):,} test images of {len(data.description.class_names)} "
            f"classes, on {jax.device_count()} {jax.default_backend()} device(s). "
            f"Workdir: {workdir.path}"
        )
        run = Record.new(chosen, data.description)
        if devices.is_writer():
            stack.enter_context(workdir.locked())
            run = workdir.admit(chosen, data.description)
        predictor, data, examined = learn(run, data, workdir, started)
        result = _finished(predictor, data, workdir, examined)
        if status := stops.status():
            raise SystemExit(status)
    return predictor, result
