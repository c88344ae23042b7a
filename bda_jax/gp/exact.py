"""Exact GP regression, and classification as regression on centred one-hot labels.

Equation numbers are those of Rasmussen and Williams (2006). Throughout, C = k(x, x) + noise I and
alpha = C^-1 y.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, ArrayLike, Float

from bda_jax._core.checks import require_at_least
from bda_jax._core.losses import one_hot
from bda_jax.gp.held_out import blocks_of, leave_groups_out
from bda_jax.gp.linalg import cholesky, with_jitter
from bda_jax.gp.responses import patch_responses
from bda_jax.kernels import Kernel
from bda_jax.kernels.distances import matmul
from bda_jax.kernels.pytree import PyTree, as_float, from_log, static, to_log


class ExactGP(PyTree):
    """Zero-mean GPs with Gaussian noise. All K outputs share the kernel and the noise variance.

    Targets are [N, K], or [N] for one output. With `num_classes` they are classes [N] or
    probabilities [N, K], and the GP regresses on the one-hot rows minus 1/K. A class outside 0..K-1
    gives NaN. Two classes give two outputs that mirror each other, so the evidence counts each
    label twice: halve it before adding a log prior.

    The leaves are the hyperparameters alone: `condition` adds the data.
    """

    kernel: Kernel
    log_noise_variance: Float[Array, ""]
    num_classes: int | None = static()

    def __init__(
        self, kernel: Kernel, noise_variance: ArrayLike = 0.1, *, num_classes: int | None = None
    ) -> None:
        if not kernel._is_single_output:
            raise ValueError("expected a kernel with one output per input, given one per patch")
        if num_classes is not None:
            require_at_least(2, num_classes=num_classes)
        self.kernel = kernel
        self.log_noise_variance = to_log("noise_variance", noise_variance)
        self.num_classes = None if num_classes is None else int(num_classes)

    @property
    def noise_variance(self) -> Float[Array, ""]:
        return from_log(self.log_noise_variance)

    def log_marginal_likelihood(self, x: ArrayLike, y: ArrayLike) -> Float[Array, ""]:
        """sum_k log N(y_k; 0, C), the exact evidence for the targets (equation 2.30)."""
        return _log_density(*self._covariance_and_targets(x, y))

    def fit(
        self,
        x: ArrayLike,
        y: ArrayLike,
        *,
        steps: int = 50,
        optimizer: optax.GradientTransformation | None = None,
    ) -> Self:
        """The model after `steps` of ascent on the marginal likelihood; by default, Adam(0.1)."""
        require_at_least(0, steps=steps)
        transform = optimizer or optax.adam(0.1)

        def step(carry: tuple[Any, Any], _: None) -> tuple[tuple[Any, Any], None]:
            model, state = carry
            gradient = jax.grad(lambda model: -model.log_marginal_likelihood(x, y))(model)
            updates, state = transform.update(gradient, state, model)
            return (optax.apply_updates(model, updates), state), None

        return jax.lax.scan(step, (self, transform.init(self)), length=steps)[0][0]

    def condition(self, x: ArrayLike, y: ArrayLike) -> "ExactPosterior":
        """The posterior given the data, with C factorised once for all predictions."""
        covariance, targets = self._covariance_and_targets(x, y)
        return ExactPosterior(self, as_float(x), targets, *solve(covariance, targets)[:2])

    def _covariance_and_targets(
        self, x: ArrayLike, y: ArrayLike
    ) -> tuple[Float[Array, "N N"], Float[Array, "N K"]]:
        x = jnp.atleast_1d(x)
        targets = as_targets(x, y, self.num_classes, float)
        covariance = with_jitter(self.kernel.gram(x), self.noise_variance)
        return covariance, targets.astype(covariance.dtype)


class ExactPosterior(PyTree):
    """An `ExactGP` given its data, from `ExactGP.condition`. `factor` is C's Cholesky factor.

    Variances are of the latent function, the same for all outputs. Add `prior.noise_variance` for
    those of the targets.
    """

    prior: ExactGP
    inputs: Any
    targets: Float[ArrayLike, "N K"]
    factor: Float[Array, "N N"]
    alpha: Float[Array, "N K"]

    def predict(self, x: Any) -> tuple[Float[Array, "N K"], Float[Array, "N K"]]:
        """The mean k^T alpha and the variance k(x, x) - k^T C^-1 k (equations 2.25 and 2.26)."""
        covariance = self.prior.kernel(self.inputs, x)
        whitened = solve_triangular(self.factor, covariance, lower=True)
        variance = self.prior.kernel.diag(x) - jnp.sum(whitened**2, axis=0)
        return moments(matmul(covariance.T, self.alpha), variance)

    def leave_one_out(
        self, groups: ArrayLike | None = None
    ) -> tuple[Float[Array, "N K"], Float[Array, "N K"]]:
        """`predict` at each training input, given the other examples, or the other `groups`."""
        precision = blocks_of(_precision(self.factor))
        alpha = jnp.asarray(self.alpha)
        with jax.default_matmul_precision("highest"):
            mean, variance = leave_groups_out(self.targets, alpha, precision, groups)
        return moments(mean, variance - self.prior.noise_variance)

    def patch_responses(self, x: ArrayLike) -> Float[Array, "N rows cols K"]:
        """The mean of g at each patch. Its weighted mean over patches is the predictive mean."""
        return patch_responses(self.prior.kernel, self.inputs, self.alpha, x, is_inducing=False)


def as_targets(
    x: ArrayLike, y: ArrayLike, num_classes: int | None, dtype: Any
) -> Float[Array, "N K"]:
    """Regression targets for the inputs `x`; of classes, the one-hot rows minus 1/K."""
    shape, y = jnp.shape(x), jnp.asarray(y)
    if not shape or shape[0] == 0:
        raise ValueError(f"expected at least one example, given inputs of shape {shape}")
    is_per_class = num_classes is None or y.shape[1:] in ((), (1,), (num_classes,))
    if y.shape[:1] != shape[:1] or y.ndim > 2 or not is_per_class:
        raise ValueError(
            f"expected targets of shape ({shape[0]},) or ({shape[0]}, {num_classes or 'K'}), "
            f"given {y.shape}"
        )
    targets = y.reshape(len(y), -1).astype(dtype)
    if num_classes is None:
        return targets
    if targets.shape[1] == 1:
        targets = one_hot(y.ravel(), num_classes, targets.dtype)
    return targets - 1 / num_classes


def moments(mean: Any, variance: Any) -> tuple[Any, Any]:
    """The mean [N, K], and the variance [N] that its outputs share in the same shape."""
    xp = mean.__array_namespace__()
    return mean, xp.broadcast_to(xp.maximum(variance, 0)[:, None], mean.shape)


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
