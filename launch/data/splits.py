"""A run's training, validation and test images. They depend on neither the seed nor the method."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from bda_jax._core.groups import stratified_order
from launch.configs import RunConfig
from launch.data import arrays, grouping, in_memory, labels, limits, sources, whole_sets
from launch.data.arrays import Columns, ImageForm, Raw, Source
from launch.data.examples import Dataset, Description, Examples
from launch.data.pixels import Pixels, chunks_of
from launch.data.whole_sets import SetSurvey
from launch.runtime.console import UserError, notice

Rows = Int[np.ndarray, " N"]
Group = Callable[..., list[Examples]]
"""Groups a source's splits, as `grouping.of_source` does."""
Divide = Callable[[Any, Source, ImageForm | None, Group], Dataset]
"""Makes a run's splits of a source, as `load` does."""


class Reading(NamedTuple):
    """How a kind of model reads a source, and how it splits what it has read."""

    divide: Divide
    read: Callable[[str, Columns], Source] = sources.read


_TEST_FRACTION = 0.2
_MAX_VALIDATION_IMAGES = 2000


def columns_of(config: RunConfig) -> Columns:
    return Columns(config.file_column, config.label_column, config.group_column)


def stratified_rows(labels: Int[np.ndarray, " N"], most: int) -> Rows:
    return np.sort(stratified_order(labels, np.arange(len(labels)))[:most])


def _hold_out(examples: Examples, rows: Rows, size: int, name: str) -> list[Rows]:
    """What remains, with every class, and whole groups of at least `size` rows if they can go."""
    if size == 0:
        return [rows, rows[:0]]
    if size > (spare := len(rows) - len(np.unique(examples.labels[rows]))):
        raise UserError(f"config.{name} is {size}, but only {spare} images can be spared.")
    groups = examples.groups
    order = rows[stratified_order(examples.labels[rows], groups[rows])]
    needed = order[np.unique(examples.labels[order], return_index=True)[1]]
    is_out = np.isin(groups[rows], np.setdiff1d(groups[order[-size:]], groups[needed]))
    if not is_out.any():
        notice(f"Warning: every class has one group of images, so config.{name} holds none out.")
    return [rows[~is_out], rows[is_out]]


def subset(examples: Examples, rows: Rows, size: int, name: str) -> Rows:
    if size > len(rows):
        raise UserError(f"config.{name} is {size}, but there are only {len(rows)} images.")
    return rows[stratified_rows(examples.labels[rows], size)] if size else rows


def training_split(source: Source, config: RunConfig) -> Raw:
    if "train" not in source.splits:
        raise UserError(f"{config.data} has no training split.")
    return source.splits["train"]


def _training_classes(source: Source, config: RunConfig) -> labels.Classes:
    raw = training_split(source, config)
    classes = labels.find_classes(raw, source.class_names)
    count = len(classes.names)
    if count < 2:
        raise UserError(
            f"{raw.where} has the single class {classes.names[0]!r}; two are needed. "
            "--config=pretrained_anomaly learns from normal images alone."
        )
    if labels.look_like_amounts(classes):
        notice(
            f"The {count:,} numbers are read as classes, which have no order: a near miss counts "
            f"as much as a far one. {labels.FOR_AMOUNTS}"
        )
    if count == len(raw.images) and "test" not in source.splits and not config.use_all_labels:
        raise UserError(f"{raw.where} has one image of each class, which leaves none to test on.")
    if 0 < config.train_size < count:
        raise UserError(
            f"config.train_size is {config.train_size}, fewer than the {count} classes."
        )
    return classes


def _in_own_form(source: Source, config: RunConfig) -> tuple[dict[str, Pixels], ImageForm]:
    """Prepare every split in the form that suits the training split. Cheap checks come first."""
    count = sum(len(raw.images) for raw in source.splits.values())
    side = config.image_size or config.max_image_size
    surveys = {
        name: SetSurvey(raw.images, raw.where, count, side) for name, raw in source.splits.items()
    }
    shape = surveys["train"].shape(config.image_size, config.max_image_size)
    limits.check_side(shape, max(limits.LONGEST_SIDE, config.max_image_size), config.data)
    areas = [height * width for height, width in surveys["train"].sizes.elements()]
    config.check_shrinking(float(np.median(areas)), shape[0] * shape[1])
    resizings = filter(None, (survey.resizing(shape) for survey in surveys.values()))
    if not config.image_size and (resizing := next(resizings, None)):
        notice(f"{resizing} config.image_size and config.max_image_size choose the size.")
    train, pixel_range = surveys.pop("train").fit(shape)
    form = ImageForm(train.shape[1:], pixel_range)
    others = {name: survey.like(form.shape, pixel_range) for name, survey in surveys.items()}
    return {"train": train} | others, form


