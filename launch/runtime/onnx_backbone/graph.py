"""What an ONNX file says of itself, read without running it."""

import functools
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from bda_jax.nets.tokens import PixelStatistics
from launch.runtime import model_files

_INPUT_TYPES = {
    onnx.TensorProto.FLOAT: np.float32,
    onnx.TensorProto.FLOAT16: np.float16,
    onnx.TensorProto.DOUBLE: np.float64,
    onnx.TensorProto.UINT8: np.uint8,
}
_CHANNELS = 1, 3


class Input(NamedTuple):
    """How a graph takes its images. A size of 0 is a free one."""

    name: str
    dtype: type
    is_channels_first: bool
    batch_size: int
    height: int
    width: int
    channels: int


class Graph(NamedTuple):
    """An ONNX model, without its weights.

    Attributes:
        external_data: The files that hold its weights, relative to its own folder.
        outputs: Their names, in the order in which the graph computes them.
        metadata: Its `image_mean` and `image_std`, as text, if it has both.
        quantises_batches: Whether it scales its activations by their range over a whole batch.
    """

    path: Path
    external_data: tuple[str, ...]
    input: Input
    outputs: tuple[str, ...]
    metadata: tuple[str, ...]
    quantises_batches: bool

    @property
    def files(self) -> list[Path]:
        return [self.path, *(self.path.parent / name for name in self.external_data)]

    def digest(self) -> str:
        """Return the file's SHA-256, or with external data that of all the files' digests."""
        first, *others = map(model_files.sha256, self.files)
        return hashlib.sha256("".join([first, *others]).encode()).hexdigest() if others else first

    def statistics(self) -> PixelStatistics | None:
        """Return the pixels' statistics that the metadata give."""
        if not self.metadata:
            return None
        try:
            return PixelStatistics.of(*map(json.loads, self.metadata))
        except (ValueError, TypeError):
            raise ValueError(
                "its image_mean and image_std must be JSON lists of 1 or 3 means and positive "
                f"deviations, and are {' and '.join(self.metadata)}"
            ) from None


def read(path: Path) -> Graph:
    """Return the graph of the file as it is now. One that is no backbone raises a ValueError."""
    graph = _read(path, model_files.version(path))
    if missing := [file for file in graph.files if not file.is_file()]:
        raise ValueError(f"its weights are in {missing[0]}, which is not there. Keep both together")
    return graph


@functools.lru_cache(maxsize=1)
def _read(path: Path, version: Any) -> Graph:
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output:
        raise ValueError("it is not an ONNX model, or only a part of one")
    graph = model.graph
    order = {name: at for at, node in enumerate(graph.node) for name in node.output}
    outputs = sorted((output.name for output in graph.output), key=lambda x: order.get(x, -1))
    stored = {entry.key: entry.value for entry in model.metadata_props}
    keys = "image_mean", "image_std"
    return Graph(
        path,
        tuple(sorted(set(_locations(model)))),
        _input(graph),
        tuple(outputs),
        tuple(stored[key] for key in keys) if stored.keys() >= set(keys) else (),
        any(node.op_type.startswith("DynamicQuantize") for node in graph.node),
    )


def _locations(message: Message) -> Iterator[str]:
    """Yield the file of every external tensor, in attributes and subgraphs too."""
    if isinstance(message, onnx.TensorProto):
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from _locations(part)


def _input(graph: onnx.GraphProto) -> Input:
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [each for each in graph.input if each.name not in weights]
    if len(inputs) != 1:
        raise ValueError(
            f"it takes {[each.name for each in inputs]}, where a backbone takes images alone. "
            "Export only the image encoder"
        )
    name, tensor = inputs[0].name, inputs[0].type.tensor_type
    sizes = [max(axis.dim_value, 0) for axis in tensor.shape.dim]
    is_last = len(sizes) == 4 and sizes[3] in _CHANNELS and sizes[1] not in _CHANNELS
    is_first = len(sizes) == 4 and sizes[1] in (0, *_CHANNELS) and not is_last
    if not (is_first or is_last) or tensor.elem_type not in _INPUT_TYPES:
        raise ValueError(
            "expected an input [N, C, H, W] or [N, H, W, C] of 1 or 3 channels, in float16, "
            f"float32, float64 or uint8, given {onnx.helper.printable_value_info(inputs[0])}"
        )
    channels = sizes.pop(1 if is_first else 3) or 3
    count, height, width = sizes
    return Input(name, _INPUT_TYPES[tensor.elem_type], is_first, count, height, width, channels)
