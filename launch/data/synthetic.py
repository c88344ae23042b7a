"""An outside generator's labelled images. They train a model, and no score ever rests on them."""

import hashlib

import numpy as np

from bda_jax.metrics import copies
from launch.configs import RunConfig
from launch.data import labels, sources, whole_sets
from launch.data.arrays import GUESSED, Columns
from launch.data.examples import Dataset, Examples
from launch.runtime.console import UserError, notice


def _read(config: RunConfig, data: Dataset) -> Examples:
    """The source's training split, or its only one, with its classes matched by name."""
    name, like = config.synthetic_source, data.description
    path = sources.locate(name)
    columns = Columns(config.file_column, config.label_column)
    source = sources.read(name, columns if path and sources.is_table(path) else GUESSED)
    if len(source.splits) > 1 and "train" not in source.splits:
        raise UserError(f"{name} has no training split, only {', '.join(source.splits)}.")
    raw = source.splits.get("train") or next(iter(source.splits.values()))
    numbers = labels.numbered_like(raw, source.class_names, like.class_names, like.class_labels)
    images = whole_sets.prepared(raw.images, like.form, raw.where)
    return Examples.of(images, numbers).named_after(raw.images, sources.root_of(name))


def _copies_real_image(offered: Examples, config: RunConfig, data: Dataset) -> np.ndarray:
    """Whether each is one of the run's own images, or a near copy of one that is held out."""
    is_copy = np.isin(offered.digests, data.column("digests"))
    held_out = Examples.joined([data.val, data.test])
    if config.near_copies and len(held_out):
        groups = copies.pixel_copies(*Examples.joined([held_out, offered]).split)
        is_copy |= np.isin(groups[len(held_out) :], groups[: len(held_out)])
    return is_copy


def with_synthetic(data: Dataset, config: RunConfig) -> Dataset:
    """Return `data` with the images of `config.synthetic`, if it names any."""
    if not (name := config.synthetic_source):
        return data
    offered = _read(config, data)
    kept = offered.take(~_copies_real_image(offered, config, data))
    if not len(kept):
        raise UserError(f"Every image of config.synthetic ({name}) copies one of the run's own.")
    said = f"{len(kept):,} synthetic images, for training only."
    if left_out := len(offered) - len(kept):
        said += f" {left_out:,} more copy a real image of the run, and are left out."
    names = data.description.class_names
    if len(absent := np.setdiff1d(np.arange(len(names)), kept.labels)):
        said += f" {len(absent):,} class(es), such as {names[absent[0]]!r}, have none."
    notice(said)
    fingerprint = hashlib.sha256(kept.digests.tobytes() + kept.labels.astype("<i4").tobytes())
    description = data.description._replace(
        num_synthetic=len(kept), synthetic_fingerprint=fingerprint.hexdigest()
    )
    return data._replace(description=description, synthetic=kept)
