"""A run's training, validation and test images. They depend on neither the seed nor the method."""

import hashlib
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from launch.configs import Config
from launch.console import UserError, notice
from launch.data import arrays, sources
from launch.data.arrays import PixelRange, Raw, Source, Split

_HELD_OUT_SHARE = 0.2
_MOST_VALIDATION_IMAGES = 2000


class Description(NamedTuple):
    """What a workdir keeps of its data: enough to build the models, and to read more alike.

    `class_labels` are the classes' labels as the source saved them.
    """

    class_names: tuple[str, ...]
    class_labels: tuple[str, ...]
    class_counts: tuple[int, ...]
    image_shape: tuple[int, int, int]
    pixel_range: PixelRange
    fingerprint: str


class Dataset(NamedTuple):
    train: Split
    val: Split
    test: Split
    description: Description


def _stratified_order(labels: Int[np.ndarray, " N"]) -> Int[np.ndarray, " N"]:
    """An order whose every prefix has the classes in proportion, after one image of each."""
    # RandomState, because NumPy promises never to change its streams.
    shuffled = np.random.RandomState(0).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    counts = np.bincount(labels)
    rank = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    position = np.where(rank == 0, 0, (rank + 0.5) / np.repeat(counts, counts))
    return by_class[np.argsort(position, kind="stable")]


def _divide(split: Split, size: int) -> tuple[Split, Split]:
    """A stratified `size` images, and the rest, each in the source's order."""
    order = _stratified_order(split.labels)
    return split.take(np.sort(order[:size])), split.take(np.sort(order[size:]))


def _hold_out(train: Split, size: int, name: str) -> tuple[Split, Split]:
    """What remains, with every class, and `size` images held out."""
    spare = len(train.labels) - len(np.unique(train.labels))
    if size > spare:
        raise UserError(f"config.{name} is {size}, but only {spare} images can be spared.")
    return _divide(train, len(train.labels) - size)


def _subset(split: Split, size: int, name: str) -> Split:
    if size > len(split.labels):
        raise UserError(f"config.{name} is {size}, but there are only {len(split.labels)} images.")
    return _divide(split, size)[0] if size else split


def _prepare(raw: Raw, source: Source, like: Description, side: int) -> Split:
    """One split, with the training images' classes, pixel range and shape."""
    images = arrays.checked_images(raw)
    found = arrays.find_classes(raw, source.class_names)
    # Names decide where both sides have them; a bare number means what it meant in training.
    by_number = raw.labels.dtype.kind not in "SU" and (
        source.class_names is None or like.class_names == like.class_labels
    )
    given, known = found.names, like.class_names
    if by_number and not (source.class_names and set(given) <= set(known)):
        given, known = found.labels, like.class_labels
    if unknown := [name for name in given if name not in known]:
        raise UserError(f"{raw.where} has the class {unknown[0]!r}, which has no training image.")
    labels = np.array([known.index(name) for name in given], np.int32)[found.of_image]

    pixel_range = arrays.pixel_range_like(images, like.pixel_range, raw.where)
    images = arrays.resize(arrays.to_bytes(images, pixel_range), side)
    if images.shape[1:] != like.image_shape:
        raise UserError(
            f"{raw.where}: expected images of shape {like.image_shape}, like the training images, "
            f"given {images.shape[1:]}."
        )
    return Split(images, labels)


def _describe(source: Source, side: int) -> Description:
    """What the whole training split says, before any image is set aside."""
    raw = source.splits["train"]
    images = arrays.checked_images(raw)
    black, white = pixel_range = arrays.fit_pixel_range(images)
    if pixel_range not in arrays.USUAL_RANGES:
        notice(f"Pixels from {black:g} to {white:g} are scaled to 256 levels.")
    classes = arrays.find_classes(raw, source.class_names)
    if len(classes.names) < 2:
        raise UserError(f"{raw.where} has the single class {classes.names[0]!r}; two are needed.")
    _, height, width, channels = images.shape
    shape = (side or height, side or width, channels)
    return Description(classes.names, classes.labels, (), shape, pixel_range, "")


def load(config: Config) -> Dataset:
    """Read `config.data`. Validation images are set aside before `train_size` are chosen."""
    source = sources.read(config.data)
    if "train" not in source.splits:
        raise UserError(f"{config.data} has no training split.")
    like = _describe(source, config.image_size)
    num_classes = len(like.class_names)
    if 0 < config.train_size < num_classes:
        raise UserError(
            f"config.train_size is {config.train_size}, fewer than the {num_classes} classes."
        )
    splits = {
        name: _prepare(raw, source, like, config.image_size) for name, raw in source.splits.items()
    }
    train = splits["train"]

    def spare() -> int:
        return max(len(train.labels) - max(config.train_size, num_classes), 0)

    if "test" in splits:
        test = splits["test"]
    else:
        size = max(min(round(_HELD_OUT_SHARE * len(train.labels)), spare()), 1)
        train, test = _hold_out(train, size, "test_size")
        notice(f"{config.data} has no test split: {size} training images are held out as one.")

    if "val" in splits and config.val_size != 0:
        val = _subset(splits["val"], max(config.val_size, 0), "val_size")
    else:
        size = config.val_size
        if size == -1:
            size = min(len(train.labels) // 10, _MOST_VALIDATION_IMAGES, spare())
            if size == 0:
                notice("Warning: no image is left for validation, so there are no val_ scores.")
        train, val = _hold_out(train, size, "val_size")

    train = _subset(train, config.train_size, "train_size")
    test = _subset(test, config.test_size, "test_size")
    digest = hashlib.sha256()
    for array in (*train, *val, *test):
        digest.update(repr(array.shape).encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).data)
    counts = tuple(np.bincount(train.labels).tolist())
    return Dataset(
        train, val, test, like._replace(class_counts=counts, fingerprint=digest.hexdigest())
    )


def reload(config: Config, expected: Description) -> Dataset:
    """A run's own data, which must be as it was."""
    try:
        data = load(config)
    except UserError as error:
        raise UserError(f"{error} That is the run's own data; --data= gives other data.") from None
    if data.description.fingerprint != expected.fingerprint:
        raise UserError(f"{config.data} has changed since the run. --data= uses it as it is now.")
    return data


def load_like(source_name: str, split_name: str, like: Description, image_size: int) -> Split:
    """A split of another source, prepared as a run's own data was. A lone split serves any name."""
    source = sources.read(source_name)
    if len(source.splits) == 1:
        (split_name,) = source.splits
    if split_name not in source.splits:
        raise UserError(
            f"{source_name} has no {split_name} split, only {', '.join(source.splits)}."
        )
    return _prepare(source.splits[split_name], source, like, image_size)
