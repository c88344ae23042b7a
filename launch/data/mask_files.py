"""Which of a folder's images are masks, and of which image each is.

A name alone does not tell, since a class may be called mask. So masks must also be named after
other images, and a sample of them must look like masks.
"""

import collections
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from launch.data import decoding, labels
from launch.data.arrays import Pictures, words_of
from launch.runtime.console import UserError

_WORD = "(?:mask|seg|segmentation|annotation|label|label[ _-]?map|trimap|gt|ground[ _-]?truth)s?"
_FOLDER = re.compile(rf"\b{_WORD}\b")
_BESIDE_IMAGES = re.compile(r"(\w+[ _-])?(masks?|segmentations?|annotations|labels)", re.IGNORECASE)
_AFFIXED = (
    re.compile(rf"(?P<stem>.+?)[ _.-]*(?P<word>{_WORD})[ _.-]*\(?\d*\)?"),
    re.compile(rf"(?P<word>{_WORD})[ _.-]*(?P<stem>.+)"),
)
_OF_IMAGES = re.compile(r"^(image|img)[ _.-]*(?=.)|(?<=.)[ _.-]+(image|img)$")
_JPEG_SUFFIXES = ".jpg", ".jpeg"
_LEAST_TWIN_FRACTION = 0.25
_SAMPLE_SIZE = 7
_MOST_COLOURS = 32
_LEAST_EXTREME_FRACTION = 0.75


class _Name(NamedTuple):
    """A file's stem, and any word for a mask that was taken from it."""

    stem: str
    word: str = ""


class _Look(NamedTuple):
    """Whether an image has few colours, and the fraction of its pixels unlike the next."""

    is_flat: bool
    detail: float


def _stem(name: str) -> str:
    """So that image_1 and mask_1 are named alike."""
    return _OF_IMAGES.sub("", name.lower())


def _name(file: Path) -> _Name:
    for pattern in _AFFIXED:
        if match := pattern.fullmatch(file.stem.lower()):
            return _Name(_stem(match["stem"]), match["word"])
    return _Name(_stem(file.stem))


def _look(file: Path) -> _Look:
    try:
        pixels, _ = decoding.pixels(Pictures.of_files([""], [file]), 0, side=1)
    except UserError:  # It is named if it is needed.
        return _Look(is_flat=False, detail=1)
    values = pixels.max(axis=2).astype(np.float32)
    has_few_colours = len(np.unique(values)) <= min(_MOST_COLOURS, values.size / 8)
    # JPEG and antialiasing add levels, but only along the edges.
    is_dark, is_light = values <= values.max() / 8, values >= values.max() * 7 / 8
    is_two_tone = is_dark.mean() > 0.1 and (is_dark | is_light).mean() >= _LEAST_EXTREME_FRACTION
    return _Look(has_few_colours or is_two_tone, float(np.mean(np.diff(values.ravel()) != 0)))


