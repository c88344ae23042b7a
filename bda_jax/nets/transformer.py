"""The layers that pretrained transformers share, and their weights from PyTorch's layout."""

from collections.abc import Callable, Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from bda_jax.interfaces import Params


def gelu(x: Array) -> Array:
    """The exact form. `nn.gelu` is the approximation by tanh."""
    return x * (1 + jax.lax.erf(x * 0.5**0.5)) / 2


def _product(a: Array, b: Array, dtype: DTypeLike | None) -> Array:
    """`a @ b` with its factors rounded to `dtype`, and its sums in at least float32.

    XLA uses a CPU's bfloat16 instructions for this form, but not for a result in bfloat16.
    """
    if dtype is None:
        return a @ b
    summed = jnp.promote_types(dtype, jnp.float32)
    return jnp.matmul(a.astype(dtype), b.astype(dtype), preferred_element_type=summed)


def dense(name: str, features: int, inputs: Array, dtype: DTypeLike | None) -> Array:
    """A linear layer of the calling module. Only its product is in `dtype`."""
    layer = nn.Dense(features, dot_general=lambda a, b, *_, **__: _product(a, b, dtype), name=name)
    return layer(inputs)


def attention(
    query: Float[Array, "B heads Q D"],
    key: Float[Array, "B heads T D"],
    value: Float[Array, "B heads T D"],
    dtype: DTypeLike | None,
) -> Float[Array, "B Q heads D"]:
    """softmax(Q K' / sqrt(D)) V (Vaswani et al., 2017, equation 1)."""
    logits = _product(query * query.shape[3] ** -0.5, key.swapaxes(2, 3), dtype)
    return _product(nn.softmax(logits), value, dtype).swapaxes(1, 2)


@nn.jit  # So that a network's blocks are traced once.
class Block(nn.Module):
    """Attention, then an MLP, each after a normalisation.

    With `gated`, half of the MLP's units multiply the activations of the others. With
    `layer_scale`, each residual has learned scales.
    """

    num_heads: int
    hidden_width: int
    activation: Callable[[Array], Array]
    gated: bool = False
    layer_scale: bool = False
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, tokens: Float[Array, "B T D"]) -> Float[Array, "B T D"]:
        (count, length, width), dtype = tokens.shape, self.dtype

        def scale(name: str) -> Array | float:
            return self.param(name, nn.initializers.ones, (width,)) if self.layer_scale else 1.0

        # Products of plain matrices are XLA's fastest on a CPU.
        rows = tokens.reshape(count * length, width)
        qkv = dense("qkv", 3 * width, nn.LayerNorm(name="norm1")(rows), dtype)
        qkv = qkv.reshape(count, length, 3, self.num_heads, width // self.num_heads)
        query, key, value = qkv.transpose(2, 0, 3, 1, 4)
        attended = attention(query, key, value, dtype).reshape(rows.shape)
        rows += scale("scale1") * dense("projection", width, attended, dtype)

        hidden = nn.LayerNorm(name="norm2")(rows)
        hidden = dense("up", self.hidden_width * (1 + self.gated), hidden, dtype)
        if self.gated:
            gate, hidden = jnp.split(hidden, 2, axis=1)
            hidden *= self.activation(gate)
        else:
            hidden = self.activation(hidden)
        rows += scale("scale2") * dense("down", width, hidden, dtype)
        return rows.reshape(tokens.shape)


def embedded_patches(
    pixels: Float[Array, "B H W 3"], size: int, width: int, dtype: DTypeLike | None
) -> Float[Array, "B rows cols D"]:
    """The calling module's `patches` layer. Pixels beyond the last whole patch are left out."""
    count, rows, cols = pixels.shape[0], pixels.shape[1] // size, pixels.shape[2] // size
    if not rows or not cols:
        raise ValueError(f"expected images of at least {size}x{size}, given {pixels.shape[1:3]}")
    patches = pixels[:, : rows * size, : cols * size].reshape(count, rows, size, cols, size * 3)
    patches = patches.swapaxes(2, 3).reshape(count * rows * cols, size * size * 3)
    return dense("patches", width, patches, dtype).reshape(count, rows, cols, width)


def _bicubic(size: int, new_size: int) -> Float[np.ndarray, "new_size size"]:
    centres = (np.arange(new_size)[:, None] + 0.5) * size / new_size - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    a, t = -0.75, np.abs(taps - centres)
    weights = np.where(t <= 1, ((a + 2) * t - a - 3) * t**2 + 1, a * (((t - 5) * t + 8) * t - 4))
    return np.einsum("nt,nts->ns", weights, np.eye(size)[taps.clip(0, size - 1)])


def interpolated(grid: Float[Array, "S S D"], rows: int, cols: int) -> Float[Array, "rows cols D"]:
    """PyTorch's bicubic interpolation. It has a = -3/4 where `jax.image` has -1/2."""
    down, across = (_bicubic(len(grid), n).astype(grid.dtype) for n in (rows, cols))
    return jnp.einsum("ri,cj,ijd->rcd", down, across, grid, precision="highest")


def dense_params(arrays: Mapping[str, np.ndarray], *prefixes: str) -> Params:
    """One layer from PyTorch's linear layers side by side, or from its convolution on patches."""
    weight, bias = (
        np.concatenate([arrays[prefix + part] for prefix in prefixes])
        for part in ("weight", "bias")
    )
    return {"kernel": np.moveaxis(weight, (0, 1), (-1, -2)).reshape(-1, len(bias)), "bias": bias}


def norm_params(arrays: Mapping[str, np.ndarray], prefix: str) -> Params:
    return {"scale": arrays[f"{prefix}weight"], "bias": arrays[f"{prefix}bias"]}
