"""Exact GP regression, and classification as regression on centred one-hot labels.

Equation numbers are those of Rasmussen and Williams (2006). Throughout, m is the prior's mean,
C = k(x, x) + diag(noise) and alpha = C^-1 (y - m).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from bda_jax.gp import random_features
from bda_jax.gp.data_checks import MOST_COMPARED, warn_if_unrelated
from bda_jax.gp.held_out import blocks_of, leave_groups_out
from bda_jax.gp.linalg import cholesky, with_jitter
from bda_jax.gp.regression import DEFAULT_NOISE, Mean, RegressionGP, with_mean
from bda_jax.gp.responses import patch_responses
from bda_jax.gp.sampling import joint_samples, standard_normal
from bda_jax.kernels import Kernel
from bda_jax.kernels.distances import matmul
from bda_jax.kernels.pytree import ArrayOrList, PyTree, as_float


class ExactGP(RegressionGP):
    """Exact GP regression with Gaussian noise. All K outputs share the kernel and the noise.

    Targets are [N, K], or [N] for one output. With `num_classes` they are classes [N] or
    probabilities [N, K], and the GP regresses on the one-hot rows minus 1/K. A class outside 0..K-1
    gives NaN. Two classes give two outputs that mirror each other, so the evidence counts each
    label twice: halve it before adding a log prior.

    The leaves are the hyperparameters alone: `condition` adds the data.

    Args:
        noise_variance: A scalar, or a known variance for each of the N examples.
        mean: A trainable constant, as a scalar or [K], or a function from inputs to [N] or [N, K].
            A function that is a pytree has its leaves trained. None is zero, until `fit`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from bda_jax import gp, kernels
        >>> x = jnp.linspace(0, 3, 8)[:, None]
        >>> posterior = gp.ExactGP(kernels.RBF(), 0.001).condition(x, jnp.sin(x))
        >>> mean, variance = posterior.predict(jnp.array([[1.0]]))
        >>> print(f"{mean[0, 0]:.2f}")  # sin(1) is 0.84.
        0.84
    """

    def __init__(
        self,
        kernel: Kernel,
        noise_variance: ArrayOrList = DEFAULT_NOISE,
        *,
        mean: Mean = None,
        num_classes: int | None = None,
    ) -> None:
        super().__init__(kernel, noise_variance, mean, num_classes)

    def log_marginal_likelihood(self, x: ArrayLike, y: ArrayLike) -> Float[Array, ""]:
        """Return the exact log evidence of the targets, sum_k log N(y_k; m_k, C)."""
        return self._objective(x, y)[0]

    def condition(self, x: ArrayLike, y: ArrayLike) -> "ExactPosterior":
        """Return the posterior given the data. It factorises the covariance once."""
        covariance, targets = self._covariance_and_targets(x, y)
        warn_if_unrelated(covariance[:MOST_COMPARED, :MOST_COMPARED])
        factor, alpha, *_ = solve(covariance, with_mean(targets, self.mean, x, sign=-1))
        return ExactPosterior(self, as_float(x), targets, factor, alpha)

    def _objective(self, x: ArrayLike, y: ArrayLike) -> tuple[Float[Array, ""], Float[Array, ""]]:
        covariance, targets = self._covariance_and_targets(x, y)
        evidence = _log_density(covariance, with_mean(targets, self.mean, x, sign=-1))
        return evidence, jnp.mean(jnp.diagonal(covariance) - self.noise_variance)

    def _covariance_and_targets(
        self, x: ArrayLike, y: ArrayLike
    ) -> tuple[Float[Array, "N N"], Float[Array, "N K"]]:
        targets = self._targets(x, y, float)
        covariance = with_jitter(self.kernel.gram(jnp.asarray(x)), self.noise_variance)
        return covariance, targets.astype(covariance.dtype)


class ExactPosterior(PyTree):
    """An `ExactGP` given its data, from `ExactGP.condition`. `factor` is C's Cholesky factor.

    Variances and samples are of the latent function, and all outputs have one covariance. Add
    `prior.noise_variance` for the variances of the targets.
    """

    prior: ExactGP
    inputs: Any
    targets: Float[ArrayLike, "N K"]
    factor: Float[Array, "N N"]
    alpha: Float[Array, "N K"]

    def predict(self, x: Any) -> tuple[Float[Array, "N K"], Float[Array, "N K"]]:
        """Return the function's mean and variance at the inputs (equations 2.25 and 2.26)."""
        mean, whitened = self._project(x)
        return moments(mean, self.prior.kernel.diag(x) - jnp.sum(whitened**2, axis=0))

    def predict_joint(self, x: Any) -> tuple[Float[Array, "N K"], Float[Array, "K N N"]]:
        """The mean, and each output's covariance between the inputs."""
        mean, whitened = self._project(x)
        return joint_moments(mean, self.prior.kernel.gram(x) - matmul(whitened.T, whitened))

    def sample_joint(
        self, key: PRNGKeyArray, x: Any, num_samples: int = 1
    ) -> Float[Array, "S N K"]:
        """Draws of the functions, correlated between the inputs."""
        mean, covariances = self.predict_joint(x)
        return joint_samples(key, mean, covariances[0], num_samples)

    def sample_function(
        self, key: PRNGKeyArray, num_features: int = 1024
    ) -> Callable[[ArrayLike], Array]:
        """Return one draw, as a differentiable function from any inputs to their values [N, K].

        It is g(x) + k^T C^-1 (y - g(inputs) - noise), for a draw g from the prior that is a sum of
        random features (Wilson et al., 2020). Over keys, its mean and covariance are exact. The
        function is a pytree, so it can be an argument of a compiled function.

        More features make the draws more nearly Gaussian. They leave out any `White` term.
        """
        key, for_weights, for_noise = jax.random.split(key, 3)
        weights = random_features.prior_weights(for_weights, num_features, self.alpha.shape[1])
        features = random_features.at_inputs(
            self.prior.kernel, key, self.inputs, num_features, has_white=True
        )
        noise = standard_normal(for_noise, self.alpha.shape, self.alpha.dtype)
        observed = (
            matmul(features, weights) + jnp.sqrt(self.prior.noise_variance)[..., None] * noise
        )
        alpha = self.alpha - cho_solve((self.factor, True), observed)
        return jax.tree_util.Partial(_sampled, self.prior, self.inputs, alpha, key, weights)

    def leave_one_out(
        self, groups: ArrayLike | None = None
    ) -> tuple[Float[Array, "N K"], Float[Array, "N K"]]:
        """Predict each training input from the other examples, or from the other `groups`."""
        precision = blocks_of(_precision(self.factor))
        alpha = jnp.asarray(self.alpha)
        with jax.default_matmul_precision("highest"):
            mean, variance = leave_groups_out(self.targets, alpha, precision, groups)
        return moments(mean, variance - self.prior.noise_variance)

    def patch_responses(self, x: ArrayLike) -> Float[Array, "N rows cols K"]:
        """Return each patch's score. Their weighted mean is the mean, less the prior's."""
        return patch_responses(self.prior.kernel, self.inputs, self.alpha, x, is_inducing=False)

    def _project(self, x: Any) -> tuple[Float[Array, "N K"], Float[Array, "M N"]]:
        """The mean, and L^-1 k."""
        covariance = self.prior.kernel(self.inputs, x)
        mean = with_mean(matmul(covariance.T, self.alpha), self.prior.mean, x)
        return mean, solve_triangular(self.factor, covariance, lower=True)


