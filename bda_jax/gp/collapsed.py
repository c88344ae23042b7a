"""Sparse GPs whose q(u) is solved for, and not found by gradient steps (Titsias, 2009).

With whitened features Phi [N, F] and noise variance s, q(v) has the precision B = I + Phi^T Phi / s
and the mean B^-1 Phi^T (y - m) / s, for the prior's mean m. All K outputs share B.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from bda_jax._core.checks import require_at_least
from bda_jax.gp import laplace, random_features, strips
from bda_jax.gp.data_checks import MOST_COMPARED, warn_if_unrelated
from bda_jax.gp.exact import joint_moments, moments
from bda_jax.gp.features import Features
from bda_jax.gp.held_out import leave_groups_out
from bda_jax.gp.linalg import DEFAULT_JITTER
from bda_jax.gp.regression import DEFAULT_NOISE, Mean, RegressionGP, as_targets, with_mean
from bda_jax.gp.sampling import joint_samples, standard_normal
from bda_jax.gp.strips import Strips
from bda_jax.kernels import Kernel
from bda_jax.kernels.distances import matmul
from bda_jax.kernels.pytree import ArrayOrList, PyTree, as_float, static


class Statistics(NamedTuple):
    """All that a Gaussian likelihood needs of the data. Batches' statistics add up."""

    count: Float[Array, ""]  # type: ignore[assignment]
    gram: Strips
    projection: Float[Array, "F K"]
    squares: Float[Array, ""]

    @staticmethod
    def of(features: Array, targets: Array, mask: Array) -> "Statistics":
        """N, Phi^T Phi, Phi^T y and |y|^2, over the rows that `mask` marks."""
        features, targets = (jnp.where(mask[:, None], rows, 0) for rows in (features, targets))
        count, projection = mask.sum(dtype=features.dtype), matmul(features.T, targets)
        return Statistics(count, strips.gram(features), projection, jnp.sum(targets**2))


class SparsePosterior(PyTree):
    """A `CollapsedGP` given its data, from `CollapsedGP.condition`.

    q(v) = N(weights, scale * B^-1) on whitened inducing variables, from a `CollapsedGP`.

    Attributes:
        noise_variance: s, one for each example, or None for a softmax likelihood.
        scale: A factor on the kernel and on any noise.
        log_evidence: log p(y) under the finite-rank kernel Qff. It is exact for a Gaussian
            likelihood, and an approximation, not a bound, for the softmax.
        mean: The prior's, as `CollapsedGP` has it.
    """

    features: Features
    weights: Float[Array, "F K"]
    factor: Strips
    noise_variance: Float[Array, "*N"] | None
    scale: Float[Array, ""]
    log_evidence: Float[Array, ""]
    num_classes: int | None = static()
    mean: Any = None

    def predict(self, x: ArrayLike | PyTree) -> tuple[Float[Array, "N K"], Float[Array, "N K"]]:
        """Return the function's mean and variance at the inputs.

        The latent mean m + phi^T weights, and the variance Kff - Qff + phi^T B^-1 phi.
        """
        features, residual = self.features.with_residual(x)
        mean, whitened = self._project(features)
        variance = self.scale * (residual + jnp.sum(whitened**2, axis=1))
        return moments(with_mean(mean, self.mean, x), variance)

    def predict_joint(
        self, x: ArrayLike | PyTree
    ) -> tuple[Float[Array, "N K"], Float[Array, "K N N"]]:
        """The mean, and each output's covariance between the inputs."""
        mean, whitened = self._project(self.features(x))
        covariance = self.features.residual_covariance(x) + matmul(whitened, whitened.T)
        return joint_moments(with_mean(mean, self.mean, x), self.scale * covariance)

    def sample_joint(
        self, key: PRNGKeyArray, x: ArrayLike | PyTree, num_samples: int = 1
    ) -> Float[Array, "S N K"]:
        """Draws of the functions, correlated between the inputs."""
        mean, covariances = self.predict_joint(x)
        return joint_samples(key, mean, covariances[0], num_samples)

    def sample_function(
        self, key: PRNGKeyArray, num_features: int = 1024
    ) -> Callable[[ArrayLike], Array]:
        """Return one draw as a function, as `ExactPosterior.sample_function` does.

        It is m + phi^T v for a draw v from q, plus the part of a draw from the prior that the
        inducing variables do not explain.
        """
        key, for_weights, for_jitter, for_v = jax.random.split(key, 4)
        root = jnp.sqrt(self.scale)
        weights = random_features.prior_weights(for_weights, num_features, self.weights.shape[1])
        whitened = self.features.whitened_draw(key, for_jitter, weights)
        noise = standard_normal(for_v, self.weights.shape, self.weights.dtype)
        v = self.weights + root * strips.solve_transposed(self.factor, noise)
        residual = key, root * weights, root * whitened
        return jax.tree_util.Partial(_sampled, self.features, self.mean, v, residual)

    def leave_one_out(
        self, x: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None
    ) -> tuple[Float[Array, "N K"], Float[Array, "N K"]]:
        """Predict each training example from the other examples, or from the other `groups`.

        This needs a Gaussian likelihood. If each example has its own noise, give all of them.
        """
        if self.noise_variance is None:
            # With a covariance shared by the classes, the softmax's would be far too hopeful.
            raise ValueError("expected a Gaussian likelihood for leave-one-out, given the softmax")
        targets = as_targets(x, y, self.num_classes, self.weights.dtype)
        if jnp.shape(self.noise_variance) not in ((), targets.shape[:1]):
            raise ValueError(
                f"expected all {len(self.noise_variance)} examples, since each has its own noise, "
                f"given {len(targets)}"
            )
        features, residual = self.features.with_residual(x)
        mean, whitened = self._project(features)
        return self._leave_out(with_mean(mean, self.mean, x), whitened, residual, targets, groups)

    def patch_responses(self, x: ArrayLike) -> Float[Array, "N rows cols K"]:
        """Return each patch's score. Their weighted mean is the mean, less the prior's."""
        return self.features.patch_responses(self.weights, x)

    def _project(self, features: Array) -> tuple[Float[Array, "N K"], Float[Array, "N F"]]:
        """The mean less the prior's, and rows W with W W^T = Phi B^-1 Phi^T."""
        return matmul(features, self.weights), strips.solve(self.factor, features.T).T

    def _leave_out(
        self, mean: Any, whitened: Any, residual: Any, targets: Any, groups: ArrayLike | None
    ) -> tuple[Any, Any]:
        """s times the targets' precision is I - W W^T / s, and s alpha is y less the mean."""
        xp = mean.__array_namespace__()
        noise = xp.broadcast_to(self.noise_variance, residual.shape)

        def precision(rows: np.ndarray) -> Any:
            identity = xp.eye(rows.shape[1], dtype=mean.dtype)
            block = identity - whitened[rows] @ whitened[rows].mT / noise[rows][:, None]
            return xp.where(identity > 0, xp.maximum(block, xp.finfo(mean.dtype).eps), block)

        with jax.default_matmul_precision("highest"):
            mean, ratio = leave_groups_out(targets, targets - mean, precision, groups)
        return moments(mean, self.scale * (residual + noise * (ratio - 1)))


