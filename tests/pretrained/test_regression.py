"""pretrained_regression's commands and estimator, on a tiny backbone with random weights."""

import csv
import json
import pickle
import shutil

import jax
import numpy as np
import onnxruntime
import pytest
from PIL import Image
from sklearn.base import clone, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score

from launch import audit, compare, evaluate, export, label, predict, predictor, suggest
from launch import train as train_command
from launch.estimator import ImageClassifier, ImageRegressor, UserError
from launch.shipping import agreement
from tests.commands.running import train

RANDOM = np.random.default_rng(0)
REDNESS = RANDOM.uniform(0, 150, 50)
IMAGES = RANDOM.integers(0, 40, (50, 12, 20, 3), np.uint8)
IMAGES[..., 0] += REDNESS.astype(np.uint8)[:, None, None]
TARGETS = (REDNESS / 10 - 8).round(2)
WRONG = 7


def publish(folder, rows, targets):
    """As a German spreadsheet saves it, with two images of each patient."""
    folder.mkdir(exist_ok=True)
    lines = ["file;redness;patient"]
    for row in rows:
        Image.fromarray(IMAGES[row]).save(folder / f"{row:02}.png")
        lines.append(f"{row:02}.png;{str(targets[row]).replace('.', ',')};{row // 2}")
    (folder / "values.csv").write_text("\n".join(lines))
    return folder


def written(command, workdir, path, *flags):
    command.main([f"--workdir={workdir}", f"--output={path}", *flags])
    with path.open() as file:
        rows = list(csv.DictReader(file))
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return publish(tmp_path_factory.mktemp("new"), range(30, 50), TARGETS)


@pytest.fixture(scope="module")
def workdir(tmp_path_factory, settings):
    photos = publish(tmp_path_factory.mktemp("photos"), range(30), TARGETS)
    train("pretrained_regression", photos, folder := tmp_path_factory.mktemp("run"), **settings)
    return folder


