"""A trained run as a function of images."""

from pathlib import Path

from launch.inference.audit import Audit
from launch.inference.detector import Detector
from launch.inference.predictor import Predictor
from launch.inference.regressor import Regressor
from launch.inference.trained import Trained
from launch.inference.uncertainty import Uncertainty
from launch.models.base import Explanation
from launch.runs import kinds
from launch.runtime.console import UserError
from launch.workdir.folder import Workdir

__all__ = [
    "Audit",
    "Detector",
    "Explanation",
    "Predictor",
    "Regressor",
    "Trained",
    "Uncertainty",
    "UserError",
    "load",
]


def load(workdir: str | Path, trust_code: bool = False) -> Trained:
    """Open a workdir's `Predictor`, `Regressor`, or `Detector` of anomalies. It needs no data.

    Args:
        trust_code: Run the workdir's config.py even if no run of yours wrote it.
    """
    return kinds.load(Workdir(workdir, trust_code))
