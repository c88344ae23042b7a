"""From a table's file to rows of text: CSV, plain lists, JSON records and Parquet."""

import contextlib
import csv
import importlib.util
import io
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from launch.data import extras, limits
from launch.data.arrays import split_called
from launch.data.decoding import is_image_name
from launch.data.labels import UNLABELLED, plain
from launch.runtime.console import UserError, notice

SUFFIXES = ".csv", ".tsv", ".txt", ".json", ".jsonl", ".parquet"

_TOP_ROWS = 50
_FOREIGN_WORD = re.compile(rb"[\0A-z]{0,20}[\x80-\xff][\0@-\xff]*")
# What the project's own tables put before text that a spreadsheet would take for a formula.
_APOSTROPHE = re.compile(r"^'(?=[\t\r\n']|\s*[-+=@\uff0d\uff0b\uff1d\uff20])")


class Row(NamedTuple):
    line: int
    cells: list[str]

    def at(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def words(self) -> list[str]:
        """The cells as headings, so that File Name is file_name."""
        return [re.sub(r"[\W_]", "", cell.lower()) for cell in self.cells]

    def called(self, name: str) -> list[int]:
        """The column with this heading, if need be in another case."""
        alike = [at for at, cell in enumerate(self.cells) if name and cell.lower() == name.lower()]
        return [at for at in alike if self.cells[at] == name][:1] or alike[:1]

    def matching(self, heading: str) -> list[int]:
        return [at for at, word in enumerate(self.words) if word and re.fullmatch(heading, word)]


class Content(NamedTuple):
    """`top` is enough to tell what a file is, and `rows` reads all of it.

    A Parquet file may have columns of encoded images, and class names for its columns.
    """

    top: list[Row]
    rows: Callable[[], Iterable[Row]]
    encoded: dict[str, list[bytes]]
    class_names: dict[str, list[str]]
    delimiter: str = ""


def _tidied(rows: Iterable[tuple[int, Iterable[str]]]) -> Iterator[Row]:
    """The rows that are not empty, without the empty cells at their ends."""
    for line, given in rows:
        # Interned, since a table of pixels repeats a few hundred strings millions of times.
        cells = list(map(sys.intern, map(str.strip, given)))
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(line, cells)


def _delimited(path: Path, lines: list[str], delimiter: str, strict: bool) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}. Is a quote left open?") from None


def _spaced(lines: list[str]) -> Iterator[Row]:
    """A list with spaces between its columns, and perhaps inside its names and labels too."""
    rows = []
    for line, text in enumerate(lines, 1):
        if (words := text.split()) and not text.startswith("#"):
            words = [word.strip('"') for word in words]
            end = next((at for at, word in enumerate(words[:-1]) if is_image_name(word)), 0) + 1
            rows.append((line, [" ".join(words[:end]), *words[end:]]))
    if len({len(cells) for _, cells in rows}) > 1:  # Some labels have several words.
        end = -1 if all(split_called(cells[-1]) for _, cells in rows[1:]) else sys.maxsize
        rows = [(line, [c[0], " ".join(c[1:end]), *c[1:][end:]]) for line, c in rows]
    return _tidied(rows)


