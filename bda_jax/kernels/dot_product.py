"""Kernels on vectors that depend on inner products alone."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from bda_jax._core.checks import require_at_least
from bda_jax.kernels.base import (
    ActiveDims,
    WithVariance,
    active,
    as_indices,
    as_vector_pair,
    as_vectors,
)
from bda_jax.kernels.distances import matmul
from bda_jax.kernels.pytree import from_log, static, to_log


class DotProduct(WithVariance):
    """k(x, y) as a function of x.y, |x|^2 and |y|^2. A subclass writes `_from_products`."""

    active_dims: tuple[int, ...] | None = static(default=None, kw_only=True)

    def __init__(self, variance: ArrayLike = 1.0, *, active_dims: ActiveDims = None) -> None:
        super().__init__(variance)
        self.active_dims = as_indices(active_dims)

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Float[Array, "N N2"]:
        x, y = (active(each, self.active_dims) for each in as_vector_pair(x, y))
        return self._from_products(matmul(x, y.T), jnp.sum(x * x, 1)[:, None], jnp.sum(y * y, 1))

    def diag(self, x: ArrayLike) -> Float[Array, " N"]:
        squares = jnp.sum(active(as_vectors(x), self.active_dims) ** 2, axis=1)
        return self._from_products(squares, squares, squares)

    def _from_products(self, xy: Array, xx: Array, yy: Array) -> Array:
        raise NotImplementedError


class Linear(DotProduct, init=False):
    """The linear kernel, k(x, y) = variance * x.y."""

    def _from_products(self, xy: Array, xx: Array, yy: Array) -> Array:
        return self.variance * xy


class Polynomial(DotProduct):
    """The polynomial kernel, k(x, y) = (variance * x.y + offset)^degree.

    An offset of 0 is not trained.
    """

    log_offset: Float[Array, ""] | None
    degree: int = static()

    def __init__(
        self,
        degree: int = 3,
        variance: ArrayLike = 1.0,
        offset: ArrayLike = 1.0,
        *,
        active_dims: ActiveDims = None,
    ) -> None:
        require_at_least(1, degree=degree)
        super().__init__(variance, active_dims=active_dims)
        self.log_offset = _to_log_or_none("offset", offset)
        self.degree = int(degree)

    @property
    def offset(self) -> Float[Array, ""] | float:
        return 0.0 if self.log_offset is None else from_log(self.log_offset)

    def _from_products(self, xy: Array, xx: Array, yy: Array) -> Array:
        return (self.variance * xy + self.offset) ** self.degree


class ArcCosine(DotProduct):
    """The arc-cosine kernel, which is the covariance of an infinitely wide network layer.

    k(x, y) = variance * |x|^n |y|^n J_n(t) / pi, where t is the angle between x and y.

    The kernel of an infinitely wide layer of step (order n = 0), ReLU (1) or squared ReLU (2)
    units (Cho and Saul, 2009). Norms and angles use the inner product
    weight_variance * x.y + bias_variance. A bias variance of 0 is not trained.

        J_0 = pi - t      J_1 = sin t + J_0 cos t      J_2 = 3 sin t cos t + J_0 (1 + 2 cos^2 t)
    """

    log_weight_variance: Float[Array, ""]
    log_bias_variance: Float[Array, ""] | None
    order: int = static()

    def __init__(
        self,
        order: int = 1,
        variance: ArrayLike = 1.0,
        weight_variance: ArrayLike = 1.0,
        bias_variance: ArrayLike = 1.0,
        *,
        active_dims: ActiveDims = None,
    ) -> None:
        if order not in (0, 1, 2):
            raise ValueError(f"expected order 0, 1 or 2, given {order!r}")
        super().__init__(variance, active_dims=active_dims)
        self.log_weight_variance = to_log("weight_variance", weight_variance)
        self.log_bias_variance = _to_log_or_none("bias_variance", bias_variance)
        self.order = int(order)

    @property
    def weight_variance(self) -> Float[Array, ""]:
        return from_log(self.log_weight_variance)

    @property
    def bias_variance(self) -> Float[Array, ""] | float:
        return 0.0 if self.log_bias_variance is None else from_log(self.log_bias_variance)

    def _from_products(self, xy: Array, xx: Array, yy: Array) -> Array:
        xy, xx, yy = (self.weight_variance * p + self.bias_variance for p in (xy, xx, yy))
        # The floor gives a zero vector, such as a blank patch, a right angle and finite gradients.
        floor = jnp.finfo(xy.dtype).tiny ** 0.4
        norms = jnp.sqrt(jnp.maximum(xx, floor)) * jnp.sqrt(jnp.maximum(yy, floor))
        cosine = jnp.where(jnp.minimum(xx, yy) < floor, 0, xy / norms)
        angular = (_j0, _j1, _j2)[self.order](cosine)
        return self.variance / jnp.pi * norms**self.order * angular


def _to_log_or_none(name: str, value: ArrayLike) -> Float[Array, ""] | None:
    return None if isinstance(value, int | float) and value == 0 else to_log(name, value)


# As a function of cos t, each J's derivative is a multiple of the one before. Using that keeps the
# singularities of the sine and the angle out of every derivative that exists at t = 0.


def _sine(cosine: Array) -> Array:
    """Zero, with a zero derivative, for vectors that are parallel up to rounding."""
    square = 1 - cosine**2
    is_parallel = square < 16 * jnp.finfo(square.dtype).eps
    return jnp.where(is_parallel, 0, jnp.sqrt(jnp.where(is_parallel, 1, square)))


def _j0(cosine: Array) -> Array:
    return jnp.pi - jnp.arctan2(_sine(cosine), cosine)


@jax.custom_jvp
def _j1(cosine: Array) -> Array:
    return _sine(cosine) + _j0(cosine) * cosine


@jax.custom_jvp
def _j2(cosine: Array) -> Array:
    return 3 * _sine(cosine) * cosine + _j0(cosine) * (1 + 2 * cosine**2)


_j1.defjvps(lambda tangent, _, cosine: tangent * _j0(cosine))
_j2.defjvps(lambda tangent, _, cosine: tangent * 4 * _j1(cosine))
