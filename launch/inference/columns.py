"""A classifier's predictions as the columns of a table."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy
from jaxtyping import Bool, Float

from launch.inference.uncertainty import Uncertainty


def prediction_columns(
    class_names: Sequence[str],
    log_probs: Float[np.ndarray, "N K"],
    uncertainty: Uncertainty | None = None,
    accepted: Bool[np.ndarray, " N"] | None = None,
) -> dict[str, Any]:
    names, probs = np.array(class_names, object), np.exp(log_probs, dtype=np.float64)
    columns: dict[str, Any] = {
        "label": names[probs.argmax(axis=1)],
        "confidence": probs.max(axis=1),
        "entropy": np.abs(scipy.special.entr(probs).sum(axis=1)),
    }
    if uncertainty:
        for title in "epistemic", "novelty", "is_novel":
            values = getattr(uncertainty, title)
            columns[title] = [None] * len(probs) if values is None else values
        # JSON, because a class's name may hold any separator.
        columns["label_set"] = [
            json.dumps(names[order[inside[order]]].tolist(), ensure_ascii=False)
            for order, inside in zip(np.argsort(-probs), uncertainty.label_set, strict=True)
        ]
    if accepted is not None:
        columns["decision"] = np.where(accepted, "accept", "review")
    # The prefix keeps a class from being a formula, or a second "label" column.
    return columns | {f"p_{name}": column for name, column in zip(names, probs.T, strict=True)}
