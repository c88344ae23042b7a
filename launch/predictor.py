"""A trained run as a function from images to class probabilities."""

from pathlib import Path

from launch.inference.audit import Audit
from launch.inference.explanations import Explanation
from launch.inference.predictor import Predictor
from launch.inference.uncertainty import Uncertainty
from launch.runtime.console import UserError
from launch.workdir.folder import Workdir

__all__ = ["Audit", "Explanation", "Predictor", "Uncertainty", "UserError", "load"]


def load(workdir: str | Path, trust_code: bool = False) -> Predictor:
    """A workdir's classifier. It needs no data.

    Args:
        trust_code: Run the workdir's config.py even if no run of yours wrote it.
    """
    return Predictor.load(Workdir(workdir, trust_code))
