"""Orbax checkpoints: one folder for each saved step, with the state's leaves by their paths.

Orbax loads some damaged arrays without an error, so each array has a checksum.
"""

import contextlib
import json
import logging
import os
import re
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from absl.logging import get_absl_logger

from bda_jax import Learner, TrainState
from launch.runtime.background import Background
from launch.runtime.console import UserError, notice
from launch.workdir.migrations import unchecked

DIVERGED = "Earlier checkpoints are kept. A lower learning rate, in a new workdir, may help."
_KEPT = 2
_ITEM = "state"
"""The subfolder with a step's arrays and their checksums."""
_CHECKSUMS = "checksums"
_MISREAD = re.compile(r"[^\w ./+=,-]|\.__lock|^/(gs|s3|az)/")
"""What Orbax or TensorStore may take for a URL, a separator or a lock in a path."""

Arrays = dict[str, np.ndarray]


class Snapshot(NamedTuple):
    """A `TrainState`, or its leaves by their names, and the times that are saved with it.

    Attributes:
        train_seconds: Device time spent in training steps.
        wall_seconds: Elapsed time, with loading, compiling and scoring; None if it is not known.
    """

    state: Any
    train_seconds: float
    wall_seconds: float | None = None


_SCALARS = Snapshot._fields[1:]
_OF_OPTIMIZER = re.compile(r"[a-z]+-optimizer_state\b")


def without_optimizers(state: TrainState) -> TrainState:
    def is_learner(part: Any) -> bool:
        return isinstance(part, Learner)

    return jax.tree.map(
        lambda part: part._replace(optimizer_state=None) if is_learner(part) else part,
        state,
        is_leaf=is_learner,
    )


def named_leaves(state: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="-"): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def saved_steps(folder: Path) -> list[int]:
    """Newest first. Orbax gives a folder its number only once it is complete."""
    names = (path.name for path in folder.glob("*"))
    return sorted((int(name) for name in names if name.isdecimal()), reverse=True)


def require_savable(state: TrainState) -> None:
    """Refuse before training what would fail at the first checkpoint."""
    for name, leaf in named_leaves(state).items():
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) or leaf.size == 0:
            raise UserError(f"A checkpoint cannot hold {name}, which is {_type_of(leaf)}.")


def _not_finite(arrays: Arrays) -> str | None:
    """A description of the first value that is NaN or infinite, if there is one."""
    for name, array in arrays.items():
        # An optimiser may keep a scalar, such as its best loss, that starts out infinite.
        may_be_infinite = array.ndim == 0 and "-optimizer_state-" in name
        if (faulty := np.isnan(array) if may_be_infinite else ~np.isfinite(array)).any():
            return f"{name} holds {array[faulty][0]}"
    return None


def _checksum(array: np.ndarray) -> int:
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return zlib.crc32(content.data, zlib.crc32(_type_of(array).encode()))


def _orbax() -> Any:
    import orbax.checkpoint as ocp  # Slow, and only some commands need it.

    return ocp


@contextlib.contextmanager
def _without_orbax_logs() -> Iterator[None]:
    """It warns of each feature that we turn off, which would alarm the users of a notebook."""

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return "orbax" not in record.pathname

    logger = get_absl_logger()
    logger.addFilter(is_from_elsewhere)
    try:
        yield
    finally:
        logger.removeFilter(is_from_elsewhere)


@contextlib.contextmanager
def _plain_path(folder: Path) -> Iterator[Path]:
    """An absolute path of `folder` that Orbax takes literally: its own, or else a link's."""
    folder = folder.absolute()
    if os.name != "posix" or not _MISREAD.search(str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory() as parent:
        (link := Path(parent, "link")).symlink_to(folder)
        yield link


def _handler_and_processes() -> tuple[Any, Any]:
    """Orbax's handler, and the options by which it waits for no other process."""
    ocp = _orbax()
    me = ocp.multihost.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    without_copies = ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=False,  # Its last step globs the unescaped path, and loses all under "a[1]/".
        use_compression=False,  # Trained weights hardly compress.
        multiprocessing_options=alone,
        type_handler_registry=ocp.type_handlers.create_type_handler_registry(
            (np.ndarray, without_copies)
        ),
    )
    return handler, alone


@_without_orbax_logs()
def _write(folder: Path, step: int, arrays: Arrays) -> None:
    """Save `arrays`, which it empties, and read them back."""
    if fault := _not_finite(arrays):
        raise UserError(f"By step {step}, {fault}. {DIVERGED}")
    checksums = {name: _checksum(array) for name, array in arrays.items()}
    arrays[_CHECKSUMS] = np.frombuffer(json.dumps(checksums).encode(), np.uint8)
    # A step this late is one that `restore` could not read. It may yet be rescued.
    for later in (saved for saved in saved_steps(folder) if saved >= step):
        (folder / str(later)).rename(folder / f"{later}.unreadable-{uuid.uuid4().hex[:6]}")
    ocp, (handler, alone) = _orbax(), _handler_and_processes()
    options = ocp.CheckpointManagerOptions(
        max_to_keep=_KEPT,
        create=False,
        cleanup_tmp_directories=True,
        lightweight_initialize=True,
        enable_async_checkpointing=False,
        multiprocessing_options=alone,
    )
    try:
        folder.mkdir(exist_ok=True)
        with (
            _plain_path(folder) as root,
            ocp.CheckpointManager(root, options=options, item_handlers={_ITEM: handler}) as manager,
        ):
            items = ocp.args.Composite(**{_ITEM: ocp.args.PyTreeSave(arrays)})
            manager.save(step, args=items, force=True)
        arrays.clear()
        read(folder / str(step))
    except MemoryError:
        raise
    except Exception as error:  # Orbax raises many kinds.
        for path in folder / str(step), *folder.glob(f"{step}.orbax-checkpoint-tmp*"):
            shutil.rmtree(path, ignore_errors=True)
        raise UserError(
            f"Could not save step {step} in {folder}: {_briefly(error)}. "
            "Earlier checkpoints are kept, and the same command resumes."
        ) from None


