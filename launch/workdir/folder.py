"""A run's folder: its files, its lock, and which runs may resume in it."""

import contextlib
import errno
import hashlib
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
from absl import flags

from launch.configs import choice
from launch.configs.choice import Choice
from launch.data import manifest, page_labels
from launch.runtime import provenance
from launch.runtime.console import UserError, notice
from launch.runtime.storage import local_path, remove_partials, replacing, write_json
from launch.workdir import checkpoints, record, trees
from launch.workdir.migrations import fits as former_fits
from launch.workdir.migrations import references
from launch.workdir.record import Record
from launch.workdir.reference import Reference, SavedFit

_LEASE_SECONDS = 30.0


def acquire_lock(folder: Path) -> contextlib.AbstractContextManager[Any]:
    """A lock that a killed process does not keep. filelock's own fallback would outlive it."""
    try:
        return filelock.FileLock(folder / ".lock", fallback_to_soft=False).acquire(blocking=False)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    notice(f"{folder} has no flock. A killed run's lock expires within {_LEASE_SECONDS:.0f} s.")
    lease = filelock.SoftFileLease(folder / ".lease", lease_duration=_LEASE_SECONDS)
    return lease.acquire(timeout=1.5 * _LEASE_SECONDS)


class Workdir:
    def __init__(self, path: str | Path, trust_code: bool = False) -> None:
        self.path, self.trust_code = local_path(path, "The workdir"), trust_code
        self.model_file = self.path / "model.npz"
        self.sums_file = self.path / "sums.npz"
        self.classes_file = self.path / "classes.npy"
        self.labels_file = self.path / page_labels.TABLE
        self.labelling_file = self.path / page_labels.STATE
        self.manifest_file = self.path / "examples.csv"
        self.config_file = self.path / "config.json"
        self.code_file = self.path / "config.py"
        self.metrics_file = self.path / "metrics.jsonl"
        self.result_file = self.path / "result.json"
        self.report_file = self.path / "report.html"
        self.ranges_file = self.path / "learned_ranges.json"
        # What a finished run writes, with the file that marks it as finished first.
        self.final_files = [self.result_file, self.report_file, self.ranges_file]
        self.checkpoints = self.path / "checkpoints"
        self.samples = self.path / "samples"
        self.tensorboard = self.path / "tensorboard"

    def grid_file(self, step: int) -> Path:
        return self.samples / f"step_{step:06d}.png"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = acquire_lock(self.path)
        except filelock.Timeout:
            raise UserError(f"Another process is training in {self.path}.") from None
        with lock:
            written = self.config_file, self.code_file, self.metrics_file, self.manifest_file
            for path in *written, self.samples / "*", *self.final_files:
                remove_partials(path)
            yield

    def locked_for_labelling(self) -> contextlib.AbstractContextManager[None]:
        """Be the only writer of the labels. It is a lock apart, since each fit takes the other."""
        return Workdir(self.labelling_file.parent).locked()

    def _has_progress(self) -> bool:
        saved = self.result_file, self.model_file, self.sums_file, self.labelling_file
        return bool(checkpoints.saved_steps(self.checkpoints)) or any(map(Path.exists, saved))

    def begun(self) -> record.Parsed | None:
        """The config.json of the run that it holds, if that has saved anything."""
        try:
            return record.parse(self.config_file) if self._has_progress() else None
        except (UserError, OSError):
            return None  # `admit` reports a folder that cannot be read.

    def sources(self) -> list[str]:
        settings = record.parse(self.config_file).settings if self.config_file.exists() else {}
        return [str(settings.get(name, "")) for name in record.SOURCES]

    def owns(self, path: Path) -> bool:
        """Whether that is one of the run's own files, or would be."""
        own = [self.config_file, self.code_file, self.metrics_file, self.model_file, self.sums_file]
        own += [self.classes_file, self.labels_file, self.labelling_file, self.manifest_file]
        own += [self.checkpoints, *self.final_files]
        return any(path.resolve().is_relative_to(one.resolve()) for one in own)

    def _code_subject(self, original_file: object) -> str:
        """The file imports its original's neighbours, so the place is part of what is trusted."""
        return f"{original_file}\0{hashlib.sha256(self.code_file.read_bytes()).hexdigest()}"

    def read(self, parsed: record.Parsed | None = None) -> Record:
        parsed = parsed or record.parse(self.config_file)
        if parsed.original_file is not None and not self.trust_code:
            subject = self._code_subject(parsed.original_file)
            if not provenance.is_unchanged(subject, self.code_file):
                raise UserError(
                    f"Opening {self.path} would run {self.code_file}, which no run of yours has "
                    "written. If you trust that code, add --trust_code, or trust_code=True."
                )
        return parsed.record(parsed.choice(self.code_file))

    def write(self, run: Record) -> None:
        write_json(self.config_file, content := record.as_json(run, self.path))
        if run.choice.file:
            with replacing(self.code_file) as file:
                file.write(run.choice.file.read_bytes())
            if run.choice.original_file is None:
                provenance.remember(self._code_subject(content["config_file"]), self.code_file)

    def refuse(self, differences: list[str]) -> None:
        if differences:
            raise UserError(
                f"{self.path} holds another run: {'; '.join(differences)}. Choose a new workdir."
            )

    def require_same_settings(self, saved: record.Parsed, chosen: Choice) -> None:
        if differences := record.differences(saved, self.code_file, chosen):
            raise UserError(
                f"{self.path} holds another run: {'; '.join(differences)}. To go on with the "
                f"settings that it saved, run launch.train --workdir={self.path} without --config. "
                "Otherwise choose a new workdir."
            )

    def admit(self, chosen: Choice) -> Record | None:
        """Return the record of the run that has begun here, if any. Other settings are refused.

        So is a folder in which a run would write over someone's files.
        """
        if not self.config_file.exists():
            ours = [self.checkpoints, self.metrics_file, self.result_file, self.code_file]
            ours += [self.model_file, self.manifest_file]
            if taken := [path for path in ours if path.exists() and path.absolute() != chosen.file]:
                raise UserError(
                    f"{taken[0]} exists, but config.json does not. Choose a new workdir."
                )
            return None
        saved = record.parse(self.config_file)
        self.manifest()  # Refuses a file of that name which is someone's own.
        if not self._has_progress():
            return None  # Nothing was saved, perhaps not even the copy of the config file.
        self.require_same_settings(saved, chosen)
        return saved.record(chosen)

    def manifest(self) -> str | None:
        """The text of examples.csv, if there is one."""
        if not self.manifest_file.exists():
            return None
        text = self.manifest_file.read_bytes().decode("utf-8-sig", "replace")
        if not text.startswith(manifest.HEADER):
            raise UserError(
                f"{self.manifest_file} is not the run's list of its images. Move it away, and the "
                "run writes its own."
            )
        return text

    def write_manifest(self, content: bytes) -> None:
        if self.manifest_file.is_file() and self.manifest_file.read_bytes() == content:
            return  # A resumed run's list is the same, and may be large.
        with replacing(self.manifest_file) as file:
            file.write(content)

    def result(self, step: int) -> dict[str, Any]:
        """The object in result.json if the run finished at `step`, or else an empty one."""
        try:
            result = json.loads(self.result_file.read_bytes())
            if not 0 < result.get("temperature", 1) < math.inf:
                raise ValueError(f"the temperature is {result['temperature']}")
            return result if result["step"] == step else {}
        except FileNotFoundError:
            return {}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"{self.result_file} is damaged: {error!r}. The command that trained the run "
                "writes it again."
            ) from None

    def reference_file(self, step: int) -> Path:
        """Beside the checkpoint's arrays, so that a run gains it without writing those again."""
        return self.checkpoints / str(step) / "uncertainty.npz"

    def read_reference(self, step: int) -> Reference:
        """That of a run of gradient steps; the default one if it has not finished."""
        try:
            return former_fits.reference(trees.read(self.reference_file(step)))
        except FileNotFoundError:
            return Reference()
        except UserError as error:
            notice(f"Skipping a damaged file. {error}")
            return Reference()

    def read_fit(self, run: Record) -> SavedFit | None:
        """A closed-form run's model; None if it has not finished."""
        if not self.model_file.exists():
            return references.fit_in_checkpoint(self.checkpoints, run, self.read_reference)
        saved = trees.read(self.model_file)
        fit = former_fits.upgraded(saved.fitted.fit)
        return saved._replace(fitted=saved.fitted._replace(fit=fit))


def resolve(name: str, overrides: dict[str, Any], folder: str | None) -> tuple[dict[str, Any], str]:
    """Return the settings and the workdir of a command."""
    if not folder:
        chosen = record.located(choice.choose(name, **overrides))
        folder = str(Path("runs") / f"{chosen.name}-{record.digest(chosen)}")
    begun = Workdir(folder).begun()
    if begun and begun.name == name and (revision := begun.settings.get("backbone_revision")):
        backbone = begun.settings["backbone"]
        if overrides.get("backbone", backbone) == backbone:
            # The backbone's branch may have moved since the run began.
            return {"backbone_revision": revision} | overrides, folder
    return overrides, folder


def define_trust(values: flags.FlagValues) -> flags.FlagHolder[bool]:
    help = "Allow the workdir's config.py to run, even though none of your own runs wrote it."
    return flags.DEFINE_bool("trust_code", False, help, values)


def define_flags(values: flags.FlagValues, required: bool = True) -> Callable[[], Workdir]:
    """--workdir and --trust_code. Call the result once they are parsed."""
    folder = flags.DEFINE_string("workdir", None, "The run's folder.", values, required=required)
    trust = define_trust(values)
    return lambda: Workdir(str(folder.value), trust.value)
