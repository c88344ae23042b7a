"""config.json: a run's settings and data, and how another run differs from them."""

import contextlib
import dataclasses
import hashlib
import json
import platform
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax

from launch.configs import RunConfig, Task, choice
from launch.configs.choice import Choice
from launch.data import places, sources
from launch.data.examples import Description
from launch.runtime import devices
from launch.runtime.console import UserError
from launch.workdir.migrations import records as former_records
from launch.workdir.migrations import settings as former_settings

FORMAT_VERSION = 4
SOURCES = "data", "unlabelled", "synthetic"
_INTERVALS = {"log_every", "eval_every", "checkpoint_every"}
_PINS = {"backbone_revision", "backbone_config_sha256"}
_LIBRARIES = ("bda-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


class Record(NamedTuple):
    """What config.json says about a run.

    Attributes:
        first_format_version: The format that the run began with.
        first_steps: The `steps` that it began with, if `schedule_steps` has changed since.
    """

    choice: Choice
    data: Description
    schedule_steps: int
    platform: str
    first_format_version: int = FORMAT_VERSION
    first_steps: int | None = None

    @classmethod
    def new(cls, chosen: Choice, data: Description) -> "Record":
        steps = chosen.config.schedule_steps(sum(data.class_counts))
        return cls(chosen, data, steps, jax.default_backend())

    @property
    def task(self) -> Task:
        """A model computes in the precision of the platform that last trained it."""
        return Task(
            image_shape=self.data.image_shape,
            class_counts=self.data.class_counts,
            schedule_steps=self.schedule_steps,
            dtype=self.choice.config.compute_dtype(self.platform),
            axis_name=devices.AXIS,
            num_unlabelled=self.data.num_unlabelled,
            num_synthetic=self.data.num_synthetic,
            first_steps=self.first_steps,
            class_names=self.data.class_names,
        )

    def rescheduled(self) -> "Record":
        """With schedules that end at `config.steps`, so that an extended run learns."""
        steps = self.choice.config.steps
        if steps == self.schedule_steps:
            return self
        first_steps = self.first_steps or self.schedule_steps
        return self._replace(schedule_steps=steps, first_steps=first_steps)


class Parsed(NamedTuple):
    """A config.json whose config is not built yet, since that may run a user's file."""

    name: str
    settings: dict[str, Any]
    original_file: str | None
    data: Description
    schedule_steps: int
    platform: str
    first_format_version: int
    first_steps: int | None
    format_version: int

    def settings_for(self, kind: type[RunConfig]) -> dict[str, Any]:
        """Every field of `kind` as the run has it, and any saved setting that `kind` lacks."""
        defaults = {field.name: field.default for field in dataclasses.fields(kind)}
        return defaults | former_settings.upgraded(
            kind, self.settings, self.format_version, self.first_format_version, self.platform
        )

    def record(self, chosen: Choice) -> Record:
        began = self.first_format_version, self.first_steps
        return Record(chosen, self.data, self.schedule_steps, self.platform, *began)

    def choice(self, code_file: Path) -> Choice:
        """Runs `code_file`, if the config is a user's own."""
        kind = choice.saved_kind(self.name, code_file, self.original_file)
        settings = self.settings_for(kind)
        if unknown := settings.keys() - {field.name for field in dataclasses.fields(kind)}:
            raise UserError(f"The run has the setting {min(unknown)}, which this version lacks.")
        if self.original_file is None:
            return Choice(self.name, kind(**settings))
        return Choice(self.name, kind(**settings), code_file, Path(self.original_file))


def _sources(chosen: Choice) -> dict[str, str]:
    return {name: value for name, value in vars(chosen.config).items() if name in SOURCES}


def located(chosen: Choice) -> Choice:
    """With its data and weights named in a way that holds from any working directory."""
    paths: Any = {name: sources.canonical(source) for name, source in _sources(chosen).items()}
    return chosen._replace(config=dataclasses.replace(chosen.config.pinned(), **paths))


def with_tuples(fields: dict[str, Any]) -> Any:
    return {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}


def read(path: Path) -> Any:
    """The object in config.json, for `parse`."""
    if not path.is_file():
        raise UserError(f"{path.parent} is not a workdir: it has no {path.name}.")
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged or not a run's: {error!r}.") from None


def parse(path: Path, saved: Any = None) -> Parsed:
    """`saved` takes the place of the file, for a process that may not see it."""
    saved = read(path) if saved is None else saved
    try:
        if saved["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{path.parent} has format version {saved['format_version']}, and this bda-jax "
                f"reads up to {FORMAT_VERSION}. Upgrade it."
            )
        first_version = former_records.first_version(saved)
        data = {"class_names": saved["class_names"]} | saved["data"]
        description = former_records.described(
            with_tuples(data), saved["format_version"], first_version
        )
        _check(saved, description)
        settings, relative = (
            with_tuples(saved["config"]),
            former_records.relative_sources(saved, path.parent),
        )
        for name in relative.keys() & SOURCES:
            settings[name] = places.found(settings[name], relative[name], path.parent)
        return Parsed(
            saved["name"],
            settings,
            saved["config_file"],
            description,
            saved["schedule_steps"],
            saved["devices"]["platform"],
            first_version,
            saved.get("first_steps"),
            saved["format_version"],
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged or not a run's: {error!r}.") from None


def _check(saved: dict[str, Any], data: Description) -> None:
    sizes = *data.image_shape, *data.class_counts, saved["schedule_steps"]
    is_text = all(isinstance(x, str) for x in (saved["name"], *data.class_names))
    is_whole = len(data.image_shape) == 3 and len(data.class_names) == len(data.class_counts)
    if not (is_text and is_whole and all(type(size) is int and size >= 0 for size in sizes)):
        raise ValueError("its names, classes or sizes are not valid")


def as_json(record: Record, workdir: Path) -> dict[str, Any]:
    chosen, data = record.choice, record.data._asdict()
    relative = {name: places.relative(source, workdir) for name, source in _sources(chosen).items()}
    return {
        "format_version": FORMAT_VERSION,
        "first_format_version": record.first_format_version,
        "name": chosen.name,
        "config_file": chosen.file and str(chosen.original_file or chosen.file),
        "config": dataclasses.asdict(chosen.config),
        "relative_sources": {name: path for name, path in relative.items() if path},
        "used": chosen.config.used_values(record.task),
        "schedule_steps": record.schedule_steps,
        "first_steps": record.first_steps,
        "class_names": data.pop("class_names"),
        "data": data,
        "versions": _versions(),
        "devices": _devices(record, workdir),
    }


def _devices(record: Record, workdir: Path) -> dict[str, Any]:
    """Return those that trained the model, whose platform sets the precision of its predictions."""
    if record.platform == jax.default_backend():
        return devices.describe()
    saved = read(path)["devices"] if (path := workdir / "config.json").exists() else {}
    return saved if saved.get("platform") == record.platform else {"platform": record.platform}


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        # A checkout need not be installed.
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions


def _settings(chosen: Choice, without: set[str]) -> dict[str, Any]:
    return {k: v for k, v in dataclasses.asdict(chosen.config).items() if k not in without}


def digest(chosen: Choice) -> str:
    """A short hash of every setting but the intervals."""
    # Leaving defaults out keeps the hash when a later version adds a field.
    defaults = {field.name: field.default for field in dataclasses.fields(chosen.config)}
    settings = {k: v for k, v in _settings(chosen, _INTERVALS | _PINS).items() if v != defaults[k]}
    identity = json.dumps([settings, chosen.code()], sort_keys=True)
    return hashlib.sha256(identity.encode()).hexdigest()[:8]


def _data_change(before: Description, now: Description) -> str | None:
    """How the data differ; None if they do not."""
    if lost := set(before.class_names) - set(now.class_names):
        return f"the class {min(lost)!r} is gone"
    if added := set(now.class_names) - set(before.class_names):
        return f"the class {min(added)!r} is new"
    if before.class_names != now.class_names:
        return "the classes have another order"
    if before.image_shape != now.image_shape:
        return f"their shape was {before.image_shape}, and is now {now.image_shape}"
    for name, old, new in zip(now.class_names, before.class_counts, now.class_counts, strict=True):
        if old != new:
            return f"{name!r} had {old} training images, and now has {new}"
    if before.fingerprint != now.fingerprint:
        return "in their pixels or order, or in the validation or test split"
    return None


def differences(saved: Parsed, code_file: Path, chosen: Choice) -> list[str]:
    """How `chosen` differs from the saved config, found without running that."""
    # The sources and `backbone` may move, since the images and the weights themselves are compared.
    free = {*_INTERVALS, *SOURCES, "steps", "backbone", "backbone_revision", "text_backbone"}
    free |= {name for name in _PINS if not saved.settings.get(name)}
    before = {k: v for k, v in saved.settings_for(type(chosen.config)).items() if k not in free}
    now = _settings(chosen, free)
    if chosen.file or saved.original_file:
        is_same_kind = bool(chosen.file and saved.original_file)
    else:
        is_same_kind = choice.saved_kind(saved.name, code_file, None) is type(chosen.config)
    if before.keys() != now.keys() or not is_same_kind:
        return [f"the config was {saved.name}, and is now {chosen.name}"]
    found = [
        f"{name} was {before[name]!r}, and is now {now[name]!r}"
        for name in before
        if before[name] != now[name]
    ]
    if chosen.file and choice.code_of(code_file) != chosen.code():
        found.append(f"the code of {chosen.file} differs from {code_file}")
    return found


def data_differences(saved: Record, now: Description) -> list[str]:
    if change := _data_change(saved.data, now):
        return [f"the images or labels differ from those that it trained on ({change})"]
    if saved.data.unlabelled_fingerprint != now.unlabelled_fingerprint:
        counts = f"{saved.data.num_unlabelled:,}, and are now {now.num_unlabelled:,}"
        return [f"the unlabelled images differ (there were {counts})"]
    if saved.data.synthetic_fingerprint != now.synthetic_fingerprint:
        counts = f"{saved.data.num_synthetic:,}, and are now {now.num_synthetic:,}"
        return [f"the synthetic images or their labels differ (there were {counts})"]
    return []
