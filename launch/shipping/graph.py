"""An ONNX graph without loops, built a node at a time from the arrays of one image.

Each array that depends on the image has a leading axis for the batch, which only this file and the
axes' numbers know of. A value is named by a hash of what computes it, so the same work or weights
appear once.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import onnx
from jax.typing import DTypeLike
from onnx import helper, numpy_helper

Shape = tuple[int, ...]
INPUT = "images"


class Tensor(NamedTuple):
    """An array of `shape` for each image, which the value `name` holds as [N, *stored].

    So a reshape needs no node until an operator wants another layout.
    """

    name: str
    stored: Shape
    shape: Shape


Value = Tensor | np.ndarray
"""What does not depend on the image is NumPy's."""


class Layout(NamedTuple):
    """The axes that an operator sees. Those of size 1 are left out, as runtimes expect."""

    axes: tuple[int, ...]

    @classmethod
    def of(cls, shape: Shape, needed: Sequence[int] = ()) -> Self:
        return cls(tuple(axis for axis, size in enumerate(shape) if size != 1 or axis in needed))

    def sizes(self, shape: Shape) -> Shape:
        """Return the shape after the batch's axis. OpenCV has no arrays of a single axis."""
        return tuple(shape[axis] if shape else 1 for axis in self.axes) or (1,)

    def place(self, axis: int) -> int:
        """Return ONNX's number for an axis."""
        return 1 + self.axes.index(axis)


def _name(contents: bytes) -> str:
    return "v" + hashlib.sha256(contents).hexdigest()[:16]


