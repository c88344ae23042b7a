"""Tables with an image's pixels on each row, as MNIST is published on Kaggle."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from launch.data.table_files import Row
from launch.runtime.console import UserError, notice

_HEADING = r"[a-z]*\d+(x\d+)?"
_NUMBER = re.compile(r"[-+]?\.?\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)
_FEWEST_PIXELS = 16


def find(top: Sequence[Row]) -> tuple[Row, list[int]] | None:
    """The header, and the columns that it calls pixels. Without a header, both are empty."""
    for row in top:
        if "pixels" in row.words:  # One cell, with spaces between the pixels.
            column = row.words.index("pixels")
            return (row, [column]) if len(top[-1].at(column).split()) >= _FEWEST_PIXELS else None
        numbers, numbered = [*filter(_NUMBER.fullmatch, row.cells)], row.matching(_HEADING)
        has_numbers = len(numbers) >= _FEWEST_PIXELS
        if has_numbers and numbers != [str(n) for n in range(len(numbers))]:
            return Row(0, []), []
        if has_numbers and len(numbers) == len(row.cells):
            return Row(row.line, []), []  # pandas numbers the label's column like the others.
        stems = {re.split(r"\d", word)[0] for word in map(row.words.__getitem__, numbered)}
        if len(numbered) >= _FEWEST_PIXELS and (len(stems) == 1 or stems == {*"rgb"}):
            numbered.sort(key=lambda at: [*map(int, re.findall(r"\d+", row.cells[at]))])
            is_one_hot = sorted(top[-1].at(at) for at in numbered)[-2:] == ["0", "1"]
            return None if is_one_hot else (row, numbered)  # One-hot: the numbers are classes.
        if len(row.cells) >= _FEWEST_PIXELS:
            return None  # The header of some other wide table.
    return None


def _shape(count: int) -> tuple[int, int, int] | None:
    sides = ((math.isqrt(count // channels), channels) for channels in (1, 3))
    return next(((side, side, c) for side, c in sides if side * side * c == count), None)


def unheaded_columns(path: Path, rows: Sequence[Row]) -> list[int]:
    """The pixels' columns: all, or all but a label at one end."""
    width = len(rows[0].cells)
    if _shape(width) or not _shape(width - 1):
        return list(range(width))

    def may_be_labels(column: int) -> bool:
        cells = [row.at(column) for row in rows]
        try:
            values, counts = np.unique(np.array(cells, float), return_counts=True)
        except ValueError:
            return True
        # Classes are numbered with few gaps, and a corner pixel is often constant or nearly so.
        few = len(values) <= min(128, len(rows) / 2) and counts.max() < 0.9 * len(rows)
        return bool(few and (values % 1 == 0).all() and values.max() <= 2 * len(values))

    ends = [end for end in (0, width - 1) if may_be_labels(end)]
    ends = ends or [end for end in (0, width - 1) if len({row.at(end) for row in rows}) > 1]
    if len(ends) != 1:
        raise UserError(
            f"{path}: the first or the last column may hold the labels. Add a header, like "
            "label,pixel0,pixel1,..."
        )
    return [column for column in range(width) if column != ends[0]]


def _roughness(images: Float[np.ndarray, "N H W C"]) -> float:
    return sum(np.abs(np.diff(images[:100], axis=axis)).mean() for axis in (1, 2))


def images(path: Path, rows: Sequence[Row], columns: list[int]) -> Float[np.ndarray, "N H W C"]:
    """Square images, in grey or in three colours."""
    count = len(columns) if columns[1:] else len(rows[0].at(columns[0]).split())
    if (shape := _shape(count)) is None:
        raise UserError(
            f"{path} has {count:,} numbers on a row, which make no square image in grey or RGB. "
            "Save images of other shapes as arrays in an .npz file."
        )
    flat = np.empty((len(rows), count), np.float32)
    for place, row in enumerate(rows):
        try:
            cells = [row.cells[at] for at in columns] if columns[1:] else row.at(columns[0]).split()
            flat[place] = np.array(cells, np.float32).reshape(count)
        except (IndexError, ValueError) as error:
            cause = f": {error}" if "convert" in str(error) else ""
            raise UserError(f"{path}, line {row.line}: expected {count} numbers{cause}.") from None
    result, order = flat.reshape(-1, *shape), ""
    if shape[2] == 3:
        # Both orders are in use, and the wrong one tears the picture up.
        planes = np.moveaxis(flat.reshape(-1, 3, *shape[:2]), 1, 3)
        if _roughness(planes) < 0.8 * _roughness(result):
            result, order = planes, ", all red values first"
        else:
            order = ", with each pixel's RGB values together"
    notice(f"{path}: each row is read as a {shape[0]}x{shape[1]} image{order}.")
    return result
