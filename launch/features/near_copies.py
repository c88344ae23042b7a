"""The near copies that a backbone's tokens show, and the pixels did not."""

import numpy as np
from jaxtyping import Int

from bda_jax.metrics import copies
from launch.configs import RunConfig
from launch.data import grouping
from launch.data.examples import Dataset
from launch.data.pixels import Pixels, digests_of
from launch.features.encoders import Encoder


def settled(data: Dataset, config: RunConfig, encoder: Encoder) -> Dataset:
    """Return the data with their final groups.

    This follows the split, so that only the images that a run uses go through its backbone.
    """
    tokens = encoder.pooled(data.column("images")) if config.near_copies else None
    if tokens is None:
        return data
    return data.with_parts(grouping.with_tokens(data.parts, tokens))


def of_unlabelled(images: Pixels, config: RunConfig, encoder: Encoder) -> Int[np.ndarray, " N"]:
    """Return a group for each image."""
    tokens = encoder.pooled(images) if config.near_copies else None
    return by_layouts(images, None if tokens is None else copies.layouts_of(tokens), config)


def by_layouts(
    images: Pixels, layouts: copies.Layouts | None, config: RunConfig
) -> Int[np.ndarray, " N"]:
    """`of_unlabelled`, given what is needed of any tokens."""
    if not config.near_copies:
        return copies.joined(digests_of(images))
    groups = copies.pixel_copies(images)
    return groups if layouts is None else copies.joined(groups, copies.layout_copies(layouts))