def _sampled(
    features: Features, mean: Any, v: Array, residual: tuple[Any, Array, Array], x: ArrayLike
) -> Float[Array, "N K"]:
    return with_mean(matmul(features(x), v) + features.residual_draw(*residual, x), mean, x)


def gaussian_posterior(
    features: Any,
    statistics: Statistics,
    noise_variance: Float[Array, ""],
    num_classes: int | None,
    fits_scale: bool = False,
) -> SparsePosterior:
    """The optimal q(v), and sum_k log N(y_k; 0, scale (Qff + s I)), at its best scale or at 1."""
    factor = strips.cholesky(statistics.gram, 1 / noise_variance)
    weights, scale, log_evidence = _solved(factor, statistics, noise_variance, fits_scale)
    return SparsePosterior(
        features, weights, factor, noise_variance, scale, log_evidence, num_classes
    )


@jax.jit(static_argnums=3)
def _solved(
    factor: Strips, statistics: Statistics, noise_variance: Float[Array, ""], fits_scale: bool
) -> tuple[Float[Array, "F K"], Float[Array, ""], Float[Array, ""]]:
    count, _, projection, squares = statistics
    half = strips.solve(factor, projection / noise_variance)
    outputs = projection.shape[1]
    data_fit = jnp.maximum(squares / noise_variance - jnp.sum(half**2), jnp.finfo(half.dtype).eps)
    scale = data_fit / (count * outputs) if fits_scale else jnp.ones_like(data_fit)
    complexity = strips.log_determinant(factor) + count * jnp.log(
        2 * jnp.pi * scale * noise_variance
    )
    log_evidence = -(data_fit / scale + outputs * complexity) / 2
    return strips.solve_transposed(factor, half), scale, log_evidence


