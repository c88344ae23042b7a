"""A kernel on directions, extended to vectors of any length."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from bda_jax.kernels.base import (
    CovarianceWith,
    Kernel,
    as_vectors,
    check_no_noise,
    check_vector_kernel,
)


def polar(x: ArrayLike) -> tuple[Float[Array, " N"], Float[Array, "N D"]]:
    """Lengths and directions. A length is at least 1e-4, which keeps derivatives finite at 0."""
    x = as_vectors(x)
    lengths = jnp.sqrt(jnp.sum(x**2, axis=1) + 1e-8)
    return lengths, x / lengths[:, None]


class Homogeneous(Kernel):
    """A kernel that compares the inputs' directions, and scales with their lengths.

    k(x, y) = |x| |y| kernel(x / |x|, y / |y|), as in Mairal (2016).

    Its functions grow in proportion to their input, so a faint edge is a weaker strong one.
    """

    kernel: Kernel

    def __init__(self, kernel: Kernel) -> None:
        check_vector_kernel("kernel", kernel)
        check_no_noise(kernel)
        self.kernel = kernel

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Float[Array, "N N2"]:
        (of_x, x), (of_y, y) = polar(x), polar(y)
        return of_x[:, None] * of_y * self.kernel(x, y)

    def diag(self, x: ArrayLike) -> Float[Array, " N"]:
        lengths, directions = polar(x)
        return lengths**2 * self.kernel.diag(directions)

    def _against(self, y: Array) -> CovarianceWith:
        of_y, y = polar(y)
        covariance = self.kernel._against(y)
        return lambda x: of_y[:, None] * polar(x)[0] * covariance(polar(x)[1])

    @property
    def _parts(self) -> tuple[Kernel, ...]:
        return (self.kernel,)
