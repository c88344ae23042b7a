"""Orbax checkpoints: one folder for each saved step, with the state's leaves by their paths."""

import shutil
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from bda_jax import TrainState
from launch.console import UserError, notice

DIVERGED = "Earlier checkpoints are kept. A lower learning rate, in a new workdir, may help."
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
    saved = [path for path in folder.glob("*") if path.name.isdigit() and any(path.iterdir())]
    return sorted(saved, key=lambda path: -int(path.name))


def exist(folder: Path) -> bool:
    return bool(_saved_steps(folder))


def require_savable(state: TrainState) -> None:
    """Refuse before training what would fail at the first checkpoint."""
    for name, leaf in _named_leaves(state).items():
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) or leaf.size == 0:
            raise UserError(f"A checkpoint cannot hold {name}, which is {_form(leaf)}.")


def save(folder: Path, checkpoint: Checkpoint) -> None:
    """Save, unless a value is NaN, and remove all but the newest steps."""
    # NumPy copies, because they restore on any number of devices.
    arrays = {name: np.asarray(leaf) for name, leaf in _named_leaves(checkpoint.state).items()}
    step = int(checkpoint.state.step)
    for name, array in arrays.items():
        if np.isnan(array).any():
            raise UserError(f"By step {step}, {name} is NaN. {DIVERGED}")
    # A step this late is one that `restore` could not read. It may yet be rescued.
    for path in _saved_steps(folder):
        if int(path.name) >= step:
            path.rename(f"{path}.unreadable-{uuid.uuid4().hex[:6]}")
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            arrays[_SECONDS] = np.array(checkpoint.train_seconds)
            checkpointer.save(folder.absolute() / str(step), arrays, force=True)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Could not save step {step} in {folder}: {_briefly(error)}\n"
            "Earlier checkpoints are kept."
        ) from None
    for path in *_saved_steps(folder)[_KEPT:], *folder.glob("*.orbax-checkpoint-tmp*"):
        shutil.rmtree(path)


def restore(folder: Path, template: TrainState) -> Checkpoint | None:
    """The leaves of `template` from the newest readable checkpoint; None if there is none."""
    saved = _saved_steps(folder)
    for path in saved:
        try:
            with ocp.StandardCheckpointer() as checkpointer:
                arrays = checkpointer.restore(path.absolute())
        except Exception as error:  # Orbax raises many kinds for a damaged file.
            notice(f"Skipping the damaged checkpoint {path}: {_briefly(error)}")
            continue
        expected = _named_leaves(template)
        for name, leaf in expected.items():
            if (found := _form(arrays.get(name))) != _form(leaf):
                raise UserError(
                    f"{path} does not fit the model: {name} is {found}, not {_form(leaf)}."
                )
        state = jax.tree.unflatten(jax.tree.structure(template), map(arrays.get, expected))
        return Checkpoint(state, float(arrays[_SECONDS]))
    # A lone checkpoint is the first, and starting again loses one interval. More would be lost.
    if len(saved) > 1:
        raise UserError(f"No checkpoint in {folder} can be read. Move it away to start again.")
    return None


def _briefly(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def _form(leaf: Any) -> str:
    return "absent" if leaf is None else f"{leaf.dtype}{list(leaf.shape)}"
