"""SAME convolutions, rewritten exactly where another form is faster."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.linen.dtypes import promote_dtype
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from bda_jax.nets.narrow_convolution import narrow_convolution, plain_convolution
from bda_jax.nets.winograd import TILE, winograd_convolution

Maps: TypeAlias = Float[Array, "B H W C"]
NewMaps: TypeAlias = Float[Array, "B H_out W_out C_out"]
Filters: TypeAlias = Float[Array, "h w C C_out"]


def _plan_axis(side: int, size: int, stride: int) -> tuple[int, slice, tuple[int, int, int]]:
    """Along one axis: the outputs, the taps that meet a pixel, and padding to whole strides."""
    outputs = -(-side // stride)
    last_start = (outputs - 1) * stride
    before = max(last_start + size - side, 0) // 2
    first, stop = max(before - last_start, 0), min(before + side, size)
    padded_side = last_start + -(-(stop - first) // stride) * stride
    return outputs, slice(first, stop), (before - first, padded_side - side - before + first, 0)


def patches_times_matrix(maps: Maps, filters: Filters, stride: int) -> NewMaps:
    """One matrix product of all patches. On a 1x1 map only the centre tap is left."""
    count, _, _, channels = maps.shape
    (height, rows, row_padding), (width, columns, column_padding) = (
        _plan_axis(maps.shape[axis + 1], filters.shape[axis], stride) for axis in range(2)
    )
    filters = filters[rows, columns]
    untouched = (0, 0, 0)
    padded = jax.lax.pad(
        maps, jnp.zeros((), maps.dtype), (untouched, row_padding, column_padding, untouched)
    )
    # Folding the stride into the shape leaves plain slices, whose gradients are much faster.
    cells = padded.reshape(count, padded.shape[1] // stride, stride, -1, stride * channels)
    pieces = [
        cells[
            :,
            row // stride : row // stride + height,
            row % stride,
            column // stride : column // stride + width,
            : (filters.shape[1] - column) * channels,
        ]
        for row in range(filters.shape[0])
        for column in range(0, filters.shape[1], stride)
    ]
    patches = jnp.concatenate(pieces, axis=-1).reshape(count * height * width, -1)
    return (patches @ filters.reshape(patches.shape[1], -1)).reshape(count, height, width, -1)


def multiply_then_shift(maps: Maps, filters: Filters, stride: int) -> NewMaps:
    """Every tap's response at every pixel in one matrix product, then shifted and added."""
    count, height, width, channels = maps.shape
    size = filters.shape[:2]
    responses = maps.reshape(-1, channels) @ jnp.moveaxis(filters, 2, 0).reshape(channels, -1)
    padding = jax.lax.padtype_to_pads((height, width), size, (stride, stride), "SAME")
    padded = jnp.pad(
        responses.reshape(count, height, width, *size, -1), [(0, 0), *padding, *[(0, 0)] * 3]
    )
    shifted = [
        padded[:, row : row + height : stride, column : column + width : stride, row, column]
        for row, column in np.ndindex(size)
    ]
    return sum(shifted[1:], shifted[0])


def _fastest_on_cpu(maps: Maps, filters: Filters, stride: int) -> Callable[..., NewMaps]:
    """XLA's CPU convolution, or its gradient, is up to 15 times slower on these shapes."""
    height, width, channels, outputs = filters.shape
    output_pixels = -(-maps.shape[1] // stride) * -(-maps.shape[2] // stride)
    few_taps = height * width == 1 or (height * width * channels <= 32 and stride == 1)
    is_wide = min(channels, outputs) >= 16 and maps.dtype.itemsize >= 4
    # Its tiles take several times the maps' memory, which rules it out for large ones.
    is_moderate = min(maps.shape[1:3]) >= TILE and max(maps.shape[1:3]) <= 64
    is_narrow = 8 <= channels <= 32 and 8 <= outputs <= 32 and maps.dtype.itemsize >= 4
    if (height, width, stride) == (3, 3, 1) and is_narrow and output_pixels > 400:
        return narrow_convolution
    if (height, width, stride) == (3, 3, 1) and is_wide and is_moderate:
        return winograd_convolution
    if output_pixels <= 16 or few_taps or (stride > 1 and output_pixels <= 64):
        return patches_times_matrix
    if outputs <= 4 and channels >= 64 and stride == 1:
        return multiply_then_shift
    return plain_convolution


# Compiled on its own so that layers of one shape are traced and differentiated once.
@partial(jax.jit, static_argnames="stride")
def convolve(maps: Maps, filters: Filters, stride: int = 1) -> NewMaps:
    """A SAME convolution, in the form that is fastest where it is compiled."""
    on_cpu = _fastest_on_cpu(maps, filters, stride)
    if on_cpu is plain_convolution:
        return plain_convolution(maps, filters, stride)
    return jax.lax.platform_dependent(
        maps,
        filters,
        cpu=partial(on_cpu, stride=stride),
        default=partial(plain_convolution, stride=stride),
    )


def upsample_and_convolve(maps: Maps, filters: Filters) -> NewMaps:
    """Nearest-neighbour 2x upsampling, then a convolution with square filters of odd size.

    Taps that fall on the same low-resolution pixel are summed, separately for each of the four
    output pixels above it. A 5x5 convolution becomes a 3x3 one with four times the channels and a
    pixel shuffle, for 25/9 times less arithmetic.
    """
    reach = len(filters) // 2
    offsets = (np.arange(2)[:, None] + np.arange(-reach, reach + 1)) // 2
    falls_on = offsets[:, None, :] == np.arange(offsets.min(), offsets.max() + 1)[:, None]
    grouping = jnp.asarray(falls_on, filters.dtype)
    summed = jnp.einsum("aot,bpu,tuic->opiabc", grouping, grouping, filters, precision="highest")
    phases = convolve(maps, summed.reshape(*summed.shape[:3], -1).astype(maps.dtype))
    count, height, width, _ = maps.shape
    phases = phases.reshape(count, height, width, 2, 2, -1).swapaxes(2, 3)
    return phases.reshape(count, 2 * height, 2 * width, -1)


class Conv(nn.Module):
    """A square SAME convolution with `nn.Conv`'s parameters, optionally of the upsampled input."""

    features: int
    size: int
    stride: int = 1
    upsample: bool = False
    use_bias: bool = True
    kernel_init: nn.initializers.Initializer = nn.initializers.glorot_uniform()
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, maps: Maps) -> NewMaps:
        shape = (self.size, self.size, maps.shape[-1], self.features)
        filters = self.param("kernel", self.kernel_init, shape, jnp.float32)
        maps, cast_filters = promote_dtype(maps, filters, dtype=self.dtype)
        if self.upsample:
            maps = upsample_and_convolve(maps, filters)
        else:
            maps = convolve(maps, cast_filters, self.stride)
        if self.use_bias:
            bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
            maps += bias.astype(maps.dtype)
        return maps
