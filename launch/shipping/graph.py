"""An ONNX graph, built a node at a time.

A value is named by a hash of what computes it, so the same work or weights appear once. A node
goes in the outermost loop body that has its inputs, so no loop repeats what does not change.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Tensor(NamedTuple):
    """A value that depends on the image, inside `depth` loops. Constants are NumPy's arrays."""

    name: str
    depth: int


def _name(*parts: Any) -> str:
    return "v" + hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def declared(name: str, dtype: Any, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


class Graph:
    def __init__(self) -> None:
        self.constants: dict[str, onnx.TensorProto] = {}
        self.scopes: list[dict[str, onnx.NodeProto]] = [{}]

    def _tensor(self, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value
        array = np.asarray(value, None if hasattr(value, "dtype") else np.int64)
        with np.errstate(over="ignore"):
            # Tokens were rounded to float16, and so take half the room.
            is_large = array.dtype == np.float32 and array.size > 1000
            if is_large and np.array_equal(array, half := array.astype(np.float16)):
                return self.cast(half, array.dtype)
        name = _name(f"{array.dtype}{array.shape}".encode(), array.tobytes())
        self.constants[name] = numpy_helper.from_array(array, name)
        return Tensor(name, 0)

    def nodes(self, kind: str, inputs: Sequence[Any], count: int, **attributes: Any) -> list[Any]:
        """The `count` outputs of one node."""
        tensors = [self._tensor(value) for value in inputs]
        depth = len(self.scopes) - 1 if kind == "Scan" else max(x.depth for x in tensors)
        node = helper.make_node(kind, [x.name for x in tensors], [], **attributes)
        name = _name(node.SerializeToString())
        node.output.extend(f"{name}_{place}" for place in range(count))
        self.scopes[depth].setdefault(name, node)
        return [Tensor(output, depth) for output in node.output]

    def node(self, kind: str, *inputs: Any, **attributes: Any) -> Tensor:
        return self.nodes(kind, inputs, 1, **attributes)[0]

    def cast(self, x: Any, dtype: Any) -> Tensor:
        return self.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, x: Any, shape: Sequence[int]) -> Any:
        return self.node("Reshape", x, list(shape)) if isinstance(x, Tensor) else x.reshape(shape)

    def transpose(self, x: Any, order: Sequence[int]) -> Any:
        if list(order) == sorted(order):
            return x
        return (
            self.node("Transpose", x, perm=order) if isinstance(x, Tensor) else x.transpose(order)
        )

    def scan(
        self,
        step: Callable[[list[Tensor]], list[Any]],
        carried: Sequence[Any],
        scanned: Sequence[Any],
        takes: Sequence[Any],
        gives: Sequence[Any],
    ) -> list[Tensor]:
        """`jax.lax.scan`, for a flat `step` that `takes` and `gives` these types and shapes."""
        depth = len(self.scopes)
        inputs = [declared(f"in{depth}_{at}", x.dtype, x.shape) for at, x in enumerate(takes)]
        outputs = [declared(f"out{depth}_{at}", x.dtype, x.shape) for at, x in enumerate(gives)]
        self.scopes.append({})
        results = [self._tensor(x) for x in step([Tensor(x.name, depth) for x in inputs])]
        body = self.closed(results, inputs, outputs)
        options: Any = {"body": body, "num_scan_inputs": len(scanned)}
        return self.nodes("Scan", [*carried, *scanned], len(gives), **options)

    def closed(self, results: list[Tensor], inputs: Any, outputs: Any) -> onnx.GraphProto:
        """The innermost scope, ended."""
        pairs = zip(results, outputs, strict=True)
        last = [helper.make_node("Identity", [x.name], [output.name]) for x, output in pairs]
        return helper.make_graph([*self.scopes.pop().values(), *last], "graph", inputs, outputs)
