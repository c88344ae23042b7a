"""The random draws, which are the pool's rows in turn. They are shown without a guess."""

import itertools
from collections.abc import Iterator

from launch.label_page.snapshot import Snapshot
from launch.label_page.store import SKIPPED

RANDOM_EVERY = 4
"""Of the images that are shown one at a time, every fourth is drawn at random."""
_AHEAD = 12


def _unasked(now: Snapshot) -> Iterator[int]:
    """A guess that was confirmed in a grid is asked for again."""
    for row, file in enumerate(now.files):
        mark = now.marks.get(file)
        if row not in now.faults and (mark is None or (mark.how == "grid" and mark.has_class)):
            yield row


def upcoming(now: Snapshot) -> list[int]:
    return [*itertools.islice(_unasked(now), _AHEAD)]


def reached(now: Snapshot) -> list[str]:
    """Return the images before the next draw that were labelled for another reason."""
    files = now.files[: next(_unasked(now), len(now.files))]
    marks = {file: now.marks[file] for file in files if file in now.marks}
    return [file for file, mark in marks.items() if mark.how != "random" and mark.label != SKIPPED]
