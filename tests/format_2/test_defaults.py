"""A workdir keeps the settings that it saved, whatever the defaults have become."""

import json
import shutil

import jax.numpy as jnp
import pytest

from launch import configs, train
from launch.runs import run
from launch.runtime.console import UserError
from launch.workdir import folder, record
from launch.workdir.folder import Workdir
from launch.workdir.migrations.settings import upgraded
from tests.format_2 import write


def test_the_workdir_alone_resumes_with_the_saved_settings(monkeypatch):
    def stop(chosen, workdir, overwrite):
        raise SystemExit(chosen.config)

    monkeypatch.setattr(run, "train", stop)
    monkeypatch.chdir(write.SAVED)
    saved = json.loads(Workdir("deep_grid").config_file.read_text())["config"]
    with pytest.raises(SystemExit) as stopped:
        train.main(["--workdir=deep_grid"])
    now = vars(stopped.value.code)
    shared = (saved.keys() & now.keys()) - {"data"}
    assert {"num_inducing", "grid_size", "hidden_maps"} <= shared
    assert {name: now[name] for name in shared} == {name: saved[name] for name in shared}


def test_other_settings_are_refused_with_the_way_to_resume(tmp_path):
    path = shutil.copytree(write.SAVED / "deep_grid", tmp_path / "run")
    with pytest.raises(UserError, match=f"depth was 2.*launch.train --workdir={path} without"):
        train.main(["--config=small_tick_grid", f"--workdir={path}"])


def test_a_run_keeps_its_backbones_revision_unless_another_backbone_is_named(tmp_path):
    workdir = Workdir(shutil.copytree(write.SAVED / "exact", tmp_path / "run"))
    saved = json.loads(workdir.config_file.read_text())
    saved["config"] |= {"backbone": "some/model", "backbone_revision": "abc"}
    workdir.config_file.write_text(json.dumps(saved))

    def revision(**overrides):
        settings, _ = folder.resolve("pretrained_tick", overrides, str(workdir.path))
        return settings.get("backbone_revision")

    assert revision() == revision(backbone="some/model") == "abc"
    assert revision(backbone_revision="main") == "main"
    assert revision(backbone="other/model") is None


def test_a_field_that_a_run_lacks_takes_its_former_value():
    def rare_patches(saved, version):
        settings = upgraded(configs.PretrainedGPConfig, saved, version, version, "cpu")
        return configs.PretrainedGPConfig(**settings).rare_patches

    assert not rare_patches({"steps": 5}, 2)
    assert rare_patches({}, 3)
    assert rare_patches({"rare_patches": True}, 2)


@pytest.mark.parametrize(
    ("name", "precision", "version", "platform", "expected"),
    [
        ("pretrained_tick", "auto", 2, "gpu", "bfloat16"),
        ("pretrained_linear", "auto", 3, "tpu", "bfloat16"),
        ("pretrained_anomaly", "auto", 3, "gpu", "bfloat16"),
        ("pretrained_tick", "auto", 3, "cpu", "auto"),
        ("pretrained_tick", "float32", 3, "gpu", "float32"),
        ("pretrained_tick", "auto", 4, "gpu", "auto"),
        ("pretrained_gmcem_warp", "auto", 3, "gpu", "auto"),
        ("small_tick_grid", "auto", 3, "gpu", "auto"),
    ],
)
def test_a_frozen_backbone_keeps_its_precision(name, precision, version, platform, expected):
    saved = {"precision": precision}
    settings = upgraded(type(configs.named(name)), saved, version, 2, platform)
    assert (settings["precision"], saved) == (expected, {"precision": precision})


def test_a_saved_fit_from_an_accelerator_still_computes_in_bfloat16():
    path = write.SAVED / "exact" / "config.json"
    saved = record.read(path)
    saved["devices"]["platform"] = "gpu"
    run = Workdir(path.parent).read(record.parse(path, saved))
    assert (run.choice.config.precision, run.task.dtype) == ("bfloat16", jnp.bfloat16)
