"""A training set's labels, as noisy observations of a GP at the M inputs that its fit holds.

With N = M these are the labels themselves. With more, they are a summary in the manner of FITC
(Snelson and Ghahramani, 2006). Either way the fit is an exact GP on M observations.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from bda_jax.gp.held_out import blocks_of

_ABSENT = 1e6
"""A noise variance under which a label counts for nothing."""
_CHUNK = 1024
"""Rows at a time, so that only one array of N by M is ever kept."""

Blocks = Callable[[np.ndarray], Any]


class Observed(NamedTuple):
    """Targets at the held inputs, and the covariance of their noise.

    Attributes:
        log_offset: The labels' log evidence less that of these targets, under any kernel.
    """

    targets: Float[np.ndarray, "M K"]
    noise: Float[np.ndarray, "M M"]
    log_offset: float = 0.0


class Direct:
    """The fit holds every example."""

    def __init__(self, targets: Float[np.ndarray, "N K"], noise: float) -> None:
        self.targets, self.noise = targets, noise

    def observed(self, is_absent: Bool[np.ndarray, " N"] | None = None) -> Observed:
        """Return the observations of all examples, or of those that are not absent."""
        variances = np.full(len(self.targets), self.noise, np.float32)
        if is_absent is not None:
            variances[is_absent] = _ABSENT
        return Observed(self.targets, np.diag(variances))

    def example_alpha(self, alpha: Float[np.ndarray, "M K"]) -> Float[np.ndarray, "N K"]:
        """Return C^-1 y of the N examples, given that of the M observations."""
        return alpha

    def example_precision(self, precision: Float[np.ndarray, "M M"]) -> Blocks:
        """Return the blocks of C^-1 of the N examples, given that of the M observations."""
        return blocks_of(precision)


class Projected:
    """Each example observes u, the values at the held inputs: y_n = w_n u + noise of variance s_n.

    Half of the noise counts as part of u, which keeps its covariance Kuu well conditioned. A held
    example observes its own value. For another, w_n = k_n Kuu^-1, and the variance that u does not
    explain joins its noise. So with no other example, this is the exact GP.

    All labels together amount to targets R W^T S^-1 y with a noise covariance R = (W^T S^-1 W)^-1.
    """

    def __init__(
        self,
        targets: Float[np.ndarray, "N K"],
        noise: float,
        cross: Float[np.ndarray, "N M"],
        diagonal: Float[np.ndarray, " N"],
        held: Int[np.ndarray, " M"],
    ) -> None:
        """`cross` has each example's covariance with the `held` rows, and is overwritten by W."""
        self.targets, self.noise, self._weights = targets, noise, cross
        inverse = _inverse(cross[held] + noise / 2 * np.eye(len(held)))
        self._variances = noise + diagonal.astype(float)
        others = np.setdiff1d(np.arange(len(cross)), held)
        for rows in _chunks(others):
            weights = cross[rows] @ inverse
            self._variances[rows] -= np.minimum(np.vecdot(weights, cross[rows]), diagonal[rows])
            self._weights[rows] = weights
        self._weights[held], self._variances[held] = np.eye(len(held)), noise / 2
        self._information = np.diag(1 / self._variances[held]) + self._information_of(others)
        self._covariance, self._summary = self._summarised(self._information, self._variances)

    def observed(self, is_absent: Bool[np.ndarray, " N"] | None = None) -> Observed:
        """Return the observations of all examples, or of those that are not absent."""
        covariance, summary, log_offset = self._covariance, self._summary, 0.0
        if is_absent is None:
            log_offset = self._log_offset()
        else:
            information = self._information - self._information_of(np.flatnonzero(is_absent))
            information += np.eye(len(information)) / _ABSENT
            variances = np.where(is_absent, np.inf, self._variances)
            covariance, summary = self._summarised(information, variances)
        noise = covariance + self.noise / 2 * np.eye(len(covariance))
        return Observed(summary.astype(np.float32), noise.astype(np.float32), log_offset)

    def example_alpha(self, alpha: Float[np.ndarray, "M K"]) -> Float[np.ndarray, "N K"]:
        """Return S^-1 (y - W m), for u's posterior mean m."""
        residuals = self._residuals(self._summary - self._covariance @ alpha)
        return (residuals / self._variances[:, None]).astype(np.float32)

    def example_precision(self, precision: Float[np.ndarray, "M M"]) -> Blocks:
        """Return the blocks of S^-1 - S^-1 W V W^T S^-1, for u's posterior covariance V."""
        posterior = self._covariance - self._covariance @ precision @ self._covariance

        def blocks(groups: Int[np.ndarray, "G S"]) -> Float[np.ndarray, "G S S"]:
            scaled = self._weights[groups] / self._variances[groups][..., None]
            spread = (scaled.reshape(groups.size, -1) @ posterior).reshape(scaled.shape)
            own = np.eye(groups.shape[1]) / self._variances[groups][..., None]
            return (own - spread @ scaled.mT).astype(np.float32)

        return lambda groups: np.concatenate([blocks(some) for some in _chunks(groups)])

    def _information_of(self, rows: Int[np.ndarray, " R"]) -> Float[np.ndarray, "M M"]:
        """Return W^T S^-1 W over those rows."""
        total = np.zeros((self._weights.shape[1],) * 2)
        for some in _chunks(rows):
            scaled = self._weights[some] / np.sqrt(self._variances[some, None])
            total += scaled.T @ scaled
        return total

    def _summarised(
        self, information: Float[np.ndarray, "M M"], variances: Float[np.ndarray, " N"]
    ) -> tuple[Float[np.ndarray, "M M"], Float[np.ndarray, "M K"]]:
        """Return R and the targets."""
        covariance, scaled = _inverse(information), self.targets / variances[:, None]
        parts = (self._weights[rows].T @ scaled[rows] for rows in _chunks(np.arange(len(scaled))))
        return covariance, covariance @ sum(parts)

    def _residuals(self, values: Float[np.ndarray, "M K"]) -> Float[np.ndarray, "N K"]:
        """Return y - W u for those values of u."""
        chunks = _chunks(np.arange(len(self.targets)))
        return self.targets - np.concatenate([self._weights[rows] @ values for rows in chunks])

    def _log_offset(self) -> float:
        """Return log N(y; W t, S) - log N(0; 0, R), for the targets t."""
        (count, outputs), held = self.targets.shape, len(self._covariance)
        squares = np.sum(self._residuals(self._summary) ** 2 / self._variances[:, None])
        volume = np.log(self._variances).sum() - np.linalg.slogdet(self._covariance).logabsdet
        return float(-(squares + outputs * (volume + (count - held) * np.log(2 * np.pi))) / 2)


Observations = Direct | Projected


def _chunks(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, max(min(len(rows), rows.size // _CHUNK + 1), 1))


def _inverse(covariance: Float[np.ndarray, "M M"]) -> Float[np.ndarray, "M M"]:
    return scipy.linalg.inv(covariance, check_finite=False)