def _copy(leaf: Any) -> Any:
    """Start a copy on the leaf's first device, which comes before any later step there."""
    if isinstance(leaf, jax.Array):
        return jax.device_put(leaf.addressable_data(0), may_alias=False)
    return np.array(leaf)


def _fetch_and_write(folder: Path, leaves: dict[str, Any]) -> None:
    arrays = jax.device_get(leaves)
    leaves.clear()
    _write(folder, int(arrays["step"]), arrays)


class Saver(Background):
    """Writes checkpoints in the background, each after the tasks that were submitted before it.

    The thread is ours because Orbax's own would leave the checks before and after a save to the
    training loop.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        _orbax()  # Two threads that import at once can see each other's unfinished modules.
        self._folder = folder

    def save(self, checkpoint: Snapshot) -> None:
        """Return at once. The next step may donate the state, of which each save holds a copy."""
        leaves = {name: _copy(leaf) for name, leaf in named_leaves(checkpoint.state).items()}
        scalars = zip(_SCALARS, checkpoint[1:], strict=True)
        leaves |= {name: np.array(value, float) for name, value in scalars if value is not None}
        self.submit(_fetch_and_write, self._folder, leaves)


@_without_orbax_logs()
def _restored(folder: Path, with_optimizers: bool) -> tuple[Arrays, set[str]]:
    """Return the arrays that Orbax keeps in a folder, and the names of all that are there."""
    ocp, (handler, alone) = _orbax(), _handler_and_processes()
    with (
        _plain_path(folder) as item,
        ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer,
    ):
        stored = set(checkpointer.metadata(item).item_metadata.tree)
        present = {name for name in stored if with_optimizers or not _OF_OPTIMIZER.match(name)}
        as_numpy = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in present}
        wanted = ocp.args.PyTreeRestore(dict.fromkeys(present, 0), as_numpy, partial_restore=True)
        return checkpointer.restore(item, args=wanted), stored


def read(path: Path, with_optimizers: bool = True) -> Arrays:
    """Read and verify the arrays in a step's folder."""
    if former := unchecked.read(path, lambda x: _restored(x, with_optimizers)[0], _not_finite):
        return former
    arrays, stored = _restored(path / _ITEM, with_optimizers)
    checksums = json.loads(arrays.pop(_CHECKSUMS).tobytes())
    faulty = checksums.keys() ^ (stored - {_CHECKSUMS})
    faulty |= {name for name, array in arrays.items() if _checksum(array) != checksums.get(name)}
    if faulty:
        raise ValueError(f"{min(faulty)} does not match its checksum")
    return arrays


def newest(folder: Path, with_optimizers: bool = True) -> Arrays | None:
    """Read the arrays of the newest checkpoint that is whole; None if there is none."""
    steps = saved_steps(folder)
    for path in (folder / str(step) for step in steps):
        try:
            return read(path, with_optimizers)
        except MemoryError:
            raise
        except Exception as error:  # Orbax raises many kinds.
            if saved_steps(folder)[:1] != steps[:1]:  # A live run has replaced it.
                return newest(folder, with_optimizers)
            notice(f"Skipping the damaged checkpoint {path}: {_briefly(error)}")
    # A lone checkpoint is the first, and starting again loses one interval. More would be lost.
    if len(steps) > 1:
        raise UserError(f"No checkpoint in {folder} can be read. Move it away to start again.")
    return None


def snapshot_of(arrays: Arrays) -> Snapshot:
    """Part a checkpoint's arrays into the state's leaves and the times."""
    leaves = {name: array for name, array in arrays.items() if name not in _SCALARS}
    return Snapshot(leaves, **{name: float(arrays[name]) for name in _SCALARS if name in arrays})


def filled(template: TrainState, arrays: Arrays) -> TrainState:
    """Return the state that has the template's structure, and the arrays of its leaves' names."""
    expected = named_leaves(template)
    for name, leaf in expected.items():
        if (found := _type_of(arrays.get(name))) != _type_of(leaf):
            raise UserError(
                f"The checkpoint does not fit the model: {name} is {found}, not {_type_of(leaf)}."
            )
    return jax.tree.unflatten(jax.tree.structure(template), map(arrays.get, expected))


def restore(folder: Path, template: TrainState) -> Snapshot | None:
    """Read the newest checkpoint that is whole into the template; None if there is none."""
    if (arrays := newest(folder)) is None:
        return None
    return snapshot_of(arrays)._replace(state=filled(template, arrays))


def _briefly(error: Exception) -> str:
    text = str(error)
    # TensorStore puts the system's reason behind several long paths.
    if number := re.search(r"os_error_code='(\d+)'", text):
        return os.strerror(int(number[1]))
    return f"{type(error).__name__}: {text}".splitlines()[0][:200]


def _type_of(leaf: Any) -> str:
    return "absent" if leaf is None else f"{leaf.dtype}{list(leaf.shape)}"
