"""What the report shows of a convolutional GP."""

import math
from typing import Any, NamedTuple

import numpy as np

from bda_jax import gp
from bda_jax.kernels.convolutional import PatchKernel
from launch.report import pictures, plots

_MOST_PATCHES = 384
_COLUMNS = 24


class Layer(NamedTuple):
    """`patches`, `weights` and `locations` are pictures, and the last two may be absent."""

    number: int
    kernel: str
    num_inducing: int
    num_shown: int
    patch_shape: tuple[int, ...]
    in_colour: bool
    patches: str
    weights: str | None
    locations: str | None
    lengthscales: list[float]


def _layer(number: int, kernel: PatchKernel, inducing: Any) -> Layer:
    patches = inducing.patches.reshape(len(inducing.patches), *kernel.geometry.patch_shape, -1)
    # A later layer's three channels are feature maps, not colours.
    in_colour = number == 1 and patches.shape[3] == 3
    shown = patches[:_MOST_PATCHES, :, :, : 3 if in_colour else 1]
    # Training moves patches out of the pixels' range, and a few go far.
    black, white = np.percentile(shown, [1, 99])
    levels = np.clip((shown - black) / ((white - black) or 1), 0, 1)
    weights = getattr(kernel, "weights", None)
    lengthscales = np.ravel(getattr(kernel.location, "lengthscale", [])).tolist()
    locations = None
    if kernel.location is not None:
        radius = lengthscales[0] if len(lengthscales) == 1 else None
        locations = plots.locations(inducing.locations, radius)
    columns = min(_COLUMNS, math.ceil(math.sqrt(1.5 * len(shown))))
    return Layer(
        number=number,
        kernel=type(kernel).__name__,
        num_inducing=len(patches),
        num_shown=len(shown),
        patch_shape=patches.shape[1:],
        in_colour=in_colour,
        patches=pictures.mosaic(np.round(255 * levels).astype(np.uint8), columns),
        weights=None if weights is None else plots.patch_weights(weights),
        locations=locations,
        lengthscales=lengthscales,
    )


def describe(params: gp.DeepGP) -> list[Layer]:
    """The layers that have patches, of a GP whose leaves are NumPy arrays."""
    return [
        _layer(number, layer.kernel, layer.inducing)
        for number, layer in enumerate(params.layers, 1)
        if isinstance(layer.kernel, PatchKernel)
    ]
