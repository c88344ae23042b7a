"""How many of some predictions are wrong, from their confidence and the mistakes among others."""

from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float

from bda_jax._core.groups import Groups, shares
from bda_jax.metrics.diagnostics import Estimate

_LEAST_DOUBT = 1e-3
_PIVOT = -1.0
"""The log odds of a mistake about which the curve turns, near which most mistakes lie."""
_PRIOR_MEAN, _PRIOR_DEVIATION = np.array([_PIVOT, 1.0]), np.array([0.8, 0.3])
_SHIFT_DEVIATION = 0.15
"""Of the log odds, between the examples that a curve is fitted to and those that it judges."""
_NODES = 7
_TAILS = 0.025, 0.975


def _design(confidence: Float[np.ndarray, " N"]) -> Float[np.ndarray, "N 2"]:
    doubt = np.clip(1 - confidence.astype(float), _LEAST_DOUBT, 1 - _LEAST_DOUBT)
    return np.stack([np.ones(len(doubt)), scipy.special.logit(doubt) - _PIVOT], axis=1)


class ErrorCurve(NamedTuple):
    """P(wrong | confidence c) = sigmoid(a + b (logit(1 - c) + 1)), at weighted values of (a, b)."""

    coefficients: Float[np.ndarray, "S 2"]
    weights: Float[np.ndarray, " S"]

    def __call__(self, confidence: Float[np.ndarray, " N"]) -> Float[np.ndarray, "S N"]:
        return scipy.special.expit(self.coefficients @ _design(confidence).T)


def fit_error_curve(
    confidence: Float[np.ndarray, " N"], is_wrong: Bool[np.ndarray, " N"], groups: Groups
) -> ErrorCurve:
    """Return the posterior of a logistic regression on held-out examples, a group counting once.

    The prior is centred on a confidence that is calibrated already. The posterior is Laplace's
    approximation, at the nodes of a Gauss-Hermite rule.
    """
    x, weights, precision = _design(confidence), shares(groups), _PRIOR_DEVIATION**-2

    def loss(at: np.ndarray) -> tuple[float, np.ndarray]:
        logits, offset = x @ at, at - _PRIOR_MEAN
        value = weights @ (np.logaddexp(0, logits) - is_wrong * logits) + precision @ offset**2 / 2
        return value, (weights * (scipy.special.expit(logits) - is_wrong)) @ x + precision * offset

    mode = scipy.optimize.minimize(loss, _PRIOR_MEAN, jac=True).x
    risk = scipy.special.expit(x @ mode)
    hessian = (weights * risk * (1 - risk) * x.T) @ x + np.diag(precision)
    covariance = np.linalg.inv(hessian) + np.diag([_SHIFT_DEVIATION**2, 0])
    nodes, node_weights = np.polynomial.hermite_e.hermegauss(_NODES)
    grid = np.stack(np.meshgrid(nodes, nodes), axis=-1).reshape(-1, 2)
    products = np.outer(node_weights, node_weights).ravel()
    return ErrorCurve(mode + grid @ np.linalg.cholesky(covariance).T, products / products.sum())


def _fraction(curve: ErrorCurve, risks: Float[np.ndarray, "S N"], further: float) -> Estimate:
    """The mean risk, with the 95% interval of a beta that has its variance and a `further` one."""
    means = risks.mean(axis=1)
    mean = curve.weights @ means
    variance = curve.weights @ (means - mean) ** 2 + further
    size = max(mean * (1 - mean) / variance - 1, 1e-3)
    low, high = scipy.special.betaincinv(mean * size, (1 - mean) * size, _TAILS)
    return Estimate(float(mean), float(min(low, mean)), float(max(high, mean)))


def count_mistakes(
    curve: ErrorCurve, confidence: Float[np.ndarray, " N"], groups: Groups
) -> Estimate:
    """Return how many of these very predictions are wrong, with a 95% interval in whole numbers.

    The variance is the curve's, and that of the outcomes if a group's are perfectly correlated.
    """
    if (count := len(confidence)) == 0:
        return Estimate(0.0, 0.0, 0.0)
    risks = curve(confidence)
    deviations = np.sqrt(curve.weights @ (risks * (1 - risks))) / count
    of_outcomes = float(np.sum(np.bincount(groups, deviations) ** 2))
    value, low, high = _fraction(curve, risks, of_outcomes)
    return Estimate(value * count, float(np.floor(low * count)), float(np.ceil(high * count)))


def expected_error(
    curve: ErrorCurve, confidence: Float[np.ndarray, " N"], groups: Groups
) -> Estimate:
    """Return the error on further examples of the kind that these are a sample of."""
    risks = curve(confidence)
    risk = curve.weights @ risks
    residuals = np.bincount(groups, risk - risk.mean()) / len(risk)
    return _fraction(curve, risks, np.sum(residuals**2))
