"""A source whose labels are numbers to predict. Its images are all of one class."""

import functools

import numpy as np
from jaxtyping import Float

from launch.configs import RunConfig
from launch.data import grouping, labels, layouts, numerals, sources, splits
from launch.data.arrays import GUESSED, Columns, ImageForm, Raw, Source
from launch.data.entries import Entry
from launch.data.examples import Dataset
from launch.data.tables import NoLabels, Table, naming
from launch.runtime.console import UserError

CLASSES = ("value",)
_TARGET, _AMOUNT = "(label|target|y|value|count)s?", "(target|y|value|count)s?"
_LARGEST, _LEAST_RANGE = 1e30, 1e-30
"""A model computes in float32."""


class _Table(Table):
    def _has_numbers(self, column: int) -> bool:
        """One wrong cell must not hide its column, or the message would not name its line."""
        return 2 * sum(map(numerals.is_number, self._cells(column))) >= len(self.rows)

    @functools.cached_property
    def _label_columns(self) -> list[int]:
        """The one named, or else the one headed so, or else the only one of numbers."""
        if named := self.named("label"):
            return named
        free = self.roles["label"]
        numeric = [*filter(self._has_numbers, free)]
        headed = [at for at in self.header.matching(_TARGET) if at in free]
        # A heading such as "count" holds however few of its cells are numbers. "label" may be of
        # classes, beside the numbers.
        amounts = [at for at in self.header.matching(_AMOUNT) if at in free]
        columns = (
            [at for at in headed if at in numeric or at in amounts] or numeric or headed or free
        )
        if not columns:
            raise NoLabels(f"{self.path} has no column of numbers. config.label_column names one.")
        if len(columns) > 1:
            names = naming(self.header, columns)
            raise NoLabels(f"{self.path}: {names} may hold the targets. Set config.label_column.")
        return columns

    def _given_labels(self) -> list[str | float | None]:
        cells = self._cells(self._label_columns[0])
        rows = [at for at, cell in enumerate(cells) if not self.is_pooled(cell)]
        numbers = numerals.parsed(
            [cells[at] for at in rows],
            lambda at: f"{self.path}, line {self.rows[rows[at]].line}",
            # A spreadsheet puts semicolons between cells where the comma is the decimal mark.
            likely_mark="," if self._content.delimiter == ";" else "",
        )
        return [*map(dict(zip(rows, numbers, strict=True)).get, range(len(cells)))]


class _Tables(layouts.Tables):
    table_type = _Table


class _Folder(layouts.Folder):
    tables_type = _Tables

    def in_class_folders(self) -> list[Entry]:
        """A folder's name is no target: a number there is as likely a patient's or a plate's."""
        raise UserError(
            f"{self.tree.root} has no table that gives each image a number. Add one, such as a CSV "
            "file with the columns file and value."
        )


def _targets_of(raw: Raw) -> Float[np.ndarray, " N"]:
    given = np.atleast_1d(raw.labels.squeeze())
    if given.shape != (len(raw.images),) or given.dtype.kind not in "buifSU":
        raise UserError(
            f"{raw.where}: expected a number for each of {len(raw.images)} images, given "
            f"{raw.labels.dtype} {list(raw.labels.shape)}."
        )
    if given.dtype.kind in "SU":
        texts = labels.as_text(given).tolist()
        given = np.array(numerals.parsed(texts, lambda row: f"{raw.where}, image {row}"))
    targets = given.astype(float)
    if not (is_usable := np.abs(targets) <= _LARGEST).all():
        row = is_usable.argmin()
        raise UserError(
            f"{raw.where}: the target of image {row} is {targets[row]:g}. Give a number between "
            f"{-_LARGEST:g} and {_LARGEST:g}, or drop the image."
        )
    return targets


def with_targets(source: Source) -> Source:
    """Return the source with its labels as the targets of one class."""
    if source.class_names is not None:
        where = next(iter(source.splits.values())).where
        raise UserError(
            f"{where} has classes, and this config predicts numbers. Give config.data a table "
            "with a column of numbers, or an .npz file without class_names."
        )
    parts = {
        name: raw._replace(labels=np.zeros(len(raw.images), np.int32), targets=_targets_of(raw))
        for name, raw in source.splits.items()
    }
    return source._replace(splits=parts, class_names=CLASSES)


def read(source: str, columns: Columns = GUESSED) -> Source:
    """Read images with their targets, which a table's column or an array gives."""
    return with_targets(sources.read(source, columns, layout=_Folder))


def load(
    config: RunConfig,
    source: Source,
    form: ImageForm | None,
    group: splits.Group = grouping.of_source,
) -> Dataset:
    """Split a source `with_targets`, as `splits.load` splits one of classes."""
    where = splits.training_split(source, config).where
    numbers = {name: raw.labels for name, raw in source.splits.items()}
    parts, form = splits.prepared(source, config, form, numbers, group)
    data = splits.divided(config, parts, form, CLASSES, CLASSES)
    if np.ptp(targets := data.train.targets) < _LEAST_RANGE:
        raise UserError(
            f"{where}: every training image has the target {targets[0]:g}. Two different ones are "
            "needed."
        )
    return data
