"""Tables as CSV files that are safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

import numpy as np

# The apostrophe is among them so that removing one always gives the name back. -1 is a usual label.
_NEEDS_APOSTROPHE = re.compile(r"(?!-[0-9]+\Z)(['\t\r\n]|\s*[-+=@\uff0d\uff0b\uff1d\uff20])")


def _cell(value: Any) -> str:
    """Text is written so that no spreadsheet takes it for a formula."""
    if isinstance(value, str):
        return f"'{value}" if _NEEDS_APOSTROPHE.match(value) else value
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    return "" if value is None else f"{value:.7g}"


def write_table(file: BinaryIO, columns: Mapping[str, Iterable[Any]]) -> None:
    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow(columns)
    writer.writerows(zip(*(map(_cell, values) for values in columns.values()), strict=True))
    text = table.getvalue()
    # Excel needs a byte order mark to show accents, and some other readers trip over one.
    file.write(text.encode("ascii" if text.isascii() else "utf-8-sig", "backslashreplace"))
