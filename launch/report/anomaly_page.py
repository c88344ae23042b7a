"""The report of a model of normal images alone."""

from typing import Any

import numpy as np

from launch.data.examples import Dataset
from launch.inference import anomalies
from launch.inference.predictor import Predictor
from launch.report import overlays, page
from launch.workdir.folder import Workdir

_MOST_CARDS = 8


def write(
    predictor: Predictor, data: Dataset, workdir: Workdir, result: Any, scored: anomalies.Scored
) -> None:
    (examples, novelty), config = scored, predictor.record.choice.config
    threshold, order = result["novelty_threshold"], np.argsort(-novelty, kind="stable")
    is_bad, is_flagged = examples.labels[order] == 1, novelty[order] > (threshold or np.nan)

    def cards(rows: np.ndarray) -> list[dict[str, Any]]:
        shown = examples.take(rows[:_MOST_CARDS])
        extras = overlays.cards(predictor, shown, data.train)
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
        "name": workdir.path.resolve().name,
        "config": config,
        "data": data,
        "result": result,
        "summary": anomalies.summary(result),
        "too_few": not threshold and anomalies.too_few(predictor),
        "sections": sections,
    }
    page.render("anomaly_page.html", contents, workdir.report_file)
