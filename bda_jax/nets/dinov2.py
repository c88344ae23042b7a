"""DINOv2 (Oquab et al., 2024), with or without registers (Darcet et al., 2024)."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from bda_jax.interfaces import Images, Params
from bda_jax.nets.tokens import IMAGENET, PixelStatistics, Tokens
from bda_jax.nets.transformer import (
    Block,
    dense_params,
    embedded_patches,
    gelu,
    interpolated,
    norm_params,
)


class DINOv2(nn.Module):
    """A vision transformer that gives every block's `Tokens`, through the final normalisation.

    It takes images of any size. Pixels beyond the last whole patch are left out. The defaults are
    the small model's; `grid` is the side of the learned position embeddings.
    """

    width: int = 384
    depth: int = 12
    num_heads: int = 6
    hidden_width: int = 1536
    patch_size: int = 14
    grid: int = 37
    num_registers: int = 0
    swiglu: bool = False
    dtype: DTypeLike | None = None
    statistics: PixelStatistics = IMAGENET

    @nn.compact
    def __call__(self, images: Images) -> tuple[Tokens, ...]:
        pixels = self.statistics.normalised(images)
        patches = embedded_patches(pixels, self.patch_size, self.width, self.dtype)
        patches += self._positions(*patches.shape[1:3])

        shape = 1 + self.num_registers, self.width
        leading = self.param("class_and_registers", nn.initializers.normal(0.02), shape)
        leading = jnp.broadcast_to(leading, (patches.shape[0], *shape))
        tokens = jnp.concatenate([leading, jax.lax.collapse(patches, 1, 3)], axis=1)
        block = partial(
            Block,
            self.num_heads,
            self.hidden_width,
            nn.silu if self.swiglu else gelu,
            gated=self.swiglu,
            layer_scale=True,
            dtype=self.dtype,
        )
        norm, layers = nn.LayerNorm(name="norm"), []
        for index in range(self.depth):
            tokens = block(name=f"block{index}")(tokens)
            out = norm(tokens)
            layers.append(Tokens(out[:, 0], out[:, shape[0] :].reshape(patches.shape)))
        return tuple(layers)

    def _positions(self, rows: int, cols: int) -> Float[Array, "rows cols D"]:
        shape = self.grid, self.grid, self.width
        learned = self.param("positions", nn.initializers.normal(0.02), shape)
        if self.num_registers:  # These models were trained with antialiasing.
            return jax.image.resize(learned, (rows, cols, self.width), "cubic")
        return interpolated(learned, rows, cols)


def from_transformers(
    config: Mapping[str, Any], arrays: Mapping[str, np.ndarray], dtype: DTypeLike | None
) -> tuple[DINOv2, Params]:
    """The module and its variables, from a checkpoint of the `transformers` library."""
    arrays = {name.removeprefix("dinov2."): array for name, array in arrays.items()}
    swiglu = config.get("use_swiglu_ffn", False)
    up, down = ("weights_in", "weights_out") if swiglu else ("fc1", "fc2")

    def block(at: str) -> Params:
        qkv = (f"{at}.attention.attention.{x}." for x in ("query", "key", "value"))
        return {
            "norm1": norm_params(arrays, f"{at}.norm1."),
            "qkv": dense_params(arrays, *qkv),
            "projection": dense_params(arrays, f"{at}.attention.output.dense."),
            "scale1": arrays[f"{at}.layer_scale1.lambda1"],
            "norm2": norm_params(arrays, f"{at}.norm2."),
            "up": dense_params(arrays, f"{at}.mlp.{up}."),
            "down": dense_params(arrays, f"{at}.mlp.{down}."),
            "scale2": arrays[f"{at}.layer_scale2.lambda1"],
        }

    positions = arrays["embeddings.position_embeddings"][0]
    registers = arrays.get("embeddings.register_tokens", positions[None, :0])[0]
    module = DINOv2(
        width=config["hidden_size"],
        depth=config["num_hidden_layers"],
        num_heads=config["num_attention_heads"],
        hidden_width=arrays[f"encoder.layer.0.mlp.{down}.weight"].shape[1],
        patch_size=config["patch_size"],
        grid=round((len(positions) - 1) ** 0.5),
        num_registers=len(registers),
        swiglu=swiglu,
        dtype=dtype,
    )
    class_token = arrays["embeddings.cls_token"][0] + positions[:1]
    params = {
        "patches": dense_params(arrays, "embeddings.patch_embeddings.projection."),
        "positions": positions[1:].reshape(module.grid, module.grid, module.width),
        "class_and_registers": np.concatenate([class_token, registers]),
        "norm": norm_params(arrays, "layernorm."),
    }
    blocks = {f"block{index}": block(f"encoder.layer.{index}") for index in range(module.depth)}
    return module, {"params": params | blocks}
