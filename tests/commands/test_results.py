"""The result, the report and the predictions file, from made-up probabilities."""

import csv
import html
import json
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bda_jax import Algorithm, Learner, TrainState
from launch import configs, predict
from launch.configs import Config
from launch.configs.choice import Choice
from launch.data import splits
from launch.data.table_writing import write_table
from launch.inference.columns import prediction_columns
from launch.runs import run as runs
from launch.runtime.console import UserError
from launch.training import run as training
from launch.training.compiled import Compiled
from launch.workdir.checkpoints import Snapshot
from launch.workdir.folder import Workdir
from launch.workdir.record import Record

AWKWARD = ["<script>alert(1)</script>", '"><img src=x>', r"$\frac{$", "猫 é", "{{ 7 * 7 }}"]
STATE = TrainState(np.int32(7), Learner({}, {}, None), Learner({"turn": np.float32(1.5)}, {}, None))


def made_up_run(folder, names, channels=1, **settings):
    """A model that reads its answer, and its certainty, off each image's first two pixels."""
    count = len(names)
    labels = np.arange(10 * count) % count
    images = np.full((len(labels), 6, 6, channels), 255, np.uint8)
    images[:, 0, 0, 0], images[:, 0, 1, 0] = labels, 3
    images[:, 1:] = np.random.RandomState(0).randint(256, size=images[:, 1:].shape)
    test = images[: 2 * count].copy()
    test[:, 1:] = np.random.RandomState(1).randint(256, size=test[:, 1:].shape)
    test[:2, 0, :2, 0] = [[1, 2], [0, 9]]
    arrays = {"x_train": images, "y_train": labels, "x_test": test, "y_test": labels[: len(test)]}
    np.savez(folder / "data.npz", **arrays, class_names=names)
    config = configs.named("small_plain", data=str(folder / "data.npz"), **settings)
    data = splits.load(config)

    def log_probs(key, state, images):
        answer, certainty = jnp.round(127.5 * (images[:, 0, :2, 0].T + 1))
        return jax.nn.log_softmax(jax.nn.one_hot(answer.astype(int), count) * certainty[:, None])

    def sample(key, state, batch):
        return batch.images, jax.nn.one_hot(batch.labels, count)

    def features(key, state, images):
        return images[:, 0, :2, 0]

    record = Record.new(Choice("made up", config), data.description)
    model = Compiled(config, record.task)
    model.algorithm = Algorithm(None, None, log_probs, None, sample, features=features)
    return model, record, data, Workdir(folder / "run")


def conclude(model, record, data, workdir):
    """The end of a run, after its last step."""
    workdir.checkpoints.joinpath("7").mkdir(parents=True, exist_ok=True)
    trained = training.Finished(record, model, Snapshot(STATE, 1.0))
    with (
        mock.patch.object(runs, "load_data", return_value=data),
        mock.patch.object(training, "train", return_value=trained),
        mock.patch.object(runs, "admitted", return_value=record),
    ):
        return runs.train(record.choice, workdir)[1]


