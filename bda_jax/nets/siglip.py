"""SigLIP (Zhai et al., 2023), which embeds images and texts in one space."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from bda_jax.interfaces import Images, Params
from bda_jax.nets.tokens import PixelStatistics, Tokens
from bda_jax.nets.transformer import (
    Block,
    attention,
    dense,
    dense_params,
    embedded_patches,
    interpolated,
    norm_params,
)

TEXT_PREFIXES = "text_model.", "logit_"
"""How the names of a checkpoint's arrays start, if only `TextTower` needs them."""
STATISTICS = PixelStatistics((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))


class _Tower(nn.Module):
    """The defaults are the base model's."""

    width: int = 768
    depth: int = 12
    num_heads: int = 12
    hidden_width: int = 3072
    dtype: DTypeLike | None = None

    @nn.nowrap
    def _layers(self, tokens: Float[Array, "B T D"]) -> list[Float[Array, "B T D"]]:
        """Every block's tokens, through the final normalisation."""
        block = partial(Block, self.num_heads, self.hidden_width, nn.gelu, dtype=self.dtype)
        norm, layers = nn.LayerNorm(name="norm"), []
        for index in range(self.depth):
            tokens = block(name=f"block{index}")(tokens)
            layers.append(norm(tokens))
        return layers


class SigLIP(_Tower):
    """SigLIP's image encoder, which gives every block's `Tokens` for images of any size.

    The last block's class token is the image's embedding, pooled by attention. An earlier one's is
    its mean patch token. `grid` is the side of the learned position embeddings.
    """

    patch_size: int = 16
    grid: int = 14
    statistics: PixelStatistics = STATISTICS

    @nn.compact
    def __call__(self, images: Images) -> tuple[Tokens, ...]:
        pixels = self.statistics.normalised(images)
        patches = embedded_patches(pixels, self.patch_size, self.width, self.dtype)
        shape = self.grid, self.grid, self.width
        positions = self.param("positions", nn.initializers.normal(0.02), shape)
        patches += interpolated(positions, *patches.shape[1:3])
        layers = self._layers(jax.lax.collapse(patches, 1, 3))
        pooled = [tokens.mean(axis=1) for tokens in layers[:-1]] + [self._pooled(layers[-1])]
        return tuple(map(Tokens, pooled, (tokens.reshape(patches.shape) for tokens in layers)))

    @nn.nowrap
    def _pooled(self, tokens: Float[Array, "B T D"]) -> Float[Array, "B D"]:
        """One learned query attends to the tokens, and an MLP follows."""
        (count, length, width), dtype = tokens.shape, self.dtype
        heads = self.num_heads, width // self.num_heads
        query = self.param("query", nn.initializers.normal(0.02), (width,))
        query = jnp.broadcast_to(query.reshape(heads)[:, None], (count, heads[0], 1, heads[1]))
        pairs = dense("kv", 2 * width, tokens.reshape(count * length, width), dtype)
        key, value = pairs.reshape(count, length, 2, *heads).transpose(2, 0, 3, 1, 4)
        pooled = attention(query, key, value, dtype).reshape(count, width)
        pooled = dense("projection", width, pooled, dtype)
        hidden = dense("up", self.hidden_width, nn.LayerNorm(name="norm2")(pooled), dtype)
        return pooled + dense("down", width, nn.gelu(hidden), dtype)


class TextTower(_Tower):
    """Each text's embedding, of norm 1, from token ids that are padded to `length`."""

    vocabulary_size: int = 32000
    length: int = 64
    num_outputs: int = 768

    @nn.compact
    def __call__(self, ids: Int[Array, "B T"]) -> Float[Array, "B E"]:
        positions = self.param("positions", nn.initializers.normal(0.02), (self.length, self.width))
        tokens = nn.Embed(self.vocabulary_size, self.width, name="words")(ids) + positions
        return _unit(dense("head", self.num_outputs, self._layers(tokens)[-1][:, -1], self.dtype))


def _unit(vectors: Float[Array, "B E"]) -> Float[Array, "B E"]:
    return vectors / jnp.linalg.norm(vectors, axis=1, keepdims=True)