@pytest.fixture(scope="module")
def model(settings):
    return ImageRegressor(settings=settings).fit(IMAGES[:30], TARGETS[:30], np.arange(30) // 2)


def test_the_result_and_the_report_are_by_leave_one_out(workdir, capsys):
    result = json.loads((workdir / "result.json").read_text())
    assert (result["num_examples"], result["scored_by"]) == (30, "leave-one-out")
    assert result["mae"] < result["rmse"] < 1 and result["coverage"] >= 0.9
    assert result["r2"] == pytest.approx(1 - result["rmse"] ** 2 / TARGETS[:30].var())
    report = (workdir / "report.html").read_text()
    assert "Predicted against true" in report and report.count('alt="Its map"') == 12
    evaluate.main([f"--workdir={workdir}"])
    assert json.loads(capsys.readouterr().out) == result


def test_predictions_have_intervals_and_agree_with_the_scores(workdir, new, tmp_path, capsys):
    found = written(predict, workdir, tmp_path / "a.csv", f"--data={new}", f"--maps={tmp_path}/m")
    assert list(found) == ["id", "value", "lower", "upper"]
    assert len(list((tmp_path / "m").iterdir())) == 20
    value, lower, upper = (found[name].astype(float) for name in ("value", "lower", "upper"))
    capsys.readouterr()
    evaluate.main([f"--workdir={workdir}", f"--data={new}"])
    result, truth = json.loads(capsys.readouterr().out), TARGETS[30:]
    assert result["mae"] == pytest.approx(np.abs(value - truth).mean(), 1e-4)
    assert result["coverage"] == np.mean((lower <= truth) & (truth <= upper)) > 0.7

    flags = f"--data={new}", "--coverage=0.5", "--uncertainty"
    narrow = written(predict, workdir, tmp_path / "b.csv", *flags)
    assert list(narrow)[4:] == ["novelty", "is_novel"]
    assert (lower < narrow["lower"].astype(float)).all()
    assert (np.argsort(upper - lower) == np.argsort(narrow["novelty"].astype(float))).all()

    wide = written(predict, workdir, tmp_path / "c.csv", f"--data={new}", "--coverage=0.99")
    assert set(wide["lower"]) == {""} and (wide["value"] == found["value"]).all()
    assert "99 labelled images of different groups, and there are 15" in capsys.readouterr().err
    with pytest.raises(UserError, match="--max_error needs a classifier"):
        written(predict, workdir, tmp_path / "d.csv", f"--data={new}", "--max_error=0.1")


def test_an_audit_finds_a_wrong_label_and_a_refit_takes_the_right_one(workdir, settings, tmp_path):
    photos = publish(tmp_path / "photos", range(30), TARGETS + 6 * (np.arange(50) == WRONG))
    train("pretrained_regression", photos, run := tmp_path / "run", **settings)
    found = written(audit, run, tmp_path / "a.csv")
    assert found["id"][0] == "07.png" and float(found["suspicion"][0]) > 0.99
    assert float(found["label"][0]) == pytest.approx(TARGETS[WRONG] + 6)
    assert float(found["suggested"][0]) == pytest.approx(TARGETS[WRONG], abs=1)
    publish(photos, range(30), TARGETS)
    train_command.main([f"--workdir={run}"])
    ours, right = (json.loads((x / "result.json").read_text()) for x in (run, workdir))
    assert ours["mae"] == pytest.approx(right["mae"])


def test_suggestions_are_new_images(workdir, tmp_path):
    every = publish(tmp_path / "all", range(50), TARGETS)
    ids = written(suggest, workdir, tmp_path / "a.csv", f"--data={every}", "--count=5")["id"]
    assert len({*ids}) == 5 and min(ids) >= "30.png"


def test_an_onnx_file_gives_the_values_and_the_intervals(workdir, model, tmp_path):
    export.main([f"--workdir={workdir}", f"--output={tmp_path}/m.onnx"])
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert [x.name for x in session.get_outputs()] == ["value", "deviation", "novelty"]
    value, deviation, _ = session.run(None, {"images": IMAGES[30:]})
    factors = json.loads(session.get_modelmeta().custom_metadata_map["interval_factors"])
    assert factors["0.99"] is None
    upper = model.predict_interval(IMAGES[30:])[:, 1]
    np.testing.assert_allclose(value + factors["0.9"] * deviation, upper, atol=0.01)


@pytest.mark.parametrize(("unit", "offset"), [(1e-6, 0), (1, 2000)])
def test_an_onnx_file_is_checked_against_the_spread_of_the_targets(
    unit, offset, model, monkeypatch
):
    trained = pickle.loads(pickle.dumps(model._predictor))
    fit = trained.model.fit
    moved = fit.replace(centre=fit.centre * unit + offset, spread=fit.spread * unit)
    trained.model.fitted = trained.model.fitted._replace(fit=moved)
    right = trained.predicted(agreement.patterns(trained.image_shape))
    monkeypatch.setattr(agreement.onnx.checker, "check_model", lambda contents: None)

    def check(name, error):
        found = right | {name: np.float32(right[name] + error * moved.spread)}
        monkeypatch.setattr(agreement, "_results", lambda contents, images: found)
        agreement.check(b"", trained, None)

    for name in "value", "deviation":
        check(name, 1e-4)
        with pytest.raises(UserError, match="the file differs from the model"):
            check(name, 0.1)


@pytest.mark.slow
def test_a_jax_export_gives_the_values(workdir, model, tmp_path):
    export.main([f"--workdir={workdir}", f"--output={tmp_path}/m.jax"])
    exported = jax.export.deserialize(bytearray((tmp_path / "m.jax").read_bytes()))
    np.testing.assert_allclose(exported.call(IMAGES[30:]), model.predict(IMAGES[30:]), atol=0.01)


def test_the_estimator_follows_scikit_learn(model, workdir, tmp_path):
    assert is_regressor(model) and model.score(IMAGES[30:], TARGETS[30:]) > 0.9
    with pytest.raises(NotFittedError):
        clone(model).predict(IMAGES)
    value, deviation = model.predict(IMAGES[30:], return_std=True)
    assert value.shape == deviation.shape == (20,) and (deviation > 0).all()
    np.testing.assert_allclose(model.maps(IMAGES[30:]).sum(axis=(1, 2)), value, atol=0.01)
    assert model.novelty(255 - IMAGES[30:]).min() > model.novelty(IMAGES[30:]).max()
    found = model.audit(IMAGES[:30], TARGETS[:30], np.arange(30) // 2)
    assert (found.label == TARGETS[found.id]).all()
    assert min(model.suggest(IMAGES, 3)) >= 30
    model.save(tmp_path)
    copies = pickle.loads(pickle.dumps(model)), *map(ImageRegressor.load, (tmp_path, workdir))
    for copy in copies:
        bounds = copy.predict_interval(IMAGES[30:])
        np.testing.assert_allclose(bounds, model.predict_interval(IMAGES[30:]), atol=1e-3)
    assert isinstance(predictor.load(tmp_path), predictor.Regressor)
    with pytest.raises(UserError, match="ImageRegressor"):
        ImageClassifier.load(workdir)


@pytest.mark.slow
def test_it_cross_validates_on_any_scale(model):
    assert cross_val_score(clone(model), IMAGES, 1e9 + TARGETS, cv=2).min() > 0.9


@pytest.mark.parametrize(
    ("y", "cause"),
    [([1, None, 2], "image 1 is nan"), ([1, 2], "each of 3 images"), (list("abc"), "not a number")],
)
def test_the_estimator_refuses_bad_targets(settings, y, cause):
    with pytest.raises(ValueError, match=cause):
        ImageRegressor(settings=settings).fit(IMAGES[:3], y)


def test_two_labels_give_values_without_intervals(settings, tmp_path, capsys):
    model = ImageRegressor(settings=settings, workdir=tmp_path).fit(IMAGES[:2], [-1, 1])
    assert np.isfinite(model.predict(IMAGES)).all()
    assert np.isinf(model.predict_interval(IMAGES)).all()
    assert "needs 9 labelled images" in capsys.readouterr().err
    assert json.loads((tmp_path / "result.json").read_text())["coverage"] is None


@pytest.mark.slow
def test_a_comparison_shows_the_scores_of_test_and_validation_images(settings, tmp_path, capsys):
    np.savez(
        tmp_path / "a.npz", x=IMAGES[:40], y=TARGETS[:40], x_test=IMAGES[40:], y_test=TARGETS[40:]
    )
    given = settings | {"data": tmp_path / "a.npz", "val_size": 10}
    flags = [f"--config.{name}={value}" for name, value in given.items()]
    compare.main(
        ["--configs=pretrained_regression", "--seeds=1", f"--workdir={tmp_path}/c", *flags]
    )
    header, _, row = (
        [x.strip() for x in line.split("|")] for line in capsys.readouterr().out.splitlines()
    )
    cells, run = dict(zip(header, row, strict=True)), tmp_path / "c/pretrained_regression/seed-0"
    trained = predictor.load(run)
    mae = np.abs(trained.estimate(IMAGES[40:]).value - TARGETS[40:]).mean()
    assert float(cells["Test MAE"]) == pytest.approx(mae, 0.01)
    assert len(trained.reference.residuals.values) == 40
    evaluate.main([f"--workdir={run}", "--split=val"])
    result = json.loads(capsys.readouterr().out)
    assert result["mae"] == result["val_mae"] == pytest.approx(float(cells["Validation MAE"]), 0.01)


def test_the_labelling_page_leaves_a_regression_alone(workdir, new, tmp_path):
    copy = shutil.copytree(workdir, tmp_path / "run")
    with pytest.raises(UserError, match="not labelled here"):
        label.main([f"--workdir={copy}", f"--data={new}", "--port=0"])


def test_a_classifier_says_that_ages_are_for_this_config(settings, capsys):
    with pytest.raises(UserError, match="fewer than the 3 classes"):  # Before any fit.
        ImageClassifier(settings=settings | {"train_size": 1}).fit(IMAGES[:6], [20, 35, 61] * 2)
    assert "pretrained_regression, or ImageRegressor" in capsys.readouterr().err
