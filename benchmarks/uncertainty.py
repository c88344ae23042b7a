"""The figures of docs/results/uncertainty.md, through the estimator, with three draws.

    python -m benchmarks.uncertainty repeats pool rare decisions unseen audit names \\
        --trashnet=FOLDER --breastmnist=FILE.npz --magnetic_tile=FOLDER/labels.csv
    python -m benchmarks.uncertainty digits --workdirs DIR... --foreign SOURCE...
"""

import argparse
import collections
import functools
import itertools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.few_labels import DRAWS, Labelled, chosen_images, drawn, flat, parser_of
from benchmarks.shots import shots
from launch import configs, predictor
from launch.data import sources, splits
from launch.estimator import ImageClassifier
from launch.experiments.comparison import summary
from launch.inference.predictor import Predictor
from launch.models.closed_form import ClosedForm

FIGURES: dict[str, dict[str, list[float]]] = collections.defaultdict(
    lambda: collections.defaultdict(list)
)
_SETS = "cifar10", "trashnet", "breastmnist", "mnist", "magnetic_tile"
TRASHNET = {
    "cardboard": 403,
    "glass": 501,
    "metal": 410,
    "paper": 594,
    "plastic": 482,
    "trash": 137,
}


def record(subject: str, **figures: float) -> None:
    for name, value in figures.items():
        FIGURES[subject][name].append(100 * float(value))


@functools.cache
def tiles(source: str) -> tuple[Labelled, np.ndarray]:
    """The photographs, and each one's tile."""
    train = splits.load(configs.named("pretrained_tick", data=source)).train
    raw = sources.read(source, splits.Columns(group="tile")).splits["train"]
    return Labelled(train.images, train.labels), raw.groups.astype(int)


def each_draw(options: argparse.Namespace, *names: str) -> Iterator[tuple]:
    """A set's name, its random stream, each class's images to draw from, and its test images."""
    for name in names or _SETS:
        for draw in range(DRAWS):
            random = np.random.RandomState(draw)
            if name != "magnetic_tile":
                images = chosen_images(name, getattr(options, name))
                yield name, random, drawn(images["pool"], draw), flat(images["test"])
                continue
            (images, labels), tile = tiles(options.magnetic_tile)
            is_test, pool = tile % 2 == 1, []
            for k in np.unique(labels):  # One exposure of each tile comes first.
                rows = random.permutation(np.flatnonzero(~is_test & (labels == k)))
                is_first = np.isin(range(len(rows)), np.unique(tile[rows], return_index=True)[1])
                pool.append(images[rows[np.argsort(~is_first, kind="stable")]])
            yield name, random, pool, Labelled(images[is_test], labels[is_test])


def recalls(model: ImageClassifier, test: Labelled) -> np.ndarray:
    labels = np.unique(test.labels, return_inverse=True)[1]
    return np.bincount(labels, model.predict(test.images) == test.labels) / np.bincount(labels)


def record_claims(subject: str, train: Labelled, test: Labelled) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = ImageClassifier(workdir=folder).fit(*train)
        claimed = json.loads(Path(folder, "result.json").read_text())["error"]
    found, weights = model.predict_uncertainty(test.images), np.bincount(train.labels)
    # New objects are weighted to the classes' frequencies among the labelled ones.
    mean = functools.partial(np.average, weights=(weights / np.bincount(test.labels))[test.labels])
    record(
        subject,
        claimed=claimed,
        real=mean(found.log_probs.argmax(axis=1) != test.labels),
        coverage=mean(found.label_set[np.arange(len(test.labels)), test.labels]),
        novel=mean(found.is_novel),
        size=mean(found.label_set.sum(axis=1)) / 100,
    )


def repeats(options: argparse.Namespace) -> None:
    """Eight objects of each class, or twenty of two, with three shots each and no group column."""
    for name in options.repeated:
        if name == "magnetic_tile":
            _repeated_tiles(options.magnetic_tile)
            continue
        pool, random = chosen_images(name, getattr(options, name))["pool"], np.random.default_rng(0)
        count = 20 if len(pool) == 2 else 8
        every = np.array([[shots(x, random) for x in k[-DRAWS * count :]] for k in pool])
        for draw in range(DRAWS):
            parts = np.split(drawn(every, draw), [count], axis=1)
            record_claims(name, *(flat([np.concatenate(k) for k in part]) for part in parts))


