"""What a kernel is, and sums, products, multiples, offsets and noise."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array, ArrayLike, Float

from bda_jax.kernels.pytree import ArrayOrList, PyTree, as_float, to_log, variance_from_log

CovarianceWith = Callable[[Float[Array, "N D"]], Float[Array, "M N"]]
ActiveDims = ArrayOrList | slice | None
_NUMBERS = int, float, np.number, np.ndarray, jax.Array


class Kernel(PyTree):
    """A covariance function k(x, y), as an immutable pytree of unconstrained floats.

    For a kernel of your own, subclass this, declare its trainable arrays as annotated fields, and
    write `evaluate`. It then works alone, in sums and products, and as a patch or location kernel.

    Inputs in half precision are converted to float32.
    """

    # Makes `numpy_scalar * kernel` defer to `__rmul__`.
    __array_ufunc__ = None

    def evaluate(self, a: Float[Array, "*D"], b: Float[Array, "*D"]) -> Float[Array, ""]:
        """Return the covariance of two single inputs: vectors, or images for a patch kernel."""
        if type(self).__call__ is Kernel.__call__:
            raise NotImplementedError(f"{type(self).__name__} must define evaluate(self, a, b)")
        return self(a[None], b[None]).squeeze(0).squeeze(0 if self._is_single_output else 1)

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Float[Array, "N N2"]:
        """Return the covariance of each of `x` with each of `y`. Images are flattened."""
        x, y = as_vector_pair(x, y)
        matrix = jax.vmap(jax.vmap(self.evaluate, (None, 0)), (0, None))(x, y)
        if matrix.ndim != 2:
            raise ValueError(
                f"expected {type(self).__name__}.evaluate to return a scalar, "
                f"given shape {matrix.shape[2:]}"
            )
        return matrix

    def gram(self, x: ArrayLike) -> Array:
        """Return `k(x, x)`. Summed patch kernels use its symmetry, for about half the cost."""
        return self(x, x)

    def diag(self, x: ArrayLike) -> Float[Array, " N"]:
        """Return the diagonal of `k(x, x)`, without computing the other entries."""
        return jax.vmap(lambda a: self(a[None], a[None])[0, 0])(as_vectors(x))

    def kuu(self, z: Any) -> Float[Array, "M M"]:
        """Return the covariance among the inducing variables, without jitter."""
        return self(z, z)

    def kuf(self, z: Any, x: ArrayLike) -> Float[Array, "M N"]:
        """Return the covariance of the inducing variables with the function at `x`."""
        return self(z, x)

    def __add__(self, other: "Kernel | ArrayLike") -> "Kernel":
        return _sum(self, other) if isinstance(other, (Kernel, *_NUMBERS)) else NotImplemented

    def __radd__(self, other: ArrayLike) -> "Kernel":
        return _sum(other, self) if isinstance(other, _NUMBERS) else NotImplemented

    def __mul__(self, other: "Kernel | ArrayLike") -> "Kernel":
        return Product([self, other]) if isinstance(other, Kernel) else Scaled(self, other)

    def __rmul__(self, other: ArrayLike) -> "Kernel":
        return Scaled(self, other)

    def _against(self, y: Float[Array, "M D"]) -> CovarianceWith:
        """`x -> k(y, x)` for an inner loop: the fastest form, with the work on `y` done once."""
        return lambda x: self(y, x)

    def _between(self, x: Float[Array, "N D"], y: Float[Array, "M D"]) -> Float[Array, "N M"]:
        """`k(x, y)` for an inner loop in which both change, and usually neither has a gradient."""
        return self._against(x)(y)

    def _split_scale(self) -> tuple[ArrayLike, "Kernel"]:
        """A factor, and the kernel that it multiplies, so that a sum can be scaled only once."""
        return 1.0, self

    @property
    def _is_convolutional(self) -> bool:
        return any(part._is_convolutional for part in self._parts)

    @property
    def _is_single_output(self) -> bool:
        return all(part._is_single_output for part in self._parts)

    @property
    def _has_noise(self) -> bool:
        return any(part._has_noise for part in self._parts)

    @property
    def _parts(self) -> tuple["Kernel", ...]:
        return ()


class WithVariance(Kernel):
    """A kernel with a trainable, positive `variance`."""

    log_variance: Float[Array, ""]

    def __init__(self, variance: ArrayLike = 1.0) -> None:
        self.log_variance = to_log("variance", variance)

    @property
    def variance(self) -> Float[Array, ""]:
        return variance_from_log(self.log_variance)


class Constant(WithVariance, init=False):
    """The constant kernel, k(x, y) = variance, which `kernel + variance` adds.

    As a term of a sum, it needs only one inducing point.
    """

    def evaluate(self, a: Float[Array, "*D"], b: Float[Array, "*D"]) -> Float[Array, ""]:
        return self.variance


class White(WithVariance, init=False):
    """Independent noise: `gram` and `kuu` are variance * I, while `k(x, y)` and `kuf` are zero.

    You can add it to an image kernel, but not use it as the patch or location kernel inside one.
    """

    def evaluate(self, a: Float[Array, "*D"], b: Float[Array, "*D"]) -> Float[Array, ""]:
        return jnp.zeros_like(self.variance)

    def gram(self, x: ArrayLike) -> Float[Array, "N N"]:
        return jnp.diag(self.diag(x))

    def diag(self, x: ArrayLike) -> Float[Array, " N"]:
        return jnp.full(len(as_vectors(x)), self.variance)

    def kuu(self, z: Any) -> Float[Array, "M M"]:
        return self.gram(z)

    @property
    def _has_noise(self) -> bool:
        return True


class Sum(Kernel):
    """k(x, y) = sum_i k_i(x, y), written `k1 + k2`.

    Each term is an independent GP with its own inducing set, so `kuu` and `kuf` take a tuple with
    one set per term, and `kuu` is block diagonal.
    """

    terms: tuple[Kernel, ...]

    def __init__(self, terms: Sequence[Kernel]) -> None:
        self.terms = tuple(terms)

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Array:
        return _combine(operator.add, [term(x, y) for term in self.terms])

    def gram(self, x: ArrayLike) -> Array:
        return _combine(operator.add, [term.gram(x) for term in self.terms])

    def diag(self, x: ArrayLike) -> Array:
        return _combine(operator.add, [term.diag(x) for term in self.terms])

    def kuu(self, z: Any) -> Array:
        return block_diag(*(term.kuu(own) for term, own in self._with_inducing(z)))

    def kuf(self, z: Any, x: ArrayLike) -> Array:
        blocks = [term.kuf(own, x) for term, own in self._with_inducing(z)]
        _check_same_shape([block[0] for block in blocks])
        return jnp.concatenate(blocks)

    def _with_inducing(self, z: Any) -> list[tuple[Kernel, Any]]:
        is_sequence = isinstance(z, tuple | list)
        if not is_sequence or len(z) != len(self.terms):
            raise ValueError(
                f"expected a tuple of {len(self.terms)} inducing sets, one per term of the sum, "
                f"given {len(z) if is_sequence else type(z).__name__}"
            )
        return list(zip(self.terms, z, strict=True))

    def _against(self, y: Array) -> CovarianceWith:
        terms = [term._against(y) for term in self.terms]
        return lambda x: _combine(operator.add, [term(x) for term in terms])

    @property
    def _parts(self) -> tuple[Kernel, ...]:
        return self.terms


class Product(Kernel):
    """k(x, y) = prod_i k_i(x, y), written `k1 * k2`."""

    factors: tuple[Kernel, ...]

    def __init__(self, factors: Sequence[Kernel]) -> None:
        self.factors = tuple(factors)

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Array:
        return _combine(operator.mul, [factor(x, y) for factor in self.factors])

    def gram(self, x: ArrayLike) -> Array:
        return _combine(operator.mul, [factor.gram(x) for factor in self.factors])

    def diag(self, x: ArrayLike) -> Array:
        return _combine(operator.mul, [factor.diag(x) for factor in self.factors])

    def kuu(self, z: Any) -> Array:
        self._check_not_convolutional()
        return self.gram(z)

    def kuf(self, z: Any, x: ArrayLike) -> Array:
        self._check_not_convolutional()
        return self(z, x)

    def _check_not_convolutional(self) -> None:
        if self._is_convolutional:
            raise ValueError(
                "a product of image kernels has no kuu or kuf, because it is not linear in a patch "
                "response; multiply the patch kernels instead, as in PatchSum(k1 * k2, ...)"
            )

    def _against(self, y: Array) -> CovarianceWith:
        factors = [factor._against(y) for factor in self.factors]
        return lambda x: _combine(operator.mul, [factor(x) for factor in factors])

    @property
    def _parts(self) -> tuple[Kernel, ...]:
        return self.factors


class Scaled(Kernel):
    """k(x, y) = scale * kernel(x, y), written `scale * kernel`. The scale is trainable."""

    kernel: Kernel
    log_scale: Float[Array, ""]

    def __init__(self, kernel: Kernel, scale: ArrayLike) -> None:
        self.kernel = kernel
        self.log_scale = to_log("scale", scale)

    @property
    def scale(self) -> Float[Array, ""]:
        return variance_from_log(self.log_scale)

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Array:
        return self.scale * self.kernel(x, y)

    def gram(self, x: ArrayLike) -> Array:
        return self.scale * self.kernel.gram(x)

    def diag(self, x: ArrayLike) -> Array:
        return self.scale * self.kernel.diag(x)

    def kuu(self, z: Any) -> Array:
        return self.scale * self.kernel.kuu(z)

    def kuf(self, z: Any, x: ArrayLike) -> Array:
        return self.scale * self.kernel.kuf(z, x)

    def _against(self, y: Array) -> CovarianceWith:
        scale, unscaled = self.scale, self.kernel._against(y)
        return lambda x: scale * unscaled(x)

    @property
    def _parts(self) -> tuple[Kernel, ...]:
        return (self.kernel,)


def as_vectors(x: Any) -> Float[Array, "N D"]:
    """Inputs with a leading batch axis, each flattened."""
    if isinstance(x, PyTree):
        raise ValueError(f"expected an array of points [N, D], given {type(x).__name__}")
    x = as_float(x)
    if x.ndim < 2:
        raise ValueError(f"expected inputs [N, D] or [N, H, W, C], given shape {x.shape}")
    return x.reshape(len(x), math.prod(x.shape[1:]))


def as_vector_pair(x: Any, y: Any) -> tuple[Float[Array, "N D"], Float[Array, "N2 D"]]:
    x, y = as_vectors(x), as_vectors(y)
    if x.shape[1] != y.shape[1]:
        raise ValueError(
            f"expected both inputs to have {x.shape[1]} dimensions, given {x.shape} and {y.shape}"
        )
    return x, y


def as_indices(active_dims: ActiveDims) -> tuple[int, ...] | None:
    """The stored form of `active_dims`, which is hashable."""
    if active_dims is None:
        return None
    is_closed = isinstance(active_dims, slice) and (active_dims.stop or 0) > 0
    indices = np.ravel(np.r_[active_dims] if is_closed else np.array(active_dims))
    if indices.dtype.kind not in "iu" or not len(indices) or (is_closed and indices.min() < 0):
        raise ValueError(
            "expected active_dims to be integers, or a slice with an end and no negative bound, "
            f"given {active_dims}"
        )
    return tuple(indices.tolist())


def active(x: Float[Array, "N D"], dims: tuple[int, ...] | None) -> Float[Array, "N E"]:
    """The columns that a kernel sees. JAX would clip an index that is out of range."""
    if dims is None:
        return x
    if not all(-x.shape[1] <= dim < x.shape[1] for dim in dims):
        raise ValueError(f"expected active_dims among {x.shape[1]} dimensions, given {dims}")
    return x[:, np.array(dims)]


def check_no_noise(kernel: Kernel) -> None:
    if kernel._has_noise:
        raise ValueError("expected White to be added to an image kernel, given one with it inside")


def check_vector_kernel(name: str, kernel: Any) -> None:
    if not isinstance(kernel, Kernel) or kernel._is_convolutional:
        raise ValueError(
            f"expected {name} to be a kernel on vectors, such as RBF(), "
            f"given {type(kernel).__name__}"
        )


def _sum(*operands: Any) -> Kernel:
    """A number is a `Constant`, but for the 0 that Python's `sum` starts from."""
    terms: list[Kernel] = []
    for operand in operands:
        if isinstance(operand, Kernel):
            terms += operand.terms if type(operand) is Sum else [operand]
        elif not (isinstance(operand, int | float) and operand == 0):
            terms.append(Constant(operand))
    return Sum(terms) if len(terms) > 1 else terms[0]


def _combine(operation: Callable[[Array, Array], Array], values: list[Array]) -> Array:
    _check_same_shape(values)
    return functools.reduce(operation, values)


def _check_same_shape(values: list[Array]) -> None:
    shapes = [value.shape for value in values]
    if len(set(shapes)) != 1:
        raise ValueError(f"expected combined kernels to have outputs of one shape, given {shapes}")
