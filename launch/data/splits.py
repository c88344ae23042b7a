"""A run's training, validation and test images. They depend on neither the seed nor the method."""

import hashlib

import numpy as np
from jaxtyping import Int

from bda_jax._core.groups import stratified_order
from launch.configs import RunConfig
from launch.data import arrays, grouping, in_memory, labels, limits, sources
from launch.data.arrays import Columns, Raw, Source
from launch.data.examples import Dataset, Description, Examples
from launch.data.preparation import Survey, prepared_like
from launch.runtime.console import UserError, notice

Rows = Int[np.ndarray, " N"]

_TEST_FRACTION = 0.2
_MUCH_SMALLER = 3
_MAX_VALIDATION_IMAGES = 2000


def columns_of(config: RunConfig) -> Columns:
    return Columns(config.file_column, config.label_column, config.group_column)


def stratified_rows(labels: Int[np.ndarray, " N"], most: int) -> Rows:
    return np.sort(stratified_order(labels, np.arange(len(labels)))[:most])


def _hold_out(examples: Examples, groups: Rows, rows: Rows, size: int, name: str) -> list[Rows]:
    """What remains, with every class, and whole groups of at least `size` rows if they can go."""
    if size == 0:
        return [rows, rows[:0]]
    if size > (spare := len(rows) - len(np.unique(examples.labels[rows]))):
        raise UserError(f"config.{name} is {size}, but only {spare} images can be spared.")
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
    if count == len(raw.images) and "test" not in source.splits and not config.use_all_labels:
        raise UserError(f"{raw.where} has one image of each class, which leaves none to test on.")
    if 0 < config.train_size < count:
        raise UserError(
            f"config.train_size is {config.train_size}, fewer than the {count} classes."
        )
    return classes


def _notice_shrinking(survey: Survey, shape: tuple[int, int, int], config: RunConfig) -> None:
    if resolution := getattr(config, "resolution", 0):
        area = np.median([height * width for height, width in survey.sizes.elements()])
        if (factor := (area / min(resolution**2, shape[0] * shape[1])) ** 0.5) >= _MUCH_SMALLER:
            notice(
                f"The backbone sees the images {factor:.0f} times smaller, which can erase a small "
                "mark. A higher config.resolution keeps more, at a cost linear in the pixels."
            )


def prepared(
    source: Source,
    config: RunConfig,
    like: Description | None,
    classes: tuple[tuple[str, ...], tuple[str, ...]],
    numbers: dict[str, Rows],
) -> tuple[dict[str, Examples], Description]:
    """Every split, in the form of `like` or of the training split. Cheap checks come first.

    `classes` are the names and the labels as saved, and `numbers` each split's indices into them.
    """
    count = sum(map(len, numbers.values()))
    if config.data != in_memory.NAME:
        notice(f"Read from {config.data}:\n{sources.summary(source)}")
    if like:
        limits.check_prepared(count, like.image_shape, config.data)
        like = like._replace(class_names=classes[0], class_labels=classes[1])
        images = {
            n: prepared_like(raw.images, like.form, raw.where) for n, raw in source.splits.items()
        }
    else:
        surveys = {name: Survey(raw.images, raw.where) for name, raw in source.splits.items()}
        shape = surveys["train"].shape(config.image_size, config.max_image_size)
        limits.check_prepared(
            count, shape, config.data, max(limits.LONGEST_SIDE, config.max_image_size)
        )
        _notice_shrinking(surveys["train"], shape, config)
        resizings = filter(None, (survey.resizing(shape) for survey in surveys.values()))
        if not config.image_size and (resizing := next(resizings, None)):
            notice(f"{resizing} config.image_size and config.max_image_size choose the size.")
        train, pixel_range = surveys.pop("train").fit(shape)
        like = Description(*classes, (), train.shape[1:], pixel_range, "")
        images = {"train": train}
        images |= {n: survey.like(like.image_shape, pixel_range) for n, survey in surveys.items()}
    parts = {
        name: Examples.of(images[name], numbers[name], arrays.ids_of(raw.images), raw.is_random)
        for name, raw in source.splits.items()
    }
    given = [raw.groups for raw in source.splits.values()]
    grouped = grouping.of_source([*parts.values()], given, near_copies=True)
    return dict(zip(parts, grouped, strict=True)), like


def load(
    config: RunConfig, source: Source | None = None, like: Description | None = None
) -> Dataset:
    """The splits of `source`, by default `config.data`, with pixels in the form of `like` if given.

    Validation images are set aside before `train_size` are chosen. With `use_all_labels`, only a
    `val_size` or `test_size` that is given takes images from the training split.
    """
    source = source or sources.read(config.data, columns_of(config))
    classes = _training_classes(source, config)
    numbers = {
        name: labels.numbered_like(raw, source.class_names, classes.names, classes.labels)
        for name, raw in source.splits.items()
    }
    splits, like = prepared(source, config, like, (classes.names, classes.labels), numbers)
    whole = splits["train"]
    rows = {name: np.arange(len(split)) for name, split in splits.items()}
    groups = whole.groups if like.is_split_by_group else rows["train"]

    def spare(kept: int = 0) -> int:
        return max(len(rows["train"]) - max(kept, len(classes.names)), 0)

    if "test" not in splits:
        size = max(min(round(_TEST_FRACTION * len(rows["train"])), spare()), 1)
        size = config.test_size if config.use_all_labels else size
        splits["test"] = whole
        rows["train"], rows["test"] = _hold_out(whole, groups, rows["train"], size, "test_size")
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
        rows["train"], rows["val"] = _hold_out(whole, groups, rows["train"], size, "val_size")

    rows["train"] = subset(whole, rows["train"], config.train_size, "train_size")
    rows["test"] = subset(splits["test"], rows["test"], config.test_size, "test_size")
    train, val, test = (splits[name].take(rows[name]) for name in ("train", "val", "test"))
    if config.data == in_memory.NAME:  # Its labels were numbered by their order.
        like = like._replace(class_labels=like.class_names)
    return dataset(train, val, test, like)


def dataset(train: Examples, val: Examples, test: Examples, like: Description) -> Dataset:
    digest = hashlib.sha256()
    for array in (*train.split, *val.split, *test.split):
        digest.update(repr(array.shape).encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).data)
    counts = tuple(np.bincount(train.labels, minlength=len(like.class_names)).tolist())
    described = like._replace(class_counts=counts, fingerprint=digest.hexdigest())
    return Dataset(
        train, val, test, described._replace(num_unlabelled=0, unlabelled_fingerprint="")
    )
