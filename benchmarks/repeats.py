"""What `pretrained_tick` claims when objects repeat, and no group column says so.

    python -m benchmarks.repeats bursts distinct promises --trashnet=FOLDER
    python -m benchmarks.repeats coverage --sets breastmnist --breastmnist=FILE.npz

All goes through the estimator. To be quick, all but `coverage` take a low resolution and no rare
patches.
"""

import argparse
import functools
import json
from typing import Any

import numpy as np

from bda_jax.metrics import copies
from benchmarks.few_labels import DRAWS, SETS, Labelled, chosen_images, flat, parser_of
from benchmarks.shots import frames, shots
from launch import configs
from launch.data import splits
from launch.estimator import ImageClassifier
from launch.experiments.comparison import markdown, summary

_QUICK = {"resolution": 84, "rare_patches": False}
_BURST_OBJECTS = 60
_MOST_EXACT, _FEW_INDUCING = 2000, 300
_DISTINCT_IMAGES = 600
_LABELLED_OBJECTS, _NEW_OBJECTS, _SHOTS = 150, 320, 3
_MAX_ERROR = 0.05


@functools.cache
def objects(source: str, count: int, seed: int) -> Labelled:
    """Draw training images at random. Photographs are made small."""
    train = splits.load(configs.named("pretrained_tick", data=source, max_image_size=128)).train
    rows = np.random.RandomState(seed).permutation(len(train))[:count]
    return Labelled(train.images[rows], train.labels[rows])


def groups_of(model: ImageClassifier) -> np.ndarray:
    """Return the groups that the fit used, by pixels and by tokens."""
    return copies.joined(model._predictor.reference.groups)


def claim(
    train: Labelled, settings: dict[str, Any], groups: np.ndarray | None = None
) -> tuple[float, np.ndarray]:
    """Return the held-out error in percent, as result.json has it, and the fit's groups."""
    if len(train.labels) > _MOST_EXACT:
        settings = {"num_inducing": _FEW_INDUCING} | settings
    if groups is not None:
        settings = settings | {"near_copies": False}
    model = ImageClassifier(settings=settings).fit(*train, groups)
    found, audit = groups_of(model), model.audit(*train, groups=groups)
    # A class of one group is not scored.
    groups_per_class = np.bincount(np.unique([train.labels, found], axis=1)[0])
    is_scored = groups_per_class[audit.label] > 1
    return 100 * np.mean((audit.suggested != audit.label)[is_scored]), found


def _bursts(originals: Labelled, counts: list[int], seed: int) -> tuple[Labelled, np.ndarray]:
    """Return frames and their objects. Shorter bursts begin the longer ones, and share tokens."""
    each = [
        frames(image, np.random.default_rng([seed, n]), count) if count > 1 else image[None]
        for n, (image, count) in enumerate(zip(originals.images, counts, strict=False))
    ]
    truth = np.arange(len(counts)).repeat(counts)
    return Labelled(np.concatenate(each), originals.labels[truth]), truth


def bursts(options: argparse.Namespace) -> None:
    """Print the claimed error with the groups that were found, beside that with the true ones."""
    rows = [["Objects", "Frames", "Groups found", "Claimed error", "With the true groups"]]
    cases = [(name, [n] * _BURST_OBJECTS) for name in options.sets for n in options.frames]
    if "trashnet" in options.sets:
        cases.append(("trashnet", [20] * 30 + [1] * 150))
    errors = []
    for name, counts in cases:
        originals = objects(getattr(options, name), _LABELLED_OBJECTS + _NEW_OBJECTS, options.seed)
        train, truth = _bursts(originals, counts, options.seed)
        claimed, found = claim(train, _QUICK | options.settings)
        is_same = np.array_equal(found, truth)
        honest = claimed if is_same else claim(train, _QUICK | options.settings, truth)[0]
        if len(counts) == _BURST_OBJECTS:
            errors.append([claimed, honest])
        lengths = " or ".join(map(str, sorted({*counts})))
        subject = f"{SETS[name][0]}, {len(counts)}"
        rows.append([subject, lengths, f"{found.max() + 1}", f"{claimed:.1f}", f"{honest:.1f}"])
    claims, truths = np.transpose(errors)
    print(markdown(rows))
    print(
        f"With {_BURST_OBJECTS} objects, the two differ by {np.mean(abs(claims - truths)):.1f} "
        f"points on average, and their least ratio is {np.min(claims / truths):.2f}.",
        flush=True,
    )


def _textures(count: int, random: np.random.Generator) -> Labelled:
    """Make noise with a 1/f spectrum, in four classes of grain, under one uneven light."""
    down, across = np.meshgrid(*2 * [np.fft.fftfreq(96)], indexing="ij")
    labels = np.arange(count) % 4
    stretch = np.array([1, 3, 8, 1 / 8])[labels, None, None]
    filters = 1 / (np.hypot(down * stretch**0.5, across / stretch**0.5) + 0.02)
    grain = np.fft.ifft2(np.fft.fft2(random.normal(size=(count, 96, 96))) * filters).real
    light = 170 - 60 * np.hypot(*np.mgrid[-1:1:96j, -1:1:96j])
    images = light + 15 * grain / grain.std(axis=(1, 2), keepdims=True)
    return Labelled(images.clip(0, 255).astype(np.uint8)[..., None], labels)


