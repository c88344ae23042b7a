"""A function of a batch, applied to any number of rows on this process's devices."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from launch.runtime import devices

Item = TypeVar("Item")
_Dispatch = tuple[np.ndarray, Callable[[], Any]]


def ahead(items: Iterable[Item]) -> Iterator[Item]:
    """Yield the items, while a thread makes the next one."""
    remaining, end = iter(items), object()
    pool = ThreadPoolExecutor(1)
    try:
        coming = pool.submit(next, remaining, end)
        while (item := coming.result()) is not end:
            coming = pool.submit(next, remaining, end)
            yield cast(Item, item)
    finally:
        pool.shutdown(wait=False)  # Ctrl-C must not wait for an item that nobody wants.


class Batched:
    """`function(shared, batch)` gives arrays with a row for each row of the batch.

    No other process takes part, so each may have other rows, or none. With several `threads`, as
    many batches run at once, since XLA spreads one batch's small products poorly over a CPU.
    """

    def __init__(self, function: Callable[[Any, Any], Any], threads: int = 1) -> None:
        self.function, self.threads = function, threads
        self._compiled = functools.cache(self._compile)

    def _compile(self, mesh: Mesh) -> Callable[[Any, Any], Any]:
        whole, split = PartitionSpec(), PartitionSpec(devices.AXIS)
        specs: Any = {"in_specs": (whole, split), "out_specs": split, "check_vma": False}
        return jax.jit(jax.shard_map(self.function, mesh=mesh, **specs))

    def _dispatches(self, shared: Any, inputs: Any, size: int) -> Iterator[_Dispatch]:
        """Each batch's rows, and what starts it. Its last row pads it to divide among devices."""
        compiled, shared = self._compiled(devices.local_mesh()), devices.replicate(shared)
        count, size = len(jax.tree.leaves(inputs)[0]), size + -size % jax.local_device_count()

        def start(rows: np.ndarray) -> Any:
            padded = np.pad(rows, (0, size - len(rows)), "edge")
            return compiled(shared, jax.tree.map(operator.itemgetter(padded), inputs))

        for first in range(0, count, size):
            rows = np.arange(first, min(first + size, count))
            yield rows, functools.partial(start, rows)

    def __call__(self, shared: Any, inputs: Any, size: int) -> Iterator[tuple[np.ndarray, Any]]:
        """Each batch's rows and outputs. An array of rows indexes each leaf of `inputs`."""

        def finished(dispatch: _Dispatch) -> tuple[np.ndarray, Any]:
            rows, start = dispatch
            return rows, _unpadded(start(), rows)

        dispatches = self._dispatches(shared, inputs, size)
        with ThreadPoolExecutor(self.threads) as pool:
            yield from (pool.map if self.threads > 1 else map)(finished, dispatches)

    def joined(self, shared: Any, inputs: Any, size: int) -> Any:
        return _concatenated(outputs for _, outputs in self(shared, inputs, size))

    def started(
        self, shared: Any, inputs: Any, size: int, keep: Callable[[Any], Any] = lambda x: x
    ) -> Callable[[], Any]:
        """Give the devices all of `joined`'s work, and return what waits for `keep` of its outputs.

        That function gives them no more work, so another thread may call it during later steps.
        """
        parts: list[tuple[Any, np.ndarray]] = []
        for rows, start in self._dispatches(shared, inputs, size):
            parts.append((keep(start()), rows))
            if len(parts) >= (most := devices.dispatches_in_flight()):
                jax.block_until_ready(parts[-most])
        return lambda: _concatenated(_unpadded(*part) for part in parts)


def _unpadded(outputs: Any, rows: np.ndarray) -> Any:
    return jax.tree.map(lambda x: x[: len(rows)], jax.device_get(outputs))


def _concatenated(parts: Iterable[Any]) -> Any:
    return jax.tree.map(lambda *each: np.concatenate(each), *parts)
