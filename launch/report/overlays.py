"""Maps drawn over images, as a report's cards."""

from typing import Any

import numpy as np

from launch.data.examples import Examples
from launch.inference.trained import Trained


def cards(
    trained: Trained, shown: Examples, train: Examples, labels: np.ndarray | None = None
) -> list[dict[str, Any]]:
    """Each image's overlay and nearest training images, if the model has those."""
    if not (trained.has_maps and len(shown)):
        return [{}] * len(shown)
    return [
        {"overlay": trained.overlay(image, values), "nearest": train.take(rows[rows >= 0])}
        for image, values, rows in zip(
            shown.images, *trained.explain(shown.images, labels), strict=True
        )
    ]
