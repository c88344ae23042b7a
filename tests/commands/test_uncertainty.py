"""A network's uncertainty, audit and suggestions, from the commands and from Python."""

import csv
import json
import shutil

import numpy as np
import pytest

from launch import audit, predict, predictor, suggest
from launch.estimator import ImageClassifier
from launch.inference import suggestions, uncertainty
from launch.inference.predictor import Predictor
from launch.runtime.console import UserError
from launch.workdir.reference import HeldOutImages, Reference
from tests import tiny
from tests.commands.running import TINY, train
from tests.commands.test_results import section
from tests.format_1.write import SAVED

NAMES = ["=top", "mid|dle", 'bot"tom']
FLIPPED = [3, 10, 29]
REAL = tiny.stripes(300, seed=2, side=4)
NOISE = np.random.RandomState(0).randint(256, size=(30, 4, 4)).astype(np.uint8)
COLUMNS = ["id", "label", "confidence", "entropy", "epistemic", "novelty", "is_novel", "label_set"]


def written(command, workdir, folder, *arguments, images=None):
    if images is not None:
        np.save(folder / "images.npy", images)
        arguments = *arguments, f"--data={folder}/images.npy"
    command.main([f"--workdir={workdir}", f"--output={folder}/out.csv", *arguments])
    return list(csv.DictReader((folder / "out.csv").read_text().splitlines()))


def training_set():
    images, labels = tiny.stripes(60, side=4)
    labels[FLIPPED] = (labels[FLIPPED] + 1) % 3
    return images, labels


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    """Its data are in data.npz beside it, which the run's config no longer finds."""
    folder = tmp_path_factory.mktemp("uncertainty")
    splits = {"train": training_set(), "val": tiny.stripes(300, 3, 4), "test": REAL}
    arrays = {f"{xy}_{name}": splits[name][n] for name in splits for n, xy in enumerate("xy")}
    np.savez(folder / "moved.npz", **arrays, class_names=NAMES)
    intervals = dict.fromkeys(["steps", "eval_every", "checkpoint_every"], 60)
    train(TINY, folder / "moved.npz", folder / "run", **intervals)
    (folder / "moved.npz").rename(folder / "data.npz")
    return folder / "run"


def test_predict_flags_noise_and_covers_the_labels_without_the_data(workdir, tmp_path, capsys):
    images = np.concatenate([REAL[0], NOISE])
    rows = written(predict, workdir, tmp_path, "--uncertainty", "--coverage=0.8", images=images)
    assert list(rows[0]) == [*COLUMNS, *(f"p_{name}" for name in NAMES)]
    is_novel = np.array([json.loads(row["is_novel"]) for row in rows])
    assert is_novel[300:].all() and 0.01 < is_novel[:300].mean() < 0.1
    sets = [json.loads(row["label_set"]) for row in rows]
    covered = np.mean([NAMES[y] in given for y, given in zip(REAL[1], sets, strict=False)])
    accuracy = np.mean([NAMES[y] in row["label"] for y, row in zip(REAL[1], rows, strict=False)])
    assert all(sets) and 0.75 < covered < max(0.9, accuracy + 0.03)
    fraction = np.array([float(row["epistemic"]) / float(row["entropy"]) for row in rows])
    assert 0 < 2 * fraction[:300].mean() < fraction[300:].mean() < 1

    capsys.readouterr()
    plain = written(predict, workdir, tmp_path, images=images)
    assert plain == [{k: v for k, v in row.items() if k not in COLUMNS[4:]} for row in rows]
    assert f"{is_novel.sum()} of 330 images" in capsys.readouterr().err

    found = predictor.load(workdir).uncertainty(images[::7, ..., None], 0.8)
    np.testing.assert_allclose(found.novelty, [float(r["novelty"]) for r in rows[::7]], rtol=1e-4)
    assert [set(np.array(NAMES)[inside]) for inside in found.label_set] == [*map(set, sets[::7])]


def test_suggestions_go_on_when_every_group_has_a_label():
    features, groups = np.random.RandomState(0).randn(6, 4), np.arange(6) // 3
    assert suggestions.chosen(None, features, groups, np.arange(6) == 0, 5).tolist() == [3]
    rows = suggestions.chosen(None, features, groups, np.arange(6) % 3 == 0, 5)
    assert sorted(rows) == [1, 2, 4, 5]


def test_suggestions_leave_out_labelled_images_and_repeats(workdir, tmp_path, capsys):
    new = tiny.stripes(20, seed=5, side=4)[0]
    images = np.concatenate([new, new, training_set()[0], REAL[0][:20]])
    rows = written(suggest, workdir, tmp_path, "--count=50", images=images)
    ids = [int(row["id"]) for row in rows]
    assert sorted(ids) == list(range(20))
    entropy = predictor.load(workdir).uncertainty(images[ids, ..., None]).entropy
    assert entropy[:5].mean() > entropy[5:].mean()
    assert "fewer than the 50 asked for" in capsys.readouterr().err
    with_foreign = predictor.load(workdir).suggest(np.concatenate([new, NOISE])[..., None], 3)
    assert with_foreign[0] >= 20


