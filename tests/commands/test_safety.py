"""No command writes over an input or a person's work, and no workdir runs a stranger's code."""

import shutil

import numpy as np
import pytest
from PIL import Image

from launch import audit, evaluate, export, predict, predictor, suggest, train
from launch.estimator import ImageClassifier
from launch.runtime.console import UserError
from tests import tiny
from tests.commands import running


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, (images, labels) = tmp_path_factory.mktemp("safety"), tiny.stripes(30, side=4)
    (folder / "data").mkdir()
    for row, image in enumerate(images):
        Image.fromarray(image).save(folder / "data" / f"{row}.png")
    rows = (f"{row}.png,{label}\n" for row, label in enumerate(labels))
    (folder / "data" / "metadata.csv").write_text("file,label\n" + "".join(rows))
    np.save(folder / "new.npy", tiny.stripes(9, seed=1, side=4)[0])
    running.train(running.TINY, folder / "data", folder / "run")
    return folder


@pytest.mark.parametrize("command", [predict, suggest, audit, export])
def test_the_runs_own_table_and_files_are_refused_even_with_overwrite(command, run):
    new = [f"--data={run}/new.npy"] * (command in (predict, suggest))
    for output in run / "data" / "metadata.csv", run / "run" / "labels.csv":
        before = output.exists() and output.read_bytes()
        with pytest.raises(UserError, match="would overwrite"):
            command.main([f"--workdir={run}/run", f"--output={output}", "--overwrite", *new])
        assert (output.exists() and output.read_bytes()) == before


def test_an_earlier_output_is_replaced_unless_someone_has_worked_on_it(run, tmp_path):
    output = tmp_path / "p.csv"
    arguments = [f"--workdir={run}/run", f"--data={run}/new.npy", f"--output={output}"]
    for _ in range(2):
        predict.main(arguments)
    output.write_bytes(mended := output.read_bytes().replace(b"\n0,", b"\n0,mended "))
    with pytest.raises(UserError, match="--overwrite"):
        predict.main(arguments)
    assert output.read_bytes() == mended
    predict.main([*arguments, "--overwrite"])
    assert output.read_bytes() != mended


def test_a_strangers_code_runs_only_when_trusted(run, tmp_path):
    theirs, mark = shutil.copytree(run / "run", tmp_path / "theirs"), tmp_path / "ran"
    predictor.load(theirs)
    with (theirs / "config.py").open("a") as file:
        file.write(f"open({str(mark)!r}, 'w').close()\n")
    for opening in (
        lambda: predictor.load(theirs),
        lambda: ImageClassifier.load(theirs),
        lambda: evaluate.main([f"--workdir={theirs}"]),
        lambda: train.main([f"--workdir={theirs}"]),
        lambda: running.train(
            "small_tick",
            run / "data",
            tmp_path / "gp",
            warm_start=theirs,
            patch_size=3,
            num_inducing=4,
            steps=1,
        ),
    ):
        with pytest.raises(UserError, match="--trust_code"):
            opening()
    with pytest.raises(UserError, match="holds another run"):
        running.train(running.TINY, run / "data", theirs)
    assert not mark.exists()
    predictor.load(theirs, trust_code=True)
    assert mark.exists()


def test_another_users_workdir_needs_trust_too(run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with pytest.raises(UserError, match="--trust_code"):
        predictor.load(run / "run")
