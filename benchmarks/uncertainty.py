"""What `pretrained_tick` says of its own predictions, beside the truth. Figures are in per cent."""

import functools
import json
import tempfile
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.samples import SEEDS, SOURCES, Labelled, draw_of, drawn, flat, sample_of
from benchmarks.shots import shots
from benchmarks.tables import Rows, Run, Table, grouped, jobs_of, mean, means_by
from launch import configs
from launch.data import sources, splits
from launch.estimator import ImageClassifier

SETS = "CIFAR-10", "TrashNet", "BreastMNIST", "MNIST"
_WITH_MANY_CLASSES = "CIFAR-10", "TrashNet", "MNIST"
LABELS_PER_CLASS = 30
_RARE_LABELS, _POOL_LABELS, _POOL_IMAGES = 3, 5, 80
_MAX_ERROR, _DECISION_LABELS, _DECISION_DRAWS = 0.05, 300, 20


def _percentages(**fractions: float) -> dict[str, float]:
    return {name: 100 * float(value) for name, value in fractions.items()}


def _recalls(model: ImageClassifier, test: Labelled) -> np.ndarray:
    is_right = model.predict(test.images) == test.labels
    return np.bincount(test.labels, is_right) / np.bincount(test.labels)


def _claims(train: Labelled, test: Labelled) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        model = ImageClassifier(workdir=folder).fit(*train)
        claimed = json.loads(Path(folder, "result.json").read_text())["error"]
    found, counts = model.predict_uncertainty(test.images), np.bincount(train.labels)
    # New objects are weighted to the classes' frequencies among the labelled ones.
    weights = (counts / np.bincount(test.labels))[test.labels]
    average = functools.partial(np.average, weights=weights)
    return _percentages(
        claimed=claimed,
        real=average(found.log_probs.argmax(axis=1) != test.labels),
        coverage=average(found.label_set[np.arange(len(test.labels)), test.labels]),
        novel=average(found.is_novel),
    )


def claims(data: Path, name: str, seed: int) -> dict[str, float]:
    pool, test = draw_of(data, name, seed)
    return _claims(flat(pool[:, :LABELS_PER_CLASS]), test)


@functools.cache
def _tiles(data: Path) -> tuple[Labelled, np.ndarray]:
    """Return the photographs, and each one's tile."""
    source = str(data / SOURCES["Magnetic tiles"])
    train = splits.load(configs.named("pretrained_tick", data=source)).train
    raw = sources.read(source, splits.Columns(group="tile")).splits["train"]
    return Labelled(train.images, train.labels), raw.groups.astype(int)


