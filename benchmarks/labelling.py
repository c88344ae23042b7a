"""Ways to choose the images to label, compared by the error that their labels give.

Each round adds as many labels as there are classes. The GP is `pretrained_tick`'s, with the pool
and without `rare_patches`. So that its hundreds of fits share one kernel matrix, tokens are
standardised by the whole pool.
"""

import functools
from pathlib import Path

import numpy as np
import scipy
from sklearn.cluster import KMeans

from bda_jax.gp.exact import moments
from bda_jax.heads.batches import in_tiles, term_covariances
from bda_jax.heads.evidence import maximise_evidence
from bda_jax.heads.exact import exact_fit
from bda_jax.heads.fit import Fit, Labelling
from bda_jax.heads.observations import Direct
from bda_jax.heads.pool import SelfTrained, can_guide, self_trained
from bda_jax.kernels import Kernel, TokenKernel
from benchmarks.samples import SEEDS, Sample, flat, sample_of
from benchmarks.tables import Rows, Run, Table, grouped, having, jobs_of, mean_and_error
from launch.features.encoders import encoder_of
from launch.inference import suggestions
from launch.inference.pool import Pool
from launch.label_page.draws import RANDOM_EVERY
from launch.runs import run

SETS = "CIFAR-10", "TrashNet", "BreastMNIST", "MNIST"
ROUNDS, SKEW = (2, 3, 4, 5), 20
"""The rounds after which the error is measured, and a skewed pool's largest ratio of classes."""


class Lookup(Kernel):
    """Its inputs are row numbers [N, 1]."""

    matrix: np.ndarray

    def __call__(self, x, y):
        return self.matrix[x.astype(int), y.astype(int).T]

    def diag(self, x):
        return self.matrix.diagonal()[x[:, 0].astype(int)]


class SharedKernel:
    """The kernel's terms between all of some images, from which many fits take their parts."""

    def __init__(self, tokens: np.ndarray, standardised_by: np.ndarray) -> None:
        kernel = TokenKernel(standardised_by)
        self.prior_weights = kernel.prior_weights
        self.terms = in_tiles(term_covariances, kernel, tokens)
        self.inputs = np.float32(np.arange(len(tokens))[:, None])

    def fit(self, rows: np.ndarray, labelling: Labelling, pool: np.ndarray) -> Fit:
        """As `heads.token_gp` fits the labelled `rows` and the rest of the `pool`."""
        own = np.ix_(rows, rows)
        weights, noise = maximise_evidence(self.terms[own], self.prior_weights, labelling)
        gram, observations = self.terms @ weights, Direct(labelling.targets, noise)
        fit = exact_fit(Lookup(gram), self.inputs[rows], gram[own], observations, labelling)
        if not can_guide(fit, labelling):
            return fit
        rest = self.inputs[np.setdiff1d(pool, rows)]
        return self_trained(fit, gram[own], observations, labelling, rest)


def predicted(fit: Fit) -> np.ndarray:
    """`fit.log_probs` of the whole sample in NumPy, since JAX would compile for each fit's size."""
    posterior = fit.posterior
    has_pool = isinstance(posterior, SelfTrained)
    exact = posterior.labelled if has_pool else posterior
    spanning = np.vstack([exact.inputs, posterior.landmarks]) if has_pool else exact.inputs
    gram = exact.prior.kernel.matrix
    cross = gram[spanning[:, 0].astype(int)]
    whitened = scipy.linalg.solve_triangular(exact.factor, cross[: len(exact.inputs)], lower=True)
    variance = gram.diagonal() - np.sum(whitened**2, axis=0)
    return fit.link(*moments(cross.T @ posterior.alpha, variance))


def at_random(features, known, count, random):
    return random.choice(np.flatnonzero(known < 0), count, replace=False)


def suggested(features, known, count, random):
    log_probs = suggestions.guessed(features, known, known.max() + 1)
    return suggestions.chosen(log_probs, features, np.arange(len(known)), known >= 0, count)


def as_on_the_page(features, known, count, random):
    done = np.sum(known >= 0)
    drawn = at_random(
        features, known, (done + count) // RANDOM_EVERY - done // RANDOM_EVERY, random
    )
    others = [row for row in suggested(features, known, count, random) if row not in drawn]
    return np.append(drawn, others)[:count]


