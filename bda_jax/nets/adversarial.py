"""Generators and authenticators, for any image size and channel count."""

import math
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from bda_jax.interfaces import Images, Labels
from bda_jax.nets.convolution import Conv, Maps

_Dense = partial(nn.Dense, kernel_init=nn.initializers.glorot_uniform())


def _quarter_maps(
    features: Float[Array, "B D"], image_shape: tuple[int, ...], width: int, dtype: DTypeLike | None
) -> Maps:
    """A dense layer to `width` maps at a quarter of the image's sides, rounded up."""
    shape = (math.ceil(image_shape[0] / 4), math.ceil(image_shape[1] / 4), width)
    return nn.relu(_Dense(math.prod(shape), dtype=dtype)(features)).reshape(-1, *shape)


def _to_pixels(maps: Maps, image_shape: tuple[int, ...]) -> Images:
    cropped = maps[:, : image_shape[0], : image_shape[1]]
    # bfloat16 has too few values near 1 for 256 grey levels.
    return jnp.tanh(cropped.astype(jnp.promote_types(maps.dtype, jnp.float32)))


class PaperGenerator(nn.Module):
    """The generator of Tran et al. (2017), f_G of equation 11.

    Noise times a class embedding, two dense layers, two upsampling 5x5 convolutions of 256 and
    128 maps, and a 2x2 convolution to the image.
    """

    num_classes: int
    image_shape: tuple[int, int, int]
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, noise: Float[Array, "B D"], labels: Labels) -> Images:
        embed = nn.Embed(
            self.num_classes, noise.shape[1], embedding_init=nn.initializers.glorot_normal()
        )
        features = nn.relu(_Dense(1024, dtype=self.dtype)(noise * embed(labels)))
        maps = _quarter_maps(features, self.image_shape, 128, self.dtype)
        for width in 256, 128:
            maps = nn.relu(Conv(width, 5, upsample=True, dtype=self.dtype)(maps))
        return _to_pixels(Conv(self.image_shape[2], 2, dtype=self.dtype)(maps), self.image_shape)


class SmallGenerator(nn.Module):
    """The paper's generator cut down for a CPU, with a class embedding beside the noise.

    The embedding is kept small: one that outweighs the noise invites a collapse to one image
    per class.
    """

    num_classes: int
    image_shape: tuple[int, int, int]
    width: int = 16
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, noise: Float[Array, "B D"], labels: Labels) -> Images:
        embed = nn.Embed(self.num_classes, 16, embedding_init=nn.initializers.normal(1.0))
        code = jnp.concatenate([noise, embed(labels)], axis=1)
        features = nn.relu(_Dense(256, dtype=self.dtype)(code))
        maps = _quarter_maps(features, self.image_shape, 2 * self.width, self.dtype)
        maps = nn.relu(Conv(self.width, 5, upsample=True, dtype=self.dtype)(maps))
        maps = Conv(self.image_shape[2], 5, upsample=True, dtype=self.dtype)(maps)
        return _to_pixels(maps, self.image_shape)


class ConvAuthenticator(nn.Module):
    """The authenticator of Tran et al. (2017), f_A of equation 10. It does not see the label.

    3x3 convolutions, each with a leaky ReLU and dropout, and one logit. The defaults are the
    paper's.
    """

    widths: tuple[int, ...] = (32, 64, 128, 256)
    strides: tuple[int, ...] = (2, 1, 2, 1)
    dropout_rate: float = 0.3
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, images: Images, train: bool = False) -> Float[Array, " B"]:
        maps = images
        for width, stride in zip(self.widths, self.strides, strict=True):
            maps = nn.leaky_relu(Conv(width, 3, stride, dtype=self.dtype)(maps), 0.3)
            maps = nn.Dropout(self.dropout_rate)(maps, not train)
        return _Dense(1)(maps.reshape(len(maps), -1))[:, 0]
