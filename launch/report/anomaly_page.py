"""The report of a model of normal images alone."""

import functools
from typing import Any

import numpy as np

from launch.data.examples import Dataset, Examples
from launch.inference.detector import Detector
from launch.inference.trained import Evaluation
from launch.report import overlays, rendering
from launch.workdir.folder import Workdir

_MOST_CARDS = 8


def write(detector: Detector, data: Dataset, workdir: Workdir, evaluation: Evaluation) -> None:
    result, (examples, novelty) = evaluation
    threshold, order = result["novelty_threshold"], np.argsort(-novelty, kind="stable")
    is_bad, is_flagged = examples.labels[order] == 1, novelty[order] > (threshold or np.nan)

    def cards(examples: Examples, novelty: np.ndarray, rows: np.ndarray) -> list[dict[str, Any]]:
        extras = overlays.cards(detector, examples.take(rows[:_MOST_CARDS]), data.train)
        return [
            {"id": examples.ids[row], "image": examples.images[row], "novelty": novelty[row]} | more
            for row, more in zip(rows, extras, strict=False)
        ]

    scored = functools.partial(cards, examples, novelty)
    sections = {
        "Training images that look defective, and are set aside": cards(
            data.train, detector.model.held_out_novelty(), detector.model.outliers()
        ),
        "The most novel anomalous images": scored(order[is_bad]),
        "The most novel normal images": scored(order[~is_bad]),
        "Anomalous images that pass": threshold and scored(order[is_bad & ~is_flagged][::-1]),
    }
    contents = {
        "result": result,
        "summary": detector.summary(result),
        "too_few": not threshold and detector.too_few(),
        "sections": sections,
    }
    rendering.render("anomaly_page.html", contents, detector.record.choice.config, data, workdir)
