"""A run's folder: its files, its lock, and which runs may resume in it."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import jax

from bda_jax import Learner, TrainState
from launch.configs.choice import Choice
from launch.data.splits import Description
from launch.runtime import devices
from launch.runtime.console import UserError, notice
from launch.runtime.storage import local_path, remove_partials, replacing, write_json
from launch.training.model import Model
from launch.workdir import checkpoints, record
from launch.workdir.record import Record

_LEASE_SECONDS = 30.0


def default_path(chosen: Choice) -> Path:
    return Path("runs") / f"{chosen.name}-{record.digest(chosen)}"


def _acquire_lock(folder: Path) -> contextlib.AbstractContextManager[Any]:
    """A lock that a killed process does not keep. filelock's own fallback would outlive it."""
    try:
        return filelock.FileLock(folder / ".lock", fallback_to_soft=False).acquire(blocking=False)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    notice(f"{folder} has no flock. A killed run's lock expires within {_LEASE_SECONDS:.0f} s.")
    lease = filelock.SoftFileLease(folder / ".lease", lease_duration=_LEASE_SECONDS)
    return lease.acquire(timeout=1.5 * _LEASE_SECONDS)


def _is_learner(part: Any) -> bool:
    return isinstance(part, Learner)


class Workdir:
    def __init__(self, path: str | Path) -> None:
        self.path = local_path(path, "The workdir")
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
            lock = _acquire_lock(self.path)
        except filelock.Timeout:
            raise UserError(f"Another process is training in {self.path}.") from None
        with lock:
            written = self.config_file, self.code_file, self.metrics_file, self.samples / "*"
            for path in *written, *self.final_files:
                remove_partials(path)
            yield

    def _has_progress(self) -> bool:
        return bool(checkpoints.saved_steps(self.checkpoints)) or self.result_file.exists()

    def begun(self) -> record.Parsed | None:
        """The config.json of the run that it holds, if that has saved anything."""
        try:
            return record.parse(self.config_file) if self._has_progress() else None
        except (UserError, OSError):
            return None  # `admit` reports a folder that cannot be read.

    def is_from_first_release(self) -> bool:
        """Whether it holds a run that the first release began, whichever has resumed it since."""
        return (begun := self.begun()) is not None and begun.first_format_version == 1

    def read(self) -> Record:
        return record.parse(self.config_file).record(self.code_file)

    def write(self, run: Record, used: dict[str, Any]) -> None:
        """`used` has the settings that are fitted to the data, as the run uses them."""
        write_json(self.config_file, record.as_json(run, used))
        if run.choice.file:
            with replacing(self.code_file) as file:
                file.write(run.choice.file.read_bytes())

    def load(self) -> tuple[Model, checkpoints.Checkpoint]:
        """The run's model and newest checkpoint, without optimisers, from this folder alone."""
        model = self.read().model()
        initial = model.template()

        def template_at(step: int) -> TrainState:
            if not model.is_ready(step):
                raise UserError(
                    f"{self.path} is at step {step} of {model.config.steps}, and a fit in one pass "
                    "predicts only when it has finished. The command that began it resumes."
                )
            return jax.tree.map(
                lambda learner: (
                    learner._replace(optimizer_state=None) if _is_learner(learner) else learner
                ),
                model.without_frozen(model.template_at(initial, step)),
                is_leaf=_is_learner,
            )

        checkpoint = checkpoints.restore(self.checkpoints, template_at)
        if checkpoint is None:
            raise UserError(f"{self.path} has no checkpoint to read.")
        return model, checkpoint._replace(
            state=devices.replicate(model.with_frozen(checkpoint.state))
        )

    def admit(self, chosen: Choice, data: Description) -> Record:
        """The record of a run that starts or resumes here. One that differs is refused."""
        new = Record(chosen, data, chosen.config.steps, jax.default_backend())
        if not self.config_file.exists():
            ours = self.checkpoints, self.metrics_file, self.result_file, self.code_file
            if taken := [path for path in ours if path.exists() and path.absolute() != chosen.file]:
                raise UserError(
                    f"{taken[0]} exists, but config.json does not. Choose a new workdir."
                )
            return new
        parsed = record.parse(self.config_file)
        if not self._has_progress():
            return new  # Nothing was saved, perhaps not even the copy of the config file.
        saved = parsed.record(self.code_file)
        if differences := record.differences(saved, new):
            raise UserError(
                f"{self.path} holds another run: {'; '.join(differences)}. Choose a new workdir."
            )
        if saved.platform != new.platform and chosen.config.precision == "auto":
            notice(
                f"The run moves from {saved.platform} to {new.platform}: networks compute in "
                "bfloat16 on an accelerator and in float32 on a CPU."
            )
        return saved._replace(choice=chosen, data=data, platform=new.platform)
