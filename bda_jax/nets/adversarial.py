"""Generators and authenticators, for any image size and channel count."""

import dataclasses
import math
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from bda_jax.interfaces import Images, Labels
from bda_jax.nets.convolution import Conv, Maps

_Dense = partial(nn.Dense, kernel_init=nn.initializers.glorot_uniform())


def _coarse_shape(image_shape: tuple[int, ...], factor: int, width: int) -> tuple[int, int, int]:
    """`width` maps at the image's sides over `factor`, rounded up."""
    return math.ceil(image_shape[0] / factor), math.ceil(image_shape[1] / factor), width


def _to_pixels(maps: Maps, image_shape: tuple[int, ...]) -> Float[Array, "B H_out W_out C"]:
    cropped = maps[:, : image_shape[0], : image_shape[1]]
    # bfloat16 has too few values near 1 for 256 grey levels.
    return jnp.tanh(cropped.astype(jnp.promote_types(maps.dtype, jnp.float32)))


class _ConditionalBatchNorm(nn.Module):
    """Batch normalisation with a further scale and shift for each class (de Vries et al., 2017).

    Attributes:
        gain: Times the classes' parameters, which under Adam is how much faster they learn.
    """

    num_classes: int
    dtype: DTypeLike | None = None
    gain: float = 1.0

    @nn.compact
    def __call__(
        self, inputs: Float[Array, "B *rest"], labels: Labels, train: bool
    ) -> Float[Array, "B *rest"]:
        normalised = nn.BatchNorm(not train, momentum=0.9, dtype=self.dtype)(inputs)
        embed = nn.Embed(
            self.num_classes, 2 * inputs.shape[-1], self.dtype, embedding_init=nn.initializers.zeros
        )
        by_class = jnp.expand_dims(self.gain * embed(labels), range(1, inputs.ndim - 1))
        scale, shift = jnp.split(by_class, 2, -1)
        return normalised * (1 + scale) + shift


class PaperGenerator(nn.Module):
    """The generator of Tran et al. (2017), f_G of equation 11.

    Noise times a class embedding, two dense layers, two upsampling 5x5 convolutions of 256 and
    128 maps, and a 2x2 convolution to the image.

    Attributes:
        conditional: Depart from the paper, whose generator collapses on CIFAR. The embedding is
            added to the noise, and the first three layers have class-conditional batch
            normalisation. The embedding starts at half the noise's scale: at the same scale, a
            class's samples share one layout.
    """

    num_classes: int
    image_shape: tuple[int, int, int]
    dtype: DTypeLike | None = None
    conditional: bool = dataclasses.field(default=False, kw_only=True)

    @nn.compact
    def __call__(self, noise: Float[Array, "B D"], labels: Labels, train: bool = False) -> Images:
        def activate(inputs: Array) -> Array:
            if self.conditional:
                inputs = _ConditionalBatchNorm(self.num_classes, self.dtype)(inputs, labels, train)
            return nn.relu(inputs)

        init = nn.initializers.normal(0.5) if self.conditional else nn.initializers.glorot_normal()
        embedded = nn.Embed(self.num_classes, noise.shape[1], embedding_init=init)(labels)
        code = noise + embedded if self.conditional else noise * embedded
        features = activate(_Dense(1024, dtype=self.dtype)(code))
        shape = _coarse_shape(self.image_shape, 4, 128)
        maps = activate(_Dense(math.prod(shape), dtype=self.dtype)(features)).reshape(-1, *shape)
        maps = activate(Conv(256, 5, upsample=True, dtype=self.dtype)(maps))
        maps = nn.relu(Conv(128, 5, upsample=True, dtype=self.dtype)(maps))
        return _to_pixels(Conv(self.image_shape[2], 2, dtype=self.dtype)(maps), self.image_shape)


class SmallGenerator(nn.Module):
    """The paper's generator cut down for a CPU, with a class embedding beside the noise.

    Without batch normalisation, or with an embedding as large as the noise, short runs collapse
    to one image per class.
    """

    num_classes: int
    image_shape: tuple[int, int, int]
    width: int = 16
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, noise: Float[Array, "B D"], labels: Labels, train: bool = False) -> Images:
        norm = partial(nn.BatchNorm, not train, momentum=0.9, dtype=self.dtype)
        embed = nn.Embed(self.num_classes, 16, embedding_init=nn.initializers.normal(0.3))
        features = jnp.concatenate([noise, embed(labels)], axis=1)
        shape = _coarse_shape(self.image_shape, 4, 2 * self.width)
        for size in 256, math.prod(shape):
            features = nn.relu(norm()(_Dense(size, use_bias=False, dtype=self.dtype)(features)))
        upsample = partial(Conv, size=5, upsample=True, dtype=self.dtype)
        maps = nn.relu(norm()(upsample(self.width, use_bias=False)(features.reshape(-1, *shape))))
        return _to_pixels(upsample(self.image_shape[2])(maps), self.image_shape)