def image_embeddings(module: SigLIP, variables: Params, images: Images) -> Float[Array, "B E"]:
    """Of norm 1. Images in [-1, 1] are squashed to the model's square, as in its training."""
    side = module.grid * module.patch_size
    squashed = jax.image.resize(images, (images.shape[0], side, side, images.shape[3]), "cubic")
    layers: Any = module.apply(variables, squashed.clip(-1, 1))
    return _unit(layers[-1].class_token)


def _tower(
    config: Mapping[str, Any], arrays: Mapping[str, np.ndarray], tower: str
) -> tuple[dict[str, Any], Params]:
    """A tower's sizes, and its blocks' parameters. A config leaves out the base model's values."""
    if (activation := config.get("hidden_act", "gelu_pytorch_tanh")) != "gelu_pytorch_tanh":
        raise ValueError(f"expected SigLIP's own activation, given {activation!r}")

    def block(at: str) -> Params:
        return {
            "norm1": norm_params(arrays, f"{at}.layer_norm1."),
            "qkv": dense_params(arrays, *(f"{at}.self_attn.{x}_proj." for x in "qkv")),
            "projection": dense_params(arrays, f"{at}.self_attn.out_proj."),
            "norm2": norm_params(arrays, f"{at}.layer_norm2."),
            "up": dense_params(arrays, f"{at}.mlp.fc1."),
            "down": dense_params(arrays, f"{at}.mlp.fc2."),
        }

    sizes = {
        "width": config.get("hidden_size", _Tower.width),
        "depth": config.get("num_hidden_layers", _Tower.depth),
        "num_heads": config.get("num_attention_heads", _Tower.num_heads),
        "hidden_width": config.get("intermediate_size", _Tower.hidden_width),
    }
    return sizes, {f"block{n}": block(f"{tower}.encoder.layers.{n}") for n in range(sizes["depth"])}


def from_transformers(
    config: Mapping[str, Any], arrays: Mapping[str, np.ndarray], dtype: DTypeLike | None
) -> tuple[SigLIP, Params]:
    """The vision tower and its variables, from a checkpoint of the `transformers` library."""
    vision, head = config["vision_config"], "vision_model.head"
    sizes, blocks = _tower(vision, arrays, "vision_model")
    positions = arrays["vision_model.embeddings.position_embedding.weight"]
    grid, width = math.isqrt(len(positions)), sizes["width"]
    patch_size = vision.get("patch_size", SigLIP.patch_size)
    qkv = dense_params(arrays, f"{head}.attention.in_proj_")
    params = {
        "patches": dense_params(arrays, "vision_model.embeddings.patch_embedding."),
        "positions": positions.reshape(grid, grid, width),
        "norm": norm_params(arrays, "vision_model.post_layernorm."),
        "query": (arrays[f"{head}.probe"].ravel() @ qkv["kernel"] + qkv["bias"])[:width],
        "kv": {name: array[..., width:] for name, array in qkv.items()},
        "projection": dense_params(arrays, f"{head}.attention.out_proj."),
        "norm2": norm_params(arrays, f"{head}.layernorm."),
        "up": dense_params(arrays, f"{head}.mlp.fc1."),
        "down": dense_params(arrays, f"{head}.mlp.fc2."),
    }
    module = SigLIP(**sizes, patch_size=patch_size, grid=grid, dtype=dtype)
    return module, {"params": params | blocks}


def text_tower(
    config: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> tuple[TextTower, Params, float]:
    """The text tower, its variables, and the factor that turns a cosine into a logit."""
    sizes, blocks = _tower(config["text_config"], arrays, "text_model")
    words = arrays["text_model.embeddings.token_embedding.weight"]
    params = {
        "words": {"embedding": words},
        "positions": arrays["text_model.embeddings.position_embedding.weight"],
        "norm": norm_params(arrays, "text_model.final_layer_norm."),
        "head": dense_params(arrays, "text_model.head."),
    }
    module = TextTower(
        **sizes,
        vocabulary_size=len(words),
        length=len(params["positions"]),
        num_outputs=len(params["head"]["bias"]),
    )
    return module, {"params": params | blocks}, math.exp(arrays["logit_scale"].item())
