"""The report's learning curves, from metrics.jsonl."""

import fnmatch
from typing import NamedTuple

from launch.report import plots

_PANELS = {
    "Classifier": ("classifier_loss", "real_loss", "synthetic_loss", "val_nlpd"),
    "Validation error": ("val_error",),
    "Generator and its adversary": ("*_loss",),
    "Sample diversity, against real images": ("sample_diversity",),
    "Samples that the classifier gives their label": ("sample_accuracy",),
    "Synthetic images: the share used, and of labels at random": ("synthetic_used", "random_*"),
    "KL of each layer": ("kl_layer_*",),
    "Location lengthscale": ("location_lengthscale",),
}
"""A figure goes to the first panel that has a pattern for it."""
_PERCENTAGES = ["val_error"], ["sample_accuracy"]


class Panel(NamedTuple):
    title: str
    names: list[str]
    chart: str


def panels(curves: dict[str, dict[int, float]]) -> list[Panel]:
    figures, drawn = dict(curves), []
    for title, patterns in _PANELS.items():
        names = [name for pattern in patterns for name in fnmatch.filter(figures, pattern)]
        if names:
            lines = [figures.pop(name) for name in names]
            drawn.append(Panel(title, names, plots.curves(lines, percent=names in _PERCENTAGES)))
    return drawn