def claims_with_repeats(data: Path, name: str, seed: int) -> dict[str, float]:
    """Label several photographs of each object, with no group column, and test on other objects."""
    if name == "Magnetic tiles":
        (images, labels), tile = _tiles(data)
        random = np.random.RandomState(seed)
        by_class = [np.unique(tile[labels == k]) for k in np.unique(labels)]
        chosen = np.concatenate([random.permutation(k)[: min(10, len(k) // 2)] for k in by_class])
        parts = np.isin(tile, chosen), ~np.isin(tile, chosen)
        return _claims(*(Labelled(images[rows], labels[rows]) for rows in parts))
    pool, random = sample_of(data, name).pool, np.random.default_rng(0)
    count = 20 if len(pool) == 2 else 8
    every = np.array([[shots(x, random) for x in k[-len(SEEDS) * count :]] for k in pool])
    parts = np.split(drawn(every, seed), [count], axis=1)
    return _claims(*(flat([np.concatenate(k) for k in part]) for part in parts))


def decisions(data: Path, name: str, seed: int) -> dict[str, float]:
    """Label some of the sample at random, and ask which predictions of the rest need no check."""
    images, labels = flat(np.hstack(sample_of(data, name)))
    known, new = np.split(np.random.RandomState(seed).permutation(len(labels)), [_DECISION_LABELS])
    model = ImageClassifier().fit(images[known], labels[known])
    is_accepted = model.accept(images[new], _MAX_ERROR)
    is_wrong = model.predict(images[new]) != labels[new]
    return _percentages(accepted=is_accepted.mean(), wrong=np.mean(is_accepted & is_wrong))


def _decision_rows(runs: list[Run]) -> Rows:
    rows = [["Data", "Promise kept", "Accepted %", "Their error %"]]
    for (name,), own in grouped(runs, "name").items():
        kept = sum(run["wrong"] <= _MAX_ERROR * run["accepted"] for run in own)
        accepted = mean(own, "accepted")
        error = f"{100 * mean(own, 'wrong') / accepted:.1f}" if accepted else ""
        rows.append([name, f"{kept} of {len(own)}", f"{accepted:.1f}", error])
    return rows


def unseen_classes(data: Path, name: str, seed: int) -> dict[str, float]:
    """Fit half of the classes, and tell their test images from those of the others."""
    pool, test = draw_of(data, name, seed)
    known = np.random.RandomState(seed).permutation(len(pool))[: len(pool) // 2]
    model = ImageClassifier().fit(*flat(pool[known, :LABELS_PER_CLASS]))
    found, is_unseen = model.predict_uncertainty(test.images), ~np.isin(test.labels, known)
    return _percentages(
        auroc=roc_auc_score(is_unseen, found.novelty),
        unseen=found.is_novel[is_unseen].mean(),
        familiar=found.is_novel[~is_unseen].mean(),
    )


def wrong_labels(data: Path, name: str, seed: int) -> dict[str, float]:
    """Change a tenth of the labels, and count those among as many of the audit's first suspects."""
    pool, random = draw_of(data, name, seed)[0], np.random.RandomState(seed)
    images, labels = flat(pool[:, :LABELS_PER_CLASS])
    is_wrong = random.permutation(len(labels)) < len(labels) // 10
    given = (labels + is_wrong * random.randint(1, len(pool), len(labels))) % len(pool)
    suspects = ImageClassifier().fit(images, given).audit(images, given).id
    return _percentages(precision=is_wrong[suspects[: is_wrong.sum()]].mean())


def rare_classes(data: Path, name: str, seed: int) -> dict[str, float]:
    """Give a third of the classes few labels. The error is at the labels' frequencies."""
    pool, test = draw_of(data, name, seed)
    is_rare = np.random.RandomState(seed).permutation(len(pool)) < max(len(pool) // 3, 1)
    counts, figures = np.where(is_rare, _RARE_LABELS, LABELS_PER_CLASS), {}
    train = flat([k[:count] for k, count in zip(pool, counts, strict=True)])
    for kind, equal_recall in ("default", False), ("equal", True):
        model = ImageClassifier(settings={"equal_recall": equal_recall}).fit(*train)
        recalls = _recalls(model, test)
        figures[f"{kind}_recall"] = recalls[is_rare].mean()
        figures[f"{kind}_error"] = 1 - np.average(recalls, weights=counts)
    return _percentages(**figures)


def unlabelled_images(data: Path, name: str, seed: int) -> dict[str, float]:
    """Return the error with few labels alone, and with unlabelled images of every class too."""
    pool, test = draw_of(data, name, seed)
    train, more = flat(pool[:, :_POOL_LABELS]), flat(pool[:, _POOL_LABELS:][:, :_POOL_IMAGES])
    images = np.concatenate([train.images, more.images])
    labels = np.append(train.labels, np.full(len(more.labels), -1))
    return _percentages(
        alone=1 - _recalls(ImageClassifier().fit(*train), test).mean(),
        with_pool=1 - _recalls(ImageClassifier().fit(images, labels), test).mean(),
    )


_CLAIM_ROWS = means_by(
    "name",
    "Data",
    claimed="Claimed error %",
    real="Real error %",
    coverage="Coverage %",
    novel="Novel %",
)
TABLES = {
    "claims": Table(jobs_of(name=SETS, seed=SEEDS), claims, _CLAIM_ROWS),
    "claims_with_repeats": Table(
        jobs_of(name=[*SETS, "Magnetic tiles"], seed=SEEDS), claims_with_repeats, _CLAIM_ROWS
    ),
    "decisions": Table(
        jobs_of(name=["CIFAR-10", "TrashNet"], seed=range(_DECISION_DRAWS)),
        decisions,
        _decision_rows,
    ),
    "unseen_classes": Table(
        jobs_of(name=_WITH_MANY_CLASSES, seed=SEEDS),
        unseen_classes,
        means_by(
            "name",
            "Data",
            auroc="AUROC %",
            unseen="Unseen flagged %",
            familiar="Familiar flagged %",
        ),
    ),
    "wrong_labels": Table(
        jobs_of(name=_WITH_MANY_CLASSES, seed=SEEDS),
        wrong_labels,
        means_by("name", "Data", precision="Precision %"),
    ),
    "rare_classes": Table(
        jobs_of(name=SETS, seed=SEEDS),
        rare_classes,
        means_by(
            "name",
            "Data",
            default_recall="Recall %",
            default_error="Error %",
            equal_recall="Recall % with `equal_recall`",
            equal_error="Error % with it",
        ),
    ),
    "unlabelled_images": Table(
        jobs_of(name=SETS, seed=SEEDS),
        unlabelled_images,
        means_by("name", "Data", alone="Error %, labels alone", with_pool="With unlabelled images"),
    ),
}
