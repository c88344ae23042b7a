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


def exact_fit(
    kernel: Any,
    inputs: Any,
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
