"""A source for a model of normal images alone. Any others test it."""

import numpy as np

from launch.configs import PretrainedAnomalyConfig
from launch.data import labels, sources, splits
from launch.data.arrays import Columns, ImageForm, Source
from launch.data.examples import Dataset, Examples
from launch.runtime.console import UserError

CLASSES = "normal", "anomalous"


def _normal_class(names: tuple[str, ...], chosen: str, where: str) -> str:
    usual = [name for name in names if name.lower() in labels.NORMAL_NAMES or len(names) == 1]
    if chosen in names or (not chosen and len(usual) == 1):
        return chosen or usual[0]
    raise UserError(
        f"{where} has the classes {', '.join(map(repr, names[:20]))}. Set config.normal_class to "
        "the one without defects."
    )


def read(source: str, columns: Columns) -> Source:
    """A flat folder will do, as the class "normal"."""
    return sources.read(source, columns, needs_classes=False)


def load(
    config: PretrainedAnomalyConfig, source: Source, form: ImageForm | None, group: splits.Group
) -> Dataset:
    """The training split's normal images train, with the label 0. All other images test."""
    where = splits.training_split(source, config).where
    found = {x: labels.find_classes(raw, source.class_names) for x, raw in source.splits.items()}
    normal = _normal_class(found["train"].names, config.normal_class, where)
    # A flat training folder has no name that the other splits could share.
    named = {name for classes in found.values() for name in classes.names}
    also = named & {*labels.NORMAL_NAMES} if found["train"].names == ("normal",) else set()
    numbers = {
        split: np.isin(x.names, [normal, *also], invert=True).astype(np.int32)[x.of_image]
        for split, x in found.items()
    }
    parts, form = splits.prepared(source, config, form, numbers, group)
    whole = Examples.joined(parts.values())
    trains = np.concatenate([(x.labels == 0) & (split == "train") for split, x in parts.items()])
    train, test = (
        whole.take(splits.subset(whole, np.flatnonzero(rows), getattr(config, size), size))
        for rows, size in ((trains, "train_size"), (~trains, "test_size"))
    )
    splits_used = [train, test.take(np.arange(0)), test]
    return splits.dataset(splits_used, [whole], form, CLASSES, CLASSES)
