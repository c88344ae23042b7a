"""Tran et al.'s (2017) two classifiers and a WideResNet, for any image size and channels."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import flax.linen as nn
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from bda_jax.interfaces import Images
from bda_jax.nets.convolution import Conv, Maps, NewMaps


def normalised_layers(
    train: bool, dtype: DTypeLike | None
) -> tuple[Callable[..., Conv], Callable[[], nn.BatchNorm]]:
    """Constructors for a convolution that batch normalisation follows, and for that."""
    return (
        partial(Conv, use_bias=False, kernel_init=nn.initializers.he_normal(), dtype=dtype),
        partial(nn.BatchNorm, use_running_average=not train, momentum=0.9, dtype=dtype),
    )


def _max_pool(maps: Maps) -> NewMaps:
    return nn.max_pool(maps, (3, 3), (2, 2), "SAME")


class ResNet18(nn.Module):
    """Four stages of two basic blocks (He et al., 2016), with `width` maps in the first.

    The "imagenet" stem, a 7x7 convolution of stride 2 and a max-pool, is the paper's. The "cifar"
    stem is a 3x3 convolution that keeps the resolution, for about 15 times the arithmetic.
    """

    num_classes: int
    stem: Literal["imagenet", "cifar"] = "imagenet"
    width: int = 64
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, images: Images, train: bool = False) -> Float[Array, "B K"]:
        conv, norm = normalised_layers(train, self.dtype)
        if self.stem == "imagenet":
            maps = _max_pool(nn.relu(norm()(conv(self.width, 7, 2)(images))))
        elif self.stem == "cifar":
            maps = nn.relu(norm()(conv(self.width, 3)(images)))
        else:
            raise ValueError(f"expected stem 'imagenet' or 'cifar', given {self.stem!r}")
        for stage in range(4):
            features = self.width * 2**stage
            for stride in (2 if stage else 1, 1):
                residual = nn.relu(norm()(conv(features, 3, stride)(maps)))
                residual = norm()(conv(features, 3)(residual))
                if stride > 1:
                    maps = norm()(conv(features, 1, stride)(maps))
                maps = nn.relu(maps + residual)
        return nn.Dense(self.num_classes)(maps.mean(axis=(1, 2)))


class ResNetpa(nn.Module):
    """The pre-activation ResNet that Tran et al. (2017) use as a classifier.

    A 3x3 stem of stride 2, then pre-activation bottlenecks of width, width/4, width/4, width.
    """

    num_classes: int
    width: int = 128
    num_blocks: int = 25
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, images: Images, train: bool = False) -> Float[Array, "B K"]:
        conv, norm = normalised_layers(train, self.dtype)
        maps = conv(self.width, 3, 2)(images)
        for _ in range(self.num_blocks):
            residual = maps
            for features, size in (self.width // 4, 1), (self.width // 4, 3), (self.width, 1):
                residual = conv(features, size)(nn.relu(norm()(residual)))
            maps += residual
        return nn.Dense(self.num_classes)(nn.relu(norm()(maps)).mean(axis=(1, 2)))


class WideResNet(nn.Module):
    """WRN-depth-width (Zagoruyko and Komodakis, 2016): three stages of pre-activation blocks."""

    num_classes: int
    depth: int = 28
    widen_factor: int = 2
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, images: Images, train: bool = False) -> Float[Array, "B K"]:
        if self.depth < 10 or self.depth % 6 != 4:
            raise ValueError(f"expected a WideResNet depth of 10, 16, 22, ..., given {self.depth}")
        conv, norm = normalised_layers(train, self.dtype)
        maps = conv(16, 3)(images)
        for stage in range(3):
            features = 16 * self.widen_factor * 2**stage
            for block in range(self.depth // 6):
                stride, activated = 2 if stage and not block else 1, nn.relu(norm()(maps))
                residual = conv(features, 3, stride)(activated)
                residual = conv(features, 3)(nn.relu(norm()(residual)))
                if residual.shape != maps.shape:
                    maps = conv(features, 1, stride)(activated)
                maps += residual
        return nn.Dense(self.num_classes)(nn.relu(norm()(maps)).mean(axis=(1, 2)))
