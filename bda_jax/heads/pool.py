"""EM for the missing labels of a GP classifier, at a cost linear in their number."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Bool, Float, Int

from bda_jax._core.groups import can_be_held_out, folds, shares
from bda_jax.gp.exact import ExactGP, ExactPosterior, moments
from bda_jax.gp.held_out import leave_groups_out
from bda_jax.heads.batches import concatenated, covariance, in_tiles, taken
from bda_jax.heads.exact import solved
from bda_jax.heads.fit import Fit, Inputs, Labelling
from bda_jax.heads.observations import Observations
from bda_jax.kernels.distances import matmul
from bda_jax.kernels.pytree import PyTree

_MOST_LANDMARKS = 512
_ITERATIONS = 8
_FOLDS = 10
_NOISE = 0.5
"""Of an inferred label, as a fraction of the prior's variance over the inputs."""
_LOGIT_SCALE = 15.0
_SKEW = 15.0
_BALANCING_STEPS = 2
"""Sinkhorn's iteration is stopped early, since the pool's frequencies are only an estimate."""
_LUCK = 0.07
_JITTER = 1e-3


class SelfTrained(PyTree):
    """The mean k(x, [labelled inputs; landmarks]) alpha, with the labelled examples' variance."""

    labelled: ExactPosterior
    landmarks: Any
    alpha: Float[Array, "Z K"]

    @property
    def prior(self) -> ExactGP:
        return self.labelled.prior

    def predict(self, x: Any) -> tuple[Float[Array, "N K"], Float[Array, "N K"]]:
        parts = [self.prior.kernel(z, x) for z in (self.labelled.inputs, self.landmarks)]
        return matmul(jnp.concatenate(parts).T, self.alpha), self.labelled.predict(x)[1]


def can_guide(fit: Fit, labelling: Labelling) -> bool:
    """False if the held-out predictions are no better than chance, so EM would only add noise."""
    is_fair, weights = can_be_held_out(labelling.labels, labelling.groups), shares(labelling.groups)
    is_right = fit.left_out.log_probs.argmax(axis=1) == labelling.labels
    right, wrong = (weights[is_fair & part].sum() for part in (is_right, ~is_right))
    by_luck = (
        scipy.special.betainc(right, wrong + 1, 1 / labelling.num_classes)
        if right
        else float(wrong > 0)
    )
    return bool(by_luck < _LUCK)


def self_trained(
    fit: Fit,
    gram: Float[np.ndarray, "M M"],
    observations: Observations,
    labelling: Labelling,
    pool: Inputs,
    prior_mean: Any = 0.0,
) -> Fit:
    """`fit`, with its mean given the `pool` too, whose labels are inferred around `prior_mean`.

    The mean lies in the span of the fit's own inputs and up to 512 of the pool's. A held-out
    prediction comes from an EM that never saw the example's fold.
    """
    kernel, inputs = fit.posterior.prior.kernel, fit.posterior.inputs
    chosen = np.sort(np.random.RandomState(0).permutation(len(pool))[:_MOST_LANDMARKS])
    landmarks = taken(pool, chosen)
    cross = in_tiles(covariance, kernel, pool, concatenated([inputs, landmarks]))
    alpha: Any
    alpha, mean = inferred(gram, observations, cross, chosen, labelling, prior_mean)
    held_out = moments(mean + labelling.prior_mean, fit.left_out.variance)
    calibration = labelling.calibrated(fit.left_out.rows, *held_out)
    return Fit(SelfTrained(fit.posterior, landmarks, alpha), *calibration, fit.log_evidence)


