"""Write format 3's labelling workdir, its pickles, and a run that was killed before its end.

It ran on the release of that format, whose names it uses, in an empty folder called /project. The
saved files never change.
"""

import pickle
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from tests import tiny
from tests.format_1 import write as first
from tests.format_2 import write as second

SAVED = Path(__file__).with_name("project")
PLACE = "/project"
COLOURS = "red", "green", "blue"
BACKBONE = {"backbone": "./backbone", "resolution": 28, "batch_size": 10}
PICKLED = {
    "tick": ("pretrained_tick", BACKBONE),
    "warps": (
        "small_gmcem_warp",
        {"steps": 4, "batch_size": 10, "val_size": 9, "classifier": "small"},
    ),
    "anomaly": ("pretrained_anomaly", BACKBONE),
}


def write_photos(folder):
    """Named for their colours. Each patient has two."""
    random, lines = np.random.RandomState(0), ["file,patient"]
    (folder / "day 2").mkdir(parents=True)
    for row in range(18):
        image = random.randint(90, size=(12, 20, 3)).astype(np.uint8)
        image[..., row % 3] += 150
        name = f"{'day 2/' if row >= 9 else ''}{COLOURS[row % 3]} {row:02}.png"
        Image.fromarray(image).save(folder / name)
        lines.append(f"{name},Patient-{row % 9}")
    (folder / "patients.csv").write_text("\n".join(lines) + "\n")


def label(models):
    """Eight labels, one of them from a grid; a skip; and last a wrong label, to be undone."""
    from launch.label_page.store import Mark

    def mark(name, label, how):
        models.store.mark({models.files[models.ids.index(name)]: Mark(label, how)})

    for row in range(7):
        mark(
            f"{COLOURS[row % 3]} {row:02}.png", COLOURS[row % 3], "random" if row < 6 else "chosen"
        )
    mark("day 2/green 10.png", "green", "grid")
    mark("blue 08.png", "", "chosen")
    mark("day 2/red 09.png", "blue", "chosen")
    models.start()
    models.close()
    assert not models.problem, models.problem


def write_scenes(folder):
    """Two classes of smooth pictures, each saved three times with its own exposure."""
    random = np.random.RandomState(0)
    for row in range(16):
        coarse = Image.fromarray(random.randint(200, size=(6, 6)).astype(np.uint8))
        scene = np.asarray(coarse.resize((16, 16), Image.Resampling.BICUBIC))
        (folder / "ab"[row % 2]).mkdir(parents=True, exist_ok=True)
        for shot in range(3):
            Image.fromarray(scene + 5 * shot).save(folder / "ab"[row % 2] / f"{row}-{shot}.png")


def _write_here():
    from launch import estimator, predictor
    from launch.configs import choice
    from launch.label_page import opening
    from launch.runs import run
    from launch.workdir.folder import Workdir

    second.write_backbone()
    write_photos(Path("photos"))
    label(opening.opened("photos", Workdir("labelled"), BACKBONE, [*COLOURS], True, 0.05))
    model = predictor.load("labelled")
    expected = {"labelled": np.asarray(model(model.read("photos")[1]))}

    write_scenes(Path("scenes"))
    code = Path(shutil.copy(first.SAVED.with_name("network.py"), "network.py"))
    chosen = choice.choose(str(code), data="./scenes", steps=2, batch_size=10)._replace(file=code)
    run.train(chosen, killed := Workdir("killed"))
    expected["killed_test_ids"] = np.array(predictor.load("killed").own_data().test.ids, str)
    for unfinished in killed.result_file, killed.reference_file(2), code:
        unfinished.unlink()

    images, labels = tiny.stripes(30, side=8)
    for name, (config, settings) in PICKLED.items():
        if name == "anomaly":
            fitted = estimator.AnomalyDetector(config, settings).fit(images[:12])
            expected[name] = fitted.decision_function(images)
        else:
            fitted = estimator.ImageClassifier(config, settings).fit(images, labels)
            expected[name] = fitted.predict_proba(images)
        Path(f"{name}.pickle").write_bytes(pickle.dumps(fitted))
    np.savez_compressed("expected.npz", **expected)
    for name in "labelled", "killed":
        first.tidy(Workdir(name))
    shutil.rmtree("backbone")


if __name__ == "__main__":
    _write_here()
