"""An ONNX file's network: tried on a few images, and then called from JAX."""

import contextlib
import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, Float

from bda_jax.interfaces import Images, Params
from bda_jax.nets.tokens import PixelStatistics, Tokens
from launch.runtime import devices, model_files
from launch.runtime.console import notice
from launch.runtime.onnx_backbone import session as sessions
from launch.runtime.onnx_backbone.graph import Graph
from launch.runtime.onnx_backbone.layers import Layer, Size, layers_of
from launch.runtime.onnx_backbone.session import Session

_OBLONG = 224, 448
"""Multiples of every usual patch and stride. Unequal sides also tell a map's axes apart."""
_MOST_DEVIATION = 10
"""One for pixels in [0, 1] is at most about 1, and one for levels up to 255 is over 50."""
_BATCH_TOLERANCE = 0.02
"""Of an output's norm. float16 rounds differently in a batch of another size."""


@dataclasses.dataclass(frozen=True)
class Network:
    """A module for `nets.token_features`, without variables. It cannot be differentiated.

    Attributes:
        size: That of the images on which the `layers` were found.
        is_resizable: Whether it takes other sizes too.
        largest: The largest magnitude in its outputs for those images.
    """

    session: Session
    layers: tuple[Layer, ...]
    size: Size
    is_resizable: bool
    largest: float

    @property
    def input_size(self) -> Size | None:
        return None if self.is_resizable else self.size

    @property
    def patch_size(self) -> int:
        return max(round(self.size[0] / layer.grid[0]) for layer in self.layers)

    @property
    def has_grid(self) -> bool:
        return self.layers[-1].grid != (1, 1)

    def apply(self, variables: Params, images: Images) -> tuple[Tokens, ...]:
        """Return each layer's `Tokens`, for grey or colour images in [-1, 1]."""
        count, height, width, _ = images.shape
        with model_files.explained(str(self.session.graph.path)):
            one = self.session(_patterns((height, width))[:1])
        results = jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype), one)
        outputs = _on_host(self.session, results, images)
        scale = height / self.size[0], width / self.size[1]
        return tuple(layer.tokens(outputs, scale) for layer in self.layers)

    def started(self, batch_size: int) -> "Network":
        """Return it loaded, on the GPU if ONNX Runtime has one, and say how the file is read.

        Args:
            batch_size: The images on a GPU at once, if the file leaves that free.
        """
        session = self.session
        if (gpu := sessions.gpu()) is not None:
            size = session.batch_size or batch_size
            session = dataclasses.replace(session, gpu=gpu, batch_size=size)
        on_gpu = sessions.CUDA in session.runtime.get_providers()
        sizes = "any size" if self.is_resizable else "{} x {} pixels".format(*self.size)
        notice(
            f"{session.graph.path.name} runs on the {'GPU' if on_gpu else 'CPU'}, takes images "
            f"of {sizes}, and gives {self._reading()}."
        )
        if devices.has_accelerator() and not on_gpu:
            notice("For an NVIDIA GPU, install onnxruntime-gpu in the place of onnxruntime.")
        return dataclasses.replace(self, session=session)

    def _reading(self) -> str:
        last = self.layers[-1]
        if not self.has_grid:
            return (
                f"one vector, {last.output}, of {last.width} values. So there are no maps. If "
                "those are logits, the features before them usually do better"
            )
        side = round(self.size[0] / last.grid[0])
        class_token = "the first token" if last.leading else last.class_output or "their mean"
        return (
            f"{len(self.layers)} layer(s). The last, {last.output}, has patches of {side} pixels "
            f"with {last.width} values each, and {class_token} stands for the whole image"
        )


def _on_host(session: Session, results: Any, images: Images) -> dict[str, Array]:
    """Call the session from a compiled function. `results` has its outputs' shapes."""
    if devices.has_accelerator():
        return jax.pure_callback(session, results, images)

    # On a CPU, pure_callback waits on one of XLA's threads for another to copy its argument. So
    # with a batch on every thread it would never return. This one is given XLA's own buffers.
    def fill(context: Any, buffers: dict[str, Any], pixels: Any) -> None:
        for name, values in session(np.asarray(pixels)).items():
            np.asarray(buffers[name])[...] = values

    return buffer_callback(fill, results)(images)


