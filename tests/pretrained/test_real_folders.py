"""Default results on data with repeats, patients, rare classes and few labels."""

import csv
import json

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from launch import configs, evaluate, predict
from launch.data import splits
from launch.estimator import ImageClassifier
from launch.inference import audit
from tests.commands.running import train
from tests.pretrained.test_commands import IMAGES, LABELS


def objects(count, seed=0):
    """Textures, whose labels are arbitrary."""
    noise = gaussian_filter(np.random.RandomState(seed).randn(count, 32, 32, 3), (0, 1.5, 1.5, 0))
    return np.uint8(np.clip(128 + 250 * noise, 0, 255))


def exposed(images, seed):
    random = np.random.RandomState(seed)
    gains = random.uniform(0.9, 1.1, (len(images), 1, 1, 1))
    return np.uint8(np.clip(gains * images + random.normal(0, 2, images.shape), 0, 255))


def table(folder, images, **columns):
    files = [f"{row}.png" for row in range(len(images))]
    for file, image in zip(files, images, strict=True):
        Image.fromarray(image).save(folder / file)
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["file", *columns], *zip(files, *columns.values(), strict=True)]
        )
    return folder / "labels.csv"


def test_three_shots_of_each_object_claim_the_error_on_new_ones(settings, tmp_path):
    shots, labels = exposed(objects(40).repeat(3, axis=0), 0), np.arange(40).repeat(3) % 2
    model = ImageClassifier(settings=settings, workdir=tmp_path).fit(shots, labels)
    assert 0.3 < json.loads((tmp_path / "result.json").read_text())["error"] < 0.7
    found = model.predict_uncertainty(new := objects(100, seed=1))
    assert found.is_novel.mean() < 0.15 and found.label_set[:, 0].mean() > 0.8
    assert len(model.suggest(new, 5)) == 5


@pytest.mark.parametrize(("near_copies", "num_groups"), [(True, 12), (False, 12 * 15)])
def test_a_burst_is_one_group_and_is_shown(near_copies, num_groups, settings, tmp_path):
    frames, labels = exposed(objects(12).repeat(15, axis=0), 0), np.arange(12).repeat(15) % 2
    data = table(tmp_path, frames, label=labels)
    settings = settings | {"resolution": 56, "near_copies": near_copies}
    train("pretrained_linear", data, tmp_path / "run", **settings)
    with (tmp_path / "run" / "examples.csv").open(encoding="utf-8-sig") as file:
        assert len({row["group"] for row in csv.DictReader(file)}) == num_groups
    report = (tmp_path / "run" / "report.html").read_text()
    assert ("The 180 images form 12 groups" in report and "15 images" in report) == near_copies


