"""Classifiers without residual connections."""

import flax.linen as nn
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from bda_jax.interfaces import Images
from bda_jax.nets.convolution import Conv
from bda_jax.nets.resnets import normalised_layers


class SmallCNN(nn.Module):
    """A classifier for minutes on a CPU: strided convolutions down to 4x4, and a dense layer."""

    num_classes: int
    width: int = 24
    dropout_rate: float = 0.1
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, images: Images, train: bool = False) -> Float[Array, "B K"]:
        conv, norm = normalised_layers(train, self.dtype)
        maps = nn.relu(norm()(conv(self.width, 5, 2)(images)))
        while max(maps.shape[1:3]) > 4:
            maps = nn.relu(norm()(conv(2 * self.width, 3, 2)(maps)))
        features = nn.Dense(128, use_bias=False, dtype=self.dtype)(maps.reshape(len(maps), -1))
        features = nn.Dropout(self.dropout_rate)(nn.relu(norm()(features)), not train)
        return nn.Dense(self.num_classes)(features)


class DropoutCNN(nn.Module):
    """The baseline of Dutordoir et al. (2020): two pooled 5x5 convolutions and a dense layer."""

    num_classes: int
    width: int = 32
    dropout_rate: float = 0.5
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, images: Images, train: bool = False) -> Float[Array, "B K"]:
        maps = images
        for width in self.width, 2 * self.width:
            maps = nn.relu(Conv(width, 5, dtype=self.dtype)(maps))
            maps = nn.max_pool(maps, (2, 2), (2, 2), "SAME")
        dense = nn.Dense(32 * self.width, dtype=self.dtype)
        features = nn.relu(dense(maps.reshape(len(maps), -1)))
        return nn.Dense(self.num_classes)(nn.Dropout(self.dropout_rate)(features, not train))
