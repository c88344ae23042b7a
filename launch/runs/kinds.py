"""The one place that asks which kind of model a config makes."""

import importlib
from typing import NamedTuple

from launch.configs import (
    Config,
    OnePassConfig,
    PretrainedAnomalyConfig,
    PretrainedRegressionConfig,
    RunConfig,
)
from launch.data.examples import Dataset
from launch.inference.detector import Detector
from launch.inference.predictor import Predictor
from launch.inference.regressor import Regressor
from launch.inference.trained import Evaluation, Trained
from launch.models.base import Model
from launch.models.closed_form import ClosedForm
from launch.models.stepped import Stepped
from launch.runtime.console import UserError
from launch.workdir.folder import Workdir


class Kind(NamedTuple):
    """How a model learns, what its outputs mean, and how it is reported.

    Attributes:
        report: The module whose `write` makes the report. It is imported late, since Matplotlib
            is slow to import.
    """

    model: type[Model]
    trained: type[Trained]
    report: str

    def write_report(
        self, trained: Trained, data: Dataset, workdir: Workdir, evaluation: Evaluation
    ) -> None:
        importlib.import_module(self.report).write(trained, data, workdir, evaluation)


KINDS: dict[type, Kind] = {
    Config: Kind(Stepped, Predictor, "launch.report.page"),
    OnePassConfig: Kind(ClosedForm, Predictor, "launch.report.page"),
    PretrainedAnomalyConfig: Kind(ClosedForm, Detector, "launch.report.anomaly_page"),
    PretrainedRegressionConfig: Kind(ClosedForm, Regressor, "launch.report.regression_page"),
}


def kind_of(config: RunConfig) -> Kind:
    """Return the row of the config's nearest base class that has one."""
    return next(KINDS[base] for base in type(config).__mro__ if base in KINDS)


def require(config: RunConfig, wanted: type[Trained]) -> None:
    """Refuse a config whose model is not of the `wanted` kind, and name its estimator."""
    if not issubclass(trained := kind_of(config).trained, wanted):
        raise UserError(f"That config is for launch.estimator.{trained.estimator_name}.")


def load(workdir: Workdir) -> Trained:
    """Open a workdir's trained model. It needs no data."""
    record = workdir.read()
    kind = kind_of(record.choice.config)
    model, reference = kind.model.open(workdir, record)
    return kind.trained(model, reference, workdir)