@functools.lru_cache(maxsize=1)
def tried(
    graph: Graph, digest: str, statistics: PixelStatistics | None, outputs: str, side: int
) -> Network:
    """Find how the graph behaves, on the CPU and without JAX. A misfit raises a ValueError.

    Args:
        digest: That of its files, so that a changed model is tried again.
        statistics: By default those of its metadata.
        outputs: Names between commas, from the first layer to the last. By default, all.
        side: Of its images, if it declares no size and cannot be resized.
    """
    form, names = graph.input, _chosen(graph, outputs)
    # A scale that is shared by a batch would make an image's tokens depend on its neighbours.
    batch_size = form.batch_size or int(graph.quantises_batches)
    session = Session(graph, _statistics(graph, statistics), names, batch_size)
    # An exporter may call a size free that its trace has fixed, so only a trial tells.
    found = None if form.height or form.width else _resizable(session)
    size = (
        _OBLONG if found else (form.height or form.width or side, form.width or form.height or side)
    )
    alone = found or session(_patterns(size)[:1])
    layers = layers_of({name: x.shape[1:] for name, x in alone.items()}, size)
    try:
        together = session(_patterns(size))
    except ValueError:
        session = dataclasses.replace(session, batch_size=1)
        together = session(_patterns(size))
    used = tuple(name for name in names if any(name in (x.output, x.class_output) for x in layers))
    for name in used:
        _require_steady(name, alone[name][0], together[name])
    largest = max(float(np.abs(together[name]).max()) for name in used)
    return Network(dataclasses.replace(session, outputs=used), layers, size, bool(found), largest)


def _chosen(graph: Graph, outputs: str) -> tuple[str, ...]:
    names = [name.strip() for name in outputs.split(",")] if outputs else graph.outputs
    if unknown := set(names) - set(graph.outputs):
        raise ValueError(f"it has no output {min(unknown)!r}, only {', '.join(graph.outputs)}")
    return tuple(dict.fromkeys(names))


def _statistics(graph: Graph, given: PixelStatistics | None) -> PixelStatistics:
    """They are never guessed, since wrong ones would cost accuracy and give no sign."""
    if graph.input.dtype == np.uint8:
        if given:
            raise ValueError("it takes uint8 pixels as they are, and no config.pixel_statistics")
        return PixelStatistics.of(0, 1)
    if not (statistics := given or graph.statistics()):
        raise ValueError(
            "it does not say how its pixels are normalised. Give the mean and deviation of its "
            "training, for RGB in [0, 1]: --config.pixel_statistics=imagenet, or numbers such as "
            "0.5/0.5 or 0.48,0.46,0.41/0.27,0.26,0.28. With 0/1 it gets the pixels in [0, 1]. Or "
            "store them in its metadata, as image_mean and image_std"
        )
    if max(statistics.mean) > 1 or max(statistics.deviation) > _MOST_DEVIATION:
        raise ValueError(
            f"its pixels' mean {statistics.mean} and deviation {statistics.deviation} must be for "
            "pixels in [0, 1]. If they are for levels up to 255, divide both by 255"
        )
    if graph.input.channels == 1 and any(len(set(values)) > 1 for values in statistics):
        raise ValueError("it takes grey images, so it needs one mean and one deviation, not three")
    return statistics


def _patterns(size: Size) -> Float[np.ndarray, "2 H W 3"]:
    """Return noise, and a smooth ramp."""
    noise = np.random.RandomState(0).uniform(-1, 1, (*size, 3))
    ramp = np.linspace(-1, 0, noise.size).reshape(noise.shape)
    return np.array([noise, ramp], np.float32)


def _resizable(session: Session) -> dict[str, np.ndarray] | None:
    """Return the outputs for an oblong image, if they have a grid that follows its shape."""
    with contextlib.suppress(ValueError):
        found = session(_patterns(_OBLONG)[:1])
        layers = layers_of({name: x.shape[1:] for name, x in found.items()}, _OBLONG)
        return found if layers[-1].grid != (1, 1) else None
    return None


def _require_steady(name: str, alone: np.ndarray, together: np.ndarray) -> None:
    if not np.isfinite(together).all():
        raise ValueError(f"its output {name} is not finite. If it is in float16, export float32")
    if not np.linalg.norm(together[0] - alone) <= _BATCH_TOLERANCE * np.linalg.norm(alone):
        raise ValueError(
            f"its output {name} for one image changes with the call or the batch, as with dropout "
            "or batch normalisation in training. Call model.eval() before the export"
        )
