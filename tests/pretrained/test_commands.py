"""The pretrained configs, the estimator and the export, on a tiny backbone with random weights."""

import csv
import json
import pickle
import shutil

import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score

from launch import evaluate, export, predict, predictor
from launch.configs import named
from launch.data import splits
from launch.data.arrays import Split
from launch.data.examples import Dataset, Examples
from launch.estimator import ImageClassifier, UserError
from launch.inference import sample_quality
from launch.runtime import backbones
from tests import tiny
from tests.commands.running import TINY, train
from tests.pretrained import cases

LABELS = np.arange(18) % 3
NAMES = np.array(["blue", "green", "red"])
IMAGES = np.random.RandomState(0).randint(90, size=(18, 12, 20, 3)).astype(np.uint8)
IMAGES[np.arange(18), ..., 2 - LABELS] += 150


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for row, (image, name) in enumerate(zip(IMAGES, NAMES[LABELS], strict=True)):
        (folder / name).mkdir(exist_ok=True)
        Image.fromarray(image).save(folder / name / f"{row:02}.png")
    return folder


@pytest.fixture(scope="module")
def workdir(tmp_path_factory, photos, settings):
    folder = tmp_path_factory.mktemp("run")
    train("pretrained_tick", photos, folder, **settings, checkpoint_every=1)
    return folder


def test_every_label_trains_and_is_scored_by_leave_one_out(workdir, capsys):
    result = json.loads((workdir / "result.json").read_text())
    assert (result["num_examples"], result["scored_by"], result["error"]) == (
        18,
        "leave-one-out",
        0,
    )
    assert json.loads((workdir / "config.json").read_text())["data"]["class_counts"] == [6, 6, 6]
    report = (workdir / "report.html").read_text()
    assert "Scores by leave-one-out" in report and "Fitted in" in report
    assert "on 18 training images, by leave-one-out" in predictor.Predictor.summary(result)
    evaluate.main([f"--workdir={workdir}"])
    assert json.loads(capsys.readouterr().out) == result


def test_other_weights_are_refused(workdir, photos, backbone, settings, tmp_path):
    other, copy = (shutil.copytree(x, tmp_path / x.name) for x in (backbone, workdir))
    moved = settings | {"backbone": other}
    train("pretrained_tick", photos, copy, **moved)
    arrays = cases.random_arrays("dinov2")
    arrays["layernorm.bias"] += 1
    save_file(arrays, other / "model.safetensors")
    with pytest.raises(UserError, match="are not the run's"):
        predictor.load(copy)
    with pytest.raises(UserError, match="backbone_sha256 was"):
        train("pretrained_tick", photos, copy, **moved)


def test_a_missing_backbone_says_how_to_give_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name in "nobody/nothing", "./nowhere", str(tmp_path):
        with pytest.raises(UserError, match=r"a folder that holds a model.s config\.json.*\.onnx"):
            backbones.load(name)


def test_predict_and_export_agree_at_any_batch_size(workdir, photos, tmp_path):
    predict.main([f"--workdir={workdir}", f"--data={photos}", f"--output={tmp_path}/p.csv"])
    rows = list(csv.DictReader((tmp_path / "p.csv").read_text().splitlines()))
    assert all(row["id"].startswith(row["label"]) for row in rows)
    export.main([f"--workdir={workdir}", f"--output={tmp_path}/model"])
    exported = jax.export.deserialize(bytearray((tmp_path / "model").read_bytes()))
    expected = np.array([[float(row[f"p_{name}"]) for name in NAMES] for row in rows])
    images = IMAGES[np.argsort(LABELS, kind="stable")]
    for count in 1, 7:
        np.testing.assert_allclose(exported.call(images[:count]), expected[:count], atol=1e-4)


