"""Messages between the processes of a run. With one process, everything here returns at once.

A process that waits in a collective for one that has failed waits for ever. So every stretch of
collectives begins with an `exchange`, and a process that fails sends its error to the next one.
"""

import contextlib
import io
import json
import os
import re
import sys
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Bool, Int

from launch.runtime.console import UserError

_SHORTEST_MESSAGE = 4096

_is_together = False

Tree = TypeVar("Tree")


class _Relayed(Exception):
    """An error of which all processes know. Only `together` catches it, so none goes on alone."""


def several() -> bool:
    return jax.process_count() > 1


def _all_gather(message: bytes) -> list[bytes]:
    lengths = multihost_utils.process_allgather(np.int32(len(message)))
    # Each length is compiled, so there are few.
    size = max(1 << int(lengths.max() - 1).bit_length(), _SHORTEST_MESSAGE)
    rows = multihost_utils.process_allgather(np.frombuffer(message.ljust(size), np.uint8))
    return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]


def _gather(value: Any, failure: str | None) -> list[tuple[Any, str | None]]:
    return [json.loads(message) for message in _all_gather(json.dumps([value, failure]).encode())]


def exchange(value: Any = None) -> list[Any]:
    """Every process's `value`, sent as JSON, the writer's first. Raises if one has failed.

    No training step may be under way.
    """
    if not several():
        return [value]
    messages = _gather(value, None)
    for number, (_, failure) in enumerate(messages):
        if failure is not None:
            raise _Relayed(f"In process {number}: {failure}")
    return [value for value, _ in messages]


def require_same(facts: Mapping[str, Any]) -> None:
    first, *others = exchange(facts)
    for number, other in enumerate(others, 1):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise _Relayed(
                    f"The processes differ: {name} is {first.get(name)!r} in process 0, "
                    f"and {other.get(name)!r} in process {number}."
                )


def from_writer(tree: Tree) -> Tree:
    """The writer's arrays, bit for bit. The others give a tree of the same shapes and types."""
    if not several():
        return tree
    exchange()

    # As bytes, because the broadcast is a sum, which would turn -0.0 into 0.0.
    def as_bytes(leaf: Any) -> np.ndarray:
        values = np.asarray(leaf) if jax.process_index() == 0 else np.zeros(leaf.shape, leaf.dtype)
        return values.ravel().view(np.uint8)

    received = multihost_utils.broadcast_one_to_all(jax.tree.map(as_bytes, tree))
    return jax.tree.map(lambda raw, leaf: raw.view(leaf.dtype).reshape(leaf.shape), received, tree)


# Work that is divided among the processes. Outside `together`, each does all of it alone.


def are_sharing() -> bool:
    return _is_together and several()


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """A block that only some processes reach, and whose work is therefore not divided."""
    global _is_together
    was_together, _is_together = _is_together, False
    try:
        yield
    finally:
        _is_together = was_together


def share_of(rows: Int[np.ndarray, " N"]) -> Int[np.ndarray, " M"]:
    """Return this process's rows: those that equal its number, modulo the number of processes."""
    return rows[rows % jax.process_count() == jax.process_index()] if are_sharing() else rows


def of_each(value: Any) -> list[Any]:
    """`exchange`, among the processes that share the work."""
    return exchange(value) if are_sharing() else [value]


def wait_for_all() -> None:
    of_each(None)


def arrays_of_each(array: np.ndarray) -> list[np.ndarray]:
    """As `of_each`, for arrays of under 1 GB, whose shapes may differ."""
    if not are_sharing():
        return [array]
    exchange()
    np.save(content := io.BytesIO(), array)
    return [np.load(io.BytesIO(message)) for message in _all_gather(content.getvalue())]


def in_any(flags: Bool[np.ndarray, " N"]) -> Bool[np.ndarray, " N"]:
    return np.any(arrays_of_each(flags), axis=0)


def is_first_to_see(folder: Path) -> bool:
    """Whether no process of a lower number sees this very folder, as on a shared disk."""
    (mark := folder / f".{uuid.uuid4().hex}").touch()
    try:
        names = exchange(mark.name)
        is_first = not any((folder / name).exists() for name in names[: jax.process_index()])
        exchange()
    finally:
        mark.unlink()
    return is_first


@contextlib.contextmanager
def _exiting_on_lost_connection() -> Iterator[None]:
    try:
        yield
    except (ValueError, jax.errors.JaxRuntimeError) as error:
        if not (several() and re.search(r"\b(Gloo|NCCL)\b", str(error))):
            raise
        print(
            f"Error: the connection to another process has failed ({error}). If it was killed, "
            "the same commands resume from the last checkpoint.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)  # The usual way out would wait for that process, and then abort.


@contextlib.contextmanager
def together() -> Iterator[None]:
    """A block that fails in every process if it is refused, or cannot write, in any."""
    global _is_together
    was_together, _is_together = _is_together, True
    try:
        with _exiting_on_lost_connection():
            try:
                yield
            except (UserError, OSError) as error:
                if several():
                    _gather(None, str(error))
                raise
            exchange()
    except _Relayed as error:
        raise UserError(str(error)) from None
    finally:
        _is_together = was_together
