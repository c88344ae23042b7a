"""Invariances learned by the marginal likelihood, for a collapsed GP."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from bda_jax.gp.collapsed import CollapsedGP
from bda_jax.gp.features import Features
from bda_jax.gp.regression import as_targets
from bda_jax.interfaces import Images, Labels
from bda_jax.kernels import Invariant
from bda_jax.kernels.distances import matmul
from bda_jax.kernels.invariant import LOG_ZERO
from bda_jax.kernels.pytree import as_float

# For each of `Invariant`'s ranges, in its order: the widest that is tried, and five halvings.
_CANDIDATES = np.array([np.pi, 0.4, 0.4, 0.4, 0.2])[:, None] / 2 ** np.arange(6)
_RIDGES = np.logspace(-4, 0, 13)
_MOST_LEARNING_IMAGES, _MOST_LEARNING_WARPS, _MOST_LEARNING_PATCHES = 500, 16, 64


class OrbitFeatures(Features):
    """phi(x) = E_t phi_g(t(x)), which keeps g's fast path for a grid.

    `warps` is the `Invariant`, without its kernel. The residual Kff - Qff is taken to be g's at the
    image itself, since the exact one costs the square of the number of warps.
    """

    warps: Invariant

    def __init__(self, kernel: Invariant, inducing: Any, jitter: float) -> None:
        super().__init__(kernel.kernel, inducing, jitter)
        self.warps = kernel.replace(kernel=None)

    def __call__(self, x: ArrayLike) -> Float[Array, "N F"]:
        return self.warps._expectation(super().__call__, x)

    def with_residual(self, x: ArrayLike) -> tuple[Float[Array, "N F"], Float[Array, " N"]]:
        return self(x), super().with_residual(x)[1]

    def patch_responses(self, weights: Float[Array, "F K"], x: ArrayLike) -> Array:
        raise ValueError("expected a kernel that is linear in a patch response, given Invariant")


class OrbitGP(CollapsedGP, init=False):
    """A `CollapsedGP` of an `Invariant` kernel, on `OrbitFeatures`."""

    def _features(self) -> Features:
        assert isinstance(self.kernel, Invariant)
        return OrbitFeatures(self.kernel, self.inducing, self.jitter)


def learn_invariances(model: CollapsedGP, images: ArrayLike, labels: ArrayLike) -> CollapsedGP:
    """Return `model` with its `Invariant` kernel's ranges chosen by the marginal likelihood.

    That is log N(y; 0, a Qff + s I) for centred features, at its best scale a and noise s: the
    exact evidence of the finite-rank kernel, with nothing tempered and no image held out.

    Each range in turn takes the best of six values, each half of the last. They start at a half
    turn for the rotation, 0.2 for the shift, and 0.4 for the rest. A range of 0 stays 0. Gradient
    ascent does worse: it stops at a local maximum, where a wide shear stands in for a rotation.

    It costs 30 times `kuf` and an N by N eigendecomposition, so give it a few hundred images and
    few inducing variables. A wide rotation needs about 16 warps.
    """
    if not isinstance(model.kernel, Invariant):
        raise ValueError(f"expected an Invariant kernel, given {type(model.kernel).__name__}")
    features, x = OrbitFeatures(model.kernel, model.inducing, model.jitter), as_float(images)
    targets = as_targets(x, labels, model.num_classes, x.dtype)

    def search(index: Array, log_ranges: Float[Array, " 5"]) -> Float[Array, " 5"]:
        def evidence(value: Array) -> Array:
            warps = features.warps.replace(log_ranges=log_ranges.at[index].set(value))
            return _best_log_evidence(features.replace(warps=warps)(x), targets)

        values = jnp.log(_CANDIDATES).astype(log_ranges.dtype)[index]
        best = values[jax.lax.map(evidence, values).argmax()]
        return jnp.where(log_ranges > LOG_ZERO, log_ranges.at[index].set(best), log_ranges)

    learned = jax.lax.fori_loop(0, len(_CANDIDATES), search, model.kernel.log_ranges)
    return model.replace(kernel=model.kernel.replace(log_ranges=learned))


def _best_log_evidence(phi: Float[Array, "N F"], y: Float[Array, "N K"]) -> Float[Array, ""]:
    """The maximum of log N(y; 0, a (Q + r I)) over a and r, up to a constant, for Q = phi phi^T."""
    phi, y = phi - phi.mean(0), y - y.mean(0)
    spectrum, basis = jnp.linalg.eigh(matmul(phi, phi.T))
    spectrum = jnp.maximum(spectrum, 0) / (spectrum.mean() + jnp.finfo(phi.dtype).tiny)
    variances = spectrum + _RIDGES[:, None].astype(phi.dtype)
    scales = jnp.mean(jnp.square(matmul(basis.T, y)).mean(1) / variances, axis=1)
    return -y.size / 2 * jnp.min(jnp.log(scales) + jnp.log(variances).mean(1))


def invariant_grid(
    model: CollapsedGP, images: Images, labels: Labels, num_warps: int
) -> CollapsedGP:
    """A `tick_grid`, made `Invariant`. The ranges are learned on some images, warps and patches."""
    options: Any = {"num_classes": model.num_classes, "jitter": model.jitter}
    kernel = Invariant(model.kernel, num_samples=min(num_warps, _MOST_LEARNING_WARPS))
    few = model.inducing.replace(patches=model.inducing.patches[:_MOST_LEARNING_PATCHES])
    first = slice(_MOST_LEARNING_IMAGES)
    learned = learn_invariances(CollapsedGP(kernel, few, **options), images[first], labels[first])
    return OrbitGP(learned.kernel.replace(num_samples=num_warps), model.inducing, **options)
