"""What a report is made from."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from launch.data.examples import Dataset, Examples
from launch.inference.calibration import Examined
from launch.inference.predictor import Predictor
from launch.inference.results import Scored
from launch.workdir.folder import Workdir

_TOP_CLASSES = 3


class Run(NamedTuple):
    """A finished run."""

    predictor: Predictor
    data: Dataset
    workdir: Workdir
    result: dict[str, Any]
    scored: Scored
    examined: Examined


def cards(
    rows: Int[np.ndarray, " M"], log_probs: Float[np.ndarray, "N K"], examples: Examples
) -> list[dict[str, Any]]:
    """Some images, each with its likeliest classes and its own label."""

    def card(row: int) -> dict[str, Any]:
        label = int(examples.labels[row])
        likeliest = np.argsort(-log_probs[row], kind="stable")[:_TOP_CLASSES].tolist()
        probs = {k: np.exp(log_probs[row, k]) for k in [*likeliest, label]}
        shown = {"id": examples.ids[row], "image": examples.images[row]}
        return shown | {"label": label, "probs": probs}

    return [card(row) for row in rows]
