import json
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest

from launch import predictor, train
from launch.runtime.console import UserError
from launch.workdir.folder import Workdir
from tests import tiny
from tests.commands import running


def without_times(workdir):
    return [running.without_times(line) for line in running.logged(workdir)]


def assert_same_run(actual, expected):
    jax.tree.map(
        np.testing.assert_array_equal, running.saved_state(actual), running.saved_state(expected)
    )
    assert without_times(actual) == without_times(expected)


@pytest.mark.slow
def test_a_run_that_is_killed_and_stopped_ends_bit_for_bit_the_same(stripes, tmp_path):
    def start(name):
        settings = {"steps": 100, "log_every": 5, "eval_every": 100, "checkpoint_every": 20}
        return running.start(
            "train", running.flags("small_gmcem", stripes, tmp_path / name, **settings)
        )

    running.finish(start("whole"))
    broken = tmp_path / "broken"
    for stop, step, status in (signal.SIGKILL, 25, -9), (signal.SIGTERM, 50, 143):
        process = start("broken")
        running.wait_for_step(process, broken, step)
        with pytest.raises(UserError, match="Another process"), Workdir(broken).locked():
            pass
        process.send_signal(stop)
        _, messages = running.finish(process, status)
        assert not (broken / "result.json").exists()
    assert "Stopped and saved" in messages
    _, messages = running.finish(start("broken"))
    assert "Resuming from step" in messages
    assert_same_run(broken, tmp_path / "whole")


@pytest.mark.slow
def test_a_run_moves_between_device_counts(stripes, tmp_path):
    """With Adadelta, since Adam turns rounding in a vanishing gradient into a whole step."""
    settings = {"schedule": "constant", "optimizer": "adadelta", "learning_rate": 1}
    for devices, steps in (4, 2), (1, 4), (2, 6):
        flags = running.flags("small_plain", stripes, tmp_path / "moved", steps=steps, **settings)
        running.finish(running.start("train", flags, devices))
    running.train("small_plain", stripes, tmp_path / "whole", **settings)
    tiny.assert_close(*(running.saved_state(tmp_path / name) for name in ("moved", "whole")), 1e-4)


