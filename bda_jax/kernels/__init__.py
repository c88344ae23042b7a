"""Covariance functions on vectors and on images, as immutable pytrees.

Every leaf is an unconstrained float, so `jax.grad` and Optax work on a kernel as it is.
"""

from bda_jax.kernels.base import Constant, Kernel, White
from bda_jax.kernels.convolutional import TICK, PatchResponse, PatchSum, WeightedPatchSum
from bda_jax.kernels.dot_product import ArcCosine, Linear, Polynomial
from bda_jax.kernels.freezing import freeze
from bda_jax.kernels.homogeneous import Homogeneous
from bda_jax.kernels.invariant import Invariant
from bda_jax.kernels.mapped import Mapped, whitening
from bda_jax.kernels.patches import InducingGrid, InducingPatches, PatchGeometry
from bda_jax.kernels.pytree import static
from bda_jax.kernels.rare_patches import RarePatchKernel
from bda_jax.kernels.stationary import RBF, Matern12, Matern32, Matern52, Periodic, Stationary
from bda_jax.kernels.tokens import ImageTokens, TokenKernel

__all__ = [
    "RBF",
    "TICK",
    "ArcCosine",
    "Constant",
    "Homogeneous",
    "ImageTokens",
    "InducingGrid",
    "InducingPatches",
    "Invariant",
    "Kernel",
    "Linear",
    "Mapped",
    "Matern12",
    "Matern32",
    "Matern52",
    "PatchGeometry",
    "PatchResponse",
    "PatchSum",
    "Periodic",
    "Polynomial",
    "RarePatchKernel",
    "Stationary",
    "TokenKernel",
    "WeightedPatchSum",
    "White",
    "freeze",
    "static",
    "whitening",
]
