"""Near copies as format 3 found them, which decided its splits. Change nothing here."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import scipy
from jaxtyping import ArrayLike, Bool, Float, Int, Real, UInt8

Planes = Float[np.ndarray, "B h w"]
Rows = Int[np.ndarray, " B"]

_NEIGHBOURS = 12  # The last of these is taken to show another object.
_LARGEST = 16  # A chain of near copies stops at this many distinct images.


def former_pixel_copies(images: UInt8[np.ndarray, "N H W C"]) -> Int[np.ndarray, " N"]:
    """A group for each image. It joins other encodings, exposures and framings, and mirror images.

    Candidates come from the lowest 8 x 8 frequencies, partly whitened by the set's own spectrum.
    """
    groups = _firsts(_hashes(images))
    distinct = np.unique(groups)
    if len(distinct) < 3 or min(images.shape[1:3]) < 8:
        return _joined(groups)
    # Small images are many, and quick to reduce again, so only large ones' thumbnails are kept.
    small: np.ndarray = images
    if images[0].size > 2**14:
        small = _thumbnails(images, np.arange(len(images)))[..., None]
    spectra = np.concatenate([_spectra(_thumbnails(small, c)) for c in _chunks(distinct, 1024)])
    spectra /= (spectra.std(axis=0) + 1e-3) ** 0.75
    spectra /= np.sqrt(np.einsum("nij,nij->n", spectra, spectra) + 1e-12)[:, None, None]
    even, odd = spectra.transpose(1, 0, 2)  # A mirror changes the sign of the odd frequencies.
    pairs, ratios, further = _candidates(even, odd)

    def shared(a: Rows, b: Rows) -> Float[np.ndarray, "B 2"]:
        fixed, moving = _thumbnails(small, distinct[a]), _thumbnails(small, distinct[b])
        mirrored = np.sum(odd[a] * odd[b], axis=1) < 0
        moving[mirrored] = moving[mirrored, :, ::-1]
        moving = _aligned(fixed, moving)
        return np.stack([_agreement(fixed, moving, lag).mean(axis=1) for lag in (1, 3)], axis=1)

    def are_copies(batch: Rows) -> Bool[np.ndarray, " B"]:
        # Agreement must be 7 standard errors. Smooth images have only the coarse kind, which is
        # more often high by chance.
        chance = 7 / np.sqrt([np.prod(np.minimum(images.shape[1:3], 32) - lag) for lag in (1, 3)])
        scores = shared(*pairs[batch].T)
        passed = scores > np.maximum(chance, [0, 0.62])
        # It must also pass the further neighbours', which have any common background, and by more
        # if the pair does not stand out among them.
        ceiling = scores - chance * ([0.7, 0.2] + ratios[batch, None] * [0.9, 1.6])
        for ends in pairs[batch].T:
            if (left := passed.any(axis=1)).any():
                passed[left] &= shared(ends[left], further[ends[left]]) < ceiling[left]
        same = passed[:, 0] | passed[:, 1]
        for n in np.flatnonzero(~same & (ratios[batch] < 0.02)):
            same[n] = _saved_again(images[distinct[pairs[batch[n]]]])
        return same

    return _joined(groups, _linked(len(images), distinct[pairs], are_copies))


def _joined(*groupings: Int[ArrayLike, " N"]) -> Int[np.ndarray, " N"]:
    """The finest grouping that splits none of the given groups, numbered by first appearance."""
    firsts = np.stack([_firsts(grouping) for grouping in groupings])
    count = firsts.shape[1]
    edges = firsts.ravel(), np.tile(np.arange(count), len(firsts))
    graph = scipy.sparse.coo_array((np.ones(firsts.size), edges), (count, count))
    components = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
    return np.unique(_firsts(components), return_inverse=True)[1]


def _hashes(arrays: np.ndarray) -> Int[np.ndarray, " N"]:
    return np.fromiter((hash(array.tobytes()) for array in arrays), np.int64)


def _linked(
    count: int, pairs: Int[np.ndarray, "P 2"], are_copies: Callable
) -> Int[np.ndarray, " N"]:
    """Kruskal's algorithm on the pairs, likeliest first. It checks only those that could merge."""
    sets, failures = scipy.cluster.hierarchy.DisjointSet(), 0

    def may_merge(a: int, b: int) -> bool:
        sets.add(a)
        sets.add(b)
        return not sets.connected(a, b) and sets.subset_size(a) + sets.subset_size(b) <= _LARGEST

    waiting = (n for n in range(len(pairs)) if may_merge(*pairs[n].tolist()))
    # Once fewer than one pair in 16 has passed for a long while, few copies are left.
    while failures < 100 + count / 50 and (batch := list(islice(waiting, 32))):
        accepted = pairs[batch][are_copies(np.array(batch))]
        failures = max(failures + len(batch) - 16 * len(accepted), 0)
        for a, b in accepted.tolist():
            if may_merge(a, b):
                sets.merge(a, b)
    groups = np.arange(count)
    groups[list(sets)] = [sets[row] for row in sets]
    return groups


