"""The near copies that a backbone's tokens show, and the pixels did not."""

from bda_jax.heads.fit import Inputs
from bda_jax.metrics import copies
from launch.configs import RunConfig
from launch.data import grouping
from launch.data.examples import Dataset, Pixels
from launch.features.encoders import Encoder, TokenEncoder


def pooled_tokens(encoder: Encoder, images: Pixels) -> Inputs | None:
    """The tokens in which to look for near copies, if the encoder has such."""
    if isinstance(encoder, TokenEncoder) and (pooled := encoder.backbone.pooled):
        return encoder.tokens(images, pooled)
    return None


def settled(data: Dataset, config: RunConfig, encoder: Encoder) -> Dataset:
    """Return the data with their final groups.

    This follows the split, so that only the images that a run uses go through its backbone.
    """
    tokens = pooled_tokens(encoder, data.column("images"))
    if tokens is None:
        return data
    return data.with_parts(grouping.with_copies(data.parts, copies.token_copies(tokens)))