class CollapsedGP(RegressionGP):
    """Sparse GP regression whose inducing variables are solved in closed form (GPflow's SGPR).

    It takes the same targets, mean and noise as `ExactGP`.

    `inducing` is whatever the kernel's `kuu` takes. TICK with an `InducingGrid`, alone or
    `Stacked`, never builds Kuu; as a term of a sum, scaled or `Invariant`, it does. Memory goes as
    F^2 / 2 for F inducing variables, however many outputs there are. `jitter` is relative to the
    diagonal of Kuu, or of each of its Kronecker factors. `fit` moves the inducing inputs too.

    Examples:
        >>> import jax.numpy as jnp
        >>> from bda_jax import gp, kernels
        >>> x = jnp.linspace(0, 3, 50)[:, None]
        >>> model = gp.CollapsedGP(kernels.RBF(), inducing=x[::7], noise_variance=0.001)
        >>> mean, variance = model.condition(x, jnp.sin(x)).predict(jnp.array([[1.0]]))
        >>> print(f"{mean[0, 0]:.2f}")  # sin(1) is 0.84.
        0.84
    """

    inducing: Any
    jitter: float = static()

    def __init__(
        self,
        kernel: Kernel,
        inducing: Any,
        noise_variance: ArrayOrList = DEFAULT_NOISE,
        *,
        mean: Mean = None,
        num_classes: int | None = None,
        jitter: float = DEFAULT_JITTER,
    ) -> None:
        super().__init__(kernel, noise_variance, mean, num_classes)
        if not jitter >= 0:
            raise ValueError(f"expected a jitter of zero or more, given {jitter}")
        self.inducing, self.jitter = jax.tree.map(as_float, inducing), float(jitter)

    def elbo(self, x: ArrayLike, y: ArrayLike) -> Float[Array, ""]:
        """Return Titsias's lower bound on the log evidence.

        sum_k [log N(y_k; m_k, Qff + s I) - tr(Kff - Qff) / 2s], a bound on the evidence.
        """
        return self._objective(x, y)[0]

    def condition(self, x: ArrayLike, y: ArrayLike) -> SparsePosterior:
        """Return the posterior given the data. For large data sets, use `heads.sparse_gp`."""
        features = self._features()
        rows = features(x)
        warn_if_unrelated(matmul(rows[:MOST_COMPARED], rows[:MOST_COMPARED].T))
        return self._posterior(features, rows, x, y)

    def condition_softmax(self, x: ArrayLike, y: ArrayLike, *, steps: int = 50) -> SparsePosterior:
        """Return an approximate posterior for class labels, with one covariance and no prior mean.

        Laplace's approximation under a softmax likelihood, by at most `steps` of L-BFGS.

        The noise variance is not used, and `jax.grad` cannot go through the line search.
        """
        if self.num_classes is None:
            raise ValueError("expected num_classes for a softmax likelihood, given None")
        if self.mean is not None:
            raise ValueError("expected no mean for a softmax likelihood, given one")
        require_at_least(1, steps=steps)
        features = self._features()
        rows = features(x)
        labels = self._targets(x, y, rows.dtype) + 1 / self.num_classes
        weights, factor, log_evidence = laplace.fit(rows, labels, steps)
        scale = jnp.ones((), weights.dtype)
        return SparsePosterior(
            features, weights, factor, None, scale, log_evidence, self.num_classes
        )

    def _features(self) -> Features:
        return Features(self.kernel, self.inducing, self.jitter)

    def _objective(self, x: ArrayLike, y: ArrayLike) -> tuple[Float[Array, ""], Float[Array, ""]]:
        features = self._features()
        rows, residual = features.with_residual(x)
        posterior = self._posterior(features, rows, x, y)
        trace = posterior.weights.shape[1] * jnp.sum(residual / self.noise_variance)
        return posterior.log_evidence - trace / 2, jnp.mean(residual + jnp.sum(rows**2, axis=1))

    def _units(self, deviation: Float[Array, ""]) -> Self:
        def spread(points: Array) -> Array:
            return jnp.where(points.std(0) > 0, points.std(0), points.std())

        return super()._units(deviation).replace(inducing=jax.tree.map(spread, self.inducing))

    def _posterior(
        self, features: Features, rows: Array, x: ArrayLike, y: ArrayLike
    ) -> SparsePosterior:
        """Dividing each example by its noise's deviation leaves a noise variance of 1."""
        targets = with_mean(self._targets(x, y, rows.dtype), self.mean, x, sign=-1)
        noise = self.noise_variance
        deviations = jnp.broadcast_to(jnp.sqrt(noise)[..., None], targets.shape)
        rows, targets = rows / deviations[:, :1], targets / deviations
        statistics = Statistics.of(rows, targets, jnp.ones(len(rows), bool))
        posterior = gaussian_posterior(
            features, statistics, jnp.ones((), noise.dtype), self.num_classes
        )
        log_evidence = posterior.log_evidence - jnp.log(deviations).sum()
        return posterior.replace(noise_variance=noise, log_evidence=log_evidence, mean=self.mean)
