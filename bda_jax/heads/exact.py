"""An exact GP on a covariance matrix that is at hand."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from bda_jax._core.groups import Groups
from bda_jax.gp import exact
from bda_jax.gp.exact import ExactGP, ExactPosterior, Solution
from bda_jax.gp.held_out import leave_groups_out
from bda_jax.heads.fit import Fit, Labelling
from bda_jax.heads.observations import Observations

_solve = jax.jit(exact.solve)
_PADDING = 128


def solved(covariance: Float[np.ndarray, "N N"], targets: Float[np.ndarray, "N K"]) -> Solution:
    """`gp.exact.solve` as NumPy's arrays. Independent examples pad it, so few sizes compile."""
    count, extra = len(targets), -len(targets) % _PADDING
    padded = np.eye(count + extra, dtype=np.float32)
    padded[:count, :count] = covariance
    found = jax.device_get(_solve(padded, np.pad(np.float32(targets), ((0, extra), (0, 0)))))
    of_padding = np.float32(-extra * targets.shape[1] * np.log(2 * np.pi) / 2)
    factor, precision = (x[:count, :count].copy() for x in (found.factor, found.precision))
    return Solution(factor, found.alpha[:count], precision, found.log_evidence - of_padding)


class Conditioned(NamedTuple):
    """A posterior, and each example's latent mean and variance given the other groups."""

    posterior: ExactPosterior
    mean: Float[np.ndarray, "N K"]
    variance: Float[np.ndarray, "N K"]
    log_evidence: Any


def conditioned(
    prior: ExactGP,
    inputs: Any,
    gram: Float[np.ndarray, "M M"],
    observations: Observations,
    groups: Groups,
) -> Conditioned:
    """Condition on `observations` at `inputs`, for `gram` = `prior.kernel(inputs, inputs)`."""
    observed = observations.observed()
    factor, alpha, precision, log_evidence = solved(gram + observed.noise, observed.targets)
    mean, variance = leave_groups_out(
        observations.targets,
        observations.example_alpha(alpha),
        observations.example_precision(precision),
        groups,
    )
    posterior = ExactPosterior(jax.device_get(prior), inputs, observed.targets, factor, alpha)
    moments = exact.moments(mean, variance - observations.noise)
    return Conditioned(posterior, *moments, log_evidence + observed.log_offset)


def exact_fit(
    kernel: Any,
    inputs: Any,
    gram: Float[np.ndarray, "M M"],
    observations: Observations,
    labelling: Labelling,
) -> Fit:
    """Return the classifier that is `conditioned` on the observations of `labelling.targets`."""
    prior = ExactGP(kernel, observations.noise, num_classes=labelling.num_classes)
    posterior, mean, variance, log_evidence = conditioned(
        prior, inputs, gram, observations, labelling.groups
    )
    rows = np.arange(len(labelling.labels))
    link, held_out = labelling.calibrated(rows, mean + labelling.prior_mean, variance)
    return Fit(posterior, link, held_out, log_evidence)
