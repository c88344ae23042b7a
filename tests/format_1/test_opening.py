"""A failure here means that users' workdirs no longer open. Mend the code, not the saved files."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

from launch import configs, evaluate, predictor
from launch.runs import run
from launch.workdir.folder import Workdir
from tests.commands.running import assert_exports
from tests.format_1 import write
from tests.marks import slow


@pytest.mark.parametrize("name", ["network", slow("warps"), slow("gp")])
def test_a_saved_run_predicts_as_it_did_and_trains_on(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(write.SAVED, tmp_path / "saved"))
    workdir = Workdir(name, trust_code=True)
    found = write.outputs(workdir)
    with np.load(f"{name}_outputs.npz") as expected:
        assert found.keys() == set(expected)
        np.testing.assert_allclose(found["log_probs"], expected["log_probs"], atol=1e-3)
        if "samples" in found:
            np.testing.assert_allclose(np.int32(found["samples"]), expected["samples"], atol=1)

    before, log = json.loads(workdir.result_file.read_text()), workdir.metrics_file.read_text()
    capsys.readouterr()
    with monkeypatch.context() as patch:
        # Format 1 has a deep GP's neg_elbo under marginal sampling, which is no bound.
        patch.setattr(
            configs.GPConfig,
            "make_classifier",
            lambda *a, make=configs.GPConfig.make_classifier: make(*a)._replace(apply_exact=None),
        )
        evaluate.main([f"--workdir={name}", "--trust_code"])
    scored = json.loads(capsys.readouterr().out)
    for key, value in before.items():
        assert scored[key] == (value and pytest.approx(value, rel=1e-3, abs=1e-3)), key

    assert predictor.load(name, True).temperature == before.get("temperature")

    began = workdir.read().choice
    longer = began._replace(config=dataclasses.replace(began.config, steps=22))
    assert run.train(longer, workdir)[1]["step"] == 22
    assert "Resuming from step 20" in capsys.readouterr().err
    assert workdir.metrics_file.read_text().startswith(log)
    assert predictor.load(workdir.path, True).step == 22
    assert workdir.read().data.decoder == 1


def test_a_zeroed_block_in_a_checkpoint_without_checksums_is_noticed(tmp_path, capsys):
    workdir = Workdir(shutil.copytree(write.SAVED / "network", tmp_path / "run"))
    shutil.copytree(workdir.checkpoints / "20", workdir.checkpoints / "21")
    files = [path for path in (workdir.checkpoints / "21").rglob("d/*") if path.is_file()]
    largest = max(files, key=lambda path: path.stat().st_size)
    with largest.open("ab") as file:  # Where Orbax reads nothing, so that it cannot be what fails.
        file.write(bytes(512))
    assert predictor.load(workdir.path, True).step == 20
    assert "has a block of zeros" in capsys.readouterr().err


def test_the_shipped_networks_keep_their_checkpoints_names_and_shapes():
    description = Workdir(write.SAVED / "gp").read().data
    assert write.layouts(description) == json.loads((write.SAVED / "layouts.json").read_text())


def test_a_saved_gp_exports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_exports(write.SAVED / "gp")
