"""Prepared images, with all that is known of each from the reader to the report."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped, UInt64

from launch.data import arrays
from launch.data.arrays import DECODER, ImageForm, Images, Raw, Split
from launch.data.files import as_text
from launch.data.intensities import PixelRange
from launch.data.pixels import Pixels, digests_of, taken


def column_of(values: Sequence[Any]) -> Shaped[np.ndarray, " N"]:
    """An array of Python's objects, even if those are tuples."""
    return np.fromiter(values, object, len(values))


@dataclasses.dataclass(frozen=True)
class Examples:
    """Each field has a row for each image.

    Attributes:
        labels: A class's index, or -1 for none.
        ids: A file's name, or else the image's row number in its source.
        digests: A hash of the prepared pixels.
        groups: Shared by one patient's or object's images, and by near copies, across splits.
        is_random: False for an image that a model chose to have labelled. Those are no fair sample.
        files: The image's file, or None.
        masks: The files that mark its defects.
        targets: The number that a model of one class learns to predict, or else NaN.
    """

    images: Pixels
    labels: Int[np.ndarray, " N"]
    ids: Shaped[np.ndarray, " N"]
    digests: UInt64[np.ndarray, " N"]
    groups: Int[np.ndarray, " N"]
    is_random: Bool[np.ndarray, " N"]
    files: Shaped[np.ndarray, " N"]
    masks: Shaped[np.ndarray, " N"]
    targets: Float[np.ndarray, " N"]

    @classmethod
    def of(cls, images: Pixels, labels: Int[np.ndarray, " N"] | None = None) -> Self:
        """Number the images, and make each a group of its own."""
        rows = np.arange(len(images))
        return cls(
            images=images,
            labels=np.full(len(rows), -1, np.int32) if labels is None else labels,
            ids=column_of([*map(str, rows)]),
            digests=digests_of(images),
            groups=rows,
            is_random=np.ones(len(rows), bool),
            files=column_of([None] * len(rows)),
            masks=column_of([()] * len(rows)),
            targets=np.full(len(rows), np.nan),
        )

    def named_after(self, originals: Images, root: Path | None) -> Self:
        """Take the ids and the files of the images that these were prepared from.

        An absolute path becomes a path from `root`, so that no report shows the user's folders.
        """
        ids, files = arrays.ids_of(originals), arrays.files_of(originals)
        for row, file in enumerate(files):
            if root and file and os.path.isabs(ids[row]):  # noqa: PTH117
                ids[row] = as_text(Path(os.path.relpath(file, root)).as_posix())
        return dataclasses.replace(self, ids=column_of(ids), files=column_of(files))

    def described_by(self, raw: Raw, root: Path | None) -> Self:
        """Take all that a split says of its images, but for their labels and their groups."""
        examples = self.named_after(raw.images, root)
        if raw.is_random is not None:
            examples = dataclasses.replace(examples, is_random=raw.is_random)
        if raw.masks is not None:
            examples = dataclasses.replace(examples, masks=column_of(raw.masks))
        if raw.targets is not None:
            examples = dataclasses.replace(examples, targets=raw.targets)
        return examples

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> Self:
        images, *others = vars(self).values()
        return type(self)(taken(images, rows), *(column[rows] for column in others))

    @property
    def split(self) -> Split:
        return Split(self.images, self.labels)


class Description(NamedTuple):
    """What a workdir records of its data: enough to build the models and prepare new images.

    Attributes:
        class_labels: The classes' labels as the source saved them.
        pixel_range: The black and white of arrays and of files with more than 8 bits.
        fingerprint: A hash of the splits' pixels and labels.
        decoder: As in `ImageForm`.
        listing: The `listing.digest` of the sources, if it is known.
    """

    class_names: tuple[str, ...]
    class_labels: tuple[str, ...]
    class_counts: tuple[int, ...]
    image_shape: tuple[int, int, int]
    pixel_range: PixelRange
    fingerprint: str
    decoder: int = DECODER
    num_unlabelled: int = 0
    unlabelled_fingerprint: str = ""
    listing: str = ""
    num_synthetic: int = 0
    synthetic_fingerprint: str = ""

    @property
    def form(self) -> ImageForm:
        return ImageForm(self.image_shape, self.pixel_range, self.decoder)

    def is_of_same_data(self, other: "Description") -> bool:
        """Whether both have the same images and labels, whatever else their sources hold."""
        return self._replace(listing="") == other._replace(listing="")


class Dataset(NamedTuple):
    """A run's images.

    Attributes:
        source_digests: Those of all the source's labelled images, used or not.
        synthetic: An outside generator's images, which are no part of any split.
    """

    train: Examples
    val: Examples
    test: Examples
    description: Description
    pool: Examples | None = None
    source_digests: UInt64[np.ndarray, " M"] = np.zeros(0, np.uint64)
    synthetic: Examples | None = None

    @property
    def parts(self) -> list[Examples]:
        return [self.train, self.val, self.test]

    def with_parts(self, parts: Sequence[Examples]) -> Self:
        train, val, test = parts
        return self._replace(train=train, val=val, test=test)

    def column(self, name: str) -> np.ndarray:
        """That field of the training, validation and test images, in turn."""
        return np.concatenate([getattr(part, name) for part in self.parts])

    def has_pool_of(self, other: Description) -> bool:
        return self.description.unlabelled_fingerprint == other.unlabelled_fingerprint

    def has_synthetic_of(self, other: Description) -> bool:
        return self.description.synthetic_fingerprint == other.synthetic_fingerprint

    def is_seen(self, examples: Examples) -> Bool[np.ndarray, " N"]:
        """Whether each shares its group with a training image."""
        return np.isin(examples.groups, self.train.groups)

    def unseen(self, examples: Examples) -> Examples:
        """Those that a score may rest on."""
        return examples.take(~self.is_seen(examples) & examples.is_random)
