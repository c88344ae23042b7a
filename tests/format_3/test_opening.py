"""A failure here means that users' workdirs no longer open. Mend the code, not the saved files."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from launch import evaluate, predictor, train
from launch.workdir.migrations import discoveries
from tests import tiny
from tests.format_3 import write, write_more


@pytest.mark.parametrize("name", write.RUNS)
def test_a_saved_run_predicts_as_it_did(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(write.SAVED, tmp_path / "saved"))
    write.second.write_backbone()
    found = write.outputs(name)
    with np.load(f"{name}_outputs.npz") as expected:
        for key, values in expected.items():
            if values.dtype != bool:
                np.testing.assert_allclose(found[key], values, rtol=0.02, atol=1e-3)
            else:  # Rounding may take an image across a threshold.
                assert np.sum(found[key] != values) <= 1


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(write_more.SAVED, tmp_path / "project"))
    return np.load("expected.npz")


@pytest.mark.parametrize("name", write_more.PICKLED)
def test_a_pickled_estimator_predicts_as_it_did(name, project):
    write.second.write_backbone()
    pickled = Path(f"{name}.pickle").read_bytes()
    # Of one length, as a pickle's strings must stay.
    model = pickle.loads(pickled.replace(b"/project/backbone", b"././././/backbone"))
    for each in model, pickle.loads(pickle.dumps(model)):
        predict = each.decision_function if name == "anomaly" else each.predict_proba
        np.testing.assert_allclose(predict(tiny.stripes(30, side=8)[0]), project[name], atol=1e-3)


def test_a_killed_run_finds_the_split_that_its_near_copies_gave(project, capsys):
    train.main(["--workdir=killed", "--config.steps=3", "--trust_code"])
    assert "Resuming from step 2" in capsys.readouterr().err
    test = predictor.load("killed", trust_code=True).own_data().test
    assert test.ids.tolist() == project["killed_test_ids"].tolist()


@pytest.mark.parametrize("name", ["network", "pooled", "anomaly"])
def test_a_saved_run_gets_its_list_of_images_once(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(write.SAVED, tmp_path / "saved"))
    write.second.write_backbone()
    before = json.loads(Path(name, "result.json").read_text())
    for _ in range(2):
        capsys.readouterr()
        evaluate.main([f"--workdir={name}", "--trust_code"])
        scored = json.loads(capsys.readouterr().out)
        for key in before.keys() & {"error", "nlpd", "auroc", "num_examples", "temperature"}:
            assert scored[key] == pytest.approx(before[key], rel=0.02, abs=1e-3), key
        monkeypatch.delattr(discoveries, "matching", raising=False)


def test_a_saved_runs_own_command_refits_it_with_a_new_pool(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(write.SAVED, tmp_path / "saved"))
    write.second.write_backbone()
    given = write.second._DATA | write.RUNS["pooled"][1]
    flags = [f"--config.{name}={value}" for name, value in given.items()]
    np.save("pool.npy", tiny.stripes(15, seed=2, side=6)[0])
    train.main(["--config=pretrained_tick", "--workdir=pooled", *flags])
    assert "15 unlabelled images" in capsys.readouterr().err
    assert json.loads(Path("pooled", "config.json").read_text())["format_version"] > 3
    assert len(predictor.load("pooled").novelty(np.load("pool.npy")[..., None])) == 15
