"""Compiled functions over any number of inputs. Batches have one size, so each compiles once."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from bda_jax.heads.fit import Inputs

_TILE = 64
_compiled = functools.cache(jax.jit)


def taken(inputs: Inputs, rows: Int[np.ndarray, " N"]) -> Any:
    """Return those rows, in NumPy's arrays."""
    return jax.tree.map(np.asarray, inputs[rows])


def concatenated(parts: Iterable[Any]) -> Any:
    """Join arrays, or like pytrees of them, along the first axis."""
    return jax.tree.map(lambda *each: np.concatenate(each), *parts)


def _padded(x: np.ndarray, size: int) -> np.ndarray:
    return np.pad(x, [(0, size - len(x))] + [(0, 0)] * (x.ndim - 1))


def padded_batches(
    inputs: Inputs, rows: Int[np.ndarray, " N"], size: int
) -> Iterator[tuple[np.ndarray, Any]]:
    """Each batch's rows, and its inputs with zeros after them up to `size`."""
    for first in range(0, len(rows), size):
        some = rows[first : first + size]
        yield some, jax.tree.map(lambda x: _padded(x, size), taken(inputs, some))


def in_batches(
    function: Callable[..., Any],
    model: Any,
    inputs: Inputs,
    rows: Int[np.ndarray, " N"],
    size: int = _TILE,
) -> Any:
    """`function(model, inputs[rows])`, whose arrays have a row for each input."""
    parts = (_compiled(function)(model, x) for _, x in padded_batches(inputs, rows, size))
    joined = concatenated(map(jax.device_get, parts))
    return jax.tree.map(lambda whole: whole[: len(rows)], joined)


class Mapped:
    """`function(model, inputs[rows])`, computed when an array of rows indexes it."""

    def __init__(self, function: Callable[..., Any], model: Any, inputs: Inputs) -> None:
        self._function, self._model, self._inputs = function, jax.device_put(model), inputs

    def __len__(self) -> int:
        return len(self._inputs)

    def __getitem__(self, rows: Int[np.ndarray, " N"]) -> Any:
        return in_batches(self._function, self._model, self._inputs, rows)


def in_tiles(
    function: Callable[..., Any], kernel: Any, x: Inputs, y: Inputs | None = None
) -> Float[np.ndarray, "N M ..."]:
    """`function(kernel, x, y)`. Without `y` it is symmetric, and half of it is computed."""
    z = x if y is None else y
    columns = [(at, jax.device_put(b)) for at, b in padded_batches(z, np.arange(len(z)), _TILE)]
    kernel, tile = jax.device_put(kernel), columns[0][1]
    shape = _compiled(function).eval_shape(kernel, tile, tile)
    whole = np.empty((len(x), len(z), *shape.shape[2:]), shape.dtype)
    of_rows = columns if y is None else padded_batches(x, np.arange(len(x)), _TILE)
    for count, (rows, a) in enumerate(of_rows, 1):
        own = list(itertools.islice(columns, count if y is None else None))
        blocks = [_compiled(function)(kernel, a, b) for _, b in own]
        for (others, _), block in zip(own, jax.device_get(blocks), strict=True):
            whole[np.ix_(rows, others)] = block = block[: len(rows), : len(others)]
            if y is None:
                whole[np.ix_(others, rows)] = block.swapaxes(0, 1)
    return whole


# Functions for `in_batches` and `in_tiles`, which compile each once.


def prepared(kernel: Any, x: Any) -> Any:
    return kernel.prepared(x)


def diagonal(kernel: Any, x: Any) -> Any:
    return kernel.diag(x)


def covariance(kernel: Any, x: Any, y: Any) -> Any:
    return kernel(x, y)


def term_covariances(kernel: Any, x: Any, y: Any) -> Any:
    return kernel.term_covariances(x, y)
