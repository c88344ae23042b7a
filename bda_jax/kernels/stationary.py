"""Kernels on vectors that depend on distance alone."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from bda_jax.kernels.base import (
    ActiveDims,
    CovarianceWith,
    Kernel,
    WithVariance,
    active,
    as_indices,
    as_vector_pair,
    as_vectors,
)
from bda_jax.kernels.distances import (
    centre_of,
    left_factor,
    matmul,
    non_negative,
    right_factor,
    squared_distances,
    without_rounding,
)
from bda_jax.kernels.pytree import ArrayOrList, from_log, static, to_log


class Stationary(WithVariance):
    """The base class of kernels that depend only on the distance between their inputs.

    k(x, y) = variance * correlation(r^2), with r = |(x - y) / lengthscale|.

    It sees the `active_dims` of its inputs, or all. The lengthscale is a scalar, or has one value
    for each of those. A subclass writes `correlation`.

    A subclass with a further field needs an `__init__` that sets it and calls `super().__init__`. A
    square root of the distance has no gradient at zero, so guard against that.

    At zero distance, every derivative that exists is right. Inside an image kernel, float32 cannot
    tell apart patches that are closer than about 0.1% of their distance from the mean patch, or
    more for large patches. At a lengthscale below about 5% of that distance, second derivatives at
    zero distance are zero.
    """

    log_lengthscale: Float[Array, "*D"]
    active_dims: tuple[int, ...] | None = static(default=None, kw_only=True)

    def __init__(
        self,
        variance: ArrayLike = 1.0,
        lengthscale: ArrayOrList = 1.0,
        *,
        active_dims: ActiveDims = None,
    ) -> None:
        super().__init__(variance)
        self.log_lengthscale = to_log("lengthscale", lengthscale, max_ndim=1)
        self.active_dims = as_indices(active_dims)

    @property
    def lengthscale(self) -> Float[Array, "*D"]:
        return from_log(self.log_lengthscale)

    def correlation(self, squared_distance: Array) -> Array:
        """The correlation at r^2, elementwise."""
        raise NotImplementedError(f"{type(self).__name__} must define correlation(self, r2)")

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Float[Array, "N N2"]:
        x, y = as_vector_pair(x, y)
        centre = centre_of(y)
        distances = squared_distances(self._scaled(x - centre), self._scaled(y - centre))
        return self.variance * self.correlation(distances)

    def diag(self, x: ArrayLike) -> Float[Array, " N"]:
        return self.variance * self.correlation(jnp.zeros_like(self._scaled(as_vectors(x))[:, 0]))

    def _against(self, y: Array) -> CovarianceWith:
        variance, (left, right) = self.variance, self._distance_factors(y)
        left, is_coarse = without_rounding(left)
        return lambda x: (
            variance * self.correlation(non_negative(matmul(left, right(x)), is_coarse))
        )

    def _split_scale(self) -> tuple[ArrayLike, Kernel]:
        return self.variance, self.replace(log_variance=np.zeros((), np.float32))

    def _distance_factors(self, y: Array) -> tuple[Array, Callable[[Array], Array]]:
        """`left` and `right`, such that `left @ right(x)` is r^2 between y and x."""
        centre = centre_of(y)
        if self._is_isotropic:
            # With no parameter on x's side, the backward pass needs one matrix product less.
            left = left_factor(y - centre) * from_log(-self.log_lengthscale) ** 2
            return left, lambda x: right_factor(x - centre)
        left = left_factor(self._scaled(y - centre))
        return left, lambda x: right_factor(self._scaled(x - centre))

    def _scaled(self, x: Float[Array, "N D"]) -> Float[Array, "N E"]:
        return _divided(active(x, self.active_dims), "lengthscale", self.lengthscale)

    @property
    def _is_isotropic(self) -> bool:
        return self.log_lengthscale.size == 1 and self.active_dims is None


class RBF(Stationary, init=False):
    """The squared exponential kernel, k(x, y) = variance * exp(-r^2 / 2).

    r is the distance |(x - y) / lengthscale|. Images are flattened into vectors.

    Examples:
        >>> import jax.numpy as jnp
        >>> from bda_jax import kernels
        >>> x = jnp.array([[0.0], [1.0]])
        >>> covariance = kernels.RBF(variance=2.0)(x, x)
        >>> print(f"{covariance[0, 0]:.2f} {covariance[0, 1]:.2f}")
        2.00 1.21
    """

    def correlation(self, squared_distance: Array) -> Array:
        return jnp.exp(-0.5 * squared_distance)

    def _against(self, y: Array) -> CovarianceWith:
        if type(self) is not RBF:  # A subclass may have another correlation.
            return super()._against(y)
        variance, (left, right) = self.variance, self._distance_factors(y)
        left, is_coarse = without_rounding(left)
        left = -0.5 * left
        return lambda x: variance * rbf_correlation(matmul(left, right(x)), is_coarse)

    def _between(self, x: Array, y: Array) -> Array:
        if type(self) is not RBF or not self._is_isotropic:
            return super()._between(x, y)
        # Scaled after the matrix product, the lengthscale's gradient needs no product of its own.
        centre, scale = centre_of(x), from_log(-self.log_lengthscale) ** 2
        left, is_coarse = without_rounding(left_factor(x - centre), scale)
        exponent = -0.5 * scale * matmul(left, right_factor(y - centre))
        return self.variance * rbf_correlation(exponent, is_coarse)


class Matern12(Stationary, init=False):
    """The Matern 1/2 kernel, k(x, y) = variance * exp(-r).

    r is the distance |(x - y) / lengthscale|. At r = 0 the kernel has no derivative in x, and
    differentiating it returns zero.
    """

    def correlation(self, squared_distance: Array) -> Array:
        return _matern12(squared_distance)

    def _against(self, y: Array) -> CovarianceWith:
        # The cusp would turn a rounding error e in r^2 into sqrt(e), so distances must be exact.
        return lambda x: self(y, x)


class Matern32(Stationary, init=False):
    """The Matern 3/2 kernel, k(x, y) = variance * (1 + a) exp(-a).

    a is sqrt(3) times the distance |(x - y) / lengthscale|.
    """

    def correlation(self, squared_distance: Array) -> Array:
        return _matern32(3 * squared_distance)


class Matern52(Stationary, init=False):
    """The Matern 5/2 kernel, k(x, y) = variance * (1 + a + a^2 / 3) exp(-a).

    a is sqrt(5) times the distance |(x - y) / lengthscale|.
    """

    def correlation(self, squared_distance: Array) -> Array:
        return _matern52(5 * squared_distance)


class Periodic(Kernel):
    """A periodic version of the stationary kernel `base`.

    `base` at r^2 = sum_d (sin(pi (x_d - y_d) / period_d) / lengthscale_d)^2.

    That is the distance between points on circles (MacKay, 1998). `base` has the variance, the
    lengthscale and the active dimensions. The period is a scalar, or has a value for each of those.

    In one dimension, `Periodic(RBF(lengthscale=l / 2), p)` is scikit-learn's `ExpSineSquared(l,
    p)`.
    """

    base: Stationary
    log_period: Float[Array, "*D"]

    def __init__(self, base: Stationary, period: ArrayOrList = 1.0) -> None:
        if not isinstance(base, Stationary):
            raise ValueError(f"expected a Stationary base, such as RBF(), given {base!r}")
        self.base = base
        self.log_period = to_log("period", period, max_ndim=1)

    @property
    def period(self) -> Float[Array, "*D"]:
        return from_log(self.log_period)

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Float[Array, "N N2"]:
        x, y = as_vector_pair(x, y)
        centre = centre_of(y)
        distances = squared_distances(self._on_circles(x - centre), self._on_circles(y - centre))
        return self.base.variance * self.base.correlation(distances)

    def diag(self, x: ArrayLike) -> Float[Array, " N"]:
        return self.base.diag(x)

    def _on_circles(self, x: Float[Array, "N D"]) -> Float[Array, "N E"]:
        angles = 2 * jnp.pi * _divided(active(x, self.base.active_dims), "period", self.period)
        sides = jnp.cos(angles) / 2, jnp.sin(angles) / 2
        return jnp.hstack([_divided(side, "lengthscale", self.base.lengthscale) for side in sides])


def _divided(x: Float[Array, "N D"], name: str, divisor: Array) -> Float[Array, "N D"]:
    if divisor.shape not in ((), (1,), x.shape[1:]):
        raise ValueError(
            f"expected one {name}, or {x.shape[1]} for inputs of shape {x.shape}, "
            f"given shape {divisor.shape}"
        )
    return x / divisor


@jax.custom_jvp
def rbf_correlation(exponent: Float[Array, "N M"], is_coarse: Bool[Array, "N 1"]) -> Array:
    """exp(-non_negative(r^2) / 2) from -r^2 / 2, with a derivative that needs only the result."""
    return jnp.exp(jnp.minimum(exponent, 0))


def rbf_derivative(correlation: Float[Array, "N M"], is_coarse: Bool[Array, "N 1"]) -> Array:
    return jnp.where(correlation >= jnp.where(is_coarse, 1, jnp.inf), 0, correlation)


rbf_correlation.defjvps(
    lambda tangent, value, _, is_coarse: tangent * rbf_derivative(value, is_coarse), None
)


# As a function of s = a^2, each Matern's derivative is a multiple of the next rougher one. Using
# that keeps the square root's singularity out of every derivative that exists at s = 0.


def _root(s: Array) -> Array:
    # The threshold keeps the root's second derivative from overflowing. NaN passes through.
    is_zero = s < jnp.finfo(s.dtype).tiny ** 0.5
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, s)))


def _matern12(s: Array) -> Array:
    return jnp.exp(-_root(s))


@jax.custom_jvp
def _matern32(s: Array) -> Array:
    return (1 + _root(s)) * _matern12(s)


@jax.custom_jvp
def _matern52(s: Array) -> Array:
    return (1 + _root(s) + s / 3) * _matern12(s)


_matern32.defjvps(lambda tangent, _, s: tangent * (-_matern12(s) / 2))
_matern52.defjvps(lambda tangent, _, s: tangent * (-_matern32(s) / 6))