def test_the_audit_and_the_report_find_flipped_labels(workdir, tmp_path):
    with pytest.raises(UserError, match="--data= says where"):
        written(audit, workdir, tmp_path)
    rows = written(audit, workdir, tmp_path, f"--data={workdir.parent}/data.npz", "--folds=2")
    assert list(rows[0]) == ["id", "label", "suggested", "suspicion"]
    assert sorted(int(row["id"]) for row in rows) == list(range(60))
    found = {int(row["id"]): (row["label"], row["suggested"]) for row in rows[:3]}
    assert found == {3: (NAMES[1], "'=top"), 10: (NAMES[2], NAMES[1]), 29: ("'=top", NAMES[2])}
    suspects = section(predictor.Workdir(workdir), "suspects")
    assert all(f"Image {row} " in f"{suspects} " for row in FLIPPED)


def test_a_damaged_file_of_thresholds_does_not_stop_predictions(workdir, tmp_path, capsys):
    copy = shutil.copytree(workdir, tmp_path / "copy")
    file = copy / "checkpoints" / "60" / "uncertainty.npz"
    file.write_bytes(file.read_bytes()[:-300])
    rows = written(predict, copy, tmp_path, "--uncertainty", images=NOISE)
    assert {(r["novelty"], r["is_novel"], len(json.loads(r["label_set"]))) for r in rows} == {
        ("", "", 3)
    }
    messages = capsys.readouterr().err
    assert "damaged file" in messages and "cannot be fitted now" in messages


def test_the_estimator_keeps_its_thresholds_and_its_labels(tmp_path):
    images, labels = training_set()
    model = ImageClassifier(TINY, {"steps": 60, "batch_size": 10}).fit(images, 10 * labels)
    model.save(tmp_path / "saved")
    for each in model, ImageClassifier.load(tmp_path / "saved"):
        found = each.predict_uncertainty(NOISE)
        assert found.is_novel.all() and found.label_set.all()
    assert len(set(model.suggest(REAL[0], 5))) == 5
    with pytest.raises(ValueError, match="in the same order"):
        model.audit(images[::-1], 10 * labels[::-1])
    with pytest.raises(UserError, match="fitted in memory"):
        written(audit, tmp_path / "saved", tmp_path)


def test_a_released_gp_gives_what_it_holds_and_the_rest_from_its_data(tmp_path, monkeypatch):
    images = np.load(SAVED / "stripes.npz")["x_test"]
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        alone = predictor.load(SAVED / "gp")
        images = alone.prepare(images)
        without = alone.uncertainty(images)
    monkeypatch.chdir(SAVED)
    alone = Predictor(alone.model, Reference(temperature=alone.temperature))
    whole = alone.uncertainty(images, 0.5)
    assert without.is_novel is None and without.label_set.all()
    assert whole.is_novel.mean() < 0.5 and not whole.label_set.all()
    np.testing.assert_array_equal(without.novelty, whole.novelty)
    assert np.all((whole.epistemic > 0) & (whole.epistemic < whole.entropy))


@pytest.mark.parametrize(
    ("command", "flags", "cause"),
    [
        (predict, ["--uncertainty", "--coverage=90"], "between 0 and 1"),
        (suggest, ["--count=0"], "whole number from 1"),
    ],
)
def test_bad_flags_are_refused_before_any_work(command, flags, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        written(command, tmp_path, tmp_path, "--data=x", *flags)


@pytest.mark.parametrize(
    ("num_novel", "num_wrong", "words"),
    [
        (0, 0, None),
        (1, 0, ["has 44 held-out labels", "takes at least 45"]),
        (0, 1, ["has 45 held-out labels", "too few of those are right"]),
    ],
)
def test_a_refused_promise_counts_only_the_labels_that_can_test_it(
    num_novel, num_wrong, words, capsys
):
    rows = np.arange(45)
    confidence = np.where(rows < num_novel, 0, 0.9)
    held_out = HeldOutImages(np.zeros(45), rows >= num_wrong, confidence, rows % 3, rows)
    uncertainty.warn_of_no_promise(held_out, 0.05)
    said = capsys.readouterr().err
    assert all(each in said for each in words) if words else not said


def test_a_classifiers_coverage_is_refused_alone_before_any_image_is_read(workdir, tmp_path):
    with pytest.raises(UserError, match="need --uncertainty"):
        written(predict, workdir, tmp_path, "--data=x", "--coverage=0.9")
