"""Classifiers without residual connections."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from bda_jax.interfaces import Images
from bda_jax.nets.convolution import Conv, Filters
from bda_jax.nets.pooling import max_pool
from bda_jax.nets.resnets import normalised_layers
from bda_jax.nets.whitening import WhiteningStem

_FAST_LAYERS = (1, True), (2, True), (2, False), (4, True), (4, False), (8, False)
"""Each convolution's maps, in multiples of the width, and whether a max-pool follows it."""
_FEATURE_SCALE = 0.25
"""Maxima of normalised maps are large, and would make the logits and their steps too large."""


def _near_identity(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike) -> Filters:
    """The first filters each pass one input map on, and any others are small and random."""
    filters = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")(key, shape, dtype)
    passed = min(shape[2:])
    identity = (
        jnp.zeros_like(filters[..., :passed]).at[1, 1, :passed].set(jnp.eye(passed, dtype=dtype))
    )
    return jnp.concatenate([identity, filters[..., passed:]], axis=-1)


class FastCNN(nn.Module):
    """A convolutional network that trains quickly, after Jordan (2024). Train it with `muon`.

    A `WhiteningStem`; six 3x3 convolutions that start near the identity, three of them pooled, each
    with batch normalisation and GELU; then each map's maximum, and a linear layer. Pooling comes
    earlier than in Jordan's network, which saves about a third of the time.

    Attributes:
        width: The first convolution's maps. The last has eight times as many.
    """

    num_classes: int
    width: int = 32
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, images: Images, train: bool = False) -> Float[Array, "B K"]:
        maps = WhiteningStem(dtype=self.dtype)(images)
        for multiple, is_pooled in _FAST_LAYERS:
            maps = Conv(
                multiple * self.width,
                3,
                use_bias=False,
                kernel_init=_near_identity,
                dtype=self.dtype,
            )(maps)
            norm = nn.BatchNorm(not train, momentum=0.8, use_scale=False, dtype=self.dtype)
            maps = nn.gelu(norm(max_pool(maps) if is_pooled else maps))
        return nn.Dense(self.num_classes)(_FEATURE_SCALE * maps.max(axis=(1, 2)))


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
    has_batch_statistics = False

    @nn.compact
    def __call__(self, images: Images, train: bool = False) -> Float[Array, "B K"]:
        maps = images
        for width in self.width, 2 * self.width:
            maps = nn.relu(Conv(width, 5, dtype=self.dtype)(maps))
            maps = nn.max_pool(maps, (2, 2), (2, 2), "SAME")
        dense = nn.Dense(32 * self.width, dtype=self.dtype)
        features = nn.relu(dense(maps.reshape(len(maps), -1)))
        return nn.Dense(self.num_classes)(nn.Dropout(self.dropout_rate)(features, not train))
