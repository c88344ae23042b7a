"""How a command takes its devices, its compiled steps and its backbone."""

import json
import os
import runpy
import subprocess
import sys
from unittest import mock

import jax
import pytest
from absl import flags

from launch.runtime import backbones, cluster, command, devices
from launch.runtime.console import UserError
from tests.commands import running

PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
SWEEPS, TRAINING = ["compare", "reproduce"], ["train", "experiments.worker"]
ENCODING, OTHERS = ["suggest", "audit"], ["predict", "evaluate", "label", "export", "sample"]


@pytest.fixture
def environment():
    own = {name: value for name, value in os.environ.items() if "XLA_PYTHON_CLIENT" not in name}
    with mock.patch.dict(os.environ, own, clear=True):
        yield os.environ


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("name", SWEEPS + TRAINING + ENCODING + OTHERS)
def test_a_command_takes_only_the_devices_and_memory_that_it_needs(name, environment, monkeypatch):
    monkeypatch.setattr(devices, "set_up", mock.Mock(side_effect=SystemExit))
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    monkeypatch.setattr(command.logging, "set_verbosity", mock.Mock())
    monkeypatch.setattr(jax.config, "update", (settings := {}).__setitem__)
    with pytest.raises(SystemExit):
        runpy.run_module(f"launch.{name}", run_name="__main__")
    assert environment.get(PREALLOCATE) == (None if name in SWEEPS + TRAINING else "false")
    assert settings.get("jax_cuda_visible_devices") == ("0" if name in OTHERS else None)
    assert settings.get("jax_num_cpu_devices") == (1 if name in OTHERS else None)
    assert settings.get("jax_platforms") == ("cpu" if name in SWEEPS else None)


@pytest.mark.parametrize("own", [{PREALLOCATE: "true"}, {"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}])
def test_a_users_own_memory_settings_stand(own, environment):
    environment.update(own)
    before = dict(environment)
    devices.allocate_on_demand()
    assert environment == before


def visible_gpus(views, number, monkeypatch):
    """What process `number` sets when it joins processes with these views, through mocks."""
    store = {f"bda_jax/gpus/{other}": view for other, view in enumerate(views) if other != number}
    client = mock.Mock(
        key_value_set=store.__setitem__, blocking_key_value_get=lambda key, _: store[key]
    )
    values = flags.FlagValues()
    cluster.define_flags(values)
    layout = [f"--num_processes={len(views)}", f"--process_id={number}"]
    values(["", "--coordinator=a.invalid:99", *layout])
    settings = {}
    with monkeypatch.context() as patch:
        patch.setattr(jax.distributed, "initialize", mock.Mock())
        patch.setattr(cluster, "distributed", mock.Mock(**{"global_state.client": client}))
        patch.setattr(jax.config, "update", settings.__setitem__)
        cluster.join(values)
    return settings.get("jax_cuda_visible_devices")


def test_processes_that_see_the_same_gpus_take_one_each(monkeypatch):
    monkeypatch.delenv("JAX_LOCAL_DEVICE_IDS", raising=False)
    here = cluster._gpus_in_view()
    views = [here, "elsewhere", here, "elsewhere"]
    assert [visible_gpus(views, number, monkeypatch) for number in (0, 2)] == ["0", "1"]
    assert visible_gpus(["elsewhere", here], 1, monkeypatch) is None


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "JAX_LOCAL_DEVICE_IDS"])
def test_processes_keep_the_gpus_that_they_were_given(variable, monkeypatch):
    views = []
    for given in "0,1", "2,3":
        monkeypatch.setenv(variable, given)
        views.append(cluster._gpus_in_view())
    assert visible_gpus(views, 1, monkeypatch) is None


@pytest.mark.parametrize("config", [{"model_type": "bert"}, {"architecture": "vit_base"}, {}])
def test_an_unknown_backbone_is_refused_before_its_weights_are_fetched(
    config, tmp_path, monkeypatch
):
    (tmp_path / "config.json").write_text(json.dumps(config))
    find = mock.Mock(side_effect=lambda _, file, revision: tmp_path / file)
    monkeypatch.setattr(backbones, "find", find)
    for use in backbones.pin, backbones.load:
        with pytest.raises(UserError, match="expected DINOv2, SigLIP or timm's resnet18"):
            use("some/model")
    assert {call.args[1] for call in find.call_args_list} == {"config.json"}


@pytest.mark.slow
def test_a_truncated_compiled_step_is_written_again(tmp_path):
    code = """
import jax, warnings
from launch.runtime import compilation_cache, storage
compilation_cache.enable()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
warnings.simplefilter("always")
def double(x): return 2 * x
jax.jit(double)(1)
(entry,) = (storage.cache_dir() / "compiled").glob("jit_double-*")
entry.write_bytes(entry.read_bytes()[:50])
for _ in range(2):
    jax.clear_caches()
    print(jax.jit(double)(1), entry.stat().st_size > 50)
"""
    variables = os.environ | {"BDA_JAX_CACHE": str(tmp_path)}
    variables.pop("JAX_COMPILATION_CACHE_DIR", None)
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=running.ROOT,
        env=variables,
        capture_output=True,
        text=True,
    )
    assert done.stdout == "2 True\n2 True\n", done.stderr
    assert done.stderr.count("Error reading persistent compilation cache") == 1
