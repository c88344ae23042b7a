"""Observation models p(y | f)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from bda_jax._core.losses import cross_entropy
from bda_jax.gp.sampling import antithetic_samples
from bda_jax.kernels.pytree import PyTree, from_log, to_log


class Likelihood(PyTree):
    """The base class of likelihoods p(y | f).

    For one of your own, declare its trainable arrays as fields and write `log_prob`. Its
    expectation is then estimated by antithetic Monte Carlo.
    """

    def log_prob(self, f: Float[Array, "N K"], y: ArrayLike) -> Float[Array, " N"]:
        """log p(y_n | f_n)."""
        raise NotImplementedError(f"{type(self).__name__} must define log_prob(self, f, y)")

    def expected_log_prob(
        self,
        key: PRNGKeyArray,
        mean: Float[Array, "N K"],
        variance: Float[Array, "N K"],
        y: ArrayLike,
        num_samples: int = 16,
    ) -> Float[Array, " N"]:
        """E log p(y_n | f_n) for f ~ N(mean, variance), by Monte Carlo unless overridden."""
        draws = antithetic_samples(key, mean, variance, num_samples)
        log_probs = jax.vmap(lambda f: self.log_prob(f, y))(draws)
        if log_probs.shape[1:] != mean.shape[:1]:
            raise ValueError(
                f"expected {type(self).__name__}.log_prob to return shape {mean.shape[:1]}, "
                f"given {log_probs.shape[1:]}"
            )
        return log_probs.mean(0)


class Softmax(Likelihood):
    """The softmax likelihood for classes, p(y = k | f) = exp(f_k) / sum_j exp(f_j).

    Labels are classes [N] or [N, 1], or probabilities [N, K] such as one-hot rows. A class outside
    0..K-1 gives NaN.
    """

    def log_prob(self, f: Float[Array, "N K"], y: ArrayLike) -> Float[Array, " N"]:
        y, (count, classes) = jnp.asarray(y), f.shape
        if classes < 2:
            raise ValueError(
                f"expected a latent value for each of 2 or more classes, given {classes}"
            )
        if y.shape in ((count,), (count, 1)):
            y = y.reshape(count)
        elif y.shape != f.shape:
            raise ValueError(
                f"expected labels of shape {(count,)}, {(count, 1)} or {f.shape}, given {y.shape}"
            )
        return -cross_entropy(f[None], y)


class Gaussian(Likelihood):
    """The likelihood of Gaussian noise, for targets [N, K], or [N] with one output."""

    log_variance: Float[Array, ""]

    def __init__(self, variance: ArrayLike = 1.0) -> None:
        self.log_variance = to_log("variance", variance)

    @property
    def variance(self) -> Float[Array, ""]:
        return from_log(self.log_variance)

    def log_prob(self, f: Float[Array, "N K"], y: ArrayLike) -> Float[Array, " N"]:
        y = jnp.asarray(y)
        if y.shape != f.shape and (*y.shape, 1) != f.shape:
            raise ValueError(f"expected targets of shape {f.shape}, given {y.shape}")
        squares = (y.reshape(f.shape) - f) ** 2 / self.variance
        return -0.5 * jnp.sum(jnp.log(2 * jnp.pi * self.variance) + squares, axis=1)

    def expected_log_prob(
        self,
        key: PRNGKeyArray,
        mean: Float[Array, "N K"],
        variance: Float[Array, "N K"],
        y: ArrayLike,
        num_samples: int = 16,
    ) -> Float[Array, " N"]:
        """log p(y | mean) - sum_k variance_k / (2 noise variance), exactly."""
        return self.log_prob(mean, y) - 0.5 * jnp.sum(variance, axis=1) / self.variance
