"""The types that hold images and labels, from a source to a run's splits."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped
from PIL import Image

from launch.data.pixels import Pixels

SPLITS = "train", "val", "test"
_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training", "trainset"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "valset", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "testset"], "test"),
}

DECODER = 4
"""The version of today's decoding of files. It is the workdir format that came with it."""
BANDS_SINCE = 2
"""The first decoder to read every band and bit of a TIFF. The one before left TIFFs to Pillow."""
TAGS_SINCE = 3
"""The first to apply colour profiles and TIFFs' tags, and to check files' depths and lengths."""
VIEWER_SINCE = 4
"""The first to follow all of DICOM's rules of display, and to keep light shapes on transparency."""


@dataclass(frozen=True)
class Pictures:
    """Images that are decoded on demand. `ids` name them in results, `places` in messages.

    `all_splits` are those of the same source, so that one error can name every damaged file.
    `decoder` is the version of the decoding, and `files` are given if the images are files.
    """

    ids: Sequence[str]
    places: Sequence[str]
    open: Callable[[int], BinaryIO | Image.Image | np.ndarray]
    all_splits: Sequence["Pictures"] = ()
    decoder: int = DECODER
    files: Sequence[Path] | None = None

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def of_files(cls, ids: Sequence[str], paths: Sequence[Path]) -> "Pictures":
        places = [str(path) for path in paths]
        return cls(ids, places, lambda row: paths[row].open("rb"), files=paths)


Images = np.ndarray | Pictures


class ImageForm(NamedTuple):
    """All that turns an image into a run's pixels.

    Attributes:
        pixel_range: The black and white of arrays and of files with more than 8 bits.
        decoder: The version of the decoding that the run began with, which its model needs.
    """

    shape: tuple[int, int, int]
    pixel_range: tuple[float, float]
    decoder: int = DECODER


class Bands(NamedTuple):
    """An image that is decoded without Pillow. `remark` is something odd that it has."""

    pixels: Shaped[np.ndarray, "H W C"]
    has_frames: bool = False
    remark: str = ""


class Columns(NamedTuple):
    """The headings that a user names. Each overrides any guess, and the group may be "none"."""

    file: str = ""
    label: str = ""
    group: str = ""

    @property
    def named(self) -> dict[str, str]:
        """By their roles."""
        given = self._replace(group="") if self.group.lower() == "none" else self
        return {role: name for role, name in given._asdict().items() if name}


GUESSED = Columns()


class Raw(NamedTuple):
    """One split as it was saved. `where` names it in messages.

    Images with the same text in `groups`, in any split, belong together, and "" is in no group.
    `is_random` is False for an image that was chosen for labelling, and so is no fair test.
    `masks` are the files that mark each image's defects. `targets` are numbers to predict.
    """

    images: Images
    labels: np.ndarray
    where: str
    groups: np.ndarray | None = None
    is_random: np.ndarray | None = None
    masks: Sequence[tuple[Path, ...]] | None = None
    targets: Float[np.ndarray, " N"] | None = None


class Source(NamedTuple):
    """The splits that a source has, of "train", "val" and "test", and its classes' names.

    `pool` holds the images that the source itself marks as unlabelled.
    """

    splits: dict[str, Raw]
    class_names: Sequence[str] | None = None
    pool: Images | None = None


class Split(NamedTuple):
    images: Pixels
    labels: Int[np.ndarray, " N"]

    def take(self, rows: Int[np.ndarray, "..."]) -> "Split":
        """Read those rows into arrays."""
        return Split(self.images[rows], self.labels[rows])


def decoded_for(images: Images, form: ImageForm) -> Images:
    """Return the images with the decoder that a run of this form needs."""
    if not isinstance(images, Pictures):
        return images
    if form.shape[2] in (1, 3):
        return replace(images, decoder=form.decoder)
    # Pillow gives no other number of channels, so such a run has always read bands.
    return replace(images, decoder=max(form.decoder, BANDS_SINCE))


def take(images: Images, rows: Sequence[int] | np.ndarray) -> Images:
    """Return those rows. A `range` of an array is a view, so a mapped file stays on disk."""
    if isinstance(images, np.ndarray):
        return images[slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows]
    ids, places = ([texts[row] for row in rows] for texts in (images.ids, images.places))
    return replace(
        images,
        ids=ids,
        places=places,
        open=lambda at: images.open(rows[at]),
        all_splits=(),
        files=None if images.files is None else [images.files[row] for row in rows],
    )


def ids_of(images: Images) -> list[str]:
    """File names, or else row numbers."""
    return list(images.ids) if isinstance(images, Pictures) else [*map(str, range(len(images)))]


def files_of(images: Images) -> Sequence[Path | None]:
    """Each image's file, or None if it has none."""
    if isinstance(images, Pictures) and images.files is not None:
        return images.files
    return [None] * len(images)


def words_of(name: str) -> list[str]:
    """Return the words of a name such as training_set or TestImages, in lower case."""
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_called(name: str) -> str | None:
    """The split that a name such as Valid, training_set or TestImages stands for, if any."""
    meant = {_SPLIT_WORDS[word] for word in words_of(name) if word in _SPLIT_WORDS}
    return meant.pop() if len(meant) == 1 else None
