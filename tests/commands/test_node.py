"""What a node of accelerators needs of a run, tried on simulated devices."""

import dataclasses
import functools
import json
import re
import shutil
import threading

import jax.numpy as jnp
import numpy as np
import pytest

from launch import configs, predictor
from launch.configs import presets
from launch.data import feed
from launch.data.arrays import Split
from launch.runtime import devices
from launch.runtime.batches import Batched
from launch.runtime.console import UserError
from launch.training import monitor
from launch.training.compiled import Compiled
from launch.training.progress import small_batch_warning
from launch.workdir import checkpoints
from tests.commands import running

CIFAR = configs.Task(
    image_shape=(32, 32, 3),
    class_counts=(480,) * 100,
    schedule_steps=6000,
    dtype=jnp.bfloat16,
    axis_name=devices.AXIS,
)


def compiled_step(name):
    """The step's optimised HLO, on every device."""
    model = Compiled(config := configs.named(name), CIFAR)
    size = config.batch_size
    train = Split(np.zeros((size, *CIFAR.image_shape), np.uint8), np.zeros(size, np.int32))
    batches, state = feed.choose(train, model.plan), devices.replicated_shapes(model.template())
    lowered = model.compile_steps(batches).lower(state, batches.shared, batches.inputs(range(1)))
    return lowered.compile().as_text()


@pytest.mark.slow
def test_the_large_gmcem_step_has_few_all_reduces(eight_devices):
    """The count covers both branches of the ramp's delay, of which a step takes one."""
    assert 0 < len(re.findall(r" all-reduce\(", compiled_step("cifar100_gmcem_large"))) <= 16


@pytest.mark.parametrize("name", [x for x in presets.NAMES if x.endswith(presets.LARGE)])
def test_a_large_config_scales_its_namesake_and_nothing_else(name):
    scaled = {
        "width_multiplier": 4,
        "batch_size": 2000,
        "muon_rate": 0.17,
        "learning_rate": 0.008,
        "batch_statistics": "device",
    }
    for overrides in [{}, {"generator": "warp"}] if "gmcem" in name else [{}]:
        small = configs.named(name.removesuffix(presets.LARGE), **overrides | scaled)
        assert configs.named(name, **overrides) == small


def test_a_batch_that_is_too_small_for_its_devices_names_its_remedy(request):
    def warning(name, task=CIFAR):
        return small_batch_warning(name, configs.named(name), task)

    assert warning("small_gmcem") is None
    request.getfixturevalue("eight_devices")
    assert re.search("8 devices 25 images.*=cifar100_gmcem_large", warning("cifar100_gmcem"))
    assert "Raise config.batch_size to 512" in warning("cifar100_gmcem_paper")
    assert warning("cifar100_gmcem_large") is None
    assert warning("small_plain", dataclasses.replace(CIFAR, image_shape=(128, 128, 3))) is None


@pytest.fixture(scope="module")
def finished(stripes, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("runs") / "tiny"
    running.train(running.TINY, stripes, workdir, checkpoint_every=3)
    return workdir


@pytest.fixture
def overlapping(monkeypatch):
    monkeypatch.setattr(devices, "overlaps_with_host", lambda: True)
    monkeypatch.setattr(devices, "dispatches_in_flight", lambda: 2)


def test_steps_go_on_while_an_earlier_one_is_scored_drawn_and_saved(
    stripes, finished, tmp_path, monkeypatch, overlapping
):
    """The host's work on step 3 is held until step 6 is dispatched, and changes no result."""

    def score_later(*arguments, usual=monitor.classification_scores):
        assert released.wait(300)
        return usual(*arguments)

    def release(steps):
        if steps.stop == 6:
            assert not [*tmp_path.glob("samples/*"), *tmp_path.glob("checkpoints/*")]
            released.set()

    def noted(start):
        threads.add(threading.current_thread())
        return start()

    def dispatches(*arguments, usual=Batched._dispatches):
        return ((rows, functools.partial(noted, start)) for rows, start in usual(*arguments))

    def write(folder, step, arrays, usual=checkpoints._write):
        assert running.logged(tmp_path)[-1]["step"] == step
        usual(folder, step, arrays)

    released, threads = threading.Event(), set()
    monkeypatch.setattr(monitor, "classification_scores", score_later)
    monkeypatch.setattr(Batched, "_dispatches", dispatches)
    monkeypatch.setattr(checkpoints, "_write", write)
    with running.before_each_dispatch(release):
        running.train(running.TINY, stripes, tmp_path, checkpoint_every=3)
    assert threads == {threading.current_thread()}

    def written(workdir):
        saved = checkpoints.snapshot_of(checkpoints.read(workdir / "checkpoints" / "3")).state
        lines = [*map(running.without_times, running.logged(workdir))]
        return saved, lines, (workdir / "samples" / "step_000003.png").read_bytes()

    np.testing.assert_equal(written(tmp_path), written(finished))


def test_a_failure_in_the_background_ends_the_run_and_saves_no_later_step(
    stripes, tmp_path, monkeypatch, overlapping
):
    monkeypatch.setattr(monitor, "classification_scores", lambda *_: {"nlpd": np.inf})
    with pytest.raises(UserError, match="At step 3, val_nlpd is inf"):
        running.train(running.TINY, stripes, tmp_path)
    assert checkpoints.saved_steps(tmp_path / "checkpoints") == [2]
    assert [line["step"] for line in running.logged(tmp_path)] == [2]


def test_a_finished_run_keeps_its_platform_until_it_trains_on_another(stripes, finished, tmp_path):
    workdir = shutil.copytree(finished, tmp_path / "copy")
    saved = json.loads((file := workdir / "config.json").read_text())
    saved["devices"] |= {"platform": "gpu", "count": 8}
    file.write_text(json.dumps(saved))
    running.train(running.TINY, stripes, workdir)
    assert json.loads(file.read_text())["devices"] == saved["devices"]
    assert predictor.load(workdir).record.task.dtype == jnp.bfloat16
    running.train(running.TINY, stripes, workdir, steps=7)
    assert predictor.load(workdir).record.task.dtype == jnp.float32