def _are_masks(image_of: dict[Path, Path | None], must_differ: bool) -> bool:
    """Whether most of these files have an image, and look like masks.

    With `must_differ` they must also be plainer than those images, which may be drawings too.
    """
    pairs = [(file, image) for file, image in image_of.items() if image]
    if 2 * len(pairs) <= len(image_of):
        return False
    votes = []
    for file, image in pairs[:: max(len(pairs) // _SAMPLE_SIZE, 1)]:
        look = _look(file)
        votes.append(look.is_flat and not (must_differ and 2 * look.detail > _look(image).detail))
    return 2 * sum(votes) > len(votes)


def _with_namesakes(images: Sequence[Path]) -> list[Path]:
    """Return those that are named like a mask, or like another file in their folder.

    Hashes stand for the names, so that the other files take almost no memory.
    """
    own, meant = np.zeros((2, len(images)), np.int64)
    has_word = np.zeros(len(images), bool)
    for row, file in enumerate(images):
        folder, name = file.parts[:-1], _name(file)
        own[row], meant[row] = hash((folder, _stem(file.stem))), hash((folder, name.stem))
        has_word[row] = bool(name.word)
    stems, counts = np.unique(own, return_counts=True)
    is_shared = np.isin(own, np.append(stems[counts > 1], meant[has_word]))
    return [images[row] for row in np.flatnonzero(has_word | is_shared).tolist()]


def _beside_their_images(
    images: Sequence[Path], sizes: Mapping[Path, int]
) -> Iterator[tuple[Path, Path | None]]:
    """Yield masks with their images, such as 1_mask.png beside 1.png, or 1.png beside 1.jpg.

    `sizes` are the folders' numbers of images.
    """
    by_stem: dict[tuple[Path, str], Path] = {}
    for file in sorted(images, key=lambda file: file.suffix.lower() not in _JPEG_SUFFIXES):
        by_stem.setdefault((file.parent, _stem(file.stem)), file)
    by_word: dict[str, dict[Path, Path | None]] = collections.defaultdict(dict)
    folders_with_pairs = set()
    for file in images:
        name = _name(file)
        image = by_stem.get((file.parent, name.stem))
        if name.word or image != file:
            by_word[name.word][file] = image
            if image:
                folders_with_pairs.add((name.word, file.parent))
    for word, named in by_word.items():
        originals = set(named.values())
        image_of = {
            file: image
            for file, image in named.items()
            if (word, file.parent) in folders_with_pairs and file not in originals
        }
        # Downloads share a name now and then, whereas most images have a mask if any has.
        count = sum(sizes[folder] for folder in _folders([*image_of]))
        is_chance = not word and len(image_of) < count * _LEAST_TWIN_FRACTION
        if not is_chance and _are_masks(image_of, must_differ=not word):
            yield from image_of.items()


class _Pairing:
    """The images that a folder of masks may belong to: the others below its parent."""

    def __init__(self, folder: Path, masks: Sequence[Path], images: Sequence[Path]) -> None:
        self.folder, self.by_stem = folder, collections.defaultdict(list)
        for image in images:
            self.by_stem[_stem(image.stem)].append(image)
        self.sizes = collections.Counter(image.parent for image in images)
        self.folder_names = {name for parent in self.sizes for name in self._below(parent)}
        self.counts = collections.Counter(x.parent for mask in masks for x in self.namesakes(mask))

    def _below(self, folder: Path) -> tuple[str, ...]:
        return folder.parts[len(self.folder.parent.parts) :]

    def namesakes(self, mask: Path) -> list[Path]:
        """Return the images of the mask's name, in the same class and split if it has any."""
        stems = [_stem(mask.stem), _name(mask).stem, _stem(Path(mask.stem).stem)]
        if mask.parent != self.folder:  # MVTec LOCO has a folder for each image's masks.
            stems.insert(0, _stem(mask.parent.name))
        found = next((self.by_stem[stem] for stem in stems if stem in self.by_stem), [])
        needed = self.folder_names.intersection(self._below(mask.parent)[1:])
        return [image for image in found if needed.issubset(self._below(image.parent))]

    def image_of(self, mask: Path) -> Path | None:
        """Return the likeliest namesake, since classes often number their images alike."""
        own_words = {word for name in self._below(mask.parent) for word in words_of(name)}

        def likelihood(image: Path) -> tuple[float, ...]:
            words = {word for name in self._below(image.parent) for word in words_of(name)}
            is_anomalous = words.isdisjoint(labels.NORMAL_NAMES)
            fraction_with_masks = self.counts[image.parent] / self.sizes[image.parent]
            return len(words & own_words), is_anomalous, fraction_with_masks, "test" in words

        ranked = sorted(self.namesakes(mask), key=likelihood, reverse=True)
        if not ranked or (len(ranked) > 1 and likelihood(ranked[0]) == likelihood(ranked[1])):
            return None
        return ranked[0]


def _may_hold_masks(name: str) -> bool:
    return bool(_FOLDER.search(" ".join(words_of(name)))) and not labels.names_pool(name)


def _in_own_folders(root: Path, images: Sequence[Path]) -> Iterator[tuple[Path, Path | None]]:
    """Yield the masks in folders such as masks and ground_truth, with their images."""
    below = collections.defaultdict(list)
    above = {x: [x, *x.parents][: len(x.parts) - len(root.parts) + 1] for x in _folders(images)}
    for file in images:
        for folder in above[file.parent]:
            below[folder].append(file)
    names = {(folder.parent, folder.name.lower()) for folder in below}
    found: set[Path] = set()
    # The deepest come first, since a whole data set may lie in a folder named for its masks.
    for folder in sorted(below.keys() - {root}, key=lambda x: (-len(x.parts), x)):
        if not _may_hold_masks(folder.name):
            continue
        masks = [file for file in below[folder] if file not in found]
        others = [
            x for x in below[folder.parent] if x not in found and folder not in above[x.parent]
        ]
        pairing = _Pairing(folder, masks, others)
        is_usual = (
            _BESIDE_IMAGES.fullmatch(folder.name) and (folder.parent, "images") in names
        ) or (folder.name == "ground_truth" and (folder.parent, "test") in names)
        namesakes = {mask: next(iter(pairing.namesakes(mask)), None) for mask in masks}
        if is_usual or _are_masks(namesakes, must_differ=True):
            found.update(masks)
            yield from ((mask, pairing.image_of(mask)) for mask in masks)


def _folders(files: Sequence[Path]) -> set[Path]:
    return {file.parent for file in files}


def find(root: Path, images: Sequence[Path]) -> dict[Path, Path | None]:
    """Return the masks among the images below `root`, each with its image if that is clear."""
    sizes = collections.Counter(file.parent for file in images)
    found = dict(_beside_their_images(_with_namesakes(images), sizes))
    if not any(_may_hold_masks(x) for folder in sizes for x in folder.parts[len(root.parts) :]):
        return found
    return found | dict(_in_own_folders(root, [file for file in images if file not in found]))
