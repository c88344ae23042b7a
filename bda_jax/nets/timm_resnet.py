"""ResNet18 as the timm library (Wightman, 2019) defines it, to take its pretrained weights."""

from collections.abc import Mapping

import flax.linen as nn
import numpy as np
from jax.typing import DTypeLike

from bda_jax.interfaces import Images, Params
from bda_jax.nets.convolution import Maps, NewMaps
from bda_jax.nets.tokens import IMAGENET, PixelStatistics, Tokens


class TimmResNet18(nn.Module):
    """Gives the four stages' `Tokens`: the maps, with their mean as the class token.

    Batch normalisation is folded into the convolutions, so it stays frozen in fine-tuning.
    """

    width: int = 64
    dtype: DTypeLike | None = None
    statistics: PixelStatistics = IMAGENET

    @nn.compact
    def __call__(self, images: Images) -> tuple[Tokens, ...]:
        def conv(name: str, maps: Maps, features: int, size: int, stride: int = 1) -> NewMaps:
            # PyTorch pads both sides alike, which SAME does not under a stride.
            layer = nn.Conv(features, (size, size), stride, size // 2, dtype=self.dtype, name=name)
            return layer(maps)

        maps = nn.relu(conv("conv1", self.statistics.normalised(images), self.width, 7, 2))
        maps = nn.max_pool(maps, (3, 3), (2, 2), ((1, 1), (1, 1)))
        stages = []
        for stage in range(4):
            features = self.width * 2**stage
            for block, stride in enumerate((2 if stage else 1, 1)):
                at = f"layer{stage + 1}.{block}"
                residual = nn.relu(conv(f"{at}.conv1", maps, features, 3, stride))
                residual = conv(f"{at}.conv2", residual, features, 3)
                if stride > 1:
                    maps = conv(f"{at}.downsample.0", maps, features, 1, stride)
                maps = nn.relu(maps + residual)
            tokens = maps.astype(np.float32)
            stages.append(Tokens(tokens.mean(axis=(1, 2)), tokens))
        return tuple(stages)


def from_timm(
    arrays: Mapping[str, np.ndarray], dtype: DTypeLike | None
) -> tuple[TimmResNet18, Params]:
    """The module and its variables, from a checkpoint of timm's."""

    def folded(conv: str) -> Params:
        norm = conv.replace("conv", "bn").replace("downsample.0", "downsample.1")
        scale = arrays[f"{norm}.weight"] / np.sqrt(arrays[f"{norm}.running_var"] + 1e-5)
        return {
            "kernel": arrays[f"{conv}.weight"].transpose(2, 3, 1, 0) * scale,
            "bias": arrays[f"{norm}.bias"] - arrays[f"{norm}.running_mean"] * scale,
        }

    convs = [name.removesuffix(".weight") for name, array in arrays.items() if array.ndim == 4]
    module = TimmResNet18(len(arrays["conv1.weight"]), dtype)
    return module, {"params": {conv: folded(conv) for conv in convs}}