def _cell(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        return _cell(value[0])
    if isinstance(value, dict) and value.keys() & {"path", "bytes"}:  # A Hugging Face image.
        return _cell(value.get("bytes") or value.get("path"))
    return "" if value is None or isinstance(value, bytes) else str(value)


def _of_records(records: list[dict[str, Any]]) -> Content:
    """The keys as a header on line 0, and the records numbered from 1."""
    keys = list(dict.fromkeys(itertools.chain.from_iterable(records)))
    cells = ([_cell(record.get(key)) for key in keys] for record in records)
    rows = [Row(0, keys), *itertools.starmap(Row, enumerate(cells, 1))]
    return Content(rows[:_TOP_ROWS], lambda: rows, {}, {})


def _flat_task(record: dict[str, Any]) -> dict[str, Any]:
    """Label Studio's export nests a task's image and the choices of its annotators."""
    if not isinstance(record.get("data"), dict):
        return record
    results = (x for given in record.get("annotations", []) for x in given.get("result", []))
    choices = {x for result in results for x in result.get("value", {}).get("choices", [])}
    return record["data"] | ({"label": sorted(choices)} if choices else {})


def _class_names(described: Any, column: str = "") -> Iterator[tuple[str, list[str]]]:
    """Hugging Face nests a column's `names` in several ways, as a list or by their numbers."""
    if isinstance(described, list):
        for part in described:
            yield from _class_names(part, column)
    elif isinstance(described, dict) and isinstance(names := described.get("names"), list | dict):
        listed = [names[key] for key in sorted(names, key=int)] if type(names) is dict else names
        yield column, [*map(str, listed)]
    elif isinstance(described, dict):
        for key, part in described.items():
            is_wrapper = key in ("dtype", "class_label", "feature")
            yield from _class_names(part, described.get("name", column) if is_wrapper else key)


class TableFile:
    """A table's file. `is_file` tells a name with spaces from a name and a label."""

    encodings: tuple[str, ...] | None = None
    """Those that a text may be in. None allows all that are in use."""

    def __init__(self, path: Path, is_file: Callable[[str], object]) -> None:
        self.path, self.is_file = path, is_file

    def read(self) -> Content:
        limits.check_saved(self.path.stat().st_size, self.path)
        if self.path.suffix.lower() == ".parquet":
            return self._read_parquet()
        if self.path.suffix.lower().startswith(".json"):
            return self._read_json()
        return self._read_text()

    def is_escaped(self, top: list[Row]) -> bool:
        """Whether the project wrote the table, and so put apostrophes before formulas."""
        return any(row.called("selection") for row in top)

    def card(self) -> Any:
        """Return the metadata in the README.md of a Hugging Face data set, if there is any."""
        from huggingface_hub import metadata_load

        if self.path.parent.name == "data":
            with contextlib.suppress(Exception):  # It may be absent, or no YAML.
                return metadata_load(self.path.parent.parent / "README.md")
        return None

    def records_in(self, content: Any) -> Any:
        """Turn JSON that maps files to their labels into records. Other JSON is left as it is."""
        if not isinstance(content, dict):
            return content
        labels = content.get("labels")
        if isinstance(labels, list) and all(isinstance(x, list) and len(x) == 2 for x in labels):
            labels = {str(file): label for file, label in labels}
        if isinstance(labels, dict):  # As FiftyOne and StyleGAN write it.
            classes = content.get("classes")
            return [
                {"file": file, "label": self._label(target, classes)}
                for file, target in labels.items()
            ]
        if content and all(map(is_image_name, content)):
            return [
                {"file": file} | (facts if isinstance(facts, dict) else {"value": facts})
                for file, facts in content.items()
            ]
        return content

    def _label(self, target: Any, classes: Any) -> Any:
        """Name a FiftyOne target: a number, a name, a record with one, a list of those, or null."""
        if target is None or target == []:
            return UNLABELLED
        if isinstance(target, list):
            return [self._label(each, classes) for each in target]
        if isinstance(target, dict):
            if "bounding_box" in target:
                raise UserError(f"{self.path} labels boxes, and not whole images.")
            return self._label(target.get("label"), classes)
        if not (isinstance(classes, list) and classes):
            return target
        if isinstance(target, str) and target in classes:
            return target
        if not (number := plain(str(target))).isdecimal() or int(number) >= len(classes):
            raise UserError(f"{self.path} has the label {target!r}, which is none of its classes.")
        return classes[int(number)]

    def _text(self) -> str:
        import chardet

        path, content = self.path, self.path.read_bytes()
        # Each word once, since file names and repeated labels would drown the evidence.
        words = b" ".join(dict.fromkeys(_FOREIGN_WORD.findall(content))) or content
        encoding = chardet.detect(
            words,
            encoding_era=chardet.EncodingEra.MODERN_WEB,
            prefer_superset=True,
            include_encodings=self.encodings,
        )["encoding"]
        try:
            text = content.decode(encoding or "utf-8")
        except UnicodeError:
            raise UserError(f"{path} is not text in one encoding. Save it as UTF-8.") from None
        if not text.isascii() and "utf" not in str(encoding).lower():
            notice(f"{path} is read as {encoding}. If its names come out wrong, save it as UTF-8.")
        return text

    def _read_text(self) -> Content:
        path, is_file = self.path, self.is_file
        lines = io.StringIO(self._text(), newline="").readlines()
        # Sniffers fail on titles, or on cells that hold such marks. A tie goes to the rarer mark.
        starts = [line[:1000] for line in lines[:_TOP_ROWS]]
        divided = {x: sum(len(row) > 1 for row in csv.reader(starts, delimiter=x)) for x in "\t;|,"}
        delimiter = max(divided, key=divided.__getitem__)
        top = list(_tidied(_delimited(path, lines[:_TOP_ROWS], delimiter, strict=False)))
        if 2 * divided[delimiter] < len(top) and not any(is_file(row.cells[0]) for row in top):
            spaced = list(_spaced(lines[:_TOP_ROWS]))
            if any(len(row.cells) > 1 and any(map(is_file, row.cells[:2])) for row in spaced):
                return Content(spaced, lambda: _spaced(lines), {}, {})
        if self.is_escaped(top):
            given = _delimited(path, lines, delimiter, strict=True)
            rows = list(_tidied((at, (_APOSTROPHE.sub("", x) for x in row)) for at, row in given))
            return Content(rows[:_TOP_ROWS], lambda: rows, {}, {}, delimiter)
        return Content(
            top, lambda: _tidied(_delimited(path, lines, delimiter, strict=True)), {}, {}, delimiter
        )

    def _read_json(self) -> Content:
        path, text = self.path, self._text()
        try:
            if text.lstrip().startswith("[") or path.suffix.lower() == ".json":
                records = json.loads(text)
            else:
                records = [json.loads(line) for line in re.split("[\r\n]", text) if line.strip()]
        except json.JSONDecodeError as error:
            raise UserError(f"{path} is not valid JSON: {error}.") from None
        records = self.records_in(records)
        if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
            raise UserError(f'{path} is not a list of records, like {{"file": ..., "label": ...}}.')
        return _of_records([_flat_task(record) for record in records])

    def _read_parquet(self) -> Content:
        if not importlib.util.find_spec("pyarrow"):
            raise UserError(f"{self.path} is a Parquet file. {extras.how_to_install()}")
        import pyarrow.parquet

        try:
            with self.path.open("rb") as file:
                table = pyarrow.parquet.read_table(file)
        except (pyarrow.ArrowException, OSError) as error:
            raise UserError(f"{self.path} is not a readable Parquet file: {error}") from None
        records, encoded = table.to_pylist(), {}
        for key in table.column_names:
            values = [x.get("bytes") if isinstance(x := row[key], dict) else x for row in records]
            if any(isinstance(value, bytes) for value in values):
                encoded[key] = [value or b"" for value in values]
        described = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
        class_names = dict(_class_names(described or self.card()))
        return _of_records(records)._replace(encoded=encoded, class_names=class_names)
