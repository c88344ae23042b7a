"""What a user is told of images that were prepared, gathered over any number of parts."""

import collections
import dataclasses
import math
from collections.abc import Sequence

from launch.runtime.console import notice


def resizing(sizes: collections.Counter[tuple[int, int]], shape: Sequence[int], where: str) -> str:
    """Say what bringing images of those sizes to `shape` does; nothing if they have its size."""
    if sizes.keys() <= {tuple(shape[:2])}:
        return ""
    least, most = ("{}x{}".format(*pick(sizes, key=math.prod)) for pick in (min, max))
    in_words = least if len(sizes) == 1 else f"{len(sizes)} sizes, {least} to {most},"
    return f"{where}: images of {in_words} are resized to {shape[0]}x{shape[1]}."


@dataclasses.dataclass
class Remarks:
    """`oddities` has, for each thing that some images have, their number and the first's place."""

    sizes: collections.Counter[tuple[int, int]] = dataclasses.field(
        default_factory=collections.Counter
    )
    oddities: dict[str, tuple[int, str]] = dataclasses.field(default_factory=dict)
    are_all_dark: bool | None = None
    are_made_grey: bool = False

    def add(self, what: str, flags: Sequence[bool], places: Sequence[str]) -> None:
        if any(flags):
            count, first = self.oddities.get(what, (0, places[flags.index(True)]))
            self.oddities[what] = count + sum(flags), first

    def announce(self, where: str, resized_to: Sequence[int] | None = None) -> None:
        if resized_to and (text := resizing(self.sizes, resized_to, where)):
            notice(text)
        for what, (count, first) in self.oddities.items():
            notice(f"{count:,} image(s), such as {first}, have {what}.")
        if self.are_all_dark:
            notice(f"Warning: {where}: every pixel is darker than the training images' black.")
        if self.are_made_grey:
            notice(f"{where}: colour images are made grey, like the training images.")