def by_margin(features, known, count, random):
    if (log_probs := suggestions.guessed(features, known, known.max() + 1)) is None:
        return at_random(features, known, count, random)
    margins = np.diff(np.sort(np.exp(log_probs))[:, -2:])[:, 0]
    return np.argsort(np.where(known < 0, margins, np.inf))[:count]


def by_typiclust(features, known, count, random):
    """Hacohen et al. (2022): the densest image of each of the largest clusters with no label."""
    kmeans = KMeans(np.sum(known >= 0) + count, n_init=1, random_state=random)
    clusters, picks = kmeans.fit_predict(features), []
    for cluster in np.argsort(-np.bincount(clusters)):
        rows = np.flatnonzero(clusters == cluster)
        if (known[rows] < 0).all():
            distances = np.sqrt(np.maximum(2 - 2 * features[rows] @ features[rows].T, 0))
            nearest = np.sort(distances)[:, : min(20, len(rows) // 2) + 1]
            picks.append(rows[nearest.sum(axis=1).argmin()])
    return np.array(picks[:count])


METHODS = {
    "Random": at_random,
    "Margin": by_margin,
    "TypiClust": by_typiclust,
    "`launch.label`": as_on_the_page,
    "`launch.suggest`": suggested,
}


class Set:
    """A sample's tokens, and the kernel that all its fits share."""

    def __init__(self, sample: Sample) -> None:
        parts = [flat(part) for part in sample]
        images, self.labels = map(np.concatenate, zip(*parts, strict=True))
        self.pool, self.test = np.split(np.arange(len(images)), [len(parts[0].labels)])
        record = Pool(images, run.choose("pretrained_tick", {})).record
        encoder = encoder_of(record.choice.config, record.task)
        self.tokens = encoder.inputs(images)[np.arange(len(images))].pooled
        self.kernel = SharedKernel(self.tokens, self.tokens[self.pool])

    def predictions(self, rows: np.ndarray, pool: np.ndarray) -> np.ndarray:
        present, labels = np.unique(self.labels[rows], return_inverse=True)
        if len(present) == 1:
            return present.repeat(len(self.test))
        fit = self.kernel.fit(rows, Labelling.of(rows, labels, None, None), pool)
        return present[predicted(fit)[self.test].argmax(axis=1)]

    def drawn_pool(self, is_skewed: bool, seed: int) -> np.ndarray:
        random, count = np.random.RandomState(seed), self.labels.max() + 1
        shares = (
            random.permutation(np.geomspace(1, 1 / SKEW, count)) if is_skewed else [0.8] * count
        )
        by_class = zip(np.split(self.pool, count), shares, strict=True)
        return np.concatenate([random.permutation(x)[: round(s * len(x))] for x, s in by_class])

    def errors(self, method: str, is_skewed: bool, seed: int) -> list[float]:
        """In percent after each round, with the test images weighted to the pool's frequencies."""
        pool, random = self.drawn_pool(is_skewed, seed), np.random.RandomState(seed)
        features, labels = suggestions.standardised(self.tokens[pool, -1, 0]), self.labels[pool]
        known, truth, errors = np.full(len(pool), -1), self.labels[self.test], []
        for turn in range(1, max(ROUNDS) + 1):
            picks = METHODS[method](features, known, int(labels.max()) + 1, random)
            known[picks] = labels[picks]
            if turn in ROUNDS:
                guesses = self.predictions(pool[known >= 0], pool)
                errors.append(
                    100 * np.average(guesses != truth, weights=np.bincount(labels)[truth])
                )
        return errors


@functools.lru_cache(maxsize=1)
def _set_of(data: Path, name: str) -> Set:
    return Set(sample_of(data, name))


def mean_error(data: Path, name: str, is_skewed: bool, method: str, seed: int) -> dict[str, float]:
    return {"error": np.mean(_set_of(data, name).errors(method, is_skewed, seed))}


def _rows(runs: list[Run]) -> Rows:
    rows = [["Data", *METHODS]]
    for (name, is_skewed), own in grouped(runs, "name", "is_skewed").items():
        cells = (mean_and_error(having(own, method=method), "error") for method in METHODS)
        rows.append([f"{name}, skewed" if is_skewed else name, *cells])
    return rows


_JOBS = jobs_of(name=SETS, is_skewed=(False, True), method=METHODS, seed=SEEDS)
TABLES = {"choosing_labels": Table(_JOBS, mean_error, _rows)}
