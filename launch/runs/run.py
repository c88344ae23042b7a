"""One run from start to end: load the data, learn, calibrate, and write the result."""

import contextlib
import dataclasses
import time
import zlib
from typing import Any

import jax

from launch.configs import choice
from launch.configs.choice import Choice
from launch.data import manifest
from launch.data.examples import Dataset, Description
from launch.features import encoders, near_copies
from launch.inference.trained import Result, Trained
from launch.models.base import Job
from launch.runs.kinds import kind_of
from launch.runtime import devices, hosts, stops
from launch.runtime.console import notice
from launch.runtime.storage import write_json
from launch.workdir import folder, record
from launch.workdir.folder import Workdir
from launch.workdir.migrations import labelling
from launch.workdir.own_data import NOTHING, Begun, Given, OwnData
from launch.workdir.record import Record


def choose(name: str, overrides: dict[str, Any]) -> Choice:
    return record.located(choice.choose(name, **overrides))


def resolve(name: str, overrides: dict[str, Any], path: str | None) -> tuple[Choice, str]:
    """A command's config and workdir. Only the writer looks at the folders."""
    with hosts.together():
        found = folder.resolve(name, overrides, path) if devices.is_writer() else None
        settings, path = hosts.exchange(found)[0]
        chosen = choose(name, record.with_tuples(settings) | overrides)
    return chosen, str(path)


def _require_same_config(chosen: Choice) -> None:
    """Each process has its own command line."""
    settings = dataclasses.asdict(chosen.config)
    for path in *record.SOURCES, "backbone", "backbone_revision", "text_backbone":
        settings.pop(path, None)
    hosts.require_same(
        {f"config.{name}": value for name, value in settings.items()}
        | {"the config file's checksum": zlib.crc32(chosen.code().encode())}
    )


def _require_same_data(data: Dataset) -> None:
    """Each process may have its own copy of the data."""
    hosts.require_same(
        {
            "the data's digest": data.description.fingerprint[:16],
            "the unlabelled images' digest": data.description.unlabelled_fingerprint[:16],
            "the synthetic images' digest": data.description.synthetic_fingerprint[:16],
        }
    )


def _begun(chosen: Choice, workdir: Workdir) -> Begun | None:
    """What the writer's workdir knows of its data, in every process."""
    known = None
    if devices.is_writer() and (saved := workdir.begun()):
        workdir.require_same_settings(saved, chosen)
        labelling.upgrade(workdir)
        known = saved.data._asdict(), saved.first_format_version, workdir.manifest()
    if (known := hosts.exchange(known)[0]) is None:
        return None
    fields, first_format_version, text = known
    return Begun(Description(**record.with_tuples(fields)), first_format_version, text)


def load_data(
    chosen: Choice, workdir: Workdir | None, given: Given = NOTHING, overwrite: bool = False
) -> Dataset:
    """Read a run's data, in the form that its workdir has unless that is to be overwritten."""
    kind = kind_of(chosen.config)
    begun = _begun(chosen, workdir) if workdir else None
    if begun and not given.form and not overwrite:
        given = given._replace(form=begun.data.form)
    return kind.model.load_data(OwnData(chosen.config, kind.trained.reading, begun, given))


def admitted(chosen: Choice, data: Dataset, workdir: Workdir, overwrite: bool = False) -> Record:
    """Return the record of a run that starts or goes on in the workdir, or refuse the run."""
    new = Record.new(chosen, data.description)
    if (begun := workdir.admit(chosen)) is None:
        return new
    return kind_of(chosen.config).model.admit(begun, new, data, workdir, overwrite)


def learn(
    run: Record, data: Dataset, workdir: Workdir | None = None, started: float | None = None
) -> tuple[Trained, Dataset]:
    """Return the trained model with its thresholds, and the data with their final groups."""
    config, encoding_started = run.choice.config, time.perf_counter()
    kind, encoder = kind_of(config), encoders.encoder_of(config, run.task)
    for examples in *data.parts, data.pool:
        if examples:
            encoder.share(examples.images)
    data = near_copies.settled(data, config, encoder)
    job = Job(run, data, encoder, workdir, started or encoding_started, encoding_started)
    trained = kind.trained.calibrated(kind.model.learn(job), data)
    trained.workdir = workdir
    return trained, data


def _save(trained: Trained, data: Dataset, workdir: Workdir, result: Result) -> None:
    """At no moment does a result or a list of images describe another model than the saved one."""
    for path in workdir.final_files:
        path.unlink(missing_ok=True)
    listed, path = manifest.serialised(data, trained.record.choice.config), workdir.manifest_file
    if path.exists() and path.read_bytes() != listed:
        path.unlink()
    trained.save(workdir)
    if not path.exists():
        workdir.write_manifest(listed)
    trained.model.finish(workdir, result)
    write_json(workdir.result_file, result)


def train(
    chosen: Choice,
    workdir: Workdir,
    given: Given = NOTHING,
    overwrite: bool = False,
) -> tuple[Trained, Result]:
    """Bring the run in `workdir` to its end, and write its result and its report.

    Every process of a run calls it, and only the writer opens `workdir`.

    Args:
        overwrite: Replace a closed-form fit, even if most of its images are gone.
    """
    started = time.perf_counter()
    # One of several processes cannot just end on a signal, even when it has nothing to save.
    signals = stops.deferred() if hosts.several() else contextlib.nullcontext()
    with signals, hosts.together(), contextlib.ExitStack() as stack:
        _require_same_config(chosen)
        data = load_data(chosen, workdir, given, overwrite)
        _require_same_data(data)
        notice(
            f"{len(data.train):,} training, {len(data.val):,} validation and "
            f"{len(data.test):,} test images {kind_of(chosen.config).trained.subject(data)}, "
            f"on {jax.device_count()} {jax.default_backend()} device(s). Workdir: {workdir.path}"
        )
        run = Record.new(chosen, data.description)
        if devices.is_writer():
            stack.enter_context(workdir.locked())
            run = admitted(chosen, data, workdir, overwrite)
        trained, data = learn(run, data, workdir, started)
        evaluation = trained.evaluated(data)
        if devices.is_writer():
            _save(trained, data, workdir, evaluation.result)
            kind_of(chosen.config).write_report(trained, data, workdir, evaluation)
        if status := stops.status():
            raise SystemExit(status)
    return trained, evaluation.result
