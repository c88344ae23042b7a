"""Models on fixed inputs, each a pure function of the inputs and their labels.

A head takes NumPy arrays, or any sequence that an array of rows indexes, and is not for `jit`.
The `Fit` that it returns is a pytree, whose predictions are.
"""

from bda_jax.heads.anomalies import anomaly_gp
from bda_jax.heads.fit import Fit, HeldOut
from bda_jax.heads.probe import linear_probe
from bda_jax.heads.regression import RegressionFit, regression_gp
from bda_jax.heads.sparse import sparse_gp
from bda_jax.heads.tokens import token_gp
from bda_jax.heads.vectors import feature_gp

__all__ = [
    "Fit",
    "HeldOut",
    "RegressionFit",
    "anomaly_gp",
    "feature_gp",
    "linear_probe",
    "regression_gp",
    "sparse_gp",
    "token_gp",
]