def _firsts(keys: ArrayLike) -> Int[np.ndarray, " N"]:
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first[inverse]


def _chunks(rows: Rows, size: int) -> Iterator[Rows]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


def _leaves(points: Float[np.ndarray, "N D"], rows: Rows, random: Any) -> Iterator[Rows]:
    """Of a random-projection tree, split at medians."""
    if len(rows) <= 256:
        yield rows
        return
    start, end = points[random.choice(rows, 2, replace=False)]
    for half in np.array_split(rows[np.argsort(points[rows] @ (end - start))], 2):
        yield from _leaves(points, half, random)


def _candidates(even: Float[np.ndarray, "N D"], odd: Float[np.ndarray, "N E"]) -> tuple:
    """Pairs [P, 2] by rising ratio, their ratios, and each row's further neighbour.

    The distance is 1 - even . even - |odd . odd|, which a mirror leaves alone. The ratio is a
    pair's distance over that to the nearer of its further neighbours (Lowe's ratio test).
    """
    count, k = len(even), min(_NEIGHBOURS, len(even) - 1)
    nearest, distances = np.full((count, k), -1, np.int32), np.full((count, k), np.inf, np.float32)
    leaves = [np.arange(count)]
    if count > 3000:  # Four trees take the place of the exact search.
        points, random = np.hstack([even, abs(odd)]), np.random.default_rng(0)
        leaves = [leaf for _ in range(4) for leaf in _leaves(points, leaves[0], random)]
    for rows in leaves:
        e, o = even[rows], odd[rows]
        within = 1 - e @ e.T - abs(o @ o.T)
        np.fill_diagonal(within, np.inf)
        best = np.argpartition(within, k - 1)[:, :k]
        known = (rows[best, None] == nearest[rows, None]).any(axis=2)
        found = np.where(known, np.inf, np.take_along_axis(within, best, 1))
        both = np.hstack([distances[rows], found])
        order = np.argsort(both)[:, :k]
        nearest[rows] = np.take_along_axis(np.hstack([nearest[rows], rows[best]]), order, 1)
        distances[rows] = np.take_along_axis(both, order, 1)
    distances = distances.clip(1e-6)
    ratios = distances / np.minimum(distances[:, -1:], distances[nearest, -1])
    first, rank = np.nonzero((ratios < 0.85) & (np.arange(count)[:, None] < nearest))
    order = np.argsort(ratios[first, rank])
    first, rank = first[order], rank[order]
    return np.stack([first, nearest[first, rank]], axis=1), ratios[first, rank], nearest[:, -1]


