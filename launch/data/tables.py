"""What a table's columns mean: its images, and their labels, splits, groups and masks."""

import functools
import itertools
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path

from launch.data import labels, limits, pixel_tables
from launch.data.arrays import Columns, split_called
from launch.data.decoding import is_image_name
from launch.data.entries import Entry
from launch.data.files import Tree
from launch.data.table_files import Row, TableFile
from launch.runtime.console import UserError, notice

_FILE = "(image|img|photo|picture)?(file)?(name|path|id)?s?"
_LABEL = "(label|class|category|target|y|choice|finelabel)(name|id|s|es)?"
_SPLIT = "split|set|subset|partition"
_GROUP = "(patient|lesion|subject|group)(id|name|number|num|no|nr)?"
_SELECTIONS = {"random", "chosen"}


class NoLabels(UserError):
    """No column of a table is clearly its labels, or a named one is absent."""


class Table:
    """A table whose rows name files in `tree`, or hold pixels or encoded images.

    Making one parses only the top rows. `split` is that of the whole table, if it has one.
    """

    file_type = TableFile
    mask_heading = r"(mask|segmentation|groundtruth|gt)s?(file)?(name|path)?s?\d*"

    def __init__(self, path: Path, tree: Tree, split: str | None, columns: Columns) -> None:
        self.path, self.tree, self.split, self.columns = path, tree, split, columns
        self._content = self.file_type(path, self._find).read()
        top = self._content.top
        self.file_column: int | None = None
        self._pixels: list[int] | None = None
        names_files = any(is_image_name(cell) for row in top[:5] for cell in row.cells)
        if self._content.encoded:
            self.header = top[0]
        elif headers := [row for row in top if row.called(columns.file)]:
            self.header, (self.file_column,) = headers[0], headers[0].called(columns.file)
        elif not names_files and (found := pixel_tables.find(top)):
            self.header, self._pixels = found
        else:
            self.header, self.file_column = self._find_files(top)

    def _find(self, name: str) -> list[Path]:
        return self.tree.find(name, self.path.parent, self.split) if name else []

    def _find_files(self, top: list[Row]) -> tuple[Row, int]:
        """The header, below any title, and the column that names the files."""
        has_suffixes = any(is_image_name(cell) for row in top for cell in row.cells)
        is_file: Callable[[str], object] = is_image_name if has_suffixes else self._find

        def is_title(row: Row) -> bool:
            # Classes numbered in a header may look like files' names without their suffixes.
            is_header = not has_suffixes and 0 in row.matching(_FILE)
            return is_header or not any(map(is_file, row.cells))

        titles = list(itertools.takewhile(is_title, top))
        body = top[len(titles) :]
        named = [at for at, cell in enumerate(body[0].cells) if is_file(cell)] if body else []
        headers = [row for row in titles if row.matching(_FILE) or row.called(self.columns.label)]
        if named and titles and not headers:
            # Headings in other words lie just above the first file, and do not come again below.
            last = titles[-1]
            below = {
                cell for row in body if row.cells != last.cells for cell in enumerate(row.cells)
            }
            comes_again = any(cell[1] and cell in below for cell in enumerate(last.cells))
            if re.fullmatch(r"[^.]+", last.at(named[0])) and (has_suffixes or not comes_again):
                headers = [last]
        if not headers and not named:
            raise UserError(
                f"{self.path} has no column of image files in or below {self.tree.root}, and none "
                "of pixels. Set config.file_column, or head the pixels pixel0, pixel1 and so on."
            )
        header = max(headers, key=lambda row: len(row.cells), default=Row(0, []))
        headed = header.matching(_FILE)
        columns = [at for at in named if at in headed] or named or headed
        if not has_suffixes:  # A label such as 1 may be a file's name too, but it repeats.
            unique = [at for at in columns if len({row.at(at) for row in body}) == len(body)]
            columns = unique or columns
        columns = [at for at in columns if header.at(at).lower() == "file"] or columns
        if len(columns) != 1:
            names = naming(header, columns or range(len(header.cells)))
            raise UserError(f"{self.path}: {names} may name the files. Set config.file_column.")
        return header, columns[0]

    @functools.cached_property
    def rows(self) -> list[Row]:
        rows: list[Row] = []
        for row in self._content.rows():
            if row.line > self.header.line and row.cells != self.header.cells:
                rows.append(row)
                limits.check_count(len(rows), self.path)
        if self._pixels == []:  # Titles above pixels that have no header.
            rows = list(itertools.dropwhile(lambda row: len(row.cells) < 16, rows))
        if not rows:
            raise UserError(f"{self.path} has no rows below its header.")
        width = len(self.header.cells or rows[0].cells)
        for row in rows:
            if len(row.cells) > width:
                raise self._error(row, f"expected {width} cells, given {len(row.cells)}")
        return rows

    def _cells(self, column: int) -> list[str]:
        return [row.at(column) for row in self.rows]

    def _error(self, row: Row, cause: str) -> UserError:
        return UserError(f"{self.path}, line {row.line}: {cause}.")

    def named(self, role: str) -> list[int]:
        """The column that the user names for this role, if any."""
        name = self.columns.named.get(role, "")
        if name and not self.header.called(name):
            headings = textwrap.shorten(", ".join(map(repr, self.header.cells)), 500) or "none"
            raise NoLabels(
                f"config.{role}_column is {name!r}, but the headings of {self.path} are {headings}."
            )
        return self.header.called(name)

    @functools.cached_property
    def first_file(self) -> Path | None:
        """Of the top rows."""
        if (column := self.file_column) is None:
            return None
        rows = (row for row in self._content.top if row.line > self.header.line)
        files = (file for row in rows for file in self._find(row.at(column)))
        return next(filter(self.tree.is_image, files), None)

    def _file(self, row: Row, name: str) -> Path:
        if not name:
            raise self._error(row, "the file name is empty")
        if re.search("[\r\n]", name):
            raise self._error(row, "the file name runs over several lines")
        if len(found := self._find(name)) > 1:
            raise self._error(row, f"{name!r} may be {found[0]} or {found[1]}")
        if not found:
            raise self._error(row, f"there is no image {name!r} in or below {self.tree.root}")
        return found[0]

    @functools.cached_property
    def _pixel_columns(self) -> list[int]:
        if self._pixels is None:
            return []
        return self._pixels or pixel_tables.unheaded_columns(self.path, self.rows)

    def unlabelled(self) -> list[Entry]:
        if (at := self.file_column) is not None:
            return [
                Entry(self._file(x, x.at(at)), x.at(at), (self.path, x.line)) for x in self.rows
            ]
        encoded = self._content.encoded
        keys = [key for key in (self.columns.file, "image") if key in encoded][:1] or [*encoded]
        if len(keys) > 1:
            raise UserError(f"{self.path} has images in {', '.join(keys)}. Set config.file_column.")
        images = [*encoded[keys[0]]] if keys else []
        images = images or [*pixel_tables.images(self.path, self.rows, self._pixel_columns)]
        origins = ((self.path, row.line) for row in self.rows)
        return [Entry(image, "", origin) for image, origin in zip(images, origins, strict=True)]

    def every_image(self) -> Iterator[list[Entry]]:
        """Yield the images of each column that has any, without the files that are missing."""
        if (at := self.file_column) is not None:
            named = ((row, file) for row in self.rows for file in self._find(row.at(at)))
            yield [Entry(file, row.at(at), (self.path, row.line)) for row, file in named]
        elif not self._content.encoded:
            yield self.unlabelled()
        for images in self._content.encoded.values():
            yield [Entry(x, "", (self.path, line)) for line, x in enumerate(images, 1) if x]

    @functools.cached_property
    def roles(self) -> dict[str, list[int]]:
        """The columns that may play each role. One that is named, or taken, plays no other."""
        header = self.header
        taken = {self.file_column, *self._pixel_columns, *header.matching(_FILE)}
        taken |= {at for name in self.columns.named.values() for at in header.called(name)}
        free = [at for at in range(len(header.cells or self.rows[0].cells)) if at not in taken]

        def holds_splits(at: int) -> bool:
            is_label = at in header.matching(_LABEL) or (len(free) < 2 and not self.columns.label)
            cells = (row.at(at) for row in self.rows)
            return not is_label and all(split_called(x) and not is_image_name(x) for x in cells)

        headed = [at for at in header.matching(_SPLIT) if at in free]
        roles = {"split": headed or [*filter(holds_splits, free)]}
        if len(roles["split"]) > 1:
            names = naming(header, roles["split"])
            raise UserError(f"{self.path}: {names} may be the split. Keep one.")
        free = [at for at in free if at not in roles["split"]]
        roles |= self.optional_roles(free)
        free = [at for at in free if not any(at in columns for columns in roles.values())]
        filled = [at for at in free if any(row.at(at) for row in self.rows)]
        return roles | {"label": [at for at in filled if header.at(at) or not header.cells]}

    def optional_roles(self, free: list[int]) -> dict[str, list[int]]:
        """Find the columns of groups, of masks and of the selection, among the `free` ones."""

        def headed(heading: str) -> list[int]:
            return [at for at in self.header.matching(heading) if at in free]

        groups = [] if self.columns.group.lower() == "none" else headed(_GROUP)
        masks = headed(self.mask_heading)
        return {
            "group": [at for at in groups if not _are_marks(self._cells(at))],
            "mask": [at for at in masks if any(map(_lists_images, self._cells(at)))],
            "selection": [at for at in headed("selection") if _SELECTIONS & {*self._cells(at)}],
        }

    def _groups(self) -> list[str]:
        """Each row's, by the named column or else the coarsest of the obvious ones."""
        columns = self.named("group") or self.roles["group"]
        found = {at: labels.as_groups(self._cells(at)).tolist() for at in columns}
        if not found:
            return [""] * len(self.rows)
        at = min(found, key=lambda at: len({*found[at]} - {""}) + found[at].count(""))
        if not self.columns.group:
            notice(
                f"{self.path}: images with the same {self.header.at(at)!r} are kept together. "
                "config.group_column names another column, or none."
            )
        return found[at]

    def groups_by_file(self) -> dict[Path, str]:
        """For images that have their labels from elsewhere."""
        headed = self.header.called(self.columns.group) or self.header.matching(_GROUP)
        if self.file_column is None or not headed:
            return {}
        pairs = zip(map(self._find, self._cells(self.file_column)), self._groups(), strict=True)
        return {found[0]: group for found, group in pairs if group and len(found) == 1}

    @functools.cached_property
    def _label_columns(self) -> list[int]:
        """The one named or headed so, or else the only other one, or else one-hot columns."""
        header, free = self.header, self.roles["label"]
        headed = self.named("label") or header.matching("label") or header.matching(_LABEL)
        columns = (
            headed or [at for at in free if header.at(at) in self._content.class_names] or free
        )
        if not columns:
            raise NoLabels(f"{self.path} has no column of labels. config.label_column names one.")
        text = [at for at in columns if not self.rows[0].at(at).isdecimal()]
        if not header.cells and len(columns) > 2 and text == columns[:1]:
            return text  # A name, then only numbers, such as a bounding box.
        if columns[1:] and not (header.cells and all(map(_are_marks, map(self._cells, columns)))):
            names = naming(header, columns)
            raise NoLabels(f"{self.path}: {names} may hold the labels. Set config.label_column.")
        return columns

    @property
    def label_headings(self) -> set[str]:
        return {self.header.at(at) for at in self._label_columns}

    @property
    def heads_its_labels(self) -> bool:
        """Whether the user or the table itself says which its labels are."""
        first, *others = self._label_columns
        return bool(others or self.columns.label) or first in self.header.matching(_LABEL)

    @property
    def class_names(self) -> list[str] | None:
        return self._content.class_names.get(self.header.at(self._label_columns[0]))

    @functools.cached_property
    def labels(self) -> list[str]:
        columns = self._label_columns
        cells = [[labels.plain(row.at(at)) for at in columns] for row in self.rows]
        if len(columns) == 1:
            if len(only := {label for (label,) in cells}) == 1 and only & {"", "-1", "?"}:
                raise NoLabels(f"{self.path} has an empty or withheld label on every row.")
            if all(map(self.is_pooled, only)):
                raise NoLabels(f"{self.path} marks every row as unlabelled.")
            return [label for (label,) in cells]
        for row, marks in zip(self.rows, cells, strict=True):
            if marks.count("1") != 1 or not set(marks) <= {"0", "1"}:
                raise self._error(row, f"{naming(self.header, columns)} are not one-hot")
        return [self.header.at(columns[marks.index("1")]) for marks in cells]

    @property
    def may_combine(self) -> bool:
        """Whether a label that reads as a mixture of others is a class of its own."""
        return bool(self.columns.label or self.roles["selection"])

    def is_pooled(self, label: str | int) -> bool:
        """Whether a label only says that there is none. On the labelling page, any is a class."""
        is_text = isinstance(label, str) and not self.roles["selection"]
        return is_text and labels.means_unlabelled(str(label))

    @functools.cached_property
    def pool(self) -> list[Entry]:
        """The rows that are marked as unlabelled."""
        if not any(map(self.is_pooled, {*self.labels})):
            return []
        pairs = zip(self.unlabelled(), self.labels, strict=True)
        return [entry for entry, label in pairs if self.is_pooled(label)]

    def _given_labels(self) -> list[str | float | None]:
        """Each row's label, checked; None for one that is unlabelled or withheld."""
        lines = {x: row.line for x, row in zip(self.labels[::-1], self.rows[::-1], strict=True)}
        lines = {label: line for label, line in lines.items() if not self.is_pooled(label)}
        labels.check_written(lines, self.path, self.may_combine)
        numbered = self.class_names is not None

        def given(label: str) -> str | int | None:
            # Hugging Face gives -1 for a label that is withheld.
            if label not in lines or (numbered and label == "-1"):
                return None
            return int(label) if numbered and label.isdecimal() else labels.tidy(label)

        return [*map(given, self.labels)]

    def labelled(self) -> list[Entry]:
        self.named("file")
        given = self._given_labels()
        if self.header.cells and not self.heads_its_labels and self.split in (None, "train"):
            notice(f"{self.path}: the labels are the column {min(self.label_headings)!r}.")
        entries = [
            self._described(entry._replace(label=label, group=group), row)
            for row, entry, label, group in zip(
                self.rows, self.unlabelled(), given, self._groups(), strict=True
            )
            if label is not None
        ]
        if withheld := len(self.rows) - len(entries) - len(self.pool):
            notice(f"{self.path}: not using {withheld:,} images whose label is -1.")
        return entries

    def _described(self, entry: Entry, row: Row) -> Entry:
        """With what the optional columns say."""
        split, is_random = self.split or "train", None
        for cell in map(row.at, self.roles["split"]):
            if not (split := split_called(cell) or ""):
                raise self._error(row, f"the split {cell!r} is not train, val or test")
        for cell in map(row.at, self.roles["selection"]):
            if cell.lower() not in (*_SELECTIONS, ""):
                raise self._error(row, f"the selection {cell!r} is not random or chosen")
            is_random = cell.lower() != "chosen"
        return entry._replace(split=split, is_random=is_random, masks=self._masks(row))

    def _masks(self, row: Row) -> tuple[Path, ...]:
        """A cell may list several."""
        names: list[str] = []
        for cell in map(row.at, self.roles["mask"]):
            listed = [name.strip(" '\"") for name in re.split("[;|,]", cell.strip("[]"))]
            names += listed if all(map(is_image_name, listed)) else [cell]
        return tuple(self._file(row, name) for name in names if is_image_name(name))


def _lists_images(cell: str) -> bool:
    return is_image_name(cell.rstrip("]'\""))


def _are_marks(cells: list[str]) -> bool:
    return sum(labels.plain(cell) in ("0", "1") for cell in cells) > 0.8 * len(cells)


def naming(header: Row, columns: list[int] | range) -> str:
    return "the columns " + ", ".join(repr(header.at(at) or at + 1) for at in columns)
