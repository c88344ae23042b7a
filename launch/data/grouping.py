"""Which images belong together: by a table's column, and as near copies of each other."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from bda_jax.metrics import copies
from launch.data.examples import Dataset, Examples
from launch.runtime.console import notice

Search = Callable[[Int[np.ndarray, " N"]], Int[np.ndarray, " N"]]
"""From the images' labels to their groups of copies."""

_MOST_NAMED = 20


def _naming(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        return f"{shown} and {len(names) - _MOST_NAMED:,} more"
    return shown


def regrouped(parts: Sequence[Examples], groups: Int[np.ndarray, " N"]) -> list[Examples]:
    ends = np.cumsum([len(part) for part in parts])
    return [
        dataclasses.replace(part, groups=own)
        for part, own in zip(parts, np.split(groups, ends[:-1]), strict=True)
    ]


def joined(parts: Sequence[Examples], found: Int[np.ndarray, " N"]) -> list[Examples]:
    """The parts, with their groups joined by those `found`, which run through all parts."""
    return regrouped(parts, copies.joined(_column(parts, "groups"), found))


def _column(parts: Sequence[Examples], name: str) -> np.ndarray:
    return np.concatenate([getattr(part, name) for part in parts])


def _found_by(
    search: Search, parts: Sequence[Examples], is_blank: Bool[np.ndarray, " N"]
) -> Int[np.ndarray, " N"]:
    """Return the groups of copies that `search` finds, but for those that blank images make.

    Any two patients may each have a blank slice, so one whose group has images that are not blank
    joins nothing. Sparse drawings look blank too, and with no such group they join their copies.
    """
    labels, groups = _column(parts, "labels"), _column(parts, "groups")
    classes = np.unique(labels, return_inverse=True)[1]
    is_blank_class = np.bincount(classes, is_blank) > np.bincount(classes) / 2
    # A class is whole without its few blank images.
    found = search(np.where(is_blank & ~is_blank_class[classes], -1, labels))
    is_among_others = np.isin(groups, groups[~is_blank])
    return np.where(is_blank & is_among_others, len(found) + np.arange(len(found)), found)


def _with_copies(parts: Sequence[Examples], search: Search) -> list[Examples]:
    is_blank = np.concatenate([copies.is_blank(part.images) for part in parts])
    return with_copies(parts, search, is_blank)


def with_copies(
    parts: Sequence[Examples], search: Search, is_blank: Bool[np.ndarray, " N"]
) -> list[Examples]:
    """Join the parts' groups by the copies that `search` finds, and say so. No pixel is read."""
    labels, ids, groups = (_column(parts, name) for name in ("labels", "ids", "groups"))
    found = _found_by(search, parts, is_blank)
    if merged := len(np.unique(groups)) - len(np.unique(copies.joined(groups, found))):
        notice(
            f"{merged:,} image(s) are copies or near copies of others, and join their groups. No "
            "image is scored by a model that has learned from its copies."
        )
        is_mixed = np.bincount(np.unique([found, labels], axis=1)[0]) > 1
        if mixed := [" = ".join(ids[found == group][:4]) for group in np.flatnonzero(is_mixed)]:
            notice(f"Warning: these near copies have different labels: {_naming(mixed)}.")
    return joined(parts, found)


def by_names(parts: Sequence[Examples], given: Sequence[np.ndarray | None]) -> list[Examples]:
    """Group a source's splits by the text that it gives for each image."""
    texts = [np.full(len(p), "") if t is None else t for p, t in zip(parts, given, strict=True)]
    names, numbers = np.unique(np.concatenate(texts), return_inverse=True)
    groups = np.where(names[numbers] == "", len(names) + np.arange(len(numbers)), numbers)
    return regrouped(parts, groups)


def of_source(
    parts: Sequence[Examples], given: Sequence[np.ndarray | None], near_copies: bool
) -> list[Examples]:
    """Group a source's splits by the text that it gives for each image, and by their pixels.

    Exact copies are always joined, and near ones with `near_copies`.
    """
    images = _column(parts, "images")

    def search(labels: Int[np.ndarray, " N"]) -> Int[np.ndarray, " N"]:
        return copies.pixel_copies(images, labels) if near_copies else copies.exact_copies(images)

    return _with_copies(by_names(parts, given), search)


def with_tokens(parts: Sequence[Examples], tokens: Any) -> list[Examples]:
    """Join the parts' groups by the near copies that a backbone shows.

    `tokens` are the pooled tokens of all parts in turn, and an array of rows indexes them.
    """
    return _with_copies(parts, functools.partial(copies.token_copies, tokens))


def announce_seen(data: Dataset) -> None:
    for name, part in ("validation", data.val), ("test", data.test):
        if len(seen := part.ids[data.is_seen(part)]):
            notice(
                f"{len(seen):,} of the {len(part):,} {name} images are copies of training images, "
                f"or share a group with one, and are left out of the scores: {_naming([*seen])}."
            )
