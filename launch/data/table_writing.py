"""Tables as CSV files that are safe to open in a spreadsheet."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

import numpy as np

Columns = Mapping[str, Iterable[Any]]

# The apostrophe is among them so that removing one always gives the name back. -1 is a usual label.
_NEEDS_APOSTROPHE = re.compile(r"(?!-[0-9]+\Z)(['\t\r\n]|\s*[-+=@\uff0d\uff0b\uff1d\uff20])")


def _cell(value: Any) -> str:
    """Text is written so that no spreadsheet takes it for a formula."""
    if isinstance(value, str):
        return f"'{value}" if _NEEDS_APOSTROPHE.match(value) else value
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    return "" if value is None else f"{value:.7g}"


def _text(rows: Iterable[Iterable[str]]) -> str:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def header_text(columns: Columns) -> str:
    return _text([columns])


def rows_text(columns: Columns) -> str:
    return _text(zip(*(map(_cell, values) for values in columns.values()), strict=True))


def start(is_ascii: bool) -> bytes:
    """Excel needs a byte order mark to show accents, and some other readers trip over one."""
    return b"" if is_ascii else codecs.BOM_UTF8


def encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def write_table(file: BinaryIO, columns: Columns) -> None:
    text = header_text(columns) + rows_text(columns)
    file.write(start(text.isascii()) + encoded(text))
