"""The usual baseline on frozen features: logistic regression, with a cross-validated penalty."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Array, ArrayLike, Float

from bda_jax._core import groups as grouping
from bda_jax._core.checks import require_at_least
from bda_jax.heads.fit import Fit, Labelling
from bda_jax.kernels.distances import matmul
from bda_jax.kernels.pytree import as_float

_PENALTIES = tuple(np.logspace(4, -2, 13))
_ABSENT = -30.0
"""The logit of a class that has no training example."""


class Linear(NamedTuple):
    weights: Float[ArrayLike, "D K"]
    bias: Float[ArrayLike, " K"]


class ProbeFit(Fit):
    """Its `posterior` is the `Linear` map to logits."""

    penalty: Float[ArrayLike, ""]

    def latent(self, x: ArrayLike) -> None:
        return None

    def log_probs(self, x: ArrayLike) -> Float[Array, "N K"]:
        weights, bias = self.posterior
        return self.link(matmul(as_float(self.features(x)), weights) + bias)  # type: ignore[return-value]

    def features(self, x: Any) -> Float[ArrayLike, "N D"]:
        return x.reshape(len(x), -1).astype(np.float32)


def _path(
    x: np.ndarray, labelling: Labelling, penalties: Sequence[float], **solver: float
) -> Iterator[Linear]:
    """The fit at each penalty, starting from the one before."""
    from sklearn.exceptions import ConvergenceWarning  # scikit-learn is slow to import.
    from sklearn.linear_model import LogisticRegression

    model, present = LogisticRegression(warm_start=True, **solver), np.unique(labelling.labels)
    for penalty in penalties:
        weights = np.zeros((x.shape[1], labelling.num_classes), np.float32)
        bias = np.full(labelling.num_classes, _ABSENT, np.float32)
        bias[present] = 0
        if len(present) > 1:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                warnings.filterwarnings("ignore", "The number of unique classes")
                model.set_params(C=1 / penalty).fit(x, labelling.labels)
            fitted = present[-len(model.coef_) :]  # Two classes have one logit.
            weights[:, fitted], bias[fitted] = model.coef_.T, model.intercept_
        yield Linear(weights, bias)


def linear_probe(
    features: Float[ArrayLike, "N ..."],
    labels: ArrayLike,
    *,
    groups: ArrayLike | None = None,
    num_classes: int | None = None,
    equal_recall: bool = False,
    penalties: Sequence[float] = _PENALTIES,
    folds: int = 5,
) -> Fit:
    """Fit logistic regression to fixed features, with a cross-validated penalty.

    It minimises sum_n -log p(y_n | x_n) + penalty |W|^2 / 2, on standardised, flattened features.

    The penalty, scikit-learn's 1 / C, is the one with the best NLPD over stratified folds of whole
    groups, and `held_out` leaves out an example's fold.
    """
    require_at_least(2, folds=folds)
    inputs = np.asarray(features, np.float32)
    labelling = Labelling.of(inputs, labels, groups, num_classes, equal_recall)
    inputs = inputs.reshape(len(inputs), -1)
    mean, spread = inputs.mean(0), np.where(np.ptp(inputs, 0) > 0, inputs.std(0), np.inf)
    x, rows = (inputs - mean) / spread, np.arange(len(inputs))
    logits = np.zeros((len(penalties), len(x), labelling.num_classes), np.float32)
    fold_of = grouping.folds(labelling.labels, labelling.groups, folds)
    for fold in np.unique(fold_of):
        kept, left_out = rows[fold_of != fold], rows[fold_of == fold]
        for at, (weights, bias) in enumerate(_path(x[kept], labelling.take(kept), penalties)):
            logits[at, left_out] = x[left_out] @ weights + bias
    is_fair = grouping.can_be_held_out(labelling.labels, labelling.groups)
    counted = is_fair * grouping.shares(labelling.groups)
    scores = scipy.special.log_softmax(logits, axis=2)[:, rows, labelling.labels] @ counted
    # With one group of each class nothing can be held out, and the middle penalty serves.
    best = int(scores.argmax()) if counted.any() else len(penalties) // 2
    # Where a search stops early depends on rounding, so the last one runs to the optimum.
    weights, bias = next(
        _path(x.astype(float), labelling, [penalties[best]], tol=1e-7, max_iter=1000)
    )
    linear = Linear(weights / spread[:, None], bias - (mean / spread) @ weights)
    calibration = labelling.calibrated(rows, logits[best])
    return ProbeFit(linear, *calibration, None, np.float32(penalties[best]))
