"""Scores of predictions and of samples, calibration, and uncertainty."""

from bda_jax.metrics.calibration import apply_temperature, fit_temperature
from bda_jax.metrics.decisions import acceptance_threshold
from bda_jax.metrics.regression import prediction_intervals, regression_scores
from bda_jax.metrics.samples import kernel_distance, precision_and_recall
from bda_jax.metrics.scores import classification_scores
from bda_jax.metrics.selection import select_batch
from bda_jax.metrics.uncertainty import conformal_quantile, label_sets, split_entropy

__all__ = [
    "acceptance_threshold",
    "apply_temperature",
    "classification_scores",
    "conformal_quantile",
    "fit_temperature",
    "kernel_distance",
    "label_sets",
    "precision_and_recall",
    "prediction_intervals",
    "regression_scores",
    "select_batch",
    "split_entropy",
]
