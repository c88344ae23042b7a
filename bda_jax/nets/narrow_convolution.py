"""3x3 convolutions of few maps, with gradients in the forms that a CPU is fastest at."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_PIXELS_AT_ONCE = 10_240
"""Enough to share among threads, and few enough that their shifted copies stay in the cache."""


def plain_convolution(
    maps: Float[Array, "B H W C"], filters: Float[Array, "h w C C_out"], stride: int = 1
) -> Float[Array, "B H_out W_out C_out"]:
    """XLA's own SAME convolution, which every other form equals."""
    return jax.lax.conv_general_dilated(
        maps, filters, (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def in_parts(maps: Float[Array, "B H W C"], most: int) -> Float[Array, "parts images H W C"]:
    """Split a batch into few equal parts of at most `most` images. Zeros fill the last."""
    fewest = -(-len(maps) // most)
    # Padding copies the whole batch, which costs more than a few more parts do.
    parts = min(range(fewest, 2 * fewest), key=lambda count: -len(maps) % count)
    padded = jnp.pad(maps, ((0, -len(maps) % parts), (0, 0), (0, 0), (0, 0)))
    return padded.reshape(parts, -1, *maps.shape[1:])


def _neighbours(maps: Float[Array, "B H W C"], axis: int) -> Float[Array, "pixels C_thrice"]:
    """Each pixel between the one before it and the one after it along `axis`."""
    padded = jnp.pad(maps, [(1, 1) if at == axis else (0, 0) for at in range(4)])
    # Without the barrier, XLA tests for the padding at every element of the result.
    padded, side = jax.lax.optimization_barrier(padded), maps.shape[axis]
    shifted = [jax.lax.slice_in_dim(padded, first, first + side, axis=axis) for first in range(3)]
    return jnp.concatenate(shifted, axis=-1).reshape(-1, 3 * maps.shape[-1])


def _filter_gradient(
    maps: Float[Array, "B H W C"], to_outputs: Float[Array, "B H W C_out"]
) -> Float[Array, "3 3 C C_out"]:
    """dW[a, b] = sum_ij x[i, j + b]^T dy[i - a, j], with all nine taps in one matrix product."""
    _, height, width, channels = maps.shape
    at_once = max(_PIXELS_AT_ONCE // (height * width), 1)

    def product(x: Array, dy: Array) -> Array:
        return jnp.einsum("pi,po->io", _neighbours(x, 2), _neighbours(dy, 1))

    zero = jnp.zeros_like(maps, shape=(3 * channels, 3 * to_outputs.shape[-1]))
    total, _ = jax.lax.scan(
        lambda total, part: (total + product(*part), None),
        zero,
        (in_parts(maps, at_once), in_parts(to_outputs, at_once)),
    )
    return total.reshape(3, channels, 3, -1).transpose(2, 0, 1, 3)[::-1]


def _pull_back(inputs: tuple[Array, Array], to_outputs: Array) -> tuple[Array, Array]:
    maps, filters = inputs
    # XLA would fold the reversal into the convolution, and then run that by a slower library.
    turned = jax.lax.optimization_barrier(filters[::-1, ::-1].swapaxes(2, 3))
    return plain_convolution(to_outputs, turned), _filter_gradient(maps, to_outputs)


_with_own_gradients = jax.custom_vjp(lambda maps, filters: plain_convolution(maps, filters))
_with_own_gradients.defvjp(lambda *inputs: (plain_convolution(*inputs), inputs), _pull_back)


def narrow_convolution(
    maps: Float[Array, "B H W C"], filters: Float[Array, "3 3 C C_out"], stride: int = 1
) -> Float[Array, "B H W C_out"]:
    """XLA's SAME convolution, whose own gradients run at a third of its speed on these shapes."""
    assert stride == 1
    # Under `shard_map`, shared filters must vary over devices, as their gradient does.
    return _with_own_gradients(maps, filters + jnp.zeros_like(maps, shape=()))
