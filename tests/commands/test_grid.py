import os
import signal
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from launch import configs, predict, predictor
from launch.estimator import ImageClassifier
from launch.runtime import stops
from launch.runtime.console import UserError
from tests import tiny
from tests.commands import running

SETTINGS = {"num_inducing": 4, "grid_size": 2, "batch_size": 20, "ridge": 0.1, "num_ridges": 2}


@pytest.mark.slow
def test_a_stopped_fit_resumes_on_other_devices_to_the_same_result(
    stripes, tmp_path, request, capsys
):
    def train(name):
        return running.train("small_tick_grid", stripes, tmp_path / name, **SETTINGS)

    whole = train("whole")
    assert whole["step"] == 3 and whole["error"] < 0.1
    report = (tmp_path / "whole" / "report.html").read_text()
    assert report.count("Its patch responses") == 3 and "Leave-one-out NLPD" in report

    def stop(usual=stops.status):
        os.kill(os.getpid(), signal.SIGTERM)
        return usual()

    with mock.patch.object(stops, "status", stop), pytest.raises(SystemExit):
        train("stopped")
    with pytest.raises(UserError, match="finish"):
        predict.main(
            [f"--workdir={tmp_path}/stopped", f"--data={stripes}", f"--output={tmp_path}/p.csv"]
        )
    request.getfixturevalue("eight_devices")
    resumed = train("stopped")
    assert "Resuming from step 1" in capsys.readouterr().err
    for key in "nlpd", "neg_log_evidence":
        np.testing.assert_allclose(resumed[key], whole[key], rtol=1e-2)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 32, 4), (32, 32, 3)])
def test_the_small_config_fits_itself_to_the_images_and_their_number(shape):
    def used(count):
        task = configs.Task(
            image_shape=shape,
            class_counts=(count,) * 2,
            schedule_steps=1,
            dtype="f4",
            axis_name=None,
        )
        return configs.named("small_tick_grid", depth=3).used_values(task)

    assert used(100)["num_inducing"] > used(100_000)["num_inducing"]
    assert 1 <= min(used(100)["patch_sizes"]) <= max(used(100)["patch_sizes"]) <= shape[0]


def test_an_invariant_fit_logs_its_ranges_and_predicts_from_its_workdir(stripes, tmp_path):
    result = running.train("small_tick_grid", stripes, tmp_path, num_warps=2, **SETTINGS)
    assert result["error"] < 0.1
    # A quarter turn would swap two of the classes.
    assert 0 < running.logged(tmp_path)[-1]["rotation_degrees"] < 90
    arrays = np.load(stripes)
    probs = predictor.load(tmp_path)(arrays["x_test"][..., None])
    assert np.mean(probs.argmax(1) != arrays["y_test"]) == pytest.approx(result["error"])


def test_misleading_labels_are_named_and_a_fit_runs_in_any_thread(tmp_path, capsys):
    images, labels = tiny.stripes(12)
    images, labels = np.concatenate([images, images[:6]]), [*map(str, labels), *"01201", "-1"]
    model = ImageClassifier("small_tick_grid", SETTINGS, tmp_path)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(model.fit, images, labels).result()
    warnings = capsys.readouterr().err
    assert "6 image(s) are copies" in warnings
    assert "such as '-1', have one image" in warnings
    new, truth = tiny.stripes(30, seed=1)
    assert model.score(new, truth.astype(str)) > 0.8