@pytest.mark.parametrize("heading", ["patient_id", "donor"])
def test_no_patient_is_on_both_sides(heading, settings, tmp_path):
    patient = np.arange(40).repeat(3)
    tints = np.random.RandomState(1).randint(150, size=(40, 1, 1, 3))
    images = np.uint8(objects(120) // 4 + tints[patient])
    data = table(tmp_path, images, label=patient % 2, **{heading: patient})
    named = {"group_column": "donor"} if heading == "donor" else {}
    assert train("pretrained_tick", data, tmp_path / "run", **settings, **named)["error"] > 0.3
    parts = splits.load(configs.named("small_plain", data=str(data), **named))[:3]
    found = [{patient[int(name.split(".")[0])] for name in part.ids} for part in parts]
    assert all(found) and sum(map(len, found)) == 40


def test_exact_copies_stay_in_one_split_and_their_conflicts_are_named(tmp_path, capsys):
    labels = np.arange(30).repeat(3) % 2
    labels[1] = 1
    data = table(tmp_path, objects(30).repeat(3, axis=0), label=labels)
    parts = splits.load(configs.named("small_plain", data=str(data)))[:3]
    assert sum(len(set(part.digests)) for part in parts) == 30 and all(map(len, parts))
    assert "different labels: 0.png = 1.png = 2.png" in capsys.readouterr().err


def test_test_images_that_copy_training_images_are_named_and_left_out(tmp_path, capsys):
    images = np.concatenate([objects(30), exposed(objects(30)[:9], 0), objects(9, seed=1)])
    data = table(tmp_path, images, label=np.arange(48) % 2, split=["train"] * 30 + ["test"] * 18)
    result = train("small_plain", data, tmp_path / "run", classifier="small", val_size=0, steps=1)
    assert (result["num_examples"], result["num_copies"]) == (9, 9)
    told = capsys.readouterr().err
    assert "9 of the 18 test images are copies" in told
    assert "30.png, 31.png" in told and "39.png" not in told
    last_line = told.splitlines()[-1]
    assert f"Error {result['error']:.1%}" in last_line
    assert "on 9 held-out images" in last_line
    assert f"its group, the error is {result['error_with_copies']:.1%}." in last_line
    assert set(result["classes"]) == {"0", "1"} and 0 <= result["auroc"] <= 1
    assert result["error_interval"][0] <= result["error"] <= result["error_interval"][1]


def test_other_data_are_scored_without_their_copies_of_training_images(settings, tmp_path, capsys):
    np.savez(tmp_path / "own.npz", images=objects(30), labels=np.arange(30) % 2)
    other = np.concatenate([exposed(objects(30)[:6], 0), objects(10, seed=1)])
    np.savez(tmp_path / "other.npz", images=other, labels=np.arange(16) % 2)
    train("pretrained_linear", tmp_path / "own.npz", tmp_path / "run", **settings)
    capsys.readouterr()
    evaluate.main([f"--workdir={tmp_path}/run", f"--data={tmp_path}/other.npz"])
    result = json.loads(capsys.readouterr().out)
    assert (result["num_examples"], result["num_copies"]) == (10, 6)


def test_a_missing_group_is_no_group_and_an_audit_remembers_the_others(settings, monkeypatch):
    images, labels, groups = objects(12), np.arange(12) % 2, [*"aabbcc", None, None, *[np.nan] * 4]
    model, seen = ImageClassifier(settings=settings).fit(images, labels, groups), []
    real = audit.audit
    monkeypatch.setattr(audit, "audit", lambda *given: seen.append(given[1]) or real(*given))
    model.audit(images, labels)
    assert sorted(np.bincount(seen[0].train.groups)) == [1] * 6 + [2] * 3


def test_a_class_with_a_fiftieth_of_the_labels_is_learned_and_not_called_wrong(settings):
    labels = np.repeat([0, 1, 2], [50, 50, 22])
    images = np.uint8(objects(122) // 2 + 40 * np.eye(3)[labels, None, None])
    model = ImageClassifier(settings=settings).fit(images[:102], labels[:102])
    assert model.score(images[102:], labels[102:]) > 0.8
    found = model.audit(images[:102], labels[:102])
    assert (found.suggested[found.label == 2] == 2).all()


def test_decisions_need_enough_labels_and_send_novel_images_to_review(settings, tmp_path, capsys):
    labels = np.arange(141) % 3
    images = np.uint8(objects(141) // 3 + 150 * np.eye(3)[labels, None, None])
    ImageClassifier(settings=settings).fit(images[:111], labels[:111]).save(tmp_path / "run")
    np.save(tmp_path / "new.npy", np.concatenate([images[111:], np.zeros_like(images[:1])]))

    def decisions(max_error):
        files = [f"--data={tmp_path}/new.npy", f"--output={tmp_path}/p.csv"]
        predict.main([f"--workdir={tmp_path}/run", *files, f"--max_error={max_error}"])
        rows = list(csv.DictReader((tmp_path / "p.csv").read_text().splitlines()))
        assert list(rows[0])[4:6] == ["decision", "p_0"]
        return [row["decision"] for row in rows]

    *familiar, novel = decisions(0.1)
    assert familiar.count("accept") > 22 and novel == "review"
    assert set(decisions(0.02)) == {"review"} and "at least 114" in capsys.readouterr().err


def test_labels_that_are_missing_or_continuous_are_refused(settings):
    class NA:
        """As pandas.NA behaves."""

        def __eq__(self, other):
            return self

        def __bool__(self):
            raise TypeError

    with pytest.raises(ValueError, match="label of image 2 is missing"):
        ImageClassifier(settings=settings).fit(IMAGES[:3], [0, 1, NA()])
    with pytest.raises(ValueError, match="continuous"):
        ImageClassifier(settings=settings).fit(IMAGES, LABELS + 0.5)
