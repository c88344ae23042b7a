"""Sparse GPs whose q(u) is solved for, and not found by gradient steps (Titsias, 2009).

With whitened features Phi [N, F] and noise variance s, q(v) has the precision B = I + Phi^T Phi / s
and the mean B^-1 Phi^T y / s. All K outputs share B.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from bda_jax._core.checks import require_at_least
from bda_jax.gp import laplace, strips
from bda_jax.gp.exact import as_targets, moments
from bda_jax.gp.features import Features
from bda_jax.gp.held_out import leave_groups_out
from bda_jax.gp.linalg import DEFAULT_JITTER
from bda_jax.gp.strips import Strips
from bda_jax.kernels import Kernel
from bda_jax.kernels.distances import matmul
from bda_jax.kernels.pytree import PyTree, as_float, from_log, static, to_log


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
    """q(v) = N(weights, scale * B^-1) on whitened inducing variables, from a `CollapsedGP`.

    Attributes:
        noise_variance: s, or None for a softmax likelihood.
        scale: A factor on the kernel and on any noise.
        log_evidence: log p(y) under the finite-rank kernel Qff. It is exact for a Gaussian
            likelihood, and an approximation, not a bound, for the softmax.
    """

    features: Features
    weights: Float[Array, "F K"]
    factor: Strips
    noise_variance: Float[Array, ""] | None
    scale: Float[Array, ""]
    log_evidence: Float[Array, ""]
    num_classes: int | None = static()

    def predict(self, x: ArrayLike | PyTree) -> tuple[Float[Array, "N K"], Float[Array, "N K"]]:
        """The latent mean phi^T m, and the variance Kff - Qff + phi^T B^-1 phi."""
        features, residual = self.features.with_residual(x)
        mean, whitened = self._project(features)
        return moments(mean, self.scale * (residual + jnp.sum(whitened**2, axis=1)))

    def leave_one_out(
        self, x: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None
    ) -> tuple[Float[Array, "N K"], Float[Array, "N K"]]:
        """`predict` at training examples, each given the other examples, or the other `groups`."""
        if self.noise_variance is None:
            # With a covariance shared by the classes, the softmax's would be far too hopeful.
            raise ValueError("expected a Gaussian likelihood for leave-one-out, given the softmax")
        targets = as_targets(x, y, self.num_classes, self.weights.dtype)
        features, residual = self.features.with_residual(x)
        return self._leave_out(*self._project(features), residual, targets, groups)

    def patch_responses(self, x: ArrayLike) -> Float[Array, "N rows cols K"]:
        """The mean of g at each patch. Its weighted mean over patches is the predictive mean."""
        return self.features.patch_responses(self.weights, x)

    def _project(self, features: Array) -> tuple[Float[Array, "N K"], Float[Array, "N F"]]:
        """The mean, and rows W with W W^T = Phi B^-1 Phi^T."""
        return matmul(features, self.weights), strips.solve(self.factor, features.T).T

    def _leave_out(
        self, mean: Any, whitened: Any, residual: Any, targets: Any, groups: ArrayLike | None
    ) -> tuple[Any, Any]:
        """s times the targets' precision is I - W W^T / s, and s alpha is y - m."""
        xp, noise = mean.__array_namespace__(), self.noise_variance

        def precision(rows: np.ndarray) -> Any:
            identity = xp.eye(rows.shape[1], dtype=mean.dtype)
            block = identity - whitened[rows] @ whitened[rows].mT / noise
            return xp.where(identity > 0, xp.maximum(block, xp.finfo(mean.dtype).eps), block)

        with jax.default_matmul_precision("highest"):
            mean, ratio = leave_groups_out(targets, targets - mean, precision, groups)
        return moments(mean, self.scale * (residual + noise * (ratio - 1)))  # type: ignore[operator]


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


class CollapsedGP(PyTree):
    """A sparse counterpart of `ExactGP`, with the same targets: GPflow's SGPR.

    `inducing` is whatever the kernel's `kuu` takes. TICK with an `InducingGrid`, alone or
    `Stacked`, never builds Kuu; as a term of a sum, scaled or `Invariant`, it does. Memory goes as
    F^2 / 2 for F inducing variables, however many outputs there are. `jitter` is relative to the
    diagonal of Kuu, or of each of its Kronecker factors.
    """

    kernel: Kernel
    inducing: Any
    log_noise_variance: Float[Array, ""]
    num_classes: int | None = static()
    jitter: float = static()

    def __init__(
        self,
        kernel: Kernel,
        inducing: Any,
        noise_variance: ArrayLike = 0.1,
        *,
        num_classes: int | None = None,
        jitter: float = DEFAULT_JITTER,
    ) -> None:
        if not kernel._is_single_output:
            raise ValueError("expected a kernel with one output per input, given one per patch")
        if num_classes is not None:
            require_at_least(2, num_classes=num_classes)
        if not jitter >= 0:
            raise ValueError(f"expected a jitter of zero or more, given {jitter}")
        self.kernel, self.inducing = kernel, jax.tree.map(as_float, inducing)
        self.log_noise_variance = to_log("noise_variance", noise_variance)
        self.num_classes = None if num_classes is None else int(num_classes)
        self.jitter = float(jitter)

    @property
    def noise_variance(self) -> Float[Array, ""]:
        return from_log(self.log_noise_variance)

    def elbo(self, x: ArrayLike, y: ArrayLike) -> Float[Array, ""]:
        """sum_k [log N(y_k; 0, Qff + s I) - tr(Kff - Qff) / 2s], a bound on the exact evidence."""
        features = self._features()
        rows, residual = features.with_residual(x)
        posterior = self._posterior(features, rows, x, y)
        trace = posterior.weights.shape[1] * residual.sum()
        return posterior.log_evidence - trace / (2 * self.noise_variance)

    def condition(self, x: ArrayLike, y: ArrayLike) -> SparsePosterior:
        """The q(u) that maximises the bound. `heads.sparse_gp` takes a batch at a time."""
        features = self._features()
        return self._posterior(features, features(x), x, y)

    def condition_softmax(self, x: ArrayLike, y: ArrayLike, *, steps: int = 50) -> SparsePosterior:
        """Laplace's approximation under a softmax likelihood, by `steps` of L-BFGS.

        The noise variance is not used, and `jax.grad` cannot go through the line search.
        """
        if self.num_classes is None:
            raise ValueError("expected num_classes for a softmax likelihood, given None")
        require_at_least(1, steps=steps)
        features = self._features()
        rows = features(x)
        labels = as_targets(x, y, self.num_classes, rows.dtype) + 1 / self.num_classes
        weights, factor, log_evidence = laplace.fit(rows, labels, steps)
        scale = jnp.ones((), weights.dtype)
        return SparsePosterior(
            features, weights, factor, None, scale, log_evidence, self.num_classes
        )

    def _features(self) -> Features:
        return Features(self.kernel, self.inducing, self.jitter)

    def _posterior(
        self, features: Features, rows: Array, x: ArrayLike, y: ArrayLike
    ) -> SparsePosterior:
        targets = as_targets(x, y, self.num_classes, rows.dtype)
        statistics = Statistics.of(rows, targets, jnp.ones(len(rows), bool))
        return gaussian_posterior(features, statistics, self.noise_variance, self.num_classes)
