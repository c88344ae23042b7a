"""A failure here means that users' workdirs no longer open. Mend the code, not the saved files."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from launch import evaluate, predictor, train
from launch.label_page.store import Mark
from launch.workdir.folder import Workdir
from tests.format_4 import write
from tests.marks import slow

_QUICK = "network", "pooled", "regression"


@pytest.fixture(autouse=True)
def moved(tmp_path, monkeypatch):
    """The saved project, in another place than it was written in."""
    monkeypatch.chdir(shutil.copytree(write.SAVED, tmp_path / "moved"))
    write.second.write_backbone()
    # Unlike its sources, a run does not follow its backbone.
    for file in Path().glob("*/config.json"):
        file.write_text(file.read_text().replace(f"{write.PLACE}/backbone", "./backbone"))


@pytest.mark.parametrize("name", [x if x in _QUICK else slow(x) for x in write.RUNS])
def test_a_saved_run_predicts_and_scores_as_it_did(name, capsys):
    found = write.outputs(name)
    with np.load(f"{name}_outputs.npz") as expected:
        for key, values in expected.items():
            if values.dtype == bool:  # Rounding may take an image across a threshold.
                assert np.sum(found[key] != values) <= 1, key
            elif key == "samples":
                np.testing.assert_allclose(np.int32(found[key]), values, atol=1)
            else:
                np.testing.assert_allclose(found[key], values, rtol=0.02, atol=1e-3, err_msg=key)

    before = json.loads(Path(name, "result.json").read_text())
    capsys.readouterr()
    evaluate.main([f"--workdir={name}", "--trust_code"])
    scored = json.loads(capsys.readouterr().out)
    for key in before.keys() & {"num_examples", "error", "nlpd", "auroc", "mae"}:
        assert scored[key] == pytest.approx(before[key], rel=0.02, abs=1e-3), key


@pytest.mark.parametrize("name", ["network", slow("warps"), slow("deep_gp")])
def test_a_saved_run_trains_on_even_if_it_was_killed(name, capsys):
    for unfinished in Workdir(name).result_file, Workdir(name).reference_file(4):
        unfinished.unlink()
    train.main([f"--workdir={name}", "--config.steps=5", "--trust_code"])
    assert "Resuming from step 4" in capsys.readouterr().err
    assert predictor.load(name, trust_code=True).step == 5


@pytest.mark.parametrize("name", write.PICKLED)
def test_a_pickled_estimator_predicts_as_it_did(name):
    pickled = Path(f"{name}.pickle").read_bytes()
    # Of one length, as a pickle's strings must stay.
    fitted = pickle.loads(pickled.replace(b"/project/backbone", b"././././/backbone"))
    np.testing.assert_allclose(write.estimated(fitted), np.load("expected.npz")[name], atol=1e-3)


def test_a_labelling_workdir_keeps_its_model_its_marks_and_their_history():
    model = predictor.load("labelled")
    expected = np.load("expected.npz")["labelled"]
    np.testing.assert_allclose(model(model.read("photos")[1]), expected, atol=1e-3)

    store = write.sitting().store
    assert (store.classes, store.target) == (write.third.COLOURS, write.TARGET)
    assert [mark.how for mark in store.marks.values()].count("random") == 6
    assert {name: store.marks[name] for name in write.MARKS} == {
        name: Mark(*mark) for name, mark in write.MARKS.items()
    }
    assert store.groups["red 00.png"] == store.groups["day 2/red 09.png"]
    store.undo(store.history[-1].author.action)
    assert "day 2/red 09.png" not in store.marks


@pytest.mark.slow
def test_the_shipped_networks_keep_their_checkpoints_names_and_shapes():
    assert write.layouts() == json.loads(Path("layouts.json").read_text())