def test_the_estimator_is_the_command_and_leaves_nothing_here(
    workdir, photos, settings, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    paths, options = sorted(photos.glob("*/*.png")), dict(jax.config.values)
    model = ImageClassifier(settings=settings)
    with pytest.raises(NotFittedError):
        model.predict(paths)
    model.fit(paths, [{"blue": -5, "green": 10, "red": 70}[path.parent.name] for path in paths])
    assert (list(tmp_path.iterdir()), dict(jax.config.values)) == ([], options)
    assert model.classes_.tolist() == [-5, 10, 70]
    mixed = [
        paths[0],
        Image.fromarray(IMAGES[1]).resize((33, 17)),
        IMAGES[2, :9],
        IMAGES[0, ..., 0],
    ]
    assert model.predict(mixed).tolist()[:3] == [-5, 10, 70]
    probs = model.predict_proba(IMAGES)
    np.testing.assert_allclose(
        ImageClassifier.load(workdir).predict_proba(IMAGES), probs, atol=1e-5
    )

    labels = model.predict(paths)
    labels[4] = 70
    flipped = clone(model).fit(paths, labels)
    assert [column[0] for column in flipped.audit(paths, labels)[:3]] == [4, 70, -5]
    grey = np.full_like(IMAGES[:1], 128)
    assert model.predict_uncertainty([IMAGES[0], grey[0]]).is_novel.tolist() == [False, True]

    model.save("saved")
    for again in ImageClassifier.load("saved"), pickle.loads(pickle.dumps(model)):
        assert again.classes_.tolist() == [-5, 10, 70]
        np.testing.assert_array_equal(again.predict_proba(IMAGES), probs)
    with pytest.raises(UserError, match="not empty"):
        model.save("saved")
    with pytest.raises(ValueError, match="label of image 1 is missing"):
        clone(model).fit(IMAGES[:3], ["a", None, "b"])


def test_the_probe_cross_validates(settings):
    model = ImageClassifier("pretrained_linear", settings)
    assert cross_val_score(model, IMAGES, NAMES[LABELS], cv=2).tolist() == [1, 1]


@pytest.mark.slow
def test_fine_tuning_moves_the_backbone(photos, settings, tmp_path):
    train("pretrained_gmcem_warp", photos, tmp_path, **settings, steps=3, use_all_labels=True)
    tuned = ImageClassifier.load(tmp_path)._predictor.model.state.classifier.params["backbone"]
    before = backbones.load(settings["backbone"])[1]
    change = np.abs(tuned["params"]["patches"]["kernel"] - before["params"]["patches"]["kernel"])
    assert 0 < change.max() < 1e-3


def test_a_network_can_use_every_label_and_then_has_no_scores(tmp_path):
    arrays = tiny.arrays()
    np.savez(tmp_path / "all.npz", x_train=arrays["x_train"], y_train=arrays["y_train"])
    result = train(TINY, tmp_path / "all.npz", tmp_path, use_all_labels=True)
    assert (result["num_examples"], result["error"], result["val_error"]) == (0, None, None)
    assert "no scores" in (tmp_path / "report.html").read_text()


def test_sizes_that_are_given_are_still_held_out(photos):
    for given, sizes in ({}, [18, 0, 0]), ({"val_size": 3, "test_size": 6}, [9, 3, 6]):
        data = splits.load(named("small_plain", data=str(photos), use_all_labels=True, **given))
        assert [len(split.labels) for split in data[:3]] == sizes
        assert len({*data.train.ids.tolist(), *data.test.ids.tolist()}) == sizes[0] + sizes[2]


def test_the_estimator_learns_from_images_of_label_minus_one(settings, tmp_path):
    labels = [*NAMES[LABELS[:6]], *[-1] * 12]
    pooled = ImageClassifier(settings=settings, workdir=tmp_path).fit(IMAGES, labels)
    assert json.loads((tmp_path / "config.json").read_text())["data"]["num_unlabelled"] == 12
    assert pooled.classes_.tolist() == NAMES.tolist()
    assert pooled.score(IMAGES, NAMES[LABELS]) == 1
    reopened = ImageClassifier.load(tmp_path)
    np.testing.assert_array_equal(reopened.predict_proba(IMAGES), pooled.predict_proba(IMAGES))
    assert len(reopened._predictor.model.fit.posterior.landmarks) == 12


def test_the_samples_are_scored_on_a_backbones_features(backbone):
    real, data = (
        Split(IMAGES, LABELS),
        Dataset(Examples.of(IMAGES[:0]), *[Examples.of(IMAGES, LABELS)] * 2, None),
    )
    same, inverted = (
        sample_quality.scores(samples, data, str(backbone))
        for samples in (real, real._replace(images=255 - IMAGES))
    )
    assert (same["precision"], same["recall"], inverted["precision"]) == (1, 1, 0)
    assert same["kernel_distance"] < 0 < inverted["kernel_distance"]
