"""Orbax checkpoints: one folder for each saved step, with the state's leaves by their paths."""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from bda_jax import TrainState
from launch.console import UserError, notice

_KEPT = 2
_SECONDS = "train_seconds"


class Checkpoint(NamedTuple):
    state: TrainState
    train_seconds: float


def _named_leaves(state: TrainState) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="-"): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def _saved_steps(folder: Path) -> list[Path]:
    """Newest first. Orbax gives a folder its number only once it is whole."""
    saved = [path for path in folder.glob("*") if path.name.isdigit()]
    return sorted(saved, key=lambda path: -int(path.name))


def save(folder: Path, checkpoint: Checkpoint) -> None:
    """Save, unless a value is not finite, and remove all but the newest steps."""
    # NumPy copies, because they restore on any number of devices.
    arrays = {name: np.asarray(leaf) for name, leaf in _named_leaves(checkpoint.state).items()}
    step = int(checkpoint.state.step)
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise UserError(f"By step {step}, {name} is not finite. {DIVERGED}")
    # A later step can only be one that `restore` found damaged.
    for path in _saved_steps(folder):
        if int(path.name) >= step:
            shutil.rmtree(path)
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            arrays[_SECONDS] = np.array(checkpoint.train_seconds)
            checkpointer.save(folder.absolute() / str(step), arrays)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Could not save step {step} in {folder}: {str(error).splitlines()[0][:300]}\n"
            "Earlier checkpoints are kept."
        ) from None
    for path in _saved_steps(folder)[_KEPT:]:
        shutil.rmtree(path)
    for path in folder.glob("*.orbax-checkpoint-tmp*"):
        shutil.rmtree(path)


DIVERGED = "The last good checkpoint is kept. A lower learning rate may help."


def restore(folder: Path, template: TrainState) -> Checkpoint | None:
    """The newest readable checkpoint, shaped like `template`; None if none was ever saved."""
    saved = [path for path in _saved_steps(folder) if any(path.iterdir())]
    for path in saved:
        try:
            with ocp.StandardCheckpointer() as checkpointer:
                arrays = checkpointer.restore(path.absolute())
        except Exception as error:  # Orbax raises many kinds for a damaged file.
            notice(f"Skipping the damaged checkpoint {path} ({type(error).__name__}).")
            continue
        seconds = float(arrays.pop(_SECONDS))
        expected = _named_leaves(template)
        for name in sorted(arrays.keys() | expected.keys()):
            found, wanted = (_form(leaves.get(name)) for leaves in (arrays, expected))
            if found != wanted:
                raise UserError(f"{path} does not fit the model: {name} is {found}, not {wanted}.")
        state = jax.tree.unflatten(jax.tree.structure(template), map(arrays.get, expected))
        return Checkpoint(state, seconds)
    if saved:
        notice(f"No checkpoint in {folder} is readable.")
    return None


def _form(leaf: Any) -> str:
    return "absent" if leaf is None else f"{leaf.dtype}{list(leaf.shape)}"
