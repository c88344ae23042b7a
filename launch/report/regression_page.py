"""The report of a model of a number for each image."""

import math
from typing import Any

import numpy as np

from launch.data.examples import Dataset
from launch.inference.regressor import Regressor
from launch.inference.trained import Evaluation
from launch.inference.uncertainty import DEFAULT_COVERAGE
from launch.report import overlays, plots, rendering
from launch.workdir.folder import Workdir

_MOST_CARDS = 8
_MOST_POINTS = 1000


def write(regressor: Regressor, data: Dataset, workdir: Workdir, evaluation: Evaluation) -> None:
    result, (examples, estimates, _) = evaluation
    values, bounds, too_few = estimates.value, regressor.bounds(estimates), regressor.too_few()
    order = np.argsort(-np.abs(values - examples.targets), kind="stable")
    worst, best = order[:_MOST_CARDS], order[_MOST_CARDS:][::-1][: _MOST_CARDS // 2]

    def cards(rows: np.ndarray) -> list[dict[str, Any]]:
        shown = examples.take(rows)
        return [
            {"id": shown.ids[at], "image": shown.images[at], "target": shown.targets[at]}
            | {"value": values[rows[at]], "bounds": bounds[rows[at]]}
            | explanation
            for at, explanation in enumerate(overlays.cards(regressor, shown, data.train))
        ]

    # The page stays small, and the sample has errors of every size, from the largest down.
    drawn = order[:: len(order) // (_MOST_POINTS + 1) + 1]
    points = examples.targets[drawn], values[drawn], None if too_few else bounds[drawn]
    decimals = max(2 - math.floor(math.log10(data.train.targets.std())), 0)
    contents = {
        "number": f"{{:.{decimals}f}}".format,
        "result": result,
        "summary": regressor.summary(result),
        "coverage": DEFAULT_COVERAGE,
        "too_few": too_few,
        "plot": plots.predicted_against_true(*points) if len(drawn) else None,
        "num_drawn": len(drawn),
        "sections": {"The largest errors": cards(worst), "The smallest errors": cards(best)},
    }
    config = regressor.record.choice.config
    rendering.render("regression_page.html", contents, config, data, workdir)
