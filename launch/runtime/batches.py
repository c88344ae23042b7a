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


def ahead(items: Iterable[Item]) -> Iterator[Item]:
    """Yield the items, while a thread makes the next one."""
    remaining, end = iter(items), object()
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, remaining, end)
        while (item := coming.result()) is not end:
            coming = pool.submit(next, remaining, end)
            yield cast(Item, item)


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

    def dispatch(self, shared: Any, batch: Any) -> Any:
        """Start one batch, whose rows divide among the devices, and do not wait for its outputs."""
        return self._compiled(devices.local_mesh())(devices.replicate(shared), batch)

    def __call__(self, shared: Any, inputs: Any, size: int) -> Iterator[tuple[np.ndarray, Any]]:
        """Each batch's rows and outputs. An array of rows indexes each leaf of `inputs`."""
        compiled, shared = self._compiled(devices.local_mesh()), devices.replicate(shared)
        count, size = len(jax.tree.leaves(inputs)[0]), size + -size % jax.local_device_count()

        def of_batch(first: int) -> tuple[np.ndarray, Any]:
            rows = np.arange(first, min(first + size, count))
            padded = np.pad(rows, (0, size - len(rows)), "edge")
            outputs = compiled(shared, jax.tree.map(operator.itemgetter(padded), inputs))
            return rows, jax.tree.map(lambda x: x[: len(rows)], jax.device_get(outputs))

        with ThreadPoolExecutor(self.threads) as pool:
            yield from (pool.map if self.threads > 1 else map)(of_batch, range(0, count, size))

    def joined(self, shared: Any, inputs: Any, size: int) -> Any:
        parts = (outputs for _, outputs in self(shared, inputs, size))
        return jax.tree.map(lambda *each: np.concatenate(each), *parts)
