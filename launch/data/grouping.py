"""Which images belong together: by a table's column, and as near copies of each other."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from bda_jax.metrics import copies
from launch.data.examples import Dataset, Examples
from launch.runtime.console import notice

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


def _with_copies(parts: Sequence[Examples], found: Int[np.ndarray, " N"]) -> list[Examples]:
    """Join the parts' groups by groups of copies, and say so."""
    labels, ids, groups = (_column(parts, name) for name in ("labels", "ids", "groups"))
    if merged := len(np.unique(groups)) - len(np.unique(copies.joined(groups, found))):
        notice(
            f"{merged:,} images are copies or near copies of others. Each stays with its own in "
            "every split, and they are left out together."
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
    if near_copies:
        found = copies.pixel_copies(images, _column(parts, "labels"))
    else:
        found = copies.exact_copies(images)
    return _with_copies(by_names(parts, given), found)


def with_tokens(parts: Sequence[Examples], tokens: Any) -> list[Examples]:
    """Join the parts' groups by the near copies that a backbone shows.

    `tokens` are the pooled tokens of all parts in turn, and an array of rows indexes them.
    """
    is_blank = np.concatenate([copies.is_blank(part.images) for part in parts])
    found = copies.token_copies(tokens, np.where(is_blank, -1, _column(parts, "labels")))
    # Blank images have equal tokens, but nothing in common.
    found[is_blank] = len(found) + np.flatnonzero(is_blank)
    return _with_copies(parts, found)


def announce_seen(data: Dataset) -> None:
    for name, part in ("validation", data.val), ("test", data.test):
        if len(seen := part.ids[data.is_seen(part)]):
            notice(
                f"{len(seen):,} of the {len(part):,} {name} images are copies of training images, "
                f"or share a group with one, and are left out of the scores: {_naming([*seen])}."
            )