def section(workdir, name):
    page = (workdir.path / "report.html").read_text(encoding="utf-8")
    found = re.search(rf'<section id="{name}"[^>]*>(.*?)</section>', page, re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", found[1])).split())


def test_the_report_has_the_figures_and_keeps_names_as_text(tmp_path, monkeypatch):
    def describe(self, params, task):
        return {"<b>turn</b>": [params["turn"] * k for k in range(task.num_classes)]}

    monkeypatch.setattr(configs.NetworkConfig, "describe_generator", describe)
    model, record, data, workdir = made_up_run(tmp_path, AWKWARD)
    data.test.ids[:] = [f"<i>{number}\udce9.png" for number in range(10)]
    result = conclude(model, record, data, workdir)

    assert "Error 20.00% 2.52% to 55.61% Balanced error 20.00%" in section(workdir, "scores")
    before_and_after = rf"NLPD {result['nlpd_uncalibrated']:.3f} \S+ to \S+ {result['nlpd']:.3f}"
    assert re.search(before_and_after, section(workdir, "calibration"))
    assert f"{AWKWARD[0]} 9 2 50.0%" in section(workdir, "recall")
    assert f"{AWKWARD[2]} 9 2 100.0%" in section(workdir, "recall")
    assert re.findall(r"<i>(\d)", section(workdir, "mistakes")) == ["1", "0"]
    assert f"Class <b>turn</b> {AWKWARD[0]} 0 {AWKWARD[1]} 1.5" in section(workdir, "ranges")
    ranges = json.loads((workdir.path / "learned_ranges.json").read_bytes())
    assert ranges == {name: {"<b>turn</b>": 1.5 * k} for k, name in enumerate(AWKWARD)}
    for name in "confusion", "images":
        assert all(text in section(workdir, name) for text in AWKWARD)

    page = (workdir.path / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "<img src=x" not in page
    assert set(re.findall(r'(?:src|href)="(data:|#|.)', page)) == {"data:", "#"}


def test_many_classes_of_odd_channels_without_validation_images(tmp_path, capsys):
    run = made_up_run(tmp_path, [f"c{k}" for k in range(120)], 2, val_size=0, test_size=50)
    run[2].test.images[30, 0, 0, 0] = 119
    result, workdir = conclude(*run), run[-1]
    assert "stay uncalibrated" in capsys.readouterr().err
    assert (result["val_error"], result["val_nlpd"], "temperature" in result) == (None, None, False)
    assert "no validation images" in section(workdir, "calibration")
    assert section(workdir, "recall").count("no test images") == 70
    assert re.findall(r"[\d.]+(?=% \d+% to)", section(workdir, "recall"))[::49] == ["0.0", "100.0"]
    assert "first of 2 channels. These are the first 100 classes" in section(workdir, "images")


def test_the_result_outlives_a_report_that_fails(tmp_path):
    model, *_, workdir = run = made_up_run(tmp_path, ["a", "b"], calibrate=False)
    model.sampler = lambda seed: 1 / 0
    with pytest.raises(ZeroDivisionError):
        conclude(*run)
    assert workdir.result(7)["val_error"] == 0


def test_a_figure_that_is_not_finite_is_not_written(tmp_path, monkeypatch):
    model, *_, workdir = run = made_up_run(tmp_path, ["a", "b"])
    monkeypatch.setattr(Config, "objective_name", "neg_elbo")
    model.objective = lambda state, train: np.nan
    with pytest.raises(UserError, match="At step 7, neg_elbo is nan"):
        conclude(*run)
    assert not workdir.result_file.exists()


@pytest.mark.parametrize("text", ['{"step": 7, "tem', "[]", '{"step": 7, "temperature": 0}'])
def test_a_damaged_result_gives_no_temperature(tmp_path, text):
    (tmp_path / "result.json").write_text(text)
    with pytest.raises(UserError, match=r"result\.json is damaged"):
        Workdir(tmp_path).result(7)


def write_csv(path, ids, *columns):
    with path.open("wb") as file:
        write_table(file, {"id": ids} | prediction_columns(*columns))


def test_names_stay_text_in_the_predictions_and_can_be_read_back(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1", "\uff1d1", "-1\n=1"]
    names = [*formulas, "'quoted", "-1", "label", 'crème, "brûlée"\n', "a=b"]
    with np.errstate(divide="ignore"):
        write_csv(tmp_path / "out.csv", names, names, np.log(np.eye(len(names))))
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbfid,label,")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header[4:] == [f"p_{name}" for name in names]
    cells = [f"'{name}" for name in names[:10]] + names[10:]
    assert [row[:4] for row in rows] == [[cell, cell, "1", "0"] for cell in cells]


def test_plain_predictions_are_plain_text(tmp_path):
    write_csv(tmp_path / "out.csv", ["x.png"], ["a", "b"], np.log([[0.25, 0.75]]))
    assert (tmp_path / "out.csv").read_bytes() == (
        b"id,label,confidence,entropy,p_a,p_b\r\nx.png,b,0.75,0.5623351,0.25,0.75\r\n"
    )


@pytest.mark.parametrize(("output", "cause"), [("a.csv", "overwrite the data"), ("a.png", "csv")])
def test_predictions_do_not_overwrite_their_input(tmp_path, output, cause):
    (tmp_path / output).write_text("kept")
    with pytest.raises(UserError, match=cause):
        predict.main(["--workdir=.", f"--data={tmp_path}/a.csv", f"--output={tmp_path / output}"])
    assert (tmp_path / output).read_text() == "kept"


def test_the_report_warns_of_overfitting_only_where_it_shows(tmp_path):
    *_, data, workdir = run = made_up_run(tmp_path, ["a", "b"], val_size=10)
    conclude(*run)
    assert "overfit" not in workdir.report_file.read_text()
    data.val.images[:, 0, 0, 0] = 0
    log = ({"step": step, "val_nlpd": nlpd} for step, nlpd in [(2, 0.9), (4, 0.5), (7, 0.7)])
    workdir.metrics_file.write_text("".join(f"{json.dumps(entry)}\n" for entry in log))
    conclude(*run)
    warning = section(workdir, "overfitting")
    assert "0.0% of its training images wrong, and 50.0% of the 10 validation" in warning
    assert "0.500 at step 4, and ended at 0.700" in warning


def test_two_validation_images_cap_the_confidence_and_show_no_overfitting(tmp_path):
    *_, data, workdir = run = made_up_run(tmp_path, ["a", "b"], val_size=2)
    data.val.images[:, 0, 0, 0] = 0
    assert conclude(*run)["val_error"] == 0.5
    assert "overfit" not in workdir.report_file.read_text()
    cap = re.search(r"capped at ([\d.]+)%", section(workdir, "calibration"))
    assert 0.5 < float(cap[1]) / 100 < 1 - 1 / (2 + 3)
