"""A sparse GP classifier, from sums over the data whose size does not grow with it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from bda_jax._core.groups import whole_groups
from bda_jax._core.losses import one_hot
from bda_jax.gp.collapsed import CollapsedGP, SparsePosterior, Statistics, gaussian_posterior
from bda_jax.gp.features import Features
from bda_jax.gp.invariances import OrbitFeatures
from bda_jax.heads.batches import in_batches, padded_batches
from bda_jax.heads.fit import Fit, HeldOut, Inputs, Labelling

_CALIBRATING = 2000
"""The number of examples whose held-out predictions fit the link and pick the ridge."""
_BATCH_SIZE = 256

Total: TypeAlias = Callable[[Callable[..., Any], Any, Inputs, np.ndarray], Any]
"""`(function, model, inputs, labels) ->` the sum of `function(model, x, y)` over batches, in which
padding has the label -1, after the `model` that it used."""


class RidgeSearch(NamedTuple):
    """Each candidate's scores."""

    ridges: Float[ArrayLike, " R"]
    leave_one_out_nlpd: Float[ArrayLike, " R"]
    log_evidence: Float[ArrayLike, " R"]


class SparseFit(Fit):
    """Its `posterior` is a `SparsePosterior`."""

    search: RidgeSearch

    def layers(self) -> list[Any]:
        return [*self.posterior.features.layers, self.posterior.features]

    def patch_responses(self, x: ArrayLike) -> Float[Array, "N rows columns K"] | None:
        if isinstance(self.posterior.features, OrbitFeatures):
            return None  # A prediction is a mean over warps, whose patches do not line up.
        return jax.jit(SparsePosterior.patch_responses)(self.posterior, x)

    def ridge_scores(self) -> list[tuple[float, ...]]:
        return list(zip(*(np.asarray(scores).tolist() for scores in self.search), strict=True))

    def all_held_out(self, inputs: Inputs, labels: ArrayLike, groups: ArrayLike) -> HeldOut:
        labelling = Labelling.of(inputs, labels, groups, self.posterior.num_classes)
        if len(self.left_out.rows) == len(inputs):
            return self.left_out
        posterior, rest = jax.device_put(self.posterior), np.argsort(labelling.groups)
        log_probs, variance = np.empty_like(labelling.targets), np.empty(len(inputs), np.float32)
        while len(rows := whole_groups(rest, labelling.groups, _CALIBRATING)):
            phi, residual = in_batches(_with_residual, posterior.features, inputs, rows)
            mean, spread = _left_out(posterior, phi, residual, labelling.take(rows))
            log_probs[rows] = self.link(labelling.boosted(rows, mean), spread)
            variance[rows] = spread[:, 0]
            rest = rest[len(rows) :]
        return HeldOut(np.arange(len(inputs)), log_probs, variance)


def summed(function: Callable[..., Any], model: Any, inputs: Inputs, labels: np.ndarray) -> Any:
    """The `Total` on one device."""
    total, compiled, size = None, jax.jit(function), min(_BATCH_SIZE, len(labels))
    for rows, x in padded_batches(inputs, np.arange(len(labels)), size):
        part = compiled(model, x, np.pad(labels[rows], (0, size - len(rows)), constant_values=-1))
        total = part if total is None else jax.tree.map(jnp.add, total, part)
    return model, total


def sparse_gp(
    model: CollapsedGP,
    inputs: Inputs,
    labels: ArrayLike,
    *,
    groups: ArrayLike | None = None,
    num_classes: int | None = None,
    equal_recall: bool = False,
    ridges: Sequence[float] = (3e-3, 1e-2, 3e-2),
    inducing_rows: ArrayLike = (),  # type: ignore[assignment]
    total: Total = summed,
) -> Fit:
    """Fit a `CollapsedGP` to class labels in one pass over the data, and calibrate it.

    It regresses on centred one-hot labels, and takes its kernel's scale from the evidence.

    The fit's `posterior` is a `SparsePosterior`, and its `search` has each ridge's scores.

    Args:
        ridges: Candidates for the noise variance, as multiples of the features' total variance.
            They replace the model's own noise. The one with the best held-out NLPD is kept.
        inducing_rows: Examples that are inducing inputs. They calibrate only if the others are too
            few, since their variance is below a new example's.
        total: Takes the sums over the data. Yours may shard them, or save them as it goes.
    """
    if len(ridges) == 0 or not all(ridge > 0 for ridge in ridges):
        raise ValueError(f"expected one or more positive ridges, given {ridges}")
    if model.mean is not None:
        raise ValueError("expected a model without a mean, since the labels are centred")
    labelling = Labelling.of(inputs, labels, groups, num_classes or model.num_classes, equal_recall)
    num_classes, features = labelling.num_classes, _features(model)

    def statistics(features: Features, x: Any, y: Int[Array, " B"]) -> Statistics:
        rows = features(x)
        return Statistics.of(rows, one_hot(y, num_classes, rows.dtype) - 1 / num_classes, y >= 0)

    features, sums = total(statistics, features, inputs, labelling.labels)
    shuffled = np.random.RandomState(0).permutation(len(inputs))
    has_inducing = np.isin(labelling.groups, labelling.groups[np.asarray(inducing_rows, int)])
    order = np.lexsort([shuffled[labelling.groups], has_inducing])
    rows = np.sort(whole_groups(order, labelling.groups, _CALIBRATING))
    phi, residual = in_batches(_with_residual, features, inputs, rows)
    # Identical examples have no variance, and any ridge serves.
    variance = max(phi.var(0).sum(), 1e-6 * np.mean(phi**2) * phi.shape[1])

    def fit(ridge: float) -> tuple[float, SparsePosterior, tuple]:
        noise = jnp.asarray(ridge * variance)
        posterior = gaussian_posterior(None, sums, noise, num_classes, fits_scale=True)
        moments = _left_out(posterior, phi, residual, labelling.take(rows))
        link, held_out = labelling.calibrated(rows, *moments)
        nlpd = -held_out.log_probs[np.arange(len(rows)), labelling.labels[rows]].mean()
        return float(nlpd), posterior, (link, held_out)

    # Holding the best fit beside the latest would take twice the memory. So the middle ridge,
    # the likeliest to win, is tried last, and any other winner is fitted once more.
    scores, middle = np.zeros((2, len(ridges)), np.float32), len(ridges) // 2
    for at in np.roll(np.arange(len(ridges)), -middle - 1).tolist():
        posterior = None
        scores[0, at], posterior, calibration = fit(ridges[at])
        scores[1, at] = posterior.log_evidence
    if (best := int(np.nan_to_num(scores[0], nan=np.inf).argmin())) != middle:
        posterior = None
        _, posterior, calibration = fit(ridges[best])
    assert posterior is not None
    posterior = jax.device_get(posterior.replace(features=features))
    search = RidgeSearch(np.array(ridges, np.float32), *scores)
    return SparseFit(posterior, *calibration, posterior.log_evidence, search)  # type: ignore[call-arg]


_features = jax.jit(lambda model: model._features())


def _with_residual(features: Features, x: Any) -> tuple[Array, Array]:
    return features.with_residual(x)


def _left_out(
    posterior: SparsePosterior, phi: np.ndarray, residual: np.ndarray, labelling: Labelling
) -> tuple[np.ndarray, np.ndarray]:
    linear, rows = posterior.replace(features=None), np.arange(len(phi))
    projected = in_batches(SparsePosterior._project, linear, phi, rows, min(_BATCH_SIZE, len(phi)))
    scalars = jax.device_get(posterior.replace(features=None, factor=None))
    return scalars._leave_out(*projected, residual, labelling.targets, labelling.groups)
