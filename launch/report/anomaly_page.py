"""The report of a model of normal images alone."""

from typing import Any

import numpy as np

from launch.data.examples import Dataset
from launch.inference.detector import Detector
from launch.inference.trained import Evaluation
from launch.report import overlays, rendering
from launch.workdir.folder import Workdir

_MOST_CARDS = 8


def write(detector: Detector, data: Dataset, workdir: Workdir, evaluation: Evaluation) -> None:
    result, (examples, novelty) = evaluation
    threshold, order = result["novelty_threshold"], np.argsort(-novelty, kind="stable")
    is_bad, is_flagged = examples.labels[order] == 1, novelty[order] > (threshold or np.nan)

    def cards(rows: np.ndarray) -> list[dict[str, Any]]:
        shown = examples.take(rows[:_MOST_CARDS])
        extras = overlays.cards(detector, shown, data.train)
        return [
            {"id": examples.ids[row], "image": examples.images[row], "novelty": novelty[row]} | more
            for row, more in zip(rows, extras, strict=False)
        ]

    sections = {
        "The most novel anomalous images": cards(order[is_bad]),
        "The most novel normal images": cards(order[~is_bad]),
        "Anomalous images that pass": threshold and cards(order[is_bad & ~is_flagged][::-1]),
    }
    contents = {
        "result": result,
        "summary": detector.summary(result),
        "too_few": not threshold and detector.too_few(),
        "sections": sections,
    }
    rendering.render("anomaly_page.html", contents, detector.record.choice.config, data, workdir)