@pytest.fixture(scope="module")
def finished(stripes, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("runs") / "plain"
    running.train("small_plain", stripes, workdir)
    return workdir


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def truncate(folder):
    for path in folder.rglob("*"):
        if path.is_file():
            path.write_bytes(path.read_bytes()[:20])


def test_a_run_whose_checkpoints_cannot_be_read_is_left_alone(stripes, finished, copy):
    truncate(copy / "checkpoints")
    with pytest.raises(UserError, match="No checkpoint"):
        running.train("small_plain", stripes, copy)
    assert {path.name for path in (copy / "checkpoints").iterdir()} == {"4", "6"}
    assert running.logged(copy) == running.logged(finished)


def test_a_start_that_saved_nothing_does_not_block_its_workdir(stripes, tmp_path):
    with pytest.raises(UserError, match="At step 2"):
        running.train("small_plain", stripes, tmp_path, learning_rate=1e30)
    assert running.train("small_plain", stripes, tmp_path)["step"] == 6


def test_a_damaged_checkpoint_and_a_torn_line_lose_one_interval(stripes, finished, copy, capsys):
    truncate(copy / "checkpoints" / "6")
    (copy / "checkpoints" / "8").mkdir()
    with (copy / "metrics.jsonl").open("a") as log:
        log.write('\0\0\0\n{"step": 8, "step_sec')
    running.train("small_plain", stripes, copy)
    messages = capsys.readouterr().err
    assert "damaged checkpoint" in messages and "Resuming from step 4" in messages
    assert_same_run(copy, finished)
    assert len(list((copy / "checkpoints").glob("6.unreadable-*"))) == 1


def test_an_extended_cosine_run_learns(stripes, finished, copy):
    moved = shutil.copy(stripes, copy / "moved.npz")
    extended = running.train("small_plain", moved, copy, steps=30, log_every=1)
    saved = json.loads((copy / "config.json").read_text())
    assert (extended["step"], saved["schedule_steps"], saved["first_steps"]) == (30, 30, 6)
    assert (
        extended["val_nlpd"] < 0.5 * json.loads((finished / "result.json").read_text())["val_nlpd"]
    )


def test_the_workdir_alone_resumes_and_extends(stripes, finished, copy, tmp_path_factory):
    shutil.rmtree(copy / "checkpoints" / "6")
    train.main([f"--workdir={copy}"])
    assert_same_run(copy, finished)

    by_name = shutil.copytree(copy, tmp_path_factory.mktemp("by_name") / "run")
    running.train("small_plain", stripes, by_name, steps=30)
    train.main([f"--workdir={copy}", "--config.steps=30"])
    assert_same_run(copy, by_name)
    with pytest.raises(UserError, match="seed was 0, and is now 1"):
        train.main([f"--workdir={copy}", "--config.seed=1"])


@pytest.mark.slow
def test_the_workdir_alone_resumes_a_users_config_from_its_copy(stripes, tmp_path):
    original = Path(shutil.copy(running.TINY, tmp_path / "mine.py"))
    running.train(original, stripes, tmp_path / "run")
    original.unlink()
    train.main([f"--workdir={tmp_path / 'run'}", "--config.steps=8"])
    saved = json.loads((tmp_path / "run" / "config.json").read_text())
    assert (saved["config"]["steps"], saved["config_file"]) == (8, str(original))
    assert running.saved_state(tmp_path / "run").step == 8


def test_a_folder_without_a_run_is_not_resumed(tmp_path):
    with pytest.raises(UserError, match="is not a workdir"):
        train.main([f"--workdir={tmp_path}"])


@pytest.mark.slow
def test_the_fast_gmcem_resumes_bit_for_bit_and_exports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arrays = {
        k: v[..., None].repeat(3, -1) if v.ndim > 1 else v for k, v in tiny.arrays(side=7).items()
    }
    np.savez("colour.npz", **arrays)
    running.train("cifar100_gmcem", "colour.npz", tmp_path / "whole", width_multiplier=0.05)
    resumed = shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    shutil.rmtree(resumed / "checkpoints" / "6")
    train.main([f"--workdir={resumed}"])
    assert_same_run(resumed, tmp_path / "whole")
    running.assert_exports(resumed)


def test_a_finished_run_gives_its_result_again(stripes, finished, copy):
    expected = json.loads((finished / "result.json").read_text())
    assert running.train("small_plain", stripes, copy) == expected


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ("small_plain", {"seed": 1}, "seed was 0, and is now 1"),
        ("small_plain", {"steps": 3}, "at step 6, past"),
        ("small_gmcem", {}, "the config was small_plain"),
    ],
)
def test_another_run_is_refused_and_nothing_changes(
    stripes, finished, copy, config, settings, message
):
    with pytest.raises(UserError, match=message):
        running.train(config, stripes, copy, **settings)
    for name in "config.json", "result.json", "metrics.jsonl":
        assert (copy / name).read_bytes() == (finished / name).read_bytes()


def test_other_data_is_refused(copy, tmp_path):
    arrays = tiny.arrays()
    arrays["x_train"][3, 0, 0] += 1
    np.savez(tmp_path / "other.npz", **arrays, class_names=["top", "middle", "bottom"])
    with pytest.raises(UserError, match="images or labels differ"):
        running.train("small_plain", tmp_path / "other.npz", copy)


def test_a_later_format_is_refused(copy):
    saved = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(saved | {"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        predictor.load(copy)


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_step(stripes, tmp_path):
    settings = {"learning_rate": 1e30, "checkpoint_every": 1}
    with pytest.raises(UserError, match=r"At step 2, \w+_loss is (nan|inf)"):
        running.train("small_plain", stripes, tmp_path, **settings)
    assert running.saved_state(tmp_path).step == 1