def distinct(options: argparse.Namespace) -> None:
    """Print how many images are joined to another in sets without repeats."""
    sets = {
        "MNIST": objects(options.mnist, _DISTINCT_IMAGES, options.seed),
        "Textures": _textures(_DISTINCT_IMAGES, np.random.default_rng(options.seed)),
    }
    rows = [["Set", "Images", "Joined"]]
    for name, (images, labels) in sets.items():
        for count in _DISTINCT_IMAGES // 6, _DISTINCT_IMAGES:
            model = ImageClassifier(settings=_QUICK | options.settings)
            model.fit(images[:count], labels[:count])
            groups = groups_of(model)
            rows.append([name, f"{count}", f"{100 * np.mean(np.bincount(groups)[groups] > 1):.1f}"])
    print(markdown(rows), flush=True)


def _outcome(train: Labelled, new: Labelled, settings: dict[str, Any]) -> list[float]:
    """Return how many new images are accepted, how many of those wrong, and how many covered."""
    model = ImageClassifier(settings=settings).fit(*train)
    found, is_accepted = model.predict_uncertainty(new.images), model.accept(new.images, _MAX_ERROR)
    is_wrong = model.classes_[found.log_probs.argmax(axis=1)] != new.labels
    is_covered = (found.label_set & (model.classes_ == new.labels[:, None])).any(axis=1)
    return [is_accepted.sum(), (is_accepted & is_wrong).sum(), is_covered.sum()]


def promises(options: argparse.Namespace) -> None:
    """Print how often `max_error` holds on new objects, and what 90% label sets cover."""
    rows = [["Set", "Shots", "Promise held", "Any accepted", "Accepted", "Their error", "Coverage"]]
    # At a lower resolution the model is too poor to accept anything, which keeps any promise.
    settings = _QUICK | {"resolution": 154} | options.settings
    for name in options.sets:
        images, labels = objects(
            getattr(options, name), _LABELLED_OBJECTS + _NEW_OBJECTS, options.seed
        )
        random = np.random.default_rng(options.seed)
        repeated = np.stack([shots(image, random, _SHOTS) for image in images])
        for views in images[:, None], repeated:
            count, outcomes = views.shape[1], []
            for draw in range(options.draws):
                order = np.random.RandomState(draw).permutation(len(labels))
                known, new = np.split(order, [_LABELLED_OBJECTS])
                train = Labelled(np.concatenate(views[known]), labels[known].repeat(count))
                outcomes.append(_outcome(train, Labelled(views[new, 0], labels[new]), settings))
            accepted, wrong, covered = np.transpose(outcomes)
            cells = [
                f"{np.sum(wrong <= _MAX_ERROR * accepted)} of {options.draws}",
                f"{np.count_nonzero(accepted)}",
                f"{100 * accepted.mean() / _NEW_OBJECTS:.1f}",
                f"{100 * wrong.sum() / max(accepted.sum(), 1):.1f}",
                f"{100 * covered.mean() / _NEW_OBJECTS:.1f}",
            ]
            rows.append([SETS[name][0], f"{count}", *cells])
    print(markdown(rows), flush=True)


def coverage(options: argparse.Namespace) -> None:
    """Print what label sets cover on the repeats of `benchmarks.uncertainty`, over more draws."""
    rows = [["Set", "Draws", "Coverage"]]
    for name in options.sets:
        pool, random = chosen_images(name, getattr(options, name))["pool"], np.random.default_rng(0)
        count = 20 if len(pool) == 2 else 8
        every = np.array([[shots(x, random) for x in k[-DRAWS * count :]] for k in pool])
        covered = []
        for draw in range(options.draws):
            order = np.random.RandomState(draw).permutation(every.shape[1])
            train = flat([np.concatenate(k) for k in every[:, order[:count]]])
            new = flat(every[:, order[count:], draw % _SHOTS])
            model = ImageClassifier(settings=options.settings).fit(*train)
            sets = model.predict_uncertainty(new.images).label_set
            covered.append(100 * sets[np.arange(len(sets)), new.labels].mean())
        rows.append([SETS[name][0], f"{options.draws}", summary(covered, 1)])
    print(markdown(rows), flush=True)


def main() -> None:
    studies = {study.__name__: study for study in (bursts, distinct, promises, coverage)}
    parser = parser_of("repeats", __doc__)
    parser.add_argument("studies", nargs="+", choices=studies)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=["trashnet", "cifar10"])
    parser.add_argument("--frames", nargs="+", type=int, default=[3, 13, 30, 100])
    parser.add_argument("--draws", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0, help="of the objects and their frames")
    parser.add_argument("--settings", type=json.loads, default={}, help="config fields, as JSON")
    options = parser.parse_args()
    for study in options.studies:
        studies[study](options)


if __name__ == "__main__":
    main()
