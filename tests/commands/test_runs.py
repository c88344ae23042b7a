"""What a run asks of the compiler, its paths, and the workdirs of the first release."""

import errno
import fcntl
import json
import os
import re
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest

from launch import compare, configs, evaluate, predict, reproduce, sample, train
from launch.configs.choice import Choice
from launch.data import feed, splits
from launch.runs import run
from launch.runtime import compilation_cache, devices, heap
from launch.runtime.console import UserError
from launch.training import stepper
from launch.training.compiled import Compiled
from launch.workdir import folder
from launch.workdir.folder import Workdir
from launch.workdir.record import Record
from tests.commands import running


def tiny_model(stripes, **settings):
    config = run.choose(str(running.TINY), {"data": str(stripes), "batch_size": 10} | settings)[1]
    data = splits.load(config)
    return Compiled(config, Record.new(Choice("", config), data.description).task), data


def lowered_step(model, data):
    batches = feed.choose(data.train.split, model.plan)
    inputs = model.template(), batches.shared, batches.inputs(range(1))
    return model.compile_steps(batches).lower(*inputs).as_text()


def test_seeds_share_one_program(stripes):
    assert lowered_step(*tiny_model(stripes, seed=0)) == lowered_step(*tiny_model(stripes, seed=9))


def test_float32_precision_reaches_every_product_and_sets_nothing_global(stripes):
    model, data = tiny_model(stripes, precision="float32")
    images = np.zeros((2, *model.task.image_shape), np.float32)
    prediction = jax.jit(model.algorithm.predict).lower(jax.random.key(0), model.template(), images)
    for text in lowered_step(model, data), prediction.as_text():
        assert text.count("stablehlo.dot_general") == text.count("[HIGHEST, HIGHEST]") > 0
    assert jax.config.jax_default_matmul_precision is None


def test_a_run_compiles_its_step_once_and_records_the_values_used(
    stripes, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(configs.Config, "used_values", lambda self, task: {"n": task.num_train})
    with jax.log_compiles():
        running.train(running.TINY, stripes, tmp_path / "sweep[1]", steps=3)
    # Only the step takes the training images.
    assert len(re.findall(r"Compiling .*uint8\[54,4,4,1\].*NamedSharding", caplog.text)) == 1
    assert json.loads((tmp_path / "sweep[1]" / "config.json").read_text())["used"] == {"n": 54}


def test_a_step_that_cannot_fit_is_refused_before_its_state_exists(stripes, tmp_path, monkeypatch):
    def init(self, train, usual=Compiled.init):
        state = usual(self, train)
        assert isinstance(jax.tree.leaves(state.classifier)[0], jax.core.Tracer)
        return state

    monkeypatch.setattr(Compiled, "init", init)
    monkeypatch.setattr(devices, "memory_limit", lambda: 10**9)
    # A checkpoint's copy of the state takes the other 0.7 GB.
    with pytest.raises(UserError, match=r"in 3 classes, a training step needs .* has 0\.3 GB"):
        running.train("small_convgp", stripes, tmp_path, num_inducing=6000, patch_size=3)
    assert not (tmp_path / "config.json").exists()


def test_cpu_devices_share_the_hosts_memory_with_a_state_being_saved(eight_devices, monkeypatch):
    monkeypatch.setattr(stepper.limits, "host_memory", lambda: 10**15)
    expected = 6 * 10**14 / jax.local_device_count()
    assert stepper.available_bytes(4 * 10**14) == pytest.approx(expected, rel=1e-3)


def test_an_init_that_needs_the_pixels_values_has_a_template(stripes):
    model, data = tiny_model(stripes)
    expected, usual = model.template(), model.algorithm.init
    model.algorithm = model.algorithm._replace(
        init=lambda key, batch: usual(key, batch._replace(images=np.asarray(batch.images)))
    )
    assert model.template(data.train.split) == expected


def test_predictions_that_are_nan_are_an_error(stripes):
    model, data = tiny_model(stripes)
    state = jax.tree.map(lambda leaf: np.full(leaf.shape, -1, leaf.dtype), model.template())
    with pytest.raises(UserError, match="predicts NaN"):  # Negative variances.
        model.log_probs(state, data.test.images)


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        (train, "--config=small_plain --workdir=URL"),
        (evaluate, "--workdir=URL"),
        (predict, "--workdir=. --data=. --output=URL.csv"),
        (sample, "--workdir=. --output=URL.npz"),
        (compare, "--configs=small_plain --workdir=URL"),
        (reproduce, "--result=shallow --config.data=absent.npz --workdir=URL"),
    ],
)
def test_a_url_is_refused_by_name(command, arguments, tmp_path, monkeypatch):
    """With a scheme that no library knows, so that a failure here reaches no network."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run, "train", mock.Mock(side_effect=AssertionError))
    with pytest.raises(UserError, match="is the URL nowhere://bucket/run"):
        command.main(arguments.replace("URL", "nowhere://bucket/run").split())
    assert not list(tmp_path.iterdir())


def test_a_url_is_refused_as_the_cache(monkeypatch):
    monkeypatch.setenv("BDA_JAX_CACHE", "nowhere://bucket")
    with pytest.raises(UserError, match="BDA_JAX_CACHE is the URL"):
        compilation_cache.enable()


def test_a_cache_that_cannot_be_written_stops_nothing(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "file" / "cache"))
    code = (
        "import jax; from launch.runtime import command; command.run(lambda _: "
        "print(jax.jit(abs)(-2), jax.config.jax_persistent_cache_enable_xla_caches))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=running.ROOT, text=True)
    assert output == "2 none\n"


@pytest.mark.skipif(not heap._GLIBC, reason="needs glibc")
@pytest.mark.parametrize(("platform", "is_kept"), [("cpu", True), ("cuda,cpu", False)])
def test_freed_memory_is_kept_for_cpu_steps_until_a_trim(platform, is_kept):
    code = (
        "import psutil; from launch.runtime import heap; heap.tune()\n"
        "megabytes = lambda: psutil.Process().memory_info().rss >> 20\n"
        "start = megabytes(); block = b'x' * (200 << 20); del block\n"
        "print(megabytes() - start > 100); heap.trim(); print(megabytes() - start > 100)"
    )
    settings = {"cwd": running.ROOT, "env": os.environ | {"JAX_PLATFORMS": platform}}
    output = subprocess.check_output([sys.executable, "-c", code], text=True, **settings)
    assert output.split() == [str(is_kept), "False"]


def test_without_flock_a_live_lock_holds_and_a_dead_one_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(errno.ENOSYS, "no flock")))
    monkeypatch.setattr(folder, "_LEASE_SECONDS", 1.0)
    with Workdir(tmp_path).locked():
        claim = (tmp_path / ".lease").read_bytes()
        with pytest.raises(UserError, match="Another process"), Workdir(tmp_path).locked():
            pass
    (tmp_path / ".lease").write_bytes(claim)  # As a killed job leaves it.
    with Workdir(tmp_path).locked():
        assert (tmp_path / ".lease").read_bytes() != claim
