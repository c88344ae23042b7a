"""Labelled images one by one, from tables and class folders, and the splits that they make."""

import dataclasses
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from launch.data import limits
from launch.data.arrays import SPLITS, Images, Pictures, Raw, Source
from launch.runtime.console import UserError, notice


class Entry(NamedTuple):
    """`origin` is a table and a line of it, or a folder and 0."""

    image: Any  # A path, encoded bytes or an array.
    id: str
    origin: tuple[Path, int]
    label: str | float = ""
    split: str = "train"
    group: str = ""
    is_random: bool | None = None
    masks: tuple[Path, ...] = ()

    @property
    def place(self) -> str:
        return "{}, line {}".format(*self.origin) if self.origin[1] else str(self.origin[0])


def files_of(entries: Sequence[Entry]) -> set[Path]:
    return {file for x in entries for file in (x.image, *x.masks) if isinstance(file, Path)}


def images_of(entries: Sequence[Entry]) -> Images:
    images = [entry.image for entry in entries]
    kinds = {getattr(entry.image, "shape", type(entry.image)): entry for entry in entries}
    if len(kinds) > 1:
        unlike = " and ".join(entry.place for entry in kinds.values())
        raise UserError(f"{unlike} give their images in different forms or sizes.")
    if isinstance(images[0], np.ndarray):
        return np.stack(images)
    if isinstance(images[0], Path):
        return Pictures.of_files([entry.id for entry in entries], images)
    ids, places = [*map(str, range(len(entries)))], [entry.place for entry in entries]
    return Pictures(ids, places, lambda row: io.BytesIO(images[row]))


def without_repeats(entries: Sequence[Entry]) -> list[Entry]:
    """A file may have a row for each of its masks."""
    kept: dict[Path | int, Entry] = {}
    repeats = 0
    for count, entry in enumerate(entries):
        key = entry.image if isinstance(entry.image, Path) else count
        first = kept.setdefault(key, entry)
        if (first.label, first.split) != (entry.label, entry.split):
            other = first.place.removeprefix(f"{entry.origin[0]}, ")
            raise UserError(f"{entry.place}: {other} gives this file another label or split.")
        if more := [mask for mask in entry.masks if mask not in first.masks]:
            kept[key] = first._replace(masks=(*first.masks, *more))
        elif first is not entry:
            repeats += 1
    if repeats:
        notice(f"Not using {repeats:,} row(s) that repeat an earlier one.")
    return list(kept.values())


def as_source(
    entries: Sequence[Entry], where: Path, names: list[str] | None, pool: Sequence[Entry] = ()
) -> Source:
    limits.check_count(len(entries), where)
    entries = without_repeats(entries)
    parts = {to: part for to in SPLITS if (part := [e for e in entries if e.split == to])}
    images = {split: images_of(part) for split, part in parts.items()}
    pictures = [part for part in images.values() if isinstance(part, Pictures)]
    splits = {}
    for split, part in parts.items():
        *_, labels, _, groups, is_random, masks = zip(*part, strict=True)
        if isinstance(own := images[split], Pictures):
            own = dataclasses.replace(own, all_splits=pictures)
        splits[split] = Raw(
            own,
            np.array(labels),
            str(where) if parts.keys() == {"train"} else f"{where}, {split} split",
            np.array(groups) if any(groups) else None,
            None if set(is_random) == {None} else np.array([x is not False for x in is_random]),
            masks if any(masks) else None,
        )
    return Source(splits, names, images_of(pool) if pool else None)