def _thumbnails(images: Real[np.ndarray, "N H W C"], rows: Rows) -> Planes:
    """Grey, and averaged down to at most 32 pixels a side."""
    _, height, width, channels = images.shape
    down, across = (_pooling(side, min(side, 32)) for side in (height, width))
    across = across.repeat(channels, axis=1).T / channels
    chunks = (images[c].astype(np.float32) for c in _chunks(rows, 1 + 2**17 // images[0].size))
    return np.concatenate([down @ c.reshape(len(c), height, -1) @ across for c in chunks])


def _spectra(planes: Planes) -> Float[np.ndarray, "B 2 32"]:
    down, across = (
        scipy.fft.dct(np.eye(side, dtype=np.float32), axis=0)[:8] for side in planes.shape[1:]
    )
    spectra = across @ (down @ planes).mT / planes[0].size
    spectra[:, 0, 0] = 0
    return np.stack([spectra[:, ::2], spectra[:, 1::2]], axis=1).reshape(len(planes), 2, -1)


@cache
def _blur(side: int, scale: float) -> Float[np.ndarray, "side side"]:
    return scipy.ndimage.gaussian_filter1d(
        np.eye(side, dtype=np.float32), scale * side / 32, axis=0
    )


def _blurred(planes: Planes, scale: float) -> Planes:
    return _blur(planes.shape[1], scale) @ planes @ _blur(planes.shape[2], scale).T.copy()


def _band(planes: Planes, scale: float) -> Planes:
    """One band of frequencies, over its local contrast, so that exposure does not matter."""
    band = _blurred(planes, scale) - _blurred(planes, 2.7 * scale)
    return band / np.sqrt(_blurred(band**2, 3 * scale) + 0.1)


def _sampled(planes: Planes, points: Float[np.ndarray, "B 2 P"]) -> Float[np.ndarray, "B P"]:
    """Bilinear, and NaN outside. Points are in [-1/2, 1/2]."""
    count, height, width = planes.shape
    y = ((points[:, 0] + 0.5) * height - 0.5).clip(0, height - 1.001)
    x = ((points[:, 1] + 0.5) * width - 0.5).clip(0, width - 1.001)
    top, left, flat = np.floor(y), np.floor(x), planes.ravel()
    corner = (top * width + left).astype(int) + height * width * np.arange(count)[:, None]
    upper, lower = (
        flat[n] + (x - left) * (flat[n + 1] - flat[n]) for n in (corner, corner + width)
    )
    return np.where((abs(points) < 0.5).all(axis=1), upper + (y - top) * (lower - upper), np.nan)


def _aligned(fixed: Planes, moving: Planes) -> Planes:
    """`moving` under the affine map that best fits `fixed`: Lucas-Kanade, from coarse to fine."""
    count, height, width = fixed.shape
    y, x = np.meshgrid(*((np.arange(s) + 0.5) / s - 0.5 for s in (height, width)), indexing="ij")
    grid = np.stack([y, x, np.ones_like(x)], dtype=np.float32)
    affine = np.tile(np.eye(2, 3, dtype=np.float32), (count, 1, 1))
    for scale, steps in (2, 4), (1, 4):
        target, source = _band(fixed, scale), _band(moving, scale)
        points = grid[:, ::2, ::2].reshape(3, -1)
        slopes = np.stack(np.gradient(target, 1 / height, 1 / width, axis=(1, 2)), axis=1)
        jacobian = (slopes[..., ::2, ::2].reshape(count, 2, 1, -1) * points).reshape(count, 6, -1)
        solver = np.linalg.inv(jacobian @ jacobian.mT + 10 * np.eye(6, dtype=np.float32)) @ jacobian
        for _ in range(steps):
            error = _sampled(source, affine @ points) - target[:, ::2, ::2].reshape(count, -1)
            affine -= 1.3 * (solver @ np.nan_to_num(error)[..., None]).reshape(count, 2, 3)
    return _sampled(moving, affine @ grid.reshape(3, -1)).reshape(fixed.shape)


def _agreement(a: Planes, b: Planes, lag: int) -> Float[np.ndarray, "B P"]:
    """1 where the mixed differences have one sign, -1 where they differ, and 0 where one is flat.

    Signs give a strong outline no more weight than faint texture; bars and stripes have none.
    """
    a, b = (planes[:, lag:] - planes[:, :-lag] for planes in (a, b))
    a, b = ((planes[..., lag:] - planes[..., :-lag]).reshape(len(planes), -1) for planes in (a, b))
    return np.sign(a * b, where=(abs(a) > 0.01) & (abs(b) > 0.01), out=np.zeros_like(a))


def _saved_again(pair: UInt8[np.ndarray, "2 H W C"]) -> bool:
    """For digits and drawings, which are mostly flat: do the pixels agree wherever both vary?"""
    top, left = (max(side - 128, 0) // 2 for side in pair.shape[1:3])
    a, b = pair[:, None, top : top + 128, left : left + 128].mean(axis=-1)
    votes = _agreement(a, b, 1)
    cast = np.count_nonzero(votes)
    return bool(votes.sum() > max(cast / 4, 5 * cast**0.5))


def _pooling(size: int, cells: int) -> Float[np.ndarray, "cells size"]:
    """Each cell's mean, in which a patch counts by its overlap."""
    edges, starts = np.linspace(0, size, cells + 1)[:, None], np.arange(size)
    overlaps = np.minimum(edges[1:], starts + 1) - np.maximum(edges[:-1], starts)
    return (overlaps.clip(0) * cells / size).astype(np.float32)
