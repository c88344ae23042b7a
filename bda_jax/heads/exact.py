"""An exact GP on a covariance matrix that is at hand."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from bda_jax.gp import exact
from bda_jax.gp.exact import ExactGP, ExactPosterior, Solution
from bda_jax.gp.held_out import blocks_of, leave_groups_out
from bda_jax.heads.fit import Fit, Labelling

_solve = jax.jit(exact.solve)


def solved(covariance: Float[np.ndarray, "N N"], targets: Float[np.ndarray, "N K"]) -> Solution:
    """`gp.exact.solve` as NumPy's arrays, on which nothing more is compiled for each N."""
    return jax.device_get(_solve(np.float32(covariance), np.float32(targets)))


def exact_fit(
    kernel: Any,
    inputs: Float[np.ndarray, "N ..."],
    gram: Float[np.ndarray, "N N"],
    noise: float,
    labelling: Labelling,
) -> Fit:
    """The fit for `gram`, which is `kernel(inputs, inputs)`, and this noise variance."""
    targets, rows = labelling.targets, np.arange(len(gram))
    factor, alpha, precision, log_evidence = solved(gram + noise * np.eye(len(gram)), targets)
    mean, variance = leave_groups_out(targets, alpha, blocks_of(precision), labelling.groups)
    moments = exact.moments(mean + labelling.prior_mean, variance - noise)
    prior = ExactGP(kernel, noise, num_classes=labelling.num_classes)
    posterior = ExactPosterior(jax.device_get(prior), inputs, targets, factor, alpha)
    return Fit(posterior, *labelling.calibrated(rows, *moments), log_evidence)
