"""`pretrained_tick` beside `pretrained_linear`, on seven tasks and three draws of the labels."""

from pathlib import Path

import numpy as np

from bda_jax import metrics
from benchmarks.samples import SEEDS, draw_of, flat
from benchmarks.tables import Rows, Run, Table, grouped, having, jobs_of, mean, mean_and_error
from launch.estimator import ImageClassifier

TASKS = (
    ("CIFAR-10", 10),
    ("CIFAR-10", 30),
    ("CIFAR-100", 5),
    ("TrashNet", 10),
    ("TrashNet", 30),
    ("BreastMNIST", 100),
    ("MNIST", 30),
)
"""A set, and its labels of each class."""
CONFIGS = "pretrained_linear", "pretrained_tick"


def scores(data: Path, name: str, count: int, config: str, seed: int) -> dict[str, float]:
    pool, test = draw_of(data, name, seed)
    model = ImageClassifier(config).fit(*flat(pool[:, :count]))
    found = metrics.classification_scores(model.predict_log_proba(test.images), test.labels)
    return {"error": 100 * found["error"], "nlpd": found["nlpd"]}


def _rows(runs: list[Run]) -> Rows:
    rows = [
        ["Data, labels per class", "Probe's error %", "GP's error %", "Probe's NLPD", "GP's NLPD"]
    ]
    means = []
    for (name, count), own in grouped(runs, "name", "count").items():
        sides = [having(own, config=config) for config in CONFIGS]
        errors, nlpds = ([mean(side, figure) for side in sides] for figure in ("error", "nlpd"))
        cells = [mean_and_error(side, "error") for side in sides]
        rows.append([f"{name}, {count}", *cells, *(f"{nlpd:.3f}" for nlpd in nlpds)])
        means.append([errors, nlpds])
    errors, nlpds = np.exp(np.log(means).mean(axis=0))
    return [*rows, ["Geometric mean", *(f"{x:.1f}" for x in errors), *(f"{x:.3f}" for x in nlpds)]]


_JOBS = [
    {"name": name, "count": count} | job
    for name, count in TASKS
    for job in jobs_of(config=CONFIGS, seed=SEEDS)
]
TABLES = {"few_labels": Table(_JOBS, scores, _rows)}