def _without_repeats(array: np.ndarray) -> np.ndarray:
    """Undo `np.broadcast_to`, but for the number of axes."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]


def _onnx_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    """A function of uint8 images [N, *image_shape]."""

    def __init__(self, image_shape: Shape) -> None:
        self.images = Tensor(INPUT, image_shape, image_shape)
        self._constants: dict[str, np.ndarray] = {}
        self._nodes: dict[str, onnx.NodeProto] = {}
        self._of_each_image = {INPUT}

    def _input(self, value: Any, reader: str = "") -> str:
        """Return the name of a value, an array, or some whole numbers, for an operator."""
        if isinstance(value, str):
            return value
        array = np.asarray(value, None if hasattr(value, "dtype") else np.int64)
        if array.dtype == jnp.bfloat16:
            array = array.astype(np.float32)
        if array.dtype == bool:  # OpenCV reads no such constant.
            return self.node("Cast", array.astype(np.float32), to=_onnx_type(bool))
        # OpenCV cannot take one scalar both as an operand and as a setting, such as a Pad's.
        role = "" if array.ndim else reader
        name = _name(f"{role}{array.dtype}{array.shape}".encode() + array.tobytes())
        self._constants.setdefault(name, array)
        return name

    def nodes(self, kind: str, inputs: Sequence[Any], count: int, **attributes: Any) -> list[str]:
        """Add a node, and return the names of its `count` outputs."""
        node = helper.make_node(kind, [self._input(x, kind) for x in inputs], [], **attributes)
        node.name = _name(node.SerializeToString())
        node.output.extend(f"{node.name}_{place}" for place in range(count))
        self._nodes.setdefault(node.name, node)
        if not self._of_each_image.isdisjoint(node.input):
            self._of_each_image.update(node.output)
        return list(node.output)

    def node(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        return self.nodes(kind, inputs, 1, **attributes)[0]

    def laid_out(self, x: Value, sizes: Shape) -> str | np.ndarray:
        """Return a node's input: [N, *sizes] for a tensor, and `sizes` for a constant."""
        if not isinstance(x, Tensor):
            return x.reshape(sizes)
        return x.name if x.stored == sizes else self.node("Reshape", x.name, [-1, *sizes])

    def cast(self, x: Tensor, dtype: DTypeLike) -> Tensor:
        return x._replace(name=self.node("Cast", x.name, to=_onnx_type(dtype)))

    def reshape(self, x: Value, shape: Sequence[int]) -> Any:
        return x._replace(shape=tuple(shape)) if isinstance(x, Tensor) else x.reshape(shape)

    def transpose(self, x: Value, order: Sequence[int]) -> Any:
        if not isinstance(x, Tensor):
            return x.transpose(order)
        shape, layout = tuple(x.shape[axis] for axis in order), Layout.of(x.shape)
        places = [layout.place(axis) for axis in order if axis in layout.axes]
        if places == sorted(places):
            return self.reshape(x, shape)
        name = self.node("Transpose", self.laid_out(x, layout.sizes(x.shape)), perm=[0, *places])
        return Tensor(name, Layout.of(shape).sizes(shape), shape)

    def broadcast(self, x: Value, shape: Shape) -> Any:
        """Repeat the axes of size 1."""
        if not isinstance(x, Tensor):
            return np.broadcast_to(x, shape)
        layout = Layout.of(shape)
        given, wanted = layout.sizes(x.shape), layout.sizes(shape)
        if given == wanted:
            return self.reshape(x, shape)
        return Tensor(self.node("Expand", self.laid_out(x, given), [1, *wanted]), wanted, shape)

    def elementwise(self, kind: str, *operands: Value, **attributes: Any) -> Tensor:
        """Apply an operator to scalars and to arrays of one rank, which broadcast."""
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        small = [x if isinstance(x, Tensor) else _without_repeats(x) for x in operands]
        layout = Layout.of(shape)

        def operand(x: Value) -> str | np.ndarray:
            sizes = layout.sizes(x.shape)
            # A bias is a vector, and a factor a scalar, which is how runtimes know to fuse them.
            while not isinstance(x, Tensor) and sizes[:1] == (1,):
                sizes = sizes[1:]
            return self.laid_out(x, sizes)

        name = self.node(kind, *map(operand, small), **attributes)
        found = np.broadcast_shapes(*(x.shape for x in small))
        return self.broadcast(Tensor(name, layout.sizes(found), found), shape)

    def unfolded(self, x: np.ndarray) -> Tensor:
        """Return a constant as a tensor for a batch of 1, so that the runtime computes with it."""
        sizes = Layout.of(x.shape).sizes(x.shape)
        return Tensor(self._input(x.reshape(1, *sizes)), sizes, x.shape)

    def is_shared(self, x: Value) -> bool:
        """Whether a value is the same for all images, and so has no row for each."""
        return not (isinstance(x, Tensor) and x.name in self._of_each_image)

    def matmul(self, left: Value, right: Value) -> Tensor:
        """Multiply [B, rows, D] by [B, D, columns]."""
        if left.shape[0] > 1 and self.is_shared(right) and not self.is_shared(left):
            # OpenCV 4 silently misreads a stack of constant matrices that comes second, if N > 1.
            flipped = [self.transpose(x, (0, 2, 1)) for x in (right, left)]
            return self.transpose(self.matmul(*flipped), (0, 2, 1))
        shape, layout = (*left.shape[:2], right.shape[2]), Layout.of(left.shape, [1, 2])
        first, second = (self.laid_out(x, layout.sizes(x.shape)) for x in (left, right))
        if self.is_shared(left):
            # And it takes a constant that comes first only once, so each use has its own name.
            first = self.node("Identity", first, doc_string=self._input(second))
        return Tensor(self.node("MatMul", first, second), layout.sizes(shape), shape)

    def for_each_image(self, x: Value) -> Tensor:
        """Repeat what all images share, for the operators that do not broadcast."""
        if isinstance(x, Tensor) and not self.is_shared(x):
            return x
        pixel = self.slice(self.cast(self.images, np.float32), [slice(0, 1, 1)] * 3)
        zero = self.elementwise("Mul", self.reshape(pixel, ()), np.zeros((), np.float32))
        if isinstance(x, Tensor):
            like = zero._replace(name=self.node("CastLike", zero.name, x.name))
            return self.elementwise("Add", like, x)
        if x.dtype == bool:
            return self.cast(self.for_each_image(x.astype(np.float32)), bool)
        like = zero if x.dtype == jnp.bfloat16 else self.cast(zero, x.dtype)
        return self.elementwise("Add", like, x)

    def slice(self, x: Tensor, ranges: Sequence[slice]) -> Tensor:
        shape = tuple(len(range(size)[part]) for size, part in zip(x.shape, ranges, strict=True))
        axes = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
        if not axes:
            return x
        layout = Layout.of(x.shape)
        name = self.node(
            "Slice",
            self.laid_out(x, layout.sizes(x.shape)),
            [ranges[axis].start for axis in axes],
            [ranges[axis].stop for axis in axes],
            [layout.place(axis) for axis in axes],
            [ranges[axis].step for axis in axes],
        )
        return Tensor(name, layout.sizes(shape), shape)

    def concatenate(self, parts: Sequence[Value], axis: int) -> Any:
        parts = [x for x in parts if x.shape[axis]] or parts[:1]
        if not any(isinstance(x, Tensor) for x in parts):
            return np.concatenate(parts, axis)
        if len(parts) == 1:
            return parts[0]
        first = parts[0].shape
        shape = (*first[:axis], sum(x.shape[axis] for x in parts), *first[axis + 1 :])
        layout = Layout.of(shape)
        names = [self.laid_out(self.for_each_image(x), layout.sizes(x.shape)) for x in parts]
        name = self.node("Concat", *names, axis=layout.place(axis))
        return Tensor(name, layout.sizes(shape), shape)

    def finished(self, outputs: Mapping[str, Value]) -> onnx.GraphProto:
        """Return the graph of these float32 outputs, without what they do not need."""

        def declared(name: str, dtype: DTypeLike, shape: Shape) -> onnx.ValueInfoProto:
            return helper.make_tensor_value_info(name, _onnx_type(dtype), ["N", *shape])

        last = []
        for name, x in outputs.items():
            result = self.laid_out(self.cast(self.for_each_image(x), np.float32), x.shape)
            last.append(helper.make_node("Identity", [str(result)], [name], name))
        needed, nodes = set(outputs), []
        for node in reversed([*self._nodes.values(), *last]):
            if not needed.isdisjoint(node.output):
                needed.update(node.input)
                nodes.append(node)
        graph = helper.make_graph(
            nodes[::-1],
            "model",
            [declared(INPUT, np.uint8, self.images.shape)],
            [declared(name, np.float32, x.shape) for name, x in outputs.items()],
        )
        for name, array in self._constants.items():
            if name in needed:
                graph.initializer.append(numpy_helper.from_array(array, name))
        return graph
