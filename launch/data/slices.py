"""A source that is prepared a slice at a time, in memory that does not grow with it."""

import functools
from collections.abc import Iterator

import numpy as np

from launch.data import arrays, decoding, preparation
from launch.data.arrays import ImageForm, Images
from launch.data.pixels import Pixels
from launch.data.preparation import Prepared, Survey
from launch.data.remarks import Remarks
from launch.runtime.console import UserError

_SEARCHED_AT_ONCE = 64


class Slices:
    """`prepare(rows)` gives those rows of `prepared_like(images, form, where)`, and says nothing.

    What is refused does not depend on where the slices begin.
    """

    def __init__(self, images: Images, form: ImageForm, where: str) -> None:
        if isinstance(images, np.ndarray):
            images = preparation.as_batch(images, where)
        self.images, self.form, self.where = arrays.decoded_for(images, form), form, where
        self._remarks = Remarks()

    def prepare(self, rows: range) -> Prepared:
        form = self.form
        return np.asarray(_Slice(self, rows).quietly_like(*form[:2], self._remarks))

    def announce(self) -> None:
        """Give the notices of all rows so far."""
        self._remarks.announce(self.where, self.form.shape)

    def _every_slice(self) -> Iterator["_Slice"]:
        every = range(len(self.images))
        return (_Slice(self, every[at:][:_SEARCHED_AT_ONCE]) for at in every[::_SEARCHED_AT_ONCE])

    @functools.cached_property
    def has_deep(self) -> bool:
        return any(any(each.is_deep) for each in self._every_slice())

    @functools.cached_property
    def has_bright_cut(self) -> bool:
        return any(
            Survey.has_bright_cut(each, each.decoded(self.form.shape[:2], self.form.pixel_range)[0])
            for each in self._every_slice()
            if each.cut
        )


class _Slice(Survey):
    _shows_progress = False

    def __init__(self, whole: Slices, rows: range) -> None:
        self._whole, self._rows = whole, rows
        super().__init__(arrays.take(whole.images, rows), whole.where, rows.start)

    def has_deep(self) -> bool:
        return super().has_deep() or self._whole.has_deep

    def has_bright_cut(self, prepared: Pixels) -> bool:
        return super().has_bright_cut(prepared) or self._whole.has_bright_cut

    def _refusal(self, first: str) -> UserError:
        """Name the damaged files from here to the source's end."""
        rest = range(self._rows.start, len(self._whole.images))
        return decoding.refusal([arrays.take(self._whole.images, rest)], first)
