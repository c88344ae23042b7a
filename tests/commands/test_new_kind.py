"""A new kind of model needs one file and one row: here, a ridge regression on the pixels."""

import csv
import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest

from bda_jax import heads
from launch import audit, configs, evaluate, export, predict, train
from launch.data import splits, targets
from launch.experiments import comparison
from launch.inference.trained import Evaluation, Score, Table, Trained
from launch.models.closed_form import ClosedForm
from launch.runs import kinds
from launch.runtime.console import UserError
from launch.workdir.reference import Reference
from tests import tiny


class RidgeFit(heads.Fit):
    def latent(self, x):
        mean = (x.reshape(len(x), -1) @ self.posterior)[:, None]
        return mean, jnp.zeros_like(mean)

    def log_probs(self, x):
        return jnp.zeros((len(x), 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class RidgeConfig(configs.OnePassConfig):
    use_all_labels: bool = True

    def make_fit(self, task, data):
        x = data.inputs[np.arange(task.num_train)].reshape(task.num_train, -1)
        weights = np.linalg.solve(x.T @ x + 1e-3 * np.eye(x.shape[1]), x.T @ data.targets)
        return RidgeFit(np.float32(weights), None, None, None)


class Regressor(Trained):
    purpose, estimator_name = "predicts numbers", ""
    reading = splits.Reading(targets.load, targets.read)
    scores = (Score("ridge_mae", "The ridge's error"),)

    @classmethod
    def calibrated(cls, model, data):
        return cls(model, Reference().knowing(data))

    def exported(self, images):
        return {"value": self.model.outputs(images).latent[0][:, 0]}

    def table(self, images, request):
        return Table({"value": self.model.joined_outputs(images).latent[0][:, 0]}, {})

    def evaluated(self, data):
        errors = self.table(data.test.images, None).columns["value"] - data.test.targets
        return Evaluation({"step": self.step, "ridge_mae": float(np.abs(errors).mean())}, None)

    def rescored(self, split, source):
        return self.evaluated(self.own_data()).result

    @staticmethod
    def summary(result):
        return f"Mean absolute error {result['ridge_mae']:.3f}."


def write(trained, data, workdir, evaluation):
    workdir.report_file.write_text(trained.summary(evaluation.result))


def test_it_trains_refits_predicts_and_exports(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(kinds.KINDS, RidgeConfig, kinds.Kind(ClosedForm, Regressor, __name__))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ridge.py").write_text(f"from {__name__} import RidgeConfig as get_config")
    images = tiny.stripes(50, side=4)[0]
    for scale in 1, 3:  # The second is a refit.
        values = scale * (images / 127.5 - 1).sum(axis=(1, 2))
        np.savez(
            "d.npz",
            x_train=images[:40],
            y_train=values[:40],
            x_test=images[40:],
            y_test=values[40:],
        )
        train.main(["--config=ridge.py", "--config.data=d.npz", "--workdir=run"])
    capsys.readouterr()
    evaluate.main(["--workdir=run"])
    result = json.loads(capsys.readouterr().out)
    assert result["ridge_mae"] < 0.05
    assert "The ridge's error" in comparison.table({"ridge": [result]})
    assert repr(float(values[0])) in (tmp_path / "run" / "examples.csv").read_text()
    assert "Mean absolute error" in (tmp_path / "run" / "report.html").read_text()

    predict.main(["--workdir=run", "--data=d.npz", "--output=p.csv"])
    with (tmp_path / "p.csv").open() as file:
        predicted = [float(row["value"]) for row in csv.DictReader(file)]
    np.testing.assert_allclose(predicted, values[40:], atol=0.1)
    export.main(["--workdir=run", "--output=m.jax"])
    exported = jax.export.deserialize(bytearray((tmp_path / "m.jax").read_bytes()))
    np.testing.assert_allclose(exported.call(images[40:, ..., None]), predicted, atol=1e-3)
    export.main(["--workdir=run", "--output=m.onnx"])
    (values,) = onnxruntime.InferenceSession("m.onnx").run(None, {"images": images[40:, ..., None]})
    np.testing.assert_allclose(values, predicted, atol=1e-3)
    with pytest.raises(UserError, match="this model predicts numbers"):
        audit.main(["--workdir=run", "--output=a.csv"])
