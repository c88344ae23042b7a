"""ONNX Runtime, as a function from a batch of images to NumPy arrays."""

import contextlib
import dataclasses
import functools
import threading
from typing import Any

import jax
import numpy as np
import onnxruntime
from jaxtyping import Float

from bda_jax.nets.tokens import PixelStatistics
from launch.runtime import devices, model_files
from launch.runtime.onnx_backbone.graph import Graph
from launch.runtime.onnx_backbone.layers import CHOOSE

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)
_ONLY_FATAL = 4
"""Its log would repeat the errors that it raises, and those of sizes that are only tried."""
_GPU_TURN = threading.Lock()
"""Every device's batch comes to one GPU, of whose memory JAX has most."""


def gpu() -> int | None:
    """Return the GPU to run on, which is JAX's first; None if ONNX Runtime is built for none."""
    if CUDA not in onnxruntime.get_available_providers():
        return None
    device = jax.local_devices()[0]
    return device.local_hardware_id if device.platform == "gpu" else 0


@functools.lru_cache(maxsize=1)
def _opened(graph: Graph, versions: Any, gpu: int | None) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL
    # By default its threads spin, and take every core, even those that the process was denied.
    options.intra_op_num_threads = len(devices.cores())
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers: list[Any] = [CPU]
    if gpu is not None:
        onnxruntime.preload_dlls()  # Finds CUDA's libraries among pip's packages.
        providers.insert(0, (CUDA, {"device_id": gpu, "use_tf32": 0}))
    try:
        if graph.external_data:
            # These are copied. From files it would map them, and a new export would change them.
            data = [np.memmap(file, mode="r") for file in graph.files[1:]]
            options.add_external_initializers_from_files_in_memory(
                graph.external_data, data, [len(each) for each in data]
            )
        runtime = onnxruntime.InferenceSession(graph.path, options, providers)
    except Exception as error:  # Its errors share no base class.
        raise ValueError(f"ONNX Runtime cannot load it: {_cause(error)}") from None
    # After a GPU's failure it would load itself again on the CPU, from `data` that is gone by then.
    runtime.disable_fallback()
    return runtime


def _cause(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".")


@dataclasses.dataclass(frozen=True)
class Session:
    """A loaded graph, with the way to feed it.

    Attributes:
        batch_size: Images go through it this many at a time; with 0, all at once.
    """

    graph: Graph
    statistics: PixelStatistics
    outputs: tuple[str, ...]
    batch_size: int
    gpu: int | None = None

    @functools.cached_property
    def runtime(self) -> onnxruntime.InferenceSession:
        return _opened(self.graph, tuple(map(model_files.version, self.graph.files)), self.gpu)

    def __call__(self, images: Float[np.ndarray, "B H W C"]) -> dict[str, np.ndarray]:
        """Return the outputs, in float32, for grey or colour images in [-1, 1]."""
        count, size = len(images), self.batch_size or len(images)
        padded = np.pad(self._input(images), [(0, -count % size), *[(0, 0)] * 3], "edge")
        parts = zip(*map(self._run, np.split(padded, len(padded) // size)), strict=True)
        joined = (np.concatenate(each, dtype=np.float32)[:count] for each in parts)
        return dict(zip(self.outputs, joined, strict=True))

    def _input(self, images: Float[np.ndarray, "B H W C"]) -> np.ndarray:
        form = self.graph.input
        pixels = np.broadcast_to((np.asarray(images) + 1) / 2, (*images.shape[:3], 3))
        if form.channels == 1:
            pixels = pixels @ _LUMA
        if form.dtype == np.uint8:
            pixels = np.round(255 * pixels).clip(0, 255)
        else:
            mean, deviation = np.array(self.statistics, np.float32)[:, : form.channels]
            pixels = (pixels - mean) / deviation
        pixels = np.moveaxis(pixels, 3, 1) if form.is_channels_first else pixels
        return np.ascontiguousarray(pixels, form.dtype)

    def _run(self, batch: np.ndarray) -> list[np.ndarray]:
        runtime = self.runtime
        try:
            with contextlib.nullcontext() if self.gpu is None else _GPU_TURN:
                found = runtime.run(self.outputs, {self.graph.input.name: batch})
        except Exception as error:
            remedy = " (if it was traced at one size, give that as config.resolution)"
            remedy = "" if self.graph.input.height else remedy
            raise ValueError(
                f"it fails on an input {list(batch.shape)}{remedy}. ONNX Runtime says: "
                f"{_cause(error)}"
            ) from None
        for name, array in zip(self.outputs, found, strict=True):
            is_float = isinstance(array, np.ndarray) and array.dtype.kind == "f"
            if not is_float or array.shape[:1] != batch.shape[:1]:
                raise ValueError(
                    f"its output {name} is not an array of floats with a row for each image. "
                    f"{CHOOSE}"
                )
        return found
