"""A GP on a pretrained network's tokens, for real targets such as counts and measurements."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from bda_jax._core.groups import numbered
from bda_jax.gp.exact import ExactGP
from bda_jax.heads.batches import Mapped, covariance, in_tiles, taken, term_covariances
from bda_jax.heads.evidence import fitted_weights
from bda_jax.heads.exact import conditioned
from bda_jax.heads.fit import Fit, HeldOut, Inputs, Support
from bda_jax.heads.inducing import held_and_weighed, observations_of
from bda_jax.heads.support import solved_without
from bda_jax.interfaces import Moments
from bda_jax.kernels.token_sums import TokenSumKernel, TokenSums
from bda_jax.metrics.regression import Estimates

_MOST_REFERENCE_IMAGES = 256
_LEAST_NOISE = 0.003
"""Of the targets' variance. With less, float32 could not factorise 2,000 examples' covariance."""
_CONSTANT = 1.0
"""The prior variance of the mean, with which a held-out prediction does not take it as known."""
_BATCH_SIZE = 64


class RegressionFit(Fit):
    """What `regression_gp` returns. Its `posterior` and `latent` are of the standardised targets.

    Attributes:
        centre: The targets' mean.
        spread: Their standard deviation.
        left_out_mean: Each example's latent mean, given the other groups.
        held_rows: The training examples that the posterior holds.
    """

    sums: TokenSums
    centre: Float[ArrayLike, ""]
    spread: Float[ArrayLike, ""]
    left_out_mean: Float[np.ndarray, " N"]
    held_rows: Int[np.ndarray, " M"]

    def predict(self, x: Any) -> Estimates:
        """Each input's value, and its predictive deviation with the noise."""
        mean, variance = self.latent(x)
        return self.estimates(mean[:, 0], variance[:, 0])

    def held_out_estimates(self) -> Estimates:
        """`predict` for each training example, by the fit without its group."""
        return self.estimates(self.left_out_mean, self.left_out.variance)

    def estimates(self, mean: Any, variance: Any) -> Estimates:
        """Return latent moments in the targets' units. NumPy's arrays give NumPy's, in float64."""
        noise = mean.__array_namespace__().asarray(self.posterior.prior.noise_variance)
        return Estimates(self.centre + self.spread * mean, self.spread * (variance + noise) ** 0.5)

    def maps(self, x: Any) -> Float[np.ndarray, "N side side"]:
        """Each patch's share of its image's value. A map sums to the value."""
        return self._explained(x, np.zeros((len(x), len(self.held_rows)), bool))[0]

    def latent(self, x: Any) -> Moments:
        return self.posterior.predict(self.sums(x))

    def log_probs(self, x: Any) -> Float[Array, "N 1"]:
        return jnp.zeros((len(x), 1))

    def features(self, x: Any) -> Float[ArrayLike, "N E"]:
        return self.posterior.prior.kernel.embedded(self.sums(x))

    def training_features(self) -> Float[ArrayLike, "N E"]:
        return self.posterior.prior.kernel.embedded(self.posterior.inputs)

    @property
    def batch_size(self) -> int:
        return _BATCH_SIZE

    @property
    def has_maps(self) -> bool:
        return True

    def support(
        self,
        x: Any,
        classes: Int[np.ndarray, " B"],
        is_absent: Bool[np.ndarray, "B N"],
        shape: tuple[int, int],
    ) -> Support:
        """Only the examples that it holds have a weight, and can be absent."""
        weights = np.zeros(is_absent.shape, np.float32)
        maps, weights[:, self.held_rows] = self._explained(x, is_absent[:, self.held_rows])
        return Support(maps, weights)

    def _explained(
        self, x: Any, is_absent: Bool[np.ndarray, "B M"]
    ) -> tuple[Float[np.ndarray, "B side side"], Float[np.ndarray, "B M"]]:
        """Return the maps, and each held example's weight in each value.

        The constant and the class tokens have no place, so all patches share their part equally.
        """
        posterior = self.posterior
        alpha = solved_without(posterior, np.tile(posterior.targets, len(x)), is_absent)
        between, parts = jax.device_get(_by_patch(self.sums, posterior, x, alpha))
        unplaced = self.centre + self.spread * (np.sum(between * alpha, 0) - parts.sum((1, 2)))
        maps = self.spread * parts + unplaced[:, None, None] / self.sums.side**2
        return maps, solved_without(posterior, between, is_absent).T


@jax.jit
def _by_patch(sums: TokenSums, posterior: Any, x: Any, alpha: ArrayLike) -> tuple[Array, Array]:
    kernel, z = posterior.prior.kernel, posterior.inputs
    return kernel(z, sums(x)), sums.by_patch(x, kernel.directions(z, alpha))


def _summed(sums: TokenSums, x: Any) -> Array:
    return sums(x)


def _checked(targets: ArrayLike, count: int) -> Float[np.ndarray, " N"]:
    given = np.asarray(targets)
    if given.shape != (count,) or given.dtype.kind not in "biuf":
        raise ValueError(
            f"expected a number for each of {count} inputs, given {given.dtype} {list(given.shape)}"
        )
    if not np.isfinite(given).all():
        raise ValueError(f"expected finite targets, given {given[~np.isfinite(given)][0]}")
    if len(np.unique(given)) < 2:
        raise ValueError(f"expected two different targets at least, given {np.unique(given)}")
    return given.astype(float)


def regression_gp(
    tokens: Inputs, targets: ArrayLike, *, groups: ArrayLike | None = None, num_inducing: int = 2000
) -> RegressionFit:
    """Fit a GP that predicts a number from an image's tokens, mostly as a sum over its patches.

    For each layer, its kernel has a patch sum and a TICK, both linear in the patch tokens, and an
    RBF on the class token. Their weights and the noise are those that raise the evidence.

    Args:
        tokens: [N, L, T, D], as `nets.token_features` gives them. Maps have their grid.
        targets: [N], in any unit.
        groups: Each example's. Held-out predictions leave out a whole group.
        num_inducing: As in `token_gp`.
    """
    values, numbers = _checked(targets, len(tokens)), numbered(groups, len(tokens))
    centre, spread = values.mean(), values.std()
    y = ((values - centre) / spread).astype(np.float32)[:, None]
    held, weighed = held_and_weighed(np.zeros(len(y), int), numbers, num_inducing)

    sums = TokenSums(taken(tokens, held[:: -(-len(held) // _MOST_REFERENCE_IMAGES)]))
    inputs, rows = Mapped(_summed, sums, tokens), np.union1d(held, weighed)
    kernel, x = TokenSumKernel(len(sums.centre), _CONSTANT), inputs[rows]
    terms = in_tiles(term_covariances, kernel, x[np.searchsorted(rows, weighed)])
    start = np.full(terms.shape[2], 1 / terms.shape[2])
    weights, noise = fitted_weights(
        terms, start, y[weighed], least_noise=_LEAST_NOISE, constant=_CONSTANT
    )

    kernel, x = kernel.weighted(weights), x[np.searchsorted(rows, held)]
    gram = in_tiles(covariance, kernel, x)
    observations = observations_of(y, noise, kernel, inputs, held, x, gram)
    found = conditioned(ExactGP(kernel, noise), x, gram, observations, numbers)
    return RegressionFit(
        posterior=found.posterior,
        link=None,  # type: ignore[arg-type]
        left_out=HeldOut(np.arange(len(y)), np.zeros_like(y), found.variance[:, 0]),
        log_evidence=found.log_evidence - len(y) * np.log(spread),
        sums=sums,
        centre=centre,
        spread=spread,
        left_out_mean=found.mean[:, 0],
        held_rows=held,
    )
