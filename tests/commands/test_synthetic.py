"""`config.synthetic`: an outside generator's images."""

import csv
import shutil

import numpy as np
import pytest
from PIL import Image

from launch import configs, predictor
from launch.configs.choice import Choice
from launch.data.batch_rows import Plan, RowChooser
from launch.runs import run
from launch.runtime.console import UserError
from tests import tiny
from tests.commands import running
from tests.marks import slow

NAMES = np.array(["top", "middle", "bottom"])


@pytest.fixture
def real(tmp_path):
    np.savez(path := tmp_path / "real.npz", **tiny.arrays(), class_names=NAMES)
    return path


def write_folder(folder, images, labels):
    for row, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / NAMES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / NAMES[label] / f"{row}.png")
    return folder


def loaded(real, synthetic="", **settings):
    config = configs.named("small_gmcem_warp", data=str(real), synthetic=str(synthetic), **settings)
    return run.load_data(Choice("small_gmcem_warp", config), None)


def test_classes_match_by_name_and_no_split_changes(real, tmp_path):
    images, labels = tiny.stripes(30, seed=5)
    data = loaded(real, write_folder(tmp_path / "made", images[labels > 0], labels[labels > 0]))
    assert data.description.fingerprint == loaded(real).description.fingerprint
    found = {x.tobytes(): y for x, y in zip(*data.synthetic.split, strict=True)}
    assert found == {x.tobytes(): y for x, y in zip(images, labels, strict=True) if y > 0}

    (tmp_path / "made" / "middle").rename(tmp_path / "made" / "midle")
    with pytest.raises(UserError, match=r"'midle', which has no training image.*middle"):
        loaded(real, tmp_path / "made")


def test_the_real_tables_columns_do_not_apply_to_a_folder(tmp_path):
    images, labels = tiny.stripes(30)
    write_folder(tmp_path / "real", images, labels)
    rows = (f"real/{NAMES[k]}/{row}.png,{NAMES[k]},x" for row, k in enumerate(labels))
    (tmp_path / "real.csv").write_text("\n".join(["file,place,other", *rows]))
    made = write_folder(tmp_path / "made", *tiny.stripes(6, seed=5))
    assert len(loaded(tmp_path / "real.csv", made, label_column="place").synthetic) == 6


def test_copies_of_real_images_are_left_out(tmp_path):
    def smooth(count, seed):
        coarse = np.random.default_rng(seed).integers(40, 216, (count, 6, 6), np.uint8)
        return np.stack([Image.fromarray(x).resize((24, 24)) for x in coarse])

    train, test, made = smooth(60, 0), smooth(30, 1), smooth(30, 2)
    labels, real = np.arange(60) % 3, tmp_path / "real.npz"
    np.savez(real, x_train=train, y_train=labels, x_test=test, y_test=labels[:30])
    offered = np.concatenate([made, train[:2], test[:2], test[2:4] + 3])
    np.savez(tmp_path / "made.npz", x_train=offered, y_train=labels[:36])
    np.testing.assert_array_equal(
        loaded(real, tmp_path / "made.npz").synthetic.images[..., 0], made
    )

    np.savez(tmp_path / "same.npz", x_train=train, y_train=labels)
    with pytest.raises(UserError, match=r"Every image of config\.synthetic"):
        loaded(real, tmp_path / "same.npz")


def test_each_row_gets_partners_from_all_real_images_and_a_sample_of_its_class():
    labels = np.array([0, 1, 2] * 10 + [-1] * 5 + [1, 0] * 20)
    chooser = RowChooser(labels, Plan(4, 0, unlabelled=1, with_partners=True, num_synthetic=40))
    own, same_class, other, synthetic = chooser(range(300))
    assert set(own.ravel()) == set(range(35))
    assert set(same_class[:, :3].ravel()) == set(other.ravel()) == set(range(30))
    np.testing.assert_array_equal(labels[same_class], labels[own])
    np.testing.assert_array_equal(same_class[:, 3], own[:, 3])
    has_sample = synthetic >= 0
    assert has_sample[np.isin(labels[own], [0, 1])].mean() == pytest.approx(20 / 30, abs=0.06)
    assert set(synthetic[has_sample]) == set(range(35, 75))
    np.testing.assert_array_equal(labels[synthetic[has_sample]], labels[own[has_sample]])
    np.testing.assert_array_equal(chooser(range(7, 9)), np.array(chooser(range(9)))[:, 7:])


@pytest.mark.parametrize("config", ["small_gmcem", slow("small_gmcem_warp")])
def test_a_run_uses_them_and_shows_the_mislabelled(real, tmp_path, config):
    images, labels = tiny.stripes(90, seed=5)
    labels[:3] = 1, 2, 0
    made, workdir = write_folder(tmp_path / "made", images, labels), tmp_path / "run"
    settings = {"synthetic": made, "steps": 60, "eval_every": 60, "checkpoint_every": 60}
    result = running.train(config, real, workdir, **settings)
    assert result["num_examples"] == 21
    assert max(line["synthetic_used"] for line in running.logged(workdir)) > 0
    with (workdir / "examples.csv").open() as file:
        assert [row["split"] for row in csv.DictReader(file)].count("synthetic") == 90
    section = (workdir / "report.html").read_text().split('<section id="synthetic">')[1]
    first = "".join(section.split('class="mistake"')[1:4])
    assert all(name in first for name in ("middle/0.png", "bottom/1.png", "top/2.png"))

    assert running.train(config, real, workdir, **settings)["error"] == result["error"]
    (made / "middle" / "0.png").rename(made / "top" / "0.png")
    with pytest.raises(UserError, match="the synthetic images or their labels differ"):
        running.train(config, real, workdir, **settings)
    shutil.rmtree(made)
    model = predictor.load(workdir)
    assert len(model.own_data().train) == 54
    assert model(images[:2, ..., None]).shape == (2, 3)


@pytest.mark.slow
def test_a_run_with_them_and_a_pool_resumes_to_the_same_weights(real, tmp_path):
    made = write_folder(tmp_path / "made", *tiny.stripes(30, seed=5))
    settings = {"synthetic": made, "unlabelled": real, "train_size": 12, "weight_averaging": 0.9}
    running.train("small_gmcem", real, tmp_path / "whole", **settings)

    def fail(steps):
        if steps.start == 5:
            raise MemoryError

    with running.before_each_dispatch(fail), pytest.raises(MemoryError):
        running.train("small_gmcem", real, tmp_path / "resumed", **settings)
    running.train("small_gmcem", real, tmp_path / "resumed", **settings)
    tiny.assert_close(*(running.saved_state(tmp_path / x) for x in ("whole", "resumed")), 0)
