"""A kernel under a linear map of its inputs, and the map that whitens data."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from bda_jax.kernels.base import CovarianceWith, Kernel, as_vectors, check_vector_kernel
from bda_jax.kernels.distances import matmul
from bda_jax.kernels.pytree import ArrayOrList, as_float, static


class Mapped(Kernel):
    """A kernel on vectors, applied after a linear map of the inputs.

    k(x, y) = kernel(A x, A y), for a matrix A [E, D] and a kernel on vectors.

    Inducing inputs are given before the map, like any other input. Unless `trainable`, the matrix
    has a zero gradient; it is still a leaf, so `freeze` it under weight decay.
    """

    kernel: Kernel
    matrix: Float[Array, "E D"]
    trainable: bool = static()

    def __init__(self, kernel: Kernel, matrix: ArrayOrList, *, trainable: bool = False) -> None:
        check_vector_kernel("kernel", kernel)
        self.kernel = kernel
        self.matrix = as_float(matrix)
        self.trainable = bool(trainable)
        if self.matrix.ndim != 2:
            raise ValueError(f"expected a matrix [E, D], given shape {self.matrix.shape}")

    def transform(self, x: ArrayLike) -> Float[Array, "N E"]:
        """A x, for each input."""
        x = as_vectors(x)
        if x.shape[1] != self.matrix.shape[1]:
            raise ValueError(
                f"expected inputs of {self.matrix.shape[1]} dimensions for a matrix of shape "
                f"{self.matrix.shape}, given {x.shape[1]}"
            )
        return matmul(x, (self.matrix if self.trainable else jax.lax.stop_gradient(self.matrix)).T)

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Float[Array, "N N2"]:
        return self.kernel(self.transform(x), self.transform(y))

    def gram(self, x: ArrayLike) -> Float[Array, "N N"]:
        return self.kernel.gram(self.transform(x))

    def diag(self, x: ArrayLike) -> Float[Array, " N"]:
        return self.kernel.diag(self.transform(x))

    def kuu(self, z: Any) -> Float[Array, "M M"]:
        return self.gram(z)

    def _against(self, y: Array) -> CovarianceWith:
        covariance = self.kernel._against(self.transform(y))
        return lambda x: covariance(self.transform(x))

    def _between(self, x: Array, y: Array) -> Array:
        return self.kernel._between(self.transform(x), self.transform(y))

    def _split_scale(self) -> tuple[ArrayLike, Kernel]:
        scale, kernel = self.kernel._split_scale()
        return scale, self.replace(kernel=kernel)

    @property
    def _parts(self) -> tuple[Kernel, ...]:
        return (self.kernel,)


def whitening(points: ArrayLike, ridge: float = 0.01) -> Float[Array, "D D"]:
    """Return the ZCA matrix that whitens points [N, D], for use with `Mapped`.

    It is (C + ridge * mean(eigenvalues of C) I)^(-1/2).

    C is their covariance. Directions in which they do not vary, up to rounding, are amplified no
    further than that rounding; points that are all the same give the identity.
    """
    points = as_vectors(points)
    if len(points) < 2:
        raise ValueError(f"expected at least 2 points, given {len(points)}")
    if not isinstance(ridge, jax.core.Tracer) and not ridge >= 0:
        raise ValueError(f"expected a ridge of zero or more, given {ridge}")
    # Moving to the first point makes equal points exactly zero, which their mean may not.
    shifted = points - points[0]
    centred = shifted - shifted.mean(0)
    values, vectors = jnp.linalg.eigh(matmul(centred.T, centred) / len(points))
    values = jnp.maximum(values + ridge * values.mean(), jnp.finfo(values.dtype).eps * values.max())
    return matmul(vectors * jax.lax.rsqrt(jnp.where(values == 0, 1, values)), vectors.T)
