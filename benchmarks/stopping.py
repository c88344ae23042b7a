"""Plays sittings at the labelling page, and compares what it says of its mistakes with the truth.

    python -m benchmarks.stopping --trashnet=FOLDER --magnetic_tile=FOLDER/labels.csv

A sitting has four fifths of a set's sample as its folder, and the rest as new images. It labels as
the page asks, and ends after a number of labels that is drawn from 80 to 320. The fit is that of
`benchmarks.labelling`, and the estimates are the page's own. Their design was chosen on the seeds
from 1,000.
"""

import argparse
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import scipy

from bda_jax.gp.exact import moments
from bda_jax.heads.fit import Fit, Labelling
from bda_jax.heads.pool import SelfTrained
from bda_jax.metrics import diagnostics
from benchmarks.labelling import SharedKernel
from launch import configs
from launch.data import splits
from launch.experiments.comparison import markdown
from launch.features.encoders import encoder_of
from launch.inference import suggestions
from launch.inference.pool import Pool
from launch.label_page.draws import RANDOM_EVERY
from launch.label_page.stopping import Evidence, outlook
from launch.runs import run
from launch.runtime import console, devices

# A set's name, the size of its sample, and the most classes in it.
SETS = {
    "trashnet": ("TrashNet", 1000, 6),
    "cifar10": ("CIFAR-10", 700, 10),
    "cifar100": ("CIFAR-100, 40 classes", 800, 40),
    "magnetic_tile": ("Magnetic tiles", 600, 6),
}
_HEADINGS = [
    "Set",
    "Covered",
    "By random labels alone",
    "Width over theirs",
    "Wrong: said / true",
    "After the checks: said / true",
    "Stopped too early",
    "New images: said / random labels / true",
]
_LABELS = 80, 320
_NEW, _AIM = 0.2, 0.05
_ROUND = 12
"""Labels between two updates of the suggestions."""


class Sample(NamedTuple):
    kernel: SharedKernel
    class_tokens: np.ndarray
    labels: np.ndarray
    groups: np.ndarray


def sample_of(name: str, source: str) -> Sample:
    _, size, num_classes = SETS[name]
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


def predicted(fit: Fit) -> np.ndarray:
    """`fit.log_probs` of the whole sample in NumPy, since JAX would compile for each fit's size."""
    posterior = fit.posterior
    has_pool = isinstance(posterior, SelfTrained)
    exact = posterior.labelled if has_pool else posterior
    spanning = np.vstack([exact.inputs, posterior.landmarks]) if has_pool else exact.inputs
    gram = exact.prior.kernel.gram
    cross = gram[spanning[:, 0].astype(int)]
    whitened = scipy.linalg.solve_triangular(exact.factor, cross[: len(exact.inputs)], lower=True)
    variance = gram.diagonal() - np.sum(whitened**2, axis=0)
    return fit.link(*moments(cross.T @ posterior.alpha, variance))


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


def sitting(sample: Sample, seed: int, until_stop: bool) -> dict[str, float]:
    """Return what the page says at the end of a sitting, and the truth."""
    random = np.random.RandomState(seed)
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
        "after": wrong - is_wrong[said.to_check].sum(),
        "said_after": said.after_check.value,
        "stops": said.num_needed == 0,
        "stops_early": said.num_needed == 0 and wrong > target,
        "new": new_error,
        "said_new": said.error.value,
        "alone_new": alone.value,
    }


def row_of(title: str, sittings: list[dict[str, float]]) -> list[str]:
    each = {name: np.array([one[name] for one in sittings], float) for name in sittings[0]}
    mean = {name: values.mean() for name, values in each.items()}
    return [
        title,
        f"{each['covers'].sum():.0f} of {len(sittings)}",
        f"{each['alone_covers'].sum():.0f}",
        f"{np.exp(np.log(each['width']).mean()):.2f}",
        f"{mean['said']:.0f} / {mean['wrong']:.0f}",
        f"{mean['said_after']:.0f} / {mean['after']:.0f}",
        f"{each['stops_early'].sum():.0f} of {each['stops'].sum():.0f}",
        f"{mean['said_new']:.1%} / {mean['alone_new']:.1%} / {mean['new']:.1%}",
    ]


def report(samples: Iterable[tuple[str, Sample]], count: int, until_stop: bool) -> None:
    rows, everything = [_HEADINGS], []
    for name, sample in samples:
        sittings = [sitting(sample, seed, until_stop) for seed in range(count)]
        everything += sittings
        rows.append(row_of(SETS[name][0], sittings))
    print(markdown([*rows, row_of("All", everything)]))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.stopping", description=__doc__)
    for name in SETS:
        parser.add_argument(f"--{name}", default=name, help="its source, as config.data takes it")
    parser.add_argument("--sittings", type=int, default=40, help="for each set")
    parser.add_argument("--until_stop", action="store_true", help="then check what the page asks")
    options = parser.parse_args()
    devices.set_up()
    console.mute()
    samples = ((name, sample_of(name, getattr(options, name))) for name in SETS)
    report(samples, options.sittings, options.until_stop)


if __name__ == "__main__":
    main()
