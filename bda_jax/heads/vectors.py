"""A GP on a model's features, whose variance tells unfamiliar images."""

import numpy as np
from jaxtyping import ArrayLike, Float

from bda_jax.heads.batches import covariance, in_tiles
from bda_jax.heads.exact import exact_fit
from bda_jax.heads.fit import Fit, Labelling
from bda_jax.heads.observations import Direct
from bda_jax.kernels import RBF

_NOISE = 0.1


def feature_gp(
    features: Float[ArrayLike, "N D"],
    labels: ArrayLike,
    *,
    groups: ArrayLike | None = None,
    num_classes: int | None = None,
    variance_floor: float | None = None,
) -> Fit:
    """Fit a GP classifier to feature vectors. Its variance is high for unfamiliar inputs.

    It is exact, with an RBF of lengthscale 1 on features scaled to a total variance of 1.

    Args:
        variance_floor: Times the mean variance, added to each feature's. It is 0.1 + 50 / N by
            default, since scales that fit a few examples make all others look unfamiliar.
    """
    x = np.asarray(features, np.float32)
    labelling, variance = Labelling.of(x, labels, groups, num_classes), x.var(0, np.float64)
    floored = variance + ((variance_floor or 0.1 + 50 / len(x)) * variance.mean() or 1)
    lengthscale = np.sqrt(floored * (np.sum(variance / floored) or 1))
    kernel = RBF(prior_variance := labelling.targets.var(), np.float32(lengthscale))
    observations = Direct(labelling.targets, _NOISE * float(prior_variance))
    return exact_fit(kernel, x, in_tiles(covariance, kernel, x), observations, labelling)
