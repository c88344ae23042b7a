"""Runs with a pool of unlabelled images."""

import json

import numpy as np
import pytest

from launch import configs, estimator
from launch.configs.choice import Choice
from launch.data.batch_rows import Plan, RowChooser
from launch.runs import run
from launch.runtime.console import UserError
from tests import tiny
from tests.commands import running

SETTINGS = {"train_size": 12, "confidence_threshold": 0.15}


def pooled(name, stripes, source):
    config = configs.named(name, data=str(stripes), unlabelled=str(source), train_size=12)
    return run.load_data(Choice(name, config), None)


def test_a_source_lends_the_training_images_that_the_run_does_not_have(stripes):
    data = pooled("small_plain", stripes, stripes)
    parts = data.train.images, data.val.images, data.pool.images
    given = tiny.arrays()["x_train"]
    assert sorted(x.tobytes() for x in np.concatenate(parts)) == sorted(x.tobytes() for x in given)

    labels = np.append(data.train.labels, data.pool.labels)
    rows = RowChooser(labels, Plan(10, 0, unlabelled=6))(range(7)).own
    assert (labels[rows[:, :4]] >= 0).all()
    assert sorted(rows[:, 4:].ravel()) == list(range(12, 54))


def test_a_pool_that_cannot_be_used_is_refused(stripes, tmp_path):
    np.save(tmp_path / "test.npy", tiny.arrays()["x_test"])
    with pytest.raises(UserError, match="one of the run's training, validation or test images"):
        pooled("small_plain", stripes, tmp_path / "test.npy")
    with pytest.raises(UserError, match="cannot learn from unlabelled images"):
        pooled("pretrained_linear", stripes, stripes)
    with pytest.raises(UserError, match="A batch needs labelled and unlabelled images"):
        configs.named("small_plain", unlabelled_fraction=1.0).check_pool(10)


@pytest.mark.slow
def test_a_run_resumes_with_its_own_pool_only_and_opens_without_it(stripes, tmp_path):
    pool, moved, parts, whole = (tmp_path / x for x in ("a.npy", "b.npy", "parts", "whole"))
    np.save(pool, tiny.stripes(30, seed=2)[0])
    running.train(running.TINY, stripes, whole, unlabelled=pool, **SETTINGS)
    running.train(running.TINY, stripes, parts, unlabelled=pool, steps=3, **SETTINGS)
    assert json.loads((parts / "config.json").read_text())["data"]["num_unlabelled"] == 30
    assert max(line["unlabelled_used"] for line in running.logged(whole)) > 0

    pool.rename(moved)
    np.save(pool, tiny.stripes(30, seed=3)[0])
    for other in pool, "":
        with pytest.raises(UserError, match="the unlabelled images differ"):
            running.train(running.TINY, stripes, parts, unlabelled=other, **SETTINGS)
    running.train(running.TINY, stripes, parts, unlabelled=moved, **SETTINGS)
    moved.unlink()
    tiny.assert_close(running.saved_state(parts), running.saved_state(whole), 0)


def test_minus_one_is_a_class_only_beside_one_other():
    images = np.arange(4).reshape(4, 1, 1)
    assert estimator._parted(images, [-1, 1, 1, -1], None)[2] is None
    classes, _, pool, places = estimator._parted(images, ["a", "-1", "b", -1.0], None)
    assert (places.tolist(), classes.tolist(), pool.ravel().tolist()) == (
        [0, 2],
        ["a", "b"],
        [1, 3],
    )
