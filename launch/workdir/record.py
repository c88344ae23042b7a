"""config.json: a run's settings and data, and how another run differs from them."""

import contextlib
import dataclasses
import hashlib
import json
import platform
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from launch.configs import choice
from launch.configs.choice import Choice
from launch.data.splits import Description
from launch.runtime import devices
from launch.runtime.console import UserError
from launch.training.model import Model

FORMAT_VERSION = 3
_INTERVALS = {"log_every", "eval_every", "checkpoint_every"}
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

    def model(self) -> Model:
        return Model(self.choice.config, self.data, self.schedule_steps, self.first_steps)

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

    def record(self, code_file: Path) -> Record:
        chosen = choice.restore(self.name, self.settings, code_file, self.original_file)
        began = self.first_format_version, self.first_steps
        return Record(chosen, self.data, self.schedule_steps, self.platform, *began)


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
        first_version = saved.get("first_format_version", saved["format_version"])
        data = {"class_names": saved["class_names"]} | saved["data"]
        return Parsed(
            saved["name"],
            with_tuples(saved["config"]),
            saved["config_file"],
            Description(**with_tuples(data), from_first_release=first_version == 1),
            saved["schedule_steps"],
            saved["devices"]["platform"],
            first_version,
            saved.get("first_steps"),
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged or not a run's: {error!r}.") from None


def as_json(record: Record, used: dict[str, Any]) -> dict[str, Any]:
    chosen, data = record.choice, record.data._asdict()
    del data["from_first_release"]  # `first_format_version` says so.
    return {
        "format_version": FORMAT_VERSION,
        "first_format_version": record.first_format_version,
        "name": chosen.name,
        "config_file": chosen.file and str(chosen.original_file or chosen.file),
        "config": dataclasses.asdict(chosen.config),
        "used": used,
        "schedule_steps": record.schedule_steps,
        "first_steps": record.first_steps,
        "class_names": data.pop("class_names"),
        "data": data,
        "versions": _versions(),
        "devices": devices.describe(),
    }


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
    settings = {k: v for k, v in _settings(chosen, _INTERVALS).items() if v != defaults[k]}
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


def differences(saved: Record, new: Record) -> list[str]:
    """The reasons why `new` cannot resume `saved`."""
    began, chosen = saved.choice, new.choice
    # The sources and `backbone` may move, since the images and the weights themselves are compared.
    before, now = (
        _settings(c, {*_INTERVALS, "steps", "data", "unlabelled", "backbone"})
        for c in (began, chosen)
    )
    if before.keys() != now.keys() or (began.file is None) != (chosen.file is None):
        return [f"the config was {began.name}, and is now {chosen.name}"]
    found = [
        f"{name} was {before[name]!r}, and is now {now[name]!r}"
        for name in before
        if before[name] != now[name]
    ]
    if began.code() != chosen.code():
        found.append(f"the code of {chosen.file} differs from {began.file}")
    if not found and (change := _data_change(saved.data, new.data)):
        found.append(f"the images or labels differ from {began.config.data} as it was ({change})")
    if not found and saved.data.unlabelled_fingerprint != new.data.unlabelled_fingerprint:
        found.append(
            f"the unlabelled images differ (there were {saved.data.num_unlabelled:,}, and are now "
            f"{new.data.num_unlabelled:,})"
        )
    return found
