"""A failure here means that users' workdirs no longer open. Mend the code, not the saved files."""

import dataclasses
import json
import pickle
import shutil

import numpy as np
import pytest

from launch import evaluate, predictor, train
from launch.runs import run
from launch.workdir.folder import Workdir
from tests.commands.running import assert_exports
from tests.format_2 import write
from tests.marks import slow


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
        # Rounding may take an image across a threshold, and a set is no longer empty.
        assert np.sum(found["is_novel"] != expected["is_novel"]) <= 1
        top = np.eye(3, dtype=bool)[expected["log_probs"].argmax(axis=1)]
        assert np.sum(found["label_set"] != expected["label_set"] | top) <= 1


def test_a_saved_network_trains_on(capsys):
    workdir = Workdir("network", trust_code=True)
    began = workdir.read().choice
    longer = began._replace(config=dataclasses.replace(began.config, steps=22))
    assert run.train(longer, workdir)[1]["step"] == 22
    assert "Resuming from step 20" in capsys.readouterr().err


def test_a_saved_run_resumes_from_its_workdir_alone():
    train.main(["--workdir=network", "--config.steps=22", "--trust_code"])
    assert predictor.load("network", True).step == 22


@pytest.mark.parametrize("name", ["network", "deep_grid", "invariant", "sparse"])
def test_it_exports_for_any_batch_size(name):
    write.write_backbone()
    assert_exports(name)


@pytest.mark.parametrize("name", [slow("deep_grid"), "exact", "sparse", "linear"])
def test_a_closed_form_run_keeps_its_scores_and_is_refitted_in_place(name, capsys):
    write.write_backbone()
    before = json.loads(Workdir(name).result_file.read_text())
    evaluate.main([f"--workdir={name}"])
    scored = json.loads(capsys.readouterr().out)
    for key, value in before.items():
        assert scored[key] == (value and pytest.approx(value, rel=0.02, abs=1e-3)), key
    assert len(predictor.load(name).audit().id) == sum(Workdir(name).read().data.class_counts)
    train.main([f"--workdir={name}"])
    assert "Fitting again" in capsys.readouterr().err
    assert predictor.load(name).reference.held_out.confidence is not None


@pytest.mark.parametrize("name", ["pooled", "linear", "grid", "warps"])
def test_a_pickled_estimator_predicts_as_it_did(name):
    write.write_backbone()
    folder = write.SAVED.with_name("pickled")
    model = pickle.loads((folder / f"{name}.pickle").read_bytes())
    with np.load(folder / "probabilities.npz") as expected:
        np.testing.assert_allclose(
            model.predict_proba(expected["images"]), expected[name], atol=1e-3
        )
        assert model.predict_uncertainty(expected["images"]).is_novel is not None
