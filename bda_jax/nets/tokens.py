"""What a pretrained backbone takes and gives."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float


class Tokens(NamedTuple):
    """One layer's features: of the whole image, and of each patch in its place."""

    class_token: Float[Array, "B D"]
    patch_tokens: Float[Array, "B rows cols D"]


class PixelStatistics(NamedTuple):
    """Each channel's mean and deviation in a backbone's training, for pixels in [0, 1]."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def normalised(self, images: Float[Array, "B H W C"]) -> Float[Array, "B H W 3"]:
        """Grey or colour pixels in [-1, 1], as the backbone takes them."""
        if images.shape[3] not in (1, 3):
            raise ValueError(f"expected images of 1 or 3 channels, given shape {images.shape}")
        return ((images + 1) / 2 - jnp.array(self.mean)) / jnp.array(self.deviation)


IMAGENET = PixelStatistics((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
