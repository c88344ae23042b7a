"""Predictions and other tables as CSV files that are safe to open in a spreadsheet."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
import scipy
from jaxtyping import Bool, Float

from launch.inference.uncertainty import Uncertainty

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


def prediction_columns(
    ids: Sequence[str],
    class_names: Sequence[str],
    log_probs: Float[np.ndarray, "N K"],
    uncertainty: Uncertainty | None = None,
    accepted: Bool[np.ndarray, " N"] | None = None,
) -> dict[str, Any]:
    names, probs = np.array(class_names, object), np.exp(log_probs, dtype=np.float64)
    columns: dict[str, Any] = {
        "id": ids,
        "label": names[probs.argmax(axis=1)],
        "confidence": probs.max(axis=1),
        "entropy": np.abs(scipy.special.entr(probs).sum(axis=1)),
    }
    if uncertainty:
        for title in "epistemic", "novelty", "is_novel":
            values = getattr(uncertainty, title)
            columns[title] = [None] * len(ids) if values is None else values
        # JSON, because a class's name may hold any separator.
        columns["label_set"] = [
            json.dumps(names[order[inside[order]]].tolist(), ensure_ascii=False)
            for order, inside in zip(np.argsort(-probs), uncertainty.label_set, strict=True)
        ]
    if accepted is not None:
        columns["decision"] = np.where(accepted, "accept", "review")
    # The prefix keeps a class from being a formula, or a second "label" column.
    return columns | {f"p_{name}": column for name, column in zip(names, probs.T, strict=True)}
