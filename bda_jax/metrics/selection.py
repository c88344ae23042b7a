"""Which images to label next."""

import numpy as np
from jaxtyping import ArrayLike, Float, Int

from bda_jax._core.checks import require_at_least
from bda_jax.metrics.uncertainty import as_log_probs

_SAMPLE, _ROUND = 2000, 500
"""Up to `_ROUND` images are chosen from each `_SAMPLE`, so the cost is linear."""
_POWER = 4
_LEAST_WEIGHT = 0.03


def select_batch(
    log_probs: Float[ArrayLike, "N K"] | None,
    features: Float[ArrayLike, "N D"],
    count: int,
    *,
    labelled: Float[ArrayLike, "L D"] | None = None,
) -> Int[np.ndarray, " M"]:
    """Choose `count` rows to label: images that are uncertain, typical and unlike each other.

    Each in turn takes most from sum_n u_n min_s d(x_n, x_s)^2, as in herding (Bae et al., 2024).
    Here x are the centred features, d is their cosine distance up to 1, and s runs over the chosen
    and the `labelled` ones. The weight u_n is 0.03 + (1 - margin)^4, for the gap between the two
    likeliest classes, and the same for all without `log_probs`. An image is taken to be as far from
    itself as from its nearest neighbour, so a lone one gains little.
    """
    require_at_least(1, count=count)
    rows = np.asarray(features, np.float32)
    probs = np.ones((len(rows), 2)) if log_probs is None else np.exp(as_log_probs(log_probs))
    if probs.ndim != 2 or rows.ndim != 2 or not count <= len(probs) == len(rows):
        raise ValueError(
            f"expected log_probs [N, K] and features [N, D] with N >= {count}, "
            f"given {probs.shape} and {rows.shape}"
        )
    second, first = np.partition(probs, -2, axis=1)[:, -2:].T
    weights = (1 - first + second) ** _POWER + _LEAST_WEIGHT
    points = np.vstack([rows, rows[:0] if labelled is None else np.asarray(labelled, np.float32)])
    points -= points.mean(axis=0)
    points /= np.sqrt(np.vecdot(points, points) + 1e-24)[:, None]
    pool, known = np.split(points, [len(rows)])
    chosen, random = np.zeros(0, int), np.random.default_rng(0)
    while len(chosen) < count:
        # Priority sampling (Duffield et al., 2007) keeps the sum unbiased.
        priority = weights / (1 - random.random(len(pool)))
        priority[chosen] = 0
        order = np.argsort(-priority, kind="stable")[: len(pool) - len(chosen)]
        sample, floor = order[:_SAMPLE], priority[order[_SAMPLE:]].max(initial=0)
        covered = np.max(np.concatenate([known, pool[chosen]]) @ pool[sample].T, axis=0, initial=0)
        size = min(count - len(chosen), _ROUND)
        picks = _herded(pool[sample], weights[sample].clip(floor).astype(np.float32), covered, size)
        chosen = np.append(chosen, sample[picks])
    return chosen


def _herded(
    points: Float[np.ndarray, "N D"],
    weights: Float[np.ndarray, " N"],
    covered: Float[np.ndarray, " N"],
    count: int,
) -> list[int]:
    similarity = points @ points.T
    np.fill_diagonal(similarity, 0)
    np.fill_diagonal(similarity, similarity.max(axis=1))
    excess = np.maximum((1 - covered[:, None]) ** 2 - (1 - similarity) ** 2, 0)
    gains, picks = np.float64(weights @ excess), []
    for _ in range(count):
        picks.append(pick := int(gains.argmax()))
        nearer = np.flatnonzero(excess[:, pick])
        lost = np.minimum(excess[nearer], excess[nearer, pick, None])
        excess[nearer] -= lost
        gains -= weights[nearer] @ lost
        gains[pick] = -np.inf
    return picks
