"""The labelling page's server in this process, with a real model or one that sees colours."""

import csv
import io
import time
import types
import uuid

import numpy as np
from PIL import Image

from launch.inference import suggestions
from launch.label_page import opening
from launch.label_page.server import make_app
from launch.label_page.verdict import Guesses, Verdict, numbered_labels
from launch.workdir.folder import Workdir

COLOURS = "red", "green", "blue"


def write_colours(folder, count):
    """Each is named for its colour."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.RandomState(0)
    for row in range(count):
        image = random.randint(90, size=(12, 20, 3)).astype(np.uint8)
        image[..., row % 3] += 150
        Image.fromarray(image).save(folder / f"{COLOURS[row % 3]} {row:02}.png")
    return folder


def write_photos(folder, count=24):
    """With one file that is no image and one that is cut short."""
    write_colours(folder, count)
    (folder / "empty.jpg").touch()
    (folder / "cut.png").write_bytes((folder / "red 00.png").read_bytes()[:200])
    return folder


def colour_of(name):
    return name.split()[0]


def flags_of(settings):
    return [f"--config.{name}={value}" for name, value in settings.items()]


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"))))


class Page:
    def __init__(self, photos, workdir, settings, classes=(), uses_labels=True):
        self.workdir = Workdir(workdir)
        self.models = opening.opened(
            str(photos), self.workdir, settings, [*classes], uses_labels, 0.5
        )
        self.store = self.models.store
        self.app = make_app(self.models, "secret")
        self.client = self.app.test_client()

    def get(self, path):
        return self.client.get(f"/secret/{path}")

    def sync(self, tab="first", **asked):
        headers = {"Origin": "http://localhost"}
        return self.client.post("/secret/sync", json={"tab": tab, **asked}, headers=headers).json

    def view(self, name, of_class=None):
        return self.sync(view=name, ofClass=of_class, wantsTiles=True)["tiles"]

    def refusal(self, kind, tab="first", **fields):
        """Send an action, and return why it was refused, or None."""
        action = {"id": uuid.uuid4().hex, "kind": kind} | fields
        return self.sync(tab, actions=[action])["refusals"].get(action["id"])

    def act(self, kind, **fields):
        assert self.refusal(kind, **fields) is None
        return self.sync()

    def marks(self, names, label=None):
        rows, now = [self.models.ids.index(name) for name in names], self.models.snapshot()
        return [
            {"row": row, "was": now.label(row), "label": colour_of(x) if label is None else label}
            for row, x in zip(rows, names, strict=True)
        ]

    def mark(self, names, how="chosen", label=None, **fields):
        return self.act("mark", marks=self.marks(names, label), how=how, **fields)

    def until(self, key):
        while not (state := self.sync())[key]:
            assert not state["problem"]
            time.sleep(0.05)
        return state

    def saved(self):
        file = self.workdir.labels_file
        rows = rows_of(file.read_text("utf-8")) if file.exists() else []
        return {x["file"]: (x["label"], x["selection"]) for x in rows}

    def labels(self):
        return {name: label for name, (label, _) in self.saved().items()}

    def downloaded(self):
        return {row["file"]: row for row in rows_of(self.get("download").text)}


class ColourPage(Page):
    """No network runs. The quick model sees mean colours, and `fit` passes it off as a full one."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        pool = self.models.pool
        pool.vectors = np.float32(pool.pixels([*range(len(pool))]).mean(axis=(1, 2)))
        self.models.is_encoded = True
        self.guessing = self.models._threads[0]
        self.guessing.start()

    def close(self):
        self.models._is_closing = True
        self.guessing.join()

    def fit(self, unfamiliar=()):
        models, marks, classes = self.models, self.store.marks, self.store.classes
        labels, groups = numbered_labels(marks, models.files, classes), models.pool.groups
        features = suggestions.standardised(models.pool.vectors)
        log_probs = suggestions.guessed(features, labels, len(classes), held_out_by=groups)
        suspects = np.flatnonzero((labels >= 0) & (log_probs.argmax(axis=1) != labels))
        predictor = types.SimpleNamespace(
            explain=lambda pixels, label: ([None], [np.flatnonzero(labels == label[0])[:3]]),
            overlay=lambda picture, values: picture,
            reference=types.SimpleNamespace(digests=groups),
        )
        verdict = Verdict(
            guesses=Guesses(marks, classes, log_probs),
            second_opinion=Guesses(marks, classes, log_probs),
            groups=groups,
            is_accepted=np.zeros(len(labels), bool),
            unfamiliar=np.array([models.ids.index(name) for name in unfamiliar], int),
            suspects=suspects.tolist(),
            predictor=predictor,
            rows_of_digest={row: [row] for row in groups.tolist()},
        )
        models.take(verdict)
