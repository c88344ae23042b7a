"""Plays sittings at the labelling page, and compares what it says of its mistakes with the truth.

A sitting has four fifths of a set's sample as its folder, and the rest as new images. It labels as
the page asks, and ends after a number of labels that is drawn from 80 to 320. The fit is that of
`benchmarks.labelling`, and the estimates are the page's own. Their design was chosen on the seeds
from 1,000.
"""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy

from bda_jax.heads.fit import Labelling
from bda_jax.metrics import diagnostics
from benchmarks.labelling import SharedKernel, predicted
from benchmarks.samples import SOURCES
from benchmarks.tables import Rows, Run, Table, grouped, jobs_of, mean
from launch import configs
from launch.data import splits
from launch.features.encoders import encoder_of
from launch.inference import suggestions
from launch.inference.pool import Pool
from launch.label_page.draws import RANDOM_EVERY
from launch.label_page.stopping import Evidence, outlook
from launch.runs import run

SETS = {
    "TrashNet": (1000, 6),
    "CIFAR-10": (700, 10),
    "CIFAR-100": (800, 40),
    "Magnetic tiles": (600, 6),
}
"""The size of a set's sample, and the most classes in it."""
_LABELS = 80, 320
_NEW, _AIM = 0.2, 0.05
_ROUND = 12
"""Labels between two updates of the suggestions."""


class Sample(NamedTuple):
    kernel: SharedKernel
    class_tokens: np.ndarray
    labels: np.ndarray
    groups: np.ndarray


@functools.lru_cache(maxsize=1)
def sample_of(data: Path, name: str) -> Sample:
    (size, num_classes), source = SETS[name], str(data / SOURCES[name])
    train = splits.load(configs.named("pretrained_tick", data=source, near_copies=False)).train
    rows = np.random.RandomState(0).permutation(np.flatnonzero(train.labels < num_classes))[:size]
    images = train.images[rows]
    pool = Pool(images, run.choose("pretrained_tick", {}))
    pool.encode(lambda *_: None)
    tokens = encoder_of(pool.config, pool.record.task).inputs(images)[np.arange(size)].pooled
    return Sample(SharedKernel(tokens, tokens), pool.vectors, train.labels[rows], pool.groups)


def labelled(sample: Sample, folder: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Which images of the folder get a label, and which of those count as random."""
    features, truth = suggestions.standardised(sample.class_tokens[folder]), sample.labels[folder]
    is_labelled, num_drawn = np.zeros(len(folder), bool), 0
    while is_labelled.sum() < count:
        log_probs = suggestions.guessed(features, np.where(is_labelled, truth, -1), truth.max() + 1)
        size = _ROUND - _ROUND // RANDOM_EVERY
        groups = sample.groups[folder]
        is_labelled[suggestions.chosen(log_probs, features, groups, is_labelled, size)] = True
        draws = np.flatnonzero(~is_labelled)[: _ROUND // RANDOM_EVERY]
        is_labelled[draws], num_drawn = True, draws[-1] + 1
    return is_labelled, np.arange(len(folder)) < num_drawn


def fitted(sample: Sample, folder: np.ndarray, is_labelled: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return which of the sample's guesses are wrong, and the confidence in those of the folder."""
    features, groups = suggestions.standardised(sample.class_tokens[folder]), sample.groups[folder]
    rows, known = folder[is_labelled], np.full(len(folder), -1)
    classes, known[is_labelled] = np.unique(sample.labels[rows], return_inverse=True)
    labelling = Labelling.of(rows, known[is_labelled], groups[is_labelled], None)
    log_probs = predicted(fit := sample.kernel.fit(rows, labelling, folder))
    log_probs[rows] = fit.held_out().log_probs
    guesses = log_probs.argmax(axis=1)
    quick = suggestions.guessed(features, known, len(classes), held_out_by=groups)
    return classes[guesses] != sample.labels, np.exp(quick[np.arange(len(folder)), guesses[folder]])


def sitting(data: Path, name: str, seed: int, until_stop: bool) -> dict[str, float]:
    """Return what the page says at the end of a sitting, and the truth."""
    sample, random = sample_of(data, name), np.random.RandomState(seed)
    is_new = (random.random(len(sample.groups)) < _NEW)[sample.groups]
    folder = random.permutation(np.flatnonzero(~is_new))
    is_asked, is_random = labelled(sample, folder, random.randint(*_LABELS))
    is_open, groups, target = ~is_asked, sample.groups[folder], int(_AIM * len(folder))
    while True:
        is_wrong, confidence = fitted(sample, folder, ~is_open)
        new_error, is_wrong = is_wrong[is_new].mean(), is_wrong[folder]
        evidence = Evidence(confidence, is_open, is_asked, is_random, is_wrong, is_wrong, groups)
        said = outlook(evidence, target)
        if not (until_stop and said.num_needed):
            break
        is_open[said.to_check] = False
    wrong = is_wrong[is_open].sum()
    alone = diagnostics.fraction(is_wrong[is_random], groups[is_random])
    return {
        "wrong": wrong,
        "said": said.wrong.value,
        "covers": said.wrong.low <= wrong <= said.wrong.high,
        "alone_covers": alone.low <= wrong / is_open.sum() <= alone.high,
        "width": (said.wrong.high - said.wrong.low) / is_open.sum() / (alone.high - alone.low),
        "stops_early": said.num_needed == 0 and wrong > target,
        "new": new_error,
        "said_new": said.error.value,
    }


def _total(runs: list[Run], figure: str) -> str:
    return f"{sum(run[figure] for run in runs):.0f}"


def _estimate_rows(runs: list[Run]) -> Rows:
    rows = [
        [
            "Data",
            "Interval holds",
            "Baseline holds",
            "Relative width",
            "Wrong labels: said, true",
            "New images' error %: said, true",
        ]
    ]
    for (name,), own in grouped(runs, "name").items():
        rows.append(
            [
                name,
                f"{_total(own, 'covers')} of {len(own)}",
                f"{_total(own, 'alone_covers')} of {len(own)}",
                f"{scipy.stats.gmean([run['width'] for run in own]):.2f}",
                f"{mean(own, 'said'):.0f}, {mean(own, 'wrong'):.0f}",
                f"{100 * mean(own, 'said_new'):.1f}, {100 * mean(own, 'new'):.1f}",
            ]
        )
    return rows


def _stop_rows(runs: list[Run]) -> Rows:
    return [
        ["Sittings", "Stopped too early", "Last interval holds"],
        [str(len(runs)), _total(runs, "stops_early"), _total(runs, "covers")],
    ]


TABLES = {
    "wrong_label_counts": Table(
        jobs_of(name=SETS, seed=range(40), until_stop=[False]), sitting, _estimate_rows
    ),
    "stopping": Table(jobs_of(name=SETS, seed=range(10), until_stop=[True]), sitting, _stop_rows),
}
