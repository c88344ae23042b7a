"""The images of another source that copy training images, found without holding any pixels."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, UInt64

from bda_jax.metrics import copies
from launch.data import grouping
from launch.data.examples import Examples, Pixels, digests_of
from launch.features.encoders import Encoder
from launch.runtime import console


class Sketches(NamedTuple):
    """All that the search for copies reads of some images: up to 8 kB of each.

    Attributes:
        thumbnails: None if only exact copies are sought.
        layouts: Of the tokens, if those are searched too.
    """

    digests: UInt64[np.ndarray, " N"]
    is_blank: Bool[np.ndarray, " N"]
    thumbnails: Float[np.ndarray, "N S S"] | None
    layouts: copies.Layouts | None

    def take(self, rows: slice) -> "Sketches":
        return jax.tree.map(lambda column: column[rows], self)

    def pixel_copies(self, labels: Int[np.ndarray, " N"]) -> Int[np.ndarray, " N"]:
        hashes = self.digests.view(np.int64)
        if self.thumbnails is None:
            return copies.joined(hashes)
        return copies.thumbnail_copies(hashes, self.thumbnails.__getitem__, labels)


class Sketcher:
    """Fills the `sketches` of `count` images, a batch at a time. `encoder` gives any tokens."""

    def __init__(self, count: int, near_copies: bool, encoder: Encoder | None) -> None:
        self._count, self._near_copies, self._encoder = count, near_copies, encoder
        self._filled = 0
        self.sketches: Any = None

    def add(self, images: Pixels) -> None:
        thumbnails = layouts = None
        if self._near_copies:
            thumbnails = copies.thumbnails_of(images, np.arange(len(images)))
            tokens = self._encoder.pooled(images) if self._encoder else None
            layouts = None if tokens is None else copies.layouts_of(tokens)
        new = Sketches(digests_of(images), copies.is_blank(images), thumbnails, layouts)
        if self.sketches is None:
            self.sketches = jax.tree.map(
                lambda x: np.empty((self._count, *x.shape[1:]), x.dtype), new
            )
        for whole, part in zip(*map(jax.tree.leaves, (self.sketches, new)), strict=True):
            whole[self._filled : self._filled + len(images)] = part
        self._filled += len(images)


def grouped(examples: Examples, names: np.ndarray | None, sketches: Sketches) -> Examples:
    """Group a source's images by the text that it gives for each, and by their pixels."""
    parts = grouping.by_names([dataclasses.replace(examples, digests=sketches.digests)], [names])
    return grouping.with_copies(parts, sketches.pixel_copies, sketches.is_blank)[0]


def by_copies(train: Examples, examples: Examples, sketches: Sketches) -> Bool[np.ndarray, " N"]:
    """Whether each of `examples` shares a group with a copy or a near copy of one of `train`.

    `sketches` are those of both in turn.
    """
    apart = [train.groups.astype(str), (-1 - examples.groups).astype(str)]
    parts = grouping.by_names([train, examples], apart)
    with console.muted():
        parts = grouping.with_copies(parts, sketches.pixel_copies, sketches.is_blank)
    if layouts := sketches.layouts:
        parts = grouping.with_copies(
            parts, lambda labels: copies.layout_copies(layouts, labels), sketches.is_blank
        )
    return np.isin(parts[1].groups, parts[0].groups)


def by_digests(known: UInt64[np.ndarray, " M"], examples: Examples) -> Bool[np.ndarray, " N"]:
    """Whether each of `examples` shares a group with an exact copy of a `known` image."""
    return np.isin(examples.groups, examples.groups[np.isin(examples.digests, known)])
