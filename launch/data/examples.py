"""Prepared images, with all that is known of each from the reader to the report."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Int, Shaped, UInt8, UInt64

from launch.data.arrays import DECODER, ImageForm, Split
from launch.data.intensities import PixelRange

Pixels = UInt8[np.ndarray, "N H W C"]


def digests_of(images: Pixels) -> UInt64[np.ndarray, " N"]:
    hashes = (hashlib.blake2b(image.tobytes(), digest_size=8).digest() for image in images)
    return np.frombuffer(b"".join(hashes), "<u8")


@dataclasses.dataclass(frozen=True)
class Examples:
    """Each field has a row for each image.

    Attributes:
        labels: A class's index, or -1 for none.
        ids: A file's name, or else the image's row number in its source.
        digests: A hash of the prepared pixels.
        groups: Shared by one patient's or object's images, and by near copies, across splits.
        is_random: False for an image that a model chose to have labelled. Those are no fair sample.
    """

    images: Pixels
    labels: Int[np.ndarray, " N"]
    ids: Shaped[np.ndarray, " N"]
    digests: UInt64[np.ndarray, " N"]
    groups: Int[np.ndarray, " N"]
    is_random: Bool[np.ndarray, " N"]

    @classmethod
    def of(
        cls,
        images: Pixels,
        labels: Int[np.ndarray, " N"] | None = None,
        ids: Sequence[str] | None = None,
        is_random: Bool[np.ndarray, " N"] | None = None,
    ) -> Self:
        """Each image is a group of its own."""
        rows = np.arange(len(images))
        return cls(
            images,
            np.full(len(rows), -1, np.int32) if labels is None else labels,
            np.array(rows.astype(str) if ids is None else ids, object),
            digests_of(images),
            rows,
            rows >= 0 if is_random is None else is_random,
        )

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(*(column[rows] for column in vars(self).values()))

    @property
    def split(self) -> Split:
        return Split(self.images, self.labels)


class Description(NamedTuple):
    """What a workdir records of its data: enough to build the models and prepare new images.

    Attributes:
        class_labels: The classes' labels as the source saved them.
        pixel_range: The black and white of arrays and of files with more than 8 bits.
        former_reading: The earlier workdir format whose way of reading files the run keeps, or 0.
    """

    class_names: tuple[str, ...]
    class_labels: tuple[str, ...]
    class_counts: tuple[int, ...]
    image_shape: tuple[int, int, int]
    pixel_range: PixelRange
    fingerprint: str
    former_reading: int = 0
    num_unlabelled: int = 0
    unlabelled_fingerprint: str = ""
    is_split_by_group: bool = True

    @property
    def form(self) -> ImageForm:
        return ImageForm(self.image_shape, self.pixel_range, self.former_reading or DECODER)


class Dataset(NamedTuple):
    """`masks` are the files that mark defects, by the id of their image."""

    train: Examples
    val: Examples
    test: Examples
    description: Description
    pool: Examples | None = None
    masks: Mapping[str, tuple[Path, ...]] = {}

    def column(self, name: str) -> np.ndarray:
        """That field of the training, validation and test images, in turn."""
        return np.concatenate([getattr(part, name) for part in self[:3]])

    def is_seen(self, examples: Examples) -> Bool[np.ndarray, " N"]:
        """Whether each shares its group with a training image."""
        return np.isin(examples.groups, self.train.groups)

    def unseen(self, examples: Examples) -> Examples:
        """Those that a score may rest on."""
        return examples.take(~self.is_seen(examples) & examples.is_random)
