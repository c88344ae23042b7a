"""What a pretrained backbone takes and gives."""

from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


class Tokens(NamedTuple):
    """One layer's features: of the whole image, and of each patch in its place."""

    class_token: Float[Array, "B D"]
    patch_tokens: Float[Array, "B rows cols D"]


@runtime_checkable
class TokenNetwork(Protocol):
    """A Flax module, or anything else with its `apply`.

    It may have a `patch_size`, of which an image's sides must be multiples, or else an
    `input_size`, which is the only height and width that it takes.
    """

    def apply(self, variables: Any, images: Any, /) -> Any:
        """Return each layer's `Tokens`, first to last, for images in [-1, 1]."""


class PixelStatistics(NamedTuple):
    """Each channel's mean and deviation in a backbone's training, for pixels in [0, 1]."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    @classmethod
    def of(cls, mean: Any, deviation: Any) -> Self:
        """From one value or three of each. Others raise a ValueError."""
        given = [np.array(values, float).ravel() for values in (mean, deviation)]
        if not all(len(x) in (1, 3) and np.isfinite(x).all() for x in given) or min(given[1]) <= 0:
            raise ValueError(
                "expected 1 or 3 means and positive deviations of pixels, "
                f"given {mean} and {deviation}"
            )
        return cls(*(tuple(np.broadcast_to(x, 3).tolist()) for x in given))

    def normalised(self, images: Float[Array, "B H W C"]) -> Float[Array, "B H W 3"]:
        """Grey or colour pixels in [-1, 1], as the backbone takes them."""
        if images.shape[3] not in (1, 3):
            raise ValueError(f"expected images of 1 or 3 channels, given shape {images.shape}")
        return ((images + 1) / 2 - jnp.array(self.mean)) / jnp.array(self.deviation)


IMAGENET = PixelStatistics((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