def prepared(
    source: Source,
    config: RunConfig,
    form: ImageForm | None,
    numbers: dict[str, Rows],
    group: Group,
) -> tuple[dict[str, Examples], ImageForm]:
    """Prepare and group every split of a source. `numbers` are each split's class indices."""
    root = None
    if config.data != in_memory.NAME:
        notice(f"Read from {config.data}:\n{sources.summary(source)}")
        root = sources.root_of(config.data)
    limits.check_count(count := sum(map(len, numbers.values())), config.data)
    if form:
        images = {
            name: whole_sets.prepared(raw.images, form, raw.where, count)
            for name, raw in source.splits.items()
        }
    else:
        images, form = _in_own_form(source, config)
    parts = [
        Examples.of(images[name], numbers[name]).described_by(raw, root)
        for name, raw in source.splits.items()
    ]
    parts = group(parts, [raw.groups for raw in source.splits.values()], config.near_copies)
    return dict(zip(source.splits, parts, strict=True)), form


def load(
    config: RunConfig,
    source: Source | None = None,
    form: ImageForm | None = None,
    group: Group = grouping.of_source,
) -> Dataset:
    """Split `source`, by default `config.data`, with pixels in the given `form` or their own."""
    source = source or sources.read(config.data, columns_of(config))
    classes = _training_classes(source, config)
    numbers = {
        name: labels.numbered_like(raw, source.class_names, classes.names, classes.labels)
        for name, raw in source.splits.items()
    }
    splits, form = prepared(source, config, form, numbers, group)
    # Labels in memory were numbered by their order.
    as_saved = classes.names if config.data == in_memory.NAME else classes.labels
    return divided(config, splits, form, classes.names, as_saved)


def divided(
    config: RunConfig,
    given: dict[str, Examples],
    form: ImageForm,
    class_names: tuple[str, ...],
    class_labels: tuple[str, ...],
) -> Dataset:
    """Take a run's training, validation and test images from a source's `prepared` splits.

    Validation images are set aside before `train_size` are chosen. With `use_all_labels`, only a
    `val_size` or `test_size` that is given takes images from the training split.
    """
    splits, whole = dict(given), given["train"]
    rows = {name: np.arange(len(split)) for name, split in splits.items()}

    def spare(kept: int = 0) -> int:
        return max(len(rows["train"]) - max(kept, len(class_names)), 0)

    if "test" not in splits:
        size = max(min(round(_TEST_FRACTION * len(rows["train"])), spare()), 1)
        size = config.test_size if config.use_all_labels else size
        splits["test"] = whole
        rows["train"], rows["test"] = _hold_out(whole, rows["train"], size, "test_size")
        if size := len(rows["test"]):
            notice(f"{config.data} has no test split: {size} training images are held out as one.")

    if "val" in splits and config.val_size != 0:
        rows["val"] = subset(splits["val"], rows["val"], max(config.val_size, 0), "val_size")
    else:
        size = max(config.val_size, 0) if config.use_all_labels else config.val_size
        if size == -1:
            size = min(len(rows["train"]) // 10, _MAX_VALIDATION_IMAGES, spare(config.train_size))
            if size == 0:
                notice("Warning: no image is left for validation, so there are no val_ scores.")
        splits["val"] = whole
        rows["train"], rows["val"] = _hold_out(whole, rows["train"], size, "val_size")

    rows["train"] = subset(whole, rows["train"], config.train_size, "train_size")
    rows["test"] = subset(splits["test"], rows["test"], config.test_size, "test_size")
    parts = [splits[name].take(rows[name]) for name in arrays.SPLITS]
    return dataset(parts, given.values(), form, class_names, class_labels)


def fingerprint(parts: Sequence[Examples]) -> str:
    """Hash the pixels, labels and any targets of the training, validation and test images."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(repr(part.images.shape).encode())
        for chunk in chunks_of(part.images):
            digest.update(chunk.data)
        digest.update(repr(part.labels.shape).encode() + part.labels.tobytes())
        digest.update(part.targets[~np.isnan(part.targets)].tobytes())
    return digest.hexdigest()


def dataset(
    parts: Sequence[Examples],
    offered: Iterable[Examples],
    form: ImageForm,
    class_names: tuple[str, ...],
    class_labels: tuple[str, ...],
) -> Dataset:
    """Describe the training, validation and test images, which were taken from those `offered`."""
    train, val, test = parts
    description = Description(
        class_names=class_names,
        class_labels=class_labels,
        class_counts=tuple(np.bincount(train.labels, minlength=len(class_names)).tolist()),
        image_shape=form.shape,
        pixel_range=form.pixel_range,
        fingerprint=fingerprint(parts),
        decoder=form.decoder,
    )
    digests = np.concatenate([part.digests for part in offered])
    return Dataset(train, val, test, description, source_digests=digests)