def _sampled(
    prior: ExactGP, inputs: Array, alpha: Array, key: PRNGKeyArray, weights: Array, x: ArrayLike
) -> Float[Array, "N K"]:
    update = matmul(prior.kernel(inputs, x).T, alpha)
    features = random_features.at_inputs(prior.kernel, key, x, len(weights))
    return with_mean(matmul(features, weights) + update, prior.mean, x)


def moments(mean: Any, variance: Any) -> tuple[Any, Any]:
    """The mean [N, K], and the variance [N] that its outputs share in the same shape."""
    xp = mean.__array_namespace__()
    return mean, xp.broadcast_to(xp.maximum(variance, 0)[:, None], mean.shape)


def joint_moments(
    mean: Float[Array, "N K"], covariance: Float[Array, "N N"]
) -> tuple[Float[Array, "N K"], Float[Array, "K N N"]]:
    """The mean, and the covariance that its outputs share, once for each."""
    return mean, jnp.broadcast_to(covariance, (mean.shape[1], *covariance.shape))


class Solution(NamedTuple):
    """C's Cholesky factor, alpha, C^-1, and sum_k log N(y_k; 0, C)."""

    factor: Any
    alpha: Any
    precision: Any
    log_evidence: Any


def solve(covariance: Float[Array, "N N"], y: Float[Array, "N K"]) -> Solution:
    factor = cholesky(covariance)
    whitened = solve_triangular(factor, y, lower=True)
    log_determinant = 2 * jnp.sum(jnp.log(jnp.diagonal(factor)))
    constant = y.size * jnp.log(2 * jnp.pi)
    log_evidence = -(jnp.sum(whitened**2) + y.shape[1] * log_determinant + constant) / 2
    alpha = solve_triangular(factor, whitened, trans=1, lower=True)
    return Solution(factor, alpha, _precision(factor), log_evidence)


def _precision(factor: Float[Array, "N N"]) -> Float[Array, "N N"]:
    inverse = solve_triangular(factor, jnp.eye(len(factor), dtype=factor.dtype), lower=True)
    return matmul(inverse.T, inverse)


@jax.custom_jvp
def _log_density(covariance: Float[Array, "N N"], y: Float[Array, "N K"]) -> Float[Array, ""]:
    return solve(covariance, y).log_evidence


@_log_density.defjvp
def _log_density_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    """Equation 5.9 takes one inverse, which is cheaper than differentiating the factorisation."""
    _, alpha, precision, log_evidence = solve(*primals)
    gradient = (matmul(alpha, alpha.T) - alpha.shape[1] * precision) / 2
    return log_evidence, jnp.sum(gradient * tangents[0]) - jnp.sum(alpha * tangents[1])