def _repeated_tiles(source: str) -> None:
    (images, labels), tile = tiles(source)
    for draw in range(DRAWS):
        random, own = np.random.RandomState(draw), [np.unique(tile[labels == k]) for k in range(6)]
        chosen = np.concatenate([random.permutation(k)[: min(10, len(k) // 2)] for k in own])
        parts = np.isin(tile, chosen), ~np.isin(tile, chosen)
        record_claims("magnetic_tile", *(Labelled(images[k], labels[k]) for k in parts))


def clean(options: argparse.Namespace) -> None:
    for name, _, pool, test in each_draw(options, "cifar10", "trashnet", "breastmnist", "mnist"):
        record_claims(f"{name}, no repeats", flat(pool[:, :30]), test)


def pool(options: argparse.Namespace) -> None:
    """The test images are weighted to the pool's frequencies."""
    for name, random, by_class, test in each_draw(options):
        skewed = random.permutation(np.geomspace(1, 1 / 20, len(by_class)))
        for count in 2, 5:
            train = flat([k[:count] for k in by_class])
            alone = 1 - recalls(ImageClassifier().fit(*train), test)
            for kind, shares in ("balanced", np.ones_like(skewed)), ("20 to 1", skewed):
                more = [k[count:][: round(80 * x)] for k, x in zip(by_class, shares, strict=True)]
                images = np.concatenate([train.images, *more])
                labels = np.pad(
                    train.labels, (0, len(images) - len(train.labels)), constant_values=-1
                )
                pooled = 1 - recalls(ImageClassifier().fit(images, labels), test)
                errors = np.average([alone, pooled], axis=1, weights=[*map(len, more)])
                record(f"{name}, {kind} pool", alone=errors[0], with_pool=errors[1])


def rare(options: argparse.Namespace) -> None:
    """A third of the classes have 3 labels, and the others 30. Errors have those frequencies."""
    for name, random, by_class, test in each_draw(
        options, "cifar10", "trashnet", "breastmnist", "mnist"
    ):
        is_rare = random.permutation(len(by_class)) < max(len(by_class) // 3, 1)
        counts = np.where(is_rare, 3, 30)
        train = flat([k[:count] for k, count in zip(by_class, counts, strict=True)])
        usual, equal = (
            ImageClassifier(settings={"equal_recall": x}).fit(*train) for x in (False, True)
        )
        found = {"default": recalls(usual, test), "equal_recall": recalls(equal, test)}
        record_of_run, fitted = usual._predictor.record, usual._predictor.model.fitted
        unaided = fitted.fit.replace(link=fitted.fit.link.replace(factors=1.0))
        model = ClosedForm(record_of_run, fitted._replace(fit=unaided))
        usual._predictor = Predictor(model, usual._predictor.reference)
        for kind, each in (found | {"no boost": recalls(usual, test)}).items():
            error = 1 - np.average(each, weights=counts)
            record(
                f"{name}, {kind}",
                rare_recall=each[is_rare].mean(),
                error=error,
                balanced=1 - each.mean(),
            )


def decisions(options: argparse.Namespace) -> None:
    """1,000 of CIFAR-10's images are labelled, and 400 are new."""
    images, labels = flat(np.hstack([*chosen_images("cifar10", options.cifar10).values()]))
    for draw in range(DRAWS):
        known, new = np.split(np.random.RandomState(draw).permutation(len(labels)), [1000])
        model = ImageClassifier().fit(images[known], labels[known])
        taken, wrong = model.accept(images[new], 0.02), model.predict(images[new]) != labels[new]
        record("cifar10, max_error 2%", accepted=taken.mean(), their_error=wrong[taken].mean())


def unseen(options: argparse.Namespace) -> None:
    """Half of the classes, with 30 labels each, against the test images of the others."""
    for name, random, by_class, test in each_draw(options, "cifar10", "trashnet", "mnist"):
        known = random.permutation(len(by_class))[: len(by_class) // 2]
        found = ImageClassifier().fit(*flat(by_class[known, :30])).predict_uncertainty(test.images)
        is_new = ~np.isin(test.labels, known)
        flagged = {
            "flagged": found.is_novel[is_new].mean(),
            "false": found.is_novel[~is_new].mean(),
        }
        record(f"{name}, unseen", AUROC=roc_auc_score(is_new, found.novelty), **flagged)


def audit(options: argparse.Namespace) -> None:
    """A tenth of 30 labels a class become another class, at random."""
    for name, random, by_class, _ in each_draw(options, "cifar10", "trashnet"):
        images, labels = flat(by_class[:, :30])
        is_wrong = random.permutation(len(labels)) < len(labels) // 10
        given = (labels + is_wrong * random.randint(1, len(by_class), len(labels))) % len(by_class)
        for config in "pretrained_tick", "pretrained_linear":
            first = (
                ImageClassifier(config).fit(images, given).audit(images, given).id[: is_wrong.sum()]
            )
            record(f"{name}, audit", **{config: is_wrong[first].mean()})


def names(options: argparse.Namespace) -> None:
    """With the classes' names, with letters for names, and without `text_prior`."""
    for name, _, by_class, test in each_draw(options, "trashnet", "cifar10", "mnist"):
        own, kinds = name == "trashnet", {"letters": "abcdefghij", "none": "abcdefghij"}
        test = test if own else Labelled(test.images[::5], test.labels[::5])
        for count, (kind, words) in itertools.product(
            (1, 5), (kinds | {"names": TRASHNET} if own else kinds).items()
        ):
            images, labels = flat(by_class[:, :count])
            model = ImageClassifier(settings={"text_prior": kind != "none"})
            model.fit(images, np.array([*words])[labels])
            errors = 1 - recalls(model, test._replace(labels=np.array([*words])[test.labels]))
            record(f"{name}, {count} a class", **{kind: errors.mean()})
            if own:
                weighted = np.average(errors, weights=[*TRASHNET.values()])
                record(f"{name}, {count} a class, at its frequencies", **{kind: weighted})


def digits(options: argparse.Namespace) -> None:
    for folder in options.workdirs:
        classifier = predictor.load(folder)
        test, name = classifier.own_data().test.images, classifier.record.choice.name
        real, noise = (
            classifier.uncertainty(test),
            np.random.RandomState(0).randint(256, size=test.shape),
        )
        others = {Path(source).stem: classifier.read(source)[1] for source in options.foreign}
        record(name, flagged=real.is_novel.mean())
        for kind, images in (others | {"noise": np.uint8(noise)}).items():
            foreign = classifier.uncertainty(images[:300])
            novelty = np.append(real.novelty, foreign.novelty)
            auroc = roc_auc_score(np.arange(len(novelty)) >= len(test), novelty)
            record(
                f"{name}, {kind}", AUROC=auroc, confidence=np.exp(foreign.log_probs.max(1)).mean()
            )


def main() -> None:
    studies = {
        f.__name__: f for f in (repeats, clean, pool, rare, decisions, unseen, audit, names, digits)
    }
    parser = parser_of("uncertainty", __doc__)
    parser.add_argument("studies", nargs="+", choices=studies)
    parser.add_argument("--magnetic_tile", help="its table, with the columns file, label and tile")
    parser.add_argument("--repeated", nargs="+", choices=_SETS, default=_SETS, help="for repeats")
    parser.add_argument("--workdirs", nargs="+", help="finished runs on MNIST")
    parser.add_argument("--foreign", nargs="+", default=[], help="sources of other images")
    options = parser.parse_args()
    for study in options.studies:
        FIGURES.clear()
        studies[study](options)
        for subject, figures in FIGURES.items():
            cells = (f"{name} {summary(values, 1)}" for name, values in figures.items())
            print(f"{subject}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
