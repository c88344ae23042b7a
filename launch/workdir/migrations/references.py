"""What earlier releases kept among a checkpoint's arrays."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from launch.runtime.console import UserError
from launch.workdir import checkpoints
from launch.workdir.migrations import fits
from launch.workdir.record import Record
from launch.workdir.reference import Reference, SavedFit


def temperature(arrays: Mapping[str, Any], result: Callable[[], dict[str, Any]]) -> float | None:
    """Formats 2 and 3 have it among the last checkpoint's arrays, and format 1 in result.json."""
    if "temperature" in arrays:
        return float(arrays["temperature"])
    return result().get("temperature")


def fit_in_checkpoint(
    folder: Path, run: Record, read_reference: Callable[[int], Reference]
) -> SavedFit | None:
    """Read a closed-form fit of format 2, which has no model.npz; None if there is none."""
    step = run.schedule_steps
    if checkpoints.saved_steps(folder)[:1] != [step]:
        return None
    try:
        arrays = checkpoints.read(folder / str(step))
    except Exception as error:  # Orbax raises many kinds.
        raise UserError(f"{folder} is damaged: {error!r:.200}.") from None
    return SavedFit(
        run.data, fits.fitted(arrays, run.choice.config, run.task), read_reference(step)
    )
