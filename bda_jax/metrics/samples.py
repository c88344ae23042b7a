"""Scores of a generator's samples."""

import numpy as np
from jaxtyping import ArrayLike, Int, Real

from bda_jax._core.checks import require_at_least

_BLOCK = 1024
"""Rows at a time, so that memory grows with N and not with its square."""


def class_spreads(
    images: Real[ArrayLike, "N H W C"], labels: Int[ArrayLike, " N"]
) -> dict[int, float]:
    """For each class with two images or more, its pixels' mean standard deviation.

    A generator that has collapsed to one image of a class scores 0 there.
    """
    images, labels = np.asarray(images), np.asarray(labels)
    classes, counts = np.unique(labels, return_counts=True)
    return {
        label: float(images[labels == label].std(axis=0, ddof=1, dtype=np.float64).mean())
        for label in classes[counts > 1].tolist()
    }


def kernel_distance(real: Real[ArrayLike, "N D"], samples: Real[ArrayLike, "M D"]) -> float:
    """Return the kernel distance (KID) between the features of real and generated images.

    It is the unbiased squared MMD under k(a, b) = (a.b / D + 1)^3 (Binkowski et al., 2018).

    It is 0, on average, for two sets of features from one distribution, so it can be negative.
    """
    x, y = _as_features(real, samples, least=2)

    def mean_kernel(a: np.ndarray, b: np.ndarray) -> float:
        blocks = np.split(a, range(_BLOCK, len(a), _BLOCK))
        total = sum(np.sum((rows @ b.T / a.shape[1] + 1) ** 3) for rows in blocks)
        if a is not b:
            return total / (len(a) * len(b))
        return (total - np.sum((np.square(a).mean(axis=1) + 1) ** 3)) / (len(a) * (len(a) - 1))

    return float(mean_kernel(x, x) + mean_kernel(y, y) - 2 * mean_kernel(x, y))


def precision_and_recall(
    real: Real[ArrayLike, "N D"], samples: Real[ArrayLike, "M D"], neighbours: int = 3
) -> tuple[float, float]:
    """Return the fraction of samples within the real features' support, and the reverse.

    A set's support is the union of balls that reach each point's `neighbours`-th nearest neighbour
    (Kynkaanniemi et al., 2019). Two sets from one distribution score below 1.
    """
    # Imported here, since scikit-learn would slow the start of every command.
    from sklearn.metrics import pairwise_distances_chunked
    from sklearn.neighbors import NearestNeighbors

    require_at_least(1, neighbours=neighbours)
    x, y = _as_features(real, samples, least=neighbours + 1)

    def fraction_inside(points: np.ndarray, centres: np.ndarray) -> float:
        radii = NearestNeighbors(n_neighbors=neighbours).fit(centres).kneighbors()[0][:, -1]
        blocks = pairwise_distances_chunked(points, centres, working_memory=64)
        return float(np.concatenate([(block <= radii).any(axis=1) for block in blocks]).mean())

    return fraction_inside(y, x), fraction_inside(x, y)


def _as_features(real: ArrayLike, samples: ArrayLike, least: int) -> tuple[np.ndarray, np.ndarray]:
    x, y = np.array(real, np.float64), np.array(samples, np.float64)
    if x.ndim != 2 or x.shape[1:] != y.shape[1:] or min(len(x), len(y)) < least:
        raise ValueError(
            f"expected features [N, D] and [M, D], of at least {least} rows each, "
            f"given {x.shape} and {y.shape}"
        )
    return x, y