def inferred(
    gram: Float[np.ndarray, "M M"],
    observations: Observations,
    cross: Float[np.ndarray, "U Z"],
    landmarks: np.ndarray,
    labelling: Labelling,
    prior_mean: Any = 0.0,
) -> tuple[Float[np.ndarray, "Z K"], Float[np.ndarray, "N K"]]:
    """The mean's alpha, and the labelled examples' held-out means.

    The E-step gives each example of the pool its class probabilities given all the others. The
    M-step regresses on those, with more noise than on a label. Given the pool's targets T, the
    weights on the features psi = R^-1 k(Z, x), with R R^T = Kzz + Kzu Kuz / s, are N(psi^T T / s,
    I). The labels then condition that as an exact GP, so only they differ between folds.
    """
    count, noise = len(gram), observations.noise
    of_labelled = np.hstack([gram, cross[landmarks, :count].T])
    among = np.vstack([of_labelled, cross[landmarks]]).astype(np.float64)
    pool_noise = noise + _NOISE * (among.diagonal().mean() - among.mean())
    among += _JITTER * pool_noise * np.eye(len(among))
    for part in np.array_split(cross, len(cross) // 4096 + 1):
        among += np.matmul(part.T, part, dtype=np.float64) / pool_noise
    inverse = scipy.linalg.inv(scipy.linalg.cholesky(among)).astype(np.float32)
    known, unknown = of_labelled @ inverse, cross @ inverse
    prior, between, spread = known @ known.T, unknown @ known.T, np.sum(unknown**2, axis=1)

    def em(is_absent: Bool[np.ndarray, " N"]) -> Float[np.ndarray, "Z K"]:
        """The weights' mean given the pool's inferred labels alone."""
        targets, label_noise, _ = observations.observed(is_absent)
        precision = solved(prior + label_noise, targets).precision
        leverage = (spread - np.sum(between @ precision * between, axis=1)) / pool_noise
        rest = np.maximum(1 - leverage, 1e-3)[:, None, None]
        mean: Any = cross[:, :count] @ solved(gram + label_noise, targets).alpha
        counts = np.bincount(labelling.labels[~is_absent], minlength=labelling.num_classes)
        for _ in range(_ITERATIONS):
            guesses = _probabilities(mean + prior_mean, counts) - 1 / len(counts) - prior_mean
            weights = (unknown.T @ guesses / pool_noise).astype(np.float32)
            mean = unknown @ weights + between @ (precision @ (targets - known @ weights))
            mean, _ = leave_groups_out(guesses, guesses - mean, lambda at: rest[at[:, 0]], None)
        return weights

    targets, label_noise, _ = observations.observed()
    precision = solved(prior + label_noise, targets).precision
    fold_of = folds(labelling.labels, labelling.groups, _FOLDS)
    alpha = np.empty_like(labelling.targets)
    for fold in np.unique(fold_of):
        is_out = fold_of == fold
        of_fold = observations.example_alpha(precision @ (targets - known @ em(is_out)))
        alpha[is_out] = of_fold[is_out]
    blocks = observations.example_precision(precision)
    held_out: Any = leave_groups_out(labelling.targets, alpha, blocks, labelling.groups)[0]
    weights = em(np.zeros(len(fold_of), bool))
    return inverse @ (weights + known.T @ (precision @ (targets - known @ weights))), held_out


def _probabilities(
    mean: Float[np.ndarray, "U K"], counts: Int[np.ndarray, " K"]
) -> Float[np.ndarray, "U K"]:
    """The softmax, moved towards an estimate of the pool's own class frequencies.

    That is b (q / b)^t, for the labels' frequencies b and the predicted ones q. With d = KL(q, b),
    t = 15 d / (1 + 15 d): a small difference is more likely the model's bias than the pool's skew.
    """
    logits, labelled = _LOGIT_SCALE * mean, (counts + 0.5) / np.sum(counts + 0.5)
    predicted = scipy.special.softmax(logits, axis=1).mean(axis=0) + 1e-9
    divergence = _SKEW * predicted @ np.log(predicted / labelled)
    frequencies = labelled * (predicted / labelled) ** (divergence / (1 + divergence))
    for _ in range(_BALANCING_STEPS):
        logits = logits + np.log(
            frequencies / (scipy.special.softmax(logits, axis=1).mean(axis=0) + 1e-9)
        )
    return scipy.special.softmax(logits, axis=1)