class FastGenerator(nn.Module):
    """A generator for a CPU that learns a hundred classes, which `SmallGenerator` does not.

    A dense layer to maps at an eighth of the image's sides, and three upsampling 3x3 convolutions.
    Every hidden layer has class-conditional batch normalisation. With a larger embedding or gain,
    a class's samples share one layout.
    """

    num_classes: int
    image_shape: tuple[int, int, int]
    width: int = 16
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, noise: Float[Array, "B D"], labels: Labels, train: bool = False) -> Images:
        def activate(maps: Array) -> Array:
            norm = _ConditionalBatchNorm(self.num_classes, self.dtype, gain=2.0)
            return nn.relu(norm(maps, labels, train))

        embed = nn.Embed(self.num_classes, 64, embedding_init=nn.initializers.normal(0.3))
        shape = _coarse_shape(self.image_shape, 8, 4 * self.width)
        dense = _Dense(math.prod(shape), use_bias=False, dtype=self.dtype)
        maps = activate(dense(jnp.concatenate([noise, embed(labels)], axis=1)).reshape(-1, *shape))
        upsample = partial(Conv, size=3, upsample=True, dtype=self.dtype)
        for width in 2 * self.width, self.width:
            maps = activate(upsample(width, use_bias=False)(maps))
        return _to_pixels(upsample(self.image_shape[2])(maps), self.image_shape)


def _projection(features: Float[Array, "B D"], labels: Labels, count: int) -> Float[Array, " B"]:
    """e_label . h (Miyato and Koyama, 2018), for `count` classes.

    Without it, only the classifier, which learns from the samples, holds them to their class.
    """
    embed = nn.Embed(count, features.shape[1], embedding_init=nn.initializers.zeros)
    return jnp.sum(embed(labels) * features, axis=1)


class PaperAuthenticator(nn.Module):
    """The authenticator of Tran et al. (2017), f_A of equation 10.

    Four 3x3 convolutions, each with a leaky ReLU and dropout, and one logit.

    Attributes:
        num_classes: If given, the logit has a projection on the label. The paper's sees no label.
    """

    dtype: DTypeLike | None = None
    num_classes: int | None = dataclasses.field(default=None, kw_only=True)

    @nn.compact
    def __call__(
        self, images: Images, train: bool = False, labels: Labels | None = None
    ) -> Float[Array, " B"]:
        maps = images
        for width, stride in (32, 2), (64, 1), (128, 2), (256, 1):
            maps = nn.leaky_relu(Conv(width, 3, stride, dtype=self.dtype)(maps), 0.3)
            maps = nn.Dropout(0.3)(maps, not train)
        features = maps.reshape(len(maps), -1)
        logits = _Dense(1)(features)[:, 0]
        if self.num_classes is None:
            return logits
        if labels is None:
            raise ValueError("expected labels, since the authenticator has num_classes")
        return logits + _projection(features, labels, self.num_classes)


class SmallAuthenticator(nn.Module):
    """A small authenticator for a CPU, which also sees each image's label.

    Three strided convolutions to features h, and the logit (w + e_label) . h + b.
    """

    num_classes: int
    width: int = 16
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, images: Images, labels: Labels) -> Float[Array, " B"]:
        maps = images
        for multiple, size in (1, 5), (2, 3), (4, 3):
            maps = nn.leaky_relu(Conv(multiple * self.width, size, 2, dtype=self.dtype)(maps), 0.2)
        features = maps.reshape(len(maps), -1)
        return _Dense(1)(features)[:, 0] + _projection(features, labels, self.num_classes)


class OutlineAuthenticator(nn.Module):
    """A `SmallAuthenticator` of an image's middle, in grey, at low resolution and unit contrast.

    It sees only a warp's geometry. Interpolation blur, repeated edges and changes of tone would
    identify every warp, though they do a classifier no harm.
    """

    num_classes: int
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, images: Images, labels: Labels) -> Float[Array, " B"]:
        count, height, width, _ = images.shape
        cell = max(min(height, width) // 14, 1)
        rows, columns = (max(round(0.75 * side / cell), 1) for side in (height, width))
        top, left = (height - rows * cell) // 2, (width - columns * cell) // 2
        middle = images[:, top : top + rows * cell, left : left + columns * cell].mean(axis=3)
        coarse = middle.reshape(count, rows, cell, columns, cell, 1).mean(axis=(2, 4))
        coarse -= coarse.mean(axis=(1, 2), keepdims=True)
        # The floor keeps a flat image, and its gradient, finite.
        spread = jnp.sqrt(jnp.square(coarse).mean(axis=(1, 2), keepdims=True) + 0.01)
        return SmallAuthenticator(self.num_classes, 8, self.dtype)(coarse / spread, labels)
