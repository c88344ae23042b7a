"""Plays the labeller on five sets, balanced and skewed, and plots the error against the labels.

    python -m benchmarks.labelling --trashnet=FOLDER --breastmnist=FILE.npz --plot=FILE.png

Each round adds as many labels as there are classes. The GP is `pretrained_tick`'s, with the pool
and without `rare_patches`. So that its hundreds of fits share one kernel matrix, tokens are
standardised by the whole pool.
"""

import numpy as np
from matplotlib.figure import Figure
from sklearn.cluster import KMeans

from bda_jax import heads
from bda_jax.heads import tokens as token_head
from bda_jax.heads.batches import in_batches, in_tiles
from bda_jax.heads.evidence import maximise_evidence
from bda_jax.heads.exact import exact_fit
from bda_jax.heads.fit import Fit, Labelling
from bda_jax.heads.observations import Direct
from bda_jax.heads.pool import can_guide, self_trained
from bda_jax.kernels import Kernel, TokenKernel
from benchmarks import few_labels
from launch.configs import pretrained
from launch.experiments.comparison import markdown
from launch.features.encoders import encoder_of
from launch.inference import suggestions
from launch.inference.pool import Pool
from launch.label_page.draws import RANDOM_EVERY
from launch.runs import run

SEEDS, ROUNDS, SKEW = 3, (2, 3, 4, 5), 20
# A skewed pool of 15 images a class would be labelled whole, so take more of fewer classes.
few_labels.SETS["cifar100"] = "CIFAR-100, 20 classes", 60, 20
MOST_CLASSES = 20


class Lookup(Kernel):
    """Its inputs are row numbers [N, 1]."""

    gram: np.ndarray

    def __call__(self, x, y):
        return self.gram[x.astype(int), y.astype(int).T]

    def diag(self, x):
        return self.gram.diagonal()[x[:, 0].astype(int)]


class SharedKernel:
    """The kernel's terms between all of some images, from which many fits take their parts."""

    def __init__(self, tokens: np.ndarray, standardised_by: np.ndarray) -> None:
        kernel = TokenKernel(standardised_by)
        self.prior_weights = kernel.prior_weights
        self.terms = in_tiles(token_head._terms, kernel, tokens)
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


BASELINE, OURS = "Random, `pretrained_linear`", "`launch.suggest`"
METHODS = {
    BASELINE: at_random,
    "Random": at_random,
    "Margin": by_margin,
    "TypiClust": by_typiclust,
    "`launch.label`": as_on_the_page,
    OURS: suggested,
}


class Set:
    def __init__(self, pool: np.ndarray, test: np.ndarray) -> None:
        parts = [few_labels.flat(part[:MOST_CLASSES]) for part in (pool, test)]
        images, self.labels = map(np.concatenate, zip(*parts, strict=True))
        self.pool, self.test = np.split(np.arange(len(images)), [len(parts[0].labels)])
        record = Pool(images, run.choose("pretrained_tick", {"rare_patches": False})).record
        encoder = encoder_of(record.choice.config, record.task)
        self.tokens = encoder.inputs(images)[np.arange(len(images))].pooled
        self.summaries = pretrained._summary(self.tokens)
        self.kernel = SharedKernel(self.tokens, self.tokens[self.pool])

    def predictions(self, rows: np.ndarray, pool: np.ndarray, is_linear: bool) -> np.ndarray:
        present, labels = np.unique(self.labels[rows], return_inverse=True)
        if len(present) == 1:
            return present.repeat(len(self.test))
        if is_linear:
            fit, inputs = heads.linear_probe(self.summaries[rows], labels), self.summaries
        else:
            fit = self.kernel.fit(rows, Labelling.of(rows, labels, None, None), pool)
            inputs = self.kernel.inputs
        return present[in_batches(_log_probs, fit, inputs, self.test).argmax(axis=1)]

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
                guesses = self.predictions(pool[known >= 0], pool, method == BASELINE)
                errors.append(
                    100 * np.average(guesses != truth, weights=np.bincount(labels)[truth])
                )
        return errors


def _log_probs(fit, x):
    return fit.log_probs(x)


def plot(errors: np.ndarray, titles: list[str], path: str) -> None:
    figure = Figure((12, 5), layout="constrained")
    axes = figure.subplots(2, len(titles), sharex=True)
    for (column, row), _ in np.ndenumerate(errors[:, :, 0, 0]):
        for method, curve in zip(METHODS, errors[column, row], strict=True):
            style = "o-" if "launch" in method else "--"
            axes[row, column].plot(ROUNDS, curve, style, label=method.replace("`", ""))
        axes[row, column].set(ylim=0, xticks=ROUNDS, title=titles[column] * (row == 0))
        axes[row, 0].set_ylabel(f"Error %, {['balanced', f'{SKEW} to 1'][row]}")
        axes[1, column].set_xlabel("Labels a class")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.savefig(path, dpi=80)


def report(errors: np.ndarray, path: str) -> None:
    """`errors` is [set, skew, method, round], and a ratio is a geometric mean over the baseline."""
    titles = [title for title, *_ in few_labels.SETS.values()]
    plot(errors, titles, path)
    logs, rows = np.log(errors / errors[:, :, :1]), [["", "All", "Balanced", "Skewed", *titles]]
    for method, own in zip(METHODS, np.moveaxis(logs, 2, 0), strict=True):
        means = own.mean(), *own.mean(axis=(0, 2)), *own.mean(axis=(1, 2))
        rows.append([method, *(f"{ratio:.2f}" for ratio in np.exp(means))])
    print(markdown(rows))


def main() -> None:
    parser = few_labels.parser_of("labelling", __doc__)
    parser.add_argument("--plot", default="labelling.png")
    options, errors = parser.parse_args(), []
    for name in few_labels.SETS:
        data = Set(**few_labels.chosen_images(name, getattr(options, name)))
        runs = [
            [[data.errors(method, is_skewed, seed) for seed in range(SEEDS)] for method in METHODS]
            for is_skewed in (False, True)
        ]
        errors.append(np.mean(runs, axis=2))
        print(name, errors[-1].round(2).tolist(), flush=True)
    report(np.array(errors), options.plot)


if __name__ == "__main__":
    main()
