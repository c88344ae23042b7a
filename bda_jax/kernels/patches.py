"""Where an image's patches lie, and inducing patches."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from bda_jax.kernels.pytree import ArrayOrList, PyTree, as_float

Pair: TypeAlias = tuple[int, int]
PairLike: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[PairLike]


class InducingPatches(PyTree):
    """The inducing inputs of a convolutional kernel: patches [M, h*w*C] and locations [M, 2].

    Only a kernel that has a location kernel needs the locations.
    """

    patches: Float[Array, "M D"]
    locations: Float[Array, "M 2"] | None

    def __init__(self, patches: ArrayOrList, locations: ArrayOrList | None = None) -> None:
        self.patches = as_float(patches)
        self.locations = None if locations is None else as_float(locations)
        if self.patches.ndim != 2:
            raise ValueError(f"expected patches [M, h*w*C], given shape {self.patches.shape}")
        if self.locations is not None and self.locations.shape != (len(self.patches), 2):
            raise ValueError(
                f"expected locations of shape {(len(self.patches), 2)}, "
                f"given {self.locations.shape}"
            )


class InducingGrid(PyTree):
    """An inducing variable for every pair of M patches and G locations, a patch's G in a row.

    Then Kuu = Kzz (x) Kll, a Kronecker product, and the G locations share each patch covariance.
    """

    patches: Float[Array, "M D"]
    locations: Float[Array, "G 2"]

    def __init__(self, patches: ArrayOrList, locations: ArrayOrList) -> None:
        self.patches, self.locations = InducingPatches(patches).patches, as_float(locations)
        if self.locations.shape[1:] != (2,):
            raise ValueError(f"expected locations [G, 2], given shape {self.locations.shape}")

    def pairs(self) -> InducingPatches:
        """The same M * G inducing variables, listed one by one."""
        return InducingPatches(
            jnp.repeat(self.patches, len(self.locations), axis=0),
            jnp.tile(self.locations, (len(self.patches), 1)),
        )


@dataclasses.dataclass(frozen=True, init=False)
class PatchGeometry:
    """How images are cut into patches, with the conventions of a convolution.

    A patch is flattened in (row, column, channel) order, and patches run row by row. Padding is
    with zeros: "VALID" (none), "SAME", a number, or ((top, bottom), (left, right)).
    """

    patch_shape: Pair
    strides: Pair
    padding: str | tuple[Pair, Pair]
    dilation: Pair

    def __init__(
        self,
        patch_shape: PairLike,
        strides: PairLike = 1,
        padding: Padding = "VALID",
        dilation: PairLike = 1,
    ) -> None:
        vars(self).update(
            patch_shape=_as_pair("patch_shape", patch_shape),
            strides=_as_pair("strides", strides),
            padding=_as_padding(padding),
            dilation=_as_pair("dilation", dilation),
        )

    def grid_shape(self, image_size: Sequence[int]) -> Pair:
        """The number of rows and columns of patches in an image of size (H, W)."""
        padded = np.add(image_size, np.sum(self._pads(image_size), axis=1))
        if np.any(padded < self._extent):
            raise ValueError(
                f"expected images of at least {self._extent} pixels, the extent of a patch, "
                f"given {tuple(padded.tolist())} with padding"
            )
        rows, columns = ((padded - self._extent) // self.strides + 1).tolist()
        return rows, columns

    def locations(self, image_size: Sequence[int]) -> Int[np.ndarray, "P 2"]:
        """The (row, column) of each patch's top-left pixel; negative in the padding."""
        indices = np.indices(self.grid_shape(image_size)).reshape(2, -1).T
        return indices * self.strides - [before for before, _ in self._pads(image_size)]

    def extract(self, images: ArrayLike) -> Float[Array, "N P D"]:
        """Every patch of images [N, H, W, C]."""
        images = as_images(images)
        count, size, channels = len(images), images.shape[1:3], images.shape[3]
        grid = self.grid_shape(size)
        windows = jnp.pad(images, ((0, 0), *self._pads(size), (0, 0)))
        # Slices are exact on any back end, where a convolution with one-hot filters may round.
        for axis in (1, 0):
            stride, span = self.strides[axis], (grid[axis] - 1) * self.strides[axis] + 1
            starts = [tap * self.dilation[axis] for tap in range(self.patch_shape[axis])]
            taps = [lax.slice_in_dim(windows, at, at + span, stride, axis + 1) for at in starts]
            windows = jnp.concatenate(taps, axis=-1)
        return windows.reshape(count, math.prod(grid), math.prod(self.patch_shape) * channels)

    @property
    def _extent(self) -> Pair:
        (height, width), (down, across) = self.patch_shape, self.dilation
        return (height - 1) * down + 1, (width - 1) * across + 1

    def _pads(self, image_size: Sequence[int]) -> Sequence[Pair]:
        if not isinstance(self.padding, str):
            return self.padding
        pads = lax.padtype_to_pads(image_size, self._extent, self.strides, self.padding)
        return [(int(before), int(after)) for before, after in pads]


def as_images(images: ArrayLike) -> Float[Array, "N H W C"]:
    images = as_float(images)
    if images.ndim != 4:
        raise ValueError(f"expected images [N, H, W, C], given shape {images.shape}")
    return images


def _as_pair(name: str, value: Any, minimum: int = 1) -> Pair:
    pair = list(value) if isinstance(value, Sequence | np.ndarray) else [value, value]
    if len(pair) != 2 or not all(isinstance(n, int | np.integer) and n >= minimum for n in pair):
        raise ValueError(
            f"expected {name} to be one or two integers of at least {minimum}, given {value!r}"
        )
    return int(pair[0]), int(pair[1])


def _as_padding(padding: Any) -> str | tuple[Pair, Pair]:
    if isinstance(padding, str) and padding.upper() in ("VALID", "SAME"):
        return padding.upper()
    axes = padding if isinstance(padding, Sequence) else (padding, padding)
    if isinstance(padding, str) or len(axes) != 2:
        raise ValueError(
            "expected padding 'VALID', 'SAME', a number or ((top, bottom), (left, right)), "
            f"given {padding!r}"
        )
    return _as_pair("padding", axes[0], 0), _as_pair("padding", axes[1], 0)
