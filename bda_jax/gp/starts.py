"""Where a fit starts: a kernel's unset parameters, from the scales of the inputs and targets.

A parameter is unset if it has its default of 1, which is stored as 0. Kernels of other classes than
ours have unknown parameters, and stay as they are.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from bda_jax.gp.wide import Stacked
from bda_jax.kernels import (
    ArcCosine,
    Homogeneous,
    Invariant,
    Kernel,
    Mapped,
    Periodic,
    Polynomial,
    Stationary,
    TokenKernel,
)
from bda_jax.kernels.base import Product, Scaled, Sum, WithVariance, active, as_vectors
from bda_jax.kernels.convolutional import PatchKernel
from bda_jax.kernels.dot_product import DotProduct
from bda_jax.kernels.homogeneous import polar
from bda_jax.kernels.patches import as_images

_MOST_INPUTS = 16
"""That give the statistics of patches, and the spread of a kernel's functions."""
_LOCATION_FRACTION = 0.5
_LEAST_VARYING = 1e-5
"""The fraction of a kernel's variance that varies between inputs. Below this it is a constant."""


def started(
    kernel: Kernel, is_trained: Any, x: Array, fraction: ArrayLike, variance: ArrayLike
) -> Kernel:
    """Return the kernel with its unset parameters on the data's scales.

    Args:
        is_trained: A tree like the kernel, which is False for leaves that must stay as they are.
        fraction: Lengthscales are this fraction of the root mean square distance between inputs.
        variance: That of the kernel's functions over the inputs. A sum's terms share it equally.
    """

    def where_unset(proposal: Kernel) -> Kernel:
        def choose(given: Array, proposed: Array, is_trained: ArrayLike) -> Array:
            is_unset = is_trained & jnp.all(given == 0) & jnp.isfinite(proposed)
            return jnp.where(is_unset, proposed, given).astype(given.dtype)

        return jax.tree.map(choose, kernel, proposal, is_trained)

    scaled = where_unset(_for_inputs(kernel, x, fraction))
    return where_unset(_for_targets(scaled, _some(x), variance))


def _some(x: Array) -> Array:
    return x[:: -(-len(x) // _MOST_INPUTS)]


def _for_inputs(kernel: Kernel, x: Array, fraction: ArrayLike) -> Kernel:
    """Return a kernel whose covariances on `x` do not depend on the unit of `x`."""
    if isinstance(kernel, Stationary):
        variances = jnp.var(active(as_vectors(x), kernel.active_dims), axis=0)
        squares = variances.sum()
        if kernel.log_lengthscale.size > 1:
            squares = len(variances) * jnp.where(variances > 0, variances, variances.mean())
        log_lengthscale = jnp.log(fraction * jnp.sqrt(2 * squares))
        return kernel.replace(log_lengthscale=log_lengthscale + 0 * kernel.log_lengthscale)
    if isinstance(kernel, DotProduct):
        squares = jnp.sum(active(as_vectors(x), kernel.active_dims) ** 2, axis=1)
        name = "log_weight_variance" if isinstance(kernel, ArcCosine) else "log_variance"
        return kernel.replace(**{name: -jnp.log(squares.mean())})
    if isinstance(kernel, PatchKernel):
        images, location = as_images(_some(x)), kernel.location
        if location is not None:
            places = jnp.asarray(kernel.geometry.locations(images.shape[1:3]), images.dtype)
            location = _for_inputs(location, places, _LOCATION_FRACTION)
        patches = jax.lax.collapse(kernel.geometry.extract(images), 0, 2)
        return kernel.replace(base=_for_inputs(kernel.base, patches, fraction), location=location)
    if isinstance(kernel, Sum):
        return kernel.replace(terms=tuple(_for_inputs(k, x, fraction) for k in kernel.terms))
    if isinstance(kernel, Product):
        return kernel.replace(factors=tuple(_for_inputs(k, x, fraction) for k in kernel.factors))
    if isinstance(kernel, Mapped):
        x = kernel.transform(x)
    elif isinstance(kernel, Homogeneous):
        x = polar(x)[1]
    elif isinstance(kernel, Stacked):
        x = kernel.layer(_some(x))
    elif not isinstance(kernel, Scaled | Invariant):
        return kernel
    return kernel.replace(kernel=_for_inputs(kernel.kernel, x, fraction))


def _for_targets(kernel: Kernel, x: Array, variance: ArrayLike) -> Kernel:
    """Return a multiple of the kernel, whose functions have this variance over the inputs.

    The diagonal would not do: a mean over patches varies far less between images than that.
    """
    if isinstance(kernel, Sum):
        share = jnp.divide(variance, len(kernel.terms))
        return kernel.replace(terms=tuple(_for_targets(term, x, share) for term in kernel.terms))
    gram = kernel.gram(x)
    total = jnp.diagonal(gram).mean()
    varying = total - gram.mean()
    own = jnp.where(varying > _LEAST_VARYING * total, varying, total)
    return _multiplied(kernel, jnp.log(variance) - jnp.log(own))


def _multiplied(kernel: Kernel, log_factor: Float[Array, ""]) -> Kernel:
    """Return that multiple in the same structure, or the kernel itself if it has no variance."""
    if isinstance(kernel, Polynomial):
        return jax.tree.map(lambda leaf: leaf + log_factor / kernel.degree, kernel)
    if isinstance(kernel, WithVariance):
        return kernel.replace(log_variance=kernel.log_variance + log_factor)
    if isinstance(kernel, TokenKernel):
        return kernel.replace(log_weights=kernel.log_weights + log_factor)
    if isinstance(kernel, Periodic | PatchKernel):
        base = _multiplied(kernel.base, log_factor)
        return kernel if base is kernel.base else kernel.replace(base=base)
    if isinstance(kernel, Sum):
        return kernel.replace(terms=tuple(_multiplied(term, log_factor) for term in kernel.terms))
    if isinstance(kernel, Product):
        for at, factor in enumerate(factors := kernel.factors):
            if (multiple := _multiplied(factor, log_factor)) is not factor:
                return kernel.replace(factors=(*factors[:at], multiple, *factors[at + 1 :]))
    if isinstance(kernel, Scaled | Mapped | Homogeneous | Stacked | Invariant):
        if (inner := _multiplied(kernel.kernel, log_factor)) is not kernel.kernel:
            return kernel.replace(kernel=inner)
        if isinstance(kernel, Scaled):
            return kernel.replace(log_scale=kernel.log_scale + log_factor)
    return kernel
