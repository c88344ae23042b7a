"""Single linkage: a tree of links between points, and the clusters that stand apart in it."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import scipy
from jaxtyping import Float, Int

Rows = Int[np.ndarray, " B"]
Links = Int[np.ndarray, "P 2"]

_MOST_TREES, _LINKS = 3, 20_000
_USED = 1e9
_PAIRS_PER_PARTITION = 2**22
_SMALLEST_LEAF = 128
_PARTITIONS = 4
_LEVELS = 100
_MOST_GROWTH = 1.25


def spanning_links(
    keys: Float[np.ndarray, "N D"], distances: Callable[[Rows], Float[np.ndarray, "B B"]]
) -> Int[np.ndarray, "_ 2"]:
    """Return the links of a few minimum spanning trees that share none, shortest first.

    A list of nearest neighbours never leaves a cluster that is larger than the list. A tree links
    every cluster, of any size, both within and to the nearest point outside. With three, no cluster
    hangs on one link, but a large set affords only one. Beyond 2,048 points, only those are
    compared whose `keys` share a leaf of some random-projection tree.

    Args:
        distances: From some rows to a new matrix of the distances among them.
    """
    count, random = len(keys), np.random.RandomState(0)
    num_trees = min(max(_LINKS // count, 1), _MOST_TREES)
    leaf_size = max(_PAIRS_PER_PARTITION // count, _SMALLEST_LEAF)
    found, measured = [], []
    for _ in range(1 if count <= leaf_size else _PARTITIONS):
        for rows in _leaves(keys, np.arange(count), leaf_size, random):
            within = distances(rows)
            for _ in range(num_trees):
                first, second = _dense_tree(within).T
                found.append(np.sort([rows[first], rows[second]], axis=0).T)
                measured.append(within[first, second])
                within[first, second] = within[second, first] = _USED
    links, firsts = np.unique(np.concatenate(found), axis=0, return_index=True)
    links = links[np.argsort(np.concatenate(measured)[firsts], kind="stable")]
    # Ranks give the same trees as lengths, and tell which links were taken.
    is_taken = np.zeros(len(links), bool)
    for _ in range(num_trees):
        left = np.flatnonzero(~is_taken)
        graph = scipy.sparse.coo_array((left + 1.0, links[left].T), shape=(count, count))
        is_taken[scipy.sparse.csgraph.minimum_spanning_tree(graph).data.astype(int) - 1] = True
    return links[is_taken]


def isolated_clusters(
    links: Links,
    similarities: Float[np.ndarray, " P"],
    margin: float,
    masses: Float[np.ndarray, " N"],
) -> Int[np.ndarray, " N"]:
    """Number each point by its largest cluster that stands apart, or else by itself.

    A cluster is what the links of at least some similarity connect. It stands apart if links that
    are weaker by `margin` add at most a quarter to it, and leave its total mass under 1. These
    are like the maximally stable regions of Matas et al. (2002), on a graph.
    """
    count, lag = len(masses), round(margin * _LEVELS)
    groups, of_levels = np.arange(count), []
    for level in range(math.ceil(similarities.max() * _LEVELS), 0, -1):
        loose = components(links[similarities * _LEVELS >= level], count)
        of_levels.append(loose)
        if len(of_levels) > lag:
            strict = of_levels.pop(0)
            is_stable = np.bincount(loose)[loose] <= _MOST_GROWTH * np.bincount(strict)[strict]
            is_light = np.bincount(loose, masses)[loose] < 1 - 1e-9
            groups = np.where(is_stable & is_light, strict, groups)
    return groups


def components(links: Links, count: int) -> Int[np.ndarray, " N"]:
    """Number each of `count` points by the first point that the links connect it to."""
    graph = scipy.sparse.coo_array((np.ones(len(links)), links.T), shape=(count, count))
    numbers = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
    return np.unique(numbers, return_index=True)[1][numbers]


def _leaves(
    keys: Float[np.ndarray, "N D"], rows: Rows, size: int, random: np.random.RandomState
) -> Iterator[np.ndarray]:
    """Yield the leaves of a random-projection tree, which splits the rows at medians."""
    if len(rows) <= size:
        yield rows
        return
    start, end = keys[random.choice(rows, 2, replace=False)]
    for half in np.array_split(rows[np.argsort(keys[rows] @ (end - start))], 2):
        yield from _leaves(keys, half, size, random)


def _dense_tree(distances: Float[np.ndarray, "B B"]) -> Int[np.ndarray, "_ 2"]:
    """Return the minimum spanning tree's links, by Prim's algorithm."""
    count = len(distances)
    nearest, gaps = np.zeros(count, int), np.full(count, np.inf, distances.dtype)
    is_outside, newest = np.ones(count, bool), 0
    for _ in range(count - 1):
        is_outside[newest], gaps[newest] = False, np.inf
        is_nearer = is_outside & (distances[newest] < gaps)
        nearest[is_nearer], gaps[is_nearer] = newest, distances[newest][is_nearer]
        newest = int(gaps.argmin())
    return np.column_stack([nearest, np.arange(count)])[1:]
