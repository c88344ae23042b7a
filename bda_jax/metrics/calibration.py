"""Temperature scaling (Guo et al., 2017)."""

import numpy as np
import scipy
from jaxtyping import ArrayLike, Float, Int

from bda_jax.metrics.scores import checked

_LOG_TEMPERATURE_SCALE = 0.5
_MAX_TEMPERATURE = 1000.0


def apply_temperature(
    log_probs: Float[ArrayLike, "N K"], temperature: float
) -> Float[np.ndarray, "N K"]:
    """Return log softmax(log_probs / T), for log probabilities or logits and a temperature T."""
    if not 0 < temperature < np.inf:
        raise ValueError(f"expected a positive, finite temperature, given {temperature}")
    return scipy.special.log_softmax(np.asarray(log_probs, np.float64) / temperature, axis=-1)


def fit_temperature(
    log_probs: Float[ArrayLike, "N K"],
    labels: Int[ArrayLike, " N"],
    weights: Float[ArrayLike, "*N"] = 1.0,
) -> float:
    """Return the temperature T that best calibrates held-out predictions.

    T minimises -sum_n w_n log softmax(log_probs_n / T)[y_n] + (log T / 0.5)^2 / 2.

    The likelihood alone sends T to 0 on held-out images that are all classified correctly, as a
    few dozen may be. The log-normal prior holds it back there, and fades as images are added.

    Examples:
        A model that is 99% sure, but right only three times in four, gets a T above 1.

        >>> import numpy as np
        >>> from bda_jax import metrics
        >>> log_probs = np.log([[0.99, 0.01]] * 4)
        >>> metrics.fit_temperature(log_probs, np.array([0, 0, 0, 1])) > 1
        True
    """
    log_probs, labels = checked(log_probs, labels)
    log_probs, bound = np.maximum(log_probs, -1e30), np.log(_MAX_TEMPERATURE)

    def loss(log_temperature: float) -> float:
        of_label = apply_temperature(log_probs, np.exp(log_temperature))[range(len(labels)), labels]
        return (log_temperature / _LOG_TEMPERATURE_SCALE) ** 2 / 2 - np.sum(weights * of_label)

    return float(np.exp(scipy.optimize.fminbound(loss, -bound, bound, xtol=1e-7)))
