"""A failure here means that users' workdirs no longer open. Mend the code, not the saved files."""

import dataclasses
import shutil

import numpy as np
import pytest

from launch import train
from launch.training import run
from launch.workdir.folder import Workdir
from tests.commands.running import assert_exports
from tests.format_2 import write


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(write.SAVED, tmp_path / "saved"))


@pytest.mark.parametrize("name", write.RUNS)
def test_a_saved_run_predicts_as_it_did(name, capsys):
    write.write_backbone()
    found = write.outputs(name)
    assert "without thresholds" not in capsys.readouterr().err
    with np.load(f"{name}_outputs.npz") as expected:
        for key in "log_probs", "epistemic", "novelty":
            np.testing.assert_allclose(found[key], expected[key], rtol=0.02, atol=1e-3)
        for key in "is_novel", "label_set":  # Rounding may take an image across a threshold.
            assert np.sum(found[key] != expected[key]) <= 1


def test_a_saved_network_trains_on(capsys):
    workdir = Workdir("network")
    began = workdir.read().choice
    longer = began._replace(config=dataclasses.replace(began.config, steps=22))
    assert run.train(longer, workdir)["step"] == 22
    assert "Resuming from step 20" in capsys.readouterr().err


def test_a_saved_run_resumes_from_its_workdir_alone():
    train.main(["--workdir=network", "--config.steps=22"])
    assert Workdir("network").load()[1].state.step == 22


@pytest.mark.parametrize("name", ["network", "deep_grid", "invariant", "sparse"])
def test_it_exports_for_any_batch_size(name):
    write.write_backbone()
    assert_exports(name)
