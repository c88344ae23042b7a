"""Groups of near copies: one picture saved again, or one object photographed again.

One rule serves pixels and tokens. Spanning trees link each image to those most like it. A cluster
of links is a group if its own links are more similar, by a margin, than those that lead out of
it. It may have any size, but a cluster that holds a whole class is that class, and no copy.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy
from jaxtyping import ArrayLike, Bool, Float, Int, UInt8

from bda_jax.metrics import alignment, linkage
from bda_jax.nets.token_features import pooling_matrix

Pixels: TypeAlias = UInt8[Any, "N H W C"]
"""An array, or a sequence that gives one for an array of rows. It is read a chunk at a time."""
Groups = Int[np.ndarray, " N"]

_MARGIN = 0.22
"""In similarity, which is about 0 for unrelated images, and 1 or more for equal ones."""
_NARROW_MARGIN, _SMALL_SHARE, _USUAL = 0.12, 0.5, 0.4
"""That margin groups up to a quarter of distinct digits or shapes, and most repeated ones."""
_SMALLEST_SIDE = 10
_NOISE_LEVELS, _MARK_FRACTION, _BLANK_DEVIATION = 20, 0.01, 2
_MOST_STRAYS = 2
_PATIENCE, _RARE = 6000, 0.005
"""Alignment ends once so many links in a row have under this fraction of clear copies."""
_FULL_DETAIL = 0.5
"""A layout's energy times its richness. Photographs have about 0.8, and digits about 0.2."""
_CHUNK_IMAGES, _CHUNK_VALUES = 64, 2**20
_MOST_THUMBNAILS = 4096


def joined(*groupings: Int[ArrayLike, " N"]) -> Groups:
    """Return the finest grouping that splits none of those given, numbered by first appearance."""
    firsts = np.stack([_firsts(grouping) for grouping in groupings])
    count = firsts.shape[1]
    links = np.column_stack([firsts.ravel(), np.tile(np.arange(count), len(firsts))])
    return np.unique(linkage.components(links, count), return_inverse=True)[1]


def is_blank(images: Pixels) -> Bool[np.ndarray, " N"]:
    """Whether each image is one colour, but for faint noise and a small mark.

    That is, 99% of it is within 20 levels of its median, and the means of that part over an 8 x 8
    grid have a deviation under 2 levels.
    """
    found = np.zeros(len(images), bool)
    down, across = (pooling_matrix(length, min(length, 8)) for length in images.shape[1:3])
    for rows in _image_chunks(images, np.arange(len(images))):
        planes = np.moveaxis(images[rows], 3, 1).astype(np.int16, order="C")
        values = np.sort(planes.reshape(*planes.shape[:2], -1), axis=2)
        planes -= values[:, :, values.shape[2] // 2, None, None]
        is_mark = (abs(planes) > _NOISE_LEVELS).any(axis=1, keepdims=True)
        is_faint = is_mark.mean(axis=(1, 2, 3)) < _MARK_FRACTION
        means = down @ np.where(is_mark[is_faint], 0, planes[is_faint]) @ across.T
        found[rows[is_faint]] = means.std(axis=(2, 3)).max(axis=1) < _BLANK_DEVIATION
    return found


def exact_copies(images: Pixels) -> Groups:
    """Group equal images."""
    return joined(_hashes(images))


def pixel_copies(images: Pixels, labels: Int[ArrayLike, " N"] | None = None) -> Groups:
    """Group exact copies, other encodings, exposures and framings, and turned or mirrored ones.

    Outlines choose the links. A link's similarity is the agreement of its images' fine detail,
    once they are aligned.

    Args:
        labels: Each image's class, or -1 for none.
    """
    return thumbnail_copies(_hashes(images), lambda rows: thumbnails_of(images, rows), labels)


def thumbnails_of(images: Pixels, rows: Int[np.ndarray, " B"]) -> Float[np.ndarray, "B S S"]:
    """Reduce some of the images to what `thumbnail_copies` compares."""
    chunks = _image_chunks(images, rows)
    return np.concatenate([alignment.thumbnails(images[chunk]) for chunk in chunks])


def thumbnail_copies(
    hashes: Int[np.ndarray, " N"],
    thumbnails_at: Callable[[np.ndarray], np.ndarray],
    labels: Int[ArrayLike, " N"] | None = None,
) -> Groups:
    """`pixel_copies` without the pixels: from their hashes, and any rows' `thumbnails_of`."""
    exact = _firsts(hashes)
    distinct = np.unique(exact)
    if len(distinct) < 3 or (side := thumbnails_at(distinct[:1]).shape[1]) < _SMALLEST_SIDE:
        return joined(exact)

    def reduced(rows: Int[np.ndarray, " B"]) -> Float[np.ndarray, "B S S"]:
        return thumbnails_at(distinct[rows])

    # Each thumbnail is needed about three times, but a large set's would not fit in memory.
    is_small = len(distinct) <= _MOST_THUMBNAILS
    thumbnails = reduced(np.arange(len(distinct))).__getitem__ if is_small else reduced
    every = _chunks(np.arange(len(distinct)), _CHUNK_IMAGES)
    outlines = alignment.Outlines(
        np.concatenate([alignment.spectra(thumbnails(rows)) for rows in every]), side
    )
    links = linkage.spanning_links(outlines.keys, outlines.distances)
    # Fewer pixels agree more often by chance, so the margin is a fixed number of standard errors.
    margin = _MARGIN * (alignment.SIDE - alignment.LAG) / (side - alignment.LAG)
    similarities = np.zeros(len(links))
    for rows in _chunks(np.arange(len(links)), _CHUNK_IMAGES):
        poses, distances = outlines.best_poses(*links[rows].T)
        fixed, moving = map(thumbnails, links[rows].T)
        moving = alignment.aligned(fixed, moving, poses)
        similarities[rows] = alignment.agreement(fixed, moving, distances)
        # Alignment takes most of the time. Once clear copies are rare, longer links have fewer.
        done = rows[-1] + 1
        latest = similarities[:done][-_PATIENCE:]
        if done >= _PATIENCE and np.mean(latest > 2 * margin) < _RARE:
            similarities[done:] = np.median(latest)
            break
    return _grouped(exact, distinct, links, similarities, margin, labels)


def token_copies(tokens: Any, labels: Int[ArrayLike, " N"] | None = None) -> Groups:
    """Group images by their `token_features` [N, L, T, D], which are read once, a chunk at a time.

    The similarity is the cosine of the later layers' layouts of patch tokens, less the set's mean
    layout, as they are or mirrored. It is scaled down for a digit or a plain shape, which has too
    little layout of its own to be told from its class.

    Any set has a few look-alikes. But if a narrower margin puts two fifths of the single images in
    groups that are small beside their class, the set is made of repeats, and that margin serves.

    Args:
        labels: Each image's class, or -1 for none.
    """
    if not len(tokens):
        return np.zeros(0, int)
    return layout_copies(layouts_of(tokens), labels)


def layouts_of(tokens: Any) -> "Layouts":
    """Reduce at least one image's tokens to what `layout_copies` compares."""
    every = _chunks(np.arange(len(tokens)), _CHUNK_IMAGES)
    parts = (_layouts(np.asarray(tokens[rows])) for rows in every)
    return Layouts(*map(np.concatenate, zip(*parts, strict=True)))


def layout_copies(reduced: "Layouts", labels: Int[ArrayLike, " N"] | None = None) -> Groups:
    """`token_copies` without the tokens."""
    hashes, layouts, richness = reduced
    exact = _firsts(hashes)
    distinct = np.unique(exact)
    if len(distinct) < 3:
        return joined(exact)
    # A mirror changes the sign of the odd frequencies.
    even, odd = (layouts[distinct, parity::2].reshape(len(distinct), -1) for parity in (0, 1))
    for half in even, odd:
        half -= half.mean(axis=0)
    energy = np.vecdot(even, even) + np.vecdot(odd, odd)
    for half in even, odd:
        half /= np.sqrt(energy + 1e-12)[:, None]

    def distances(rows: Int[np.ndarray, " B"]) -> Float[np.ndarray, "B B"]:
        return 1 - even[rows] @ even[rows].T - abs(odd[rows] @ odd[rows].T)

    links = linkage.spanning_links(even, distances)
    pairs = (chunk.T for chunk in _chunks(links, _CHUNK_IMAGES))
    cosines = np.concatenate(
        [np.vecdot(even[a], even[b]) + abs(np.vecdot(odd[a], odd[b])) for a, b in pairs]
    )
    detail = np.sqrt((energy * richness[distinct])[links].prod(axis=1))
    similarities = cosines * np.minimum(detail / _FULL_DETAIL, 1)
    clear = _grouped(exact, distinct, links, similarities, _MARGIN, labels)
    if labels is None:
        return clear
    likely = _grouped(exact, distinct, links, cosines, _NARROW_MARGIN, labels, _SMALL_SHARE)
    is_single, is_likely_copy = np.bincount(clear)[clear] == 1, np.bincount(likely)[likely] > 1
    are_repeats_usual = np.sum(is_single & is_likely_copy) > _USUAL * is_single.sum()
    return joined(clear, likely) if are_repeats_usual else clear


def _grouped(
    exact: Groups,
    distinct: Int[np.ndarray, " M"],
    links: linkage.Links,
    similarities: Float[np.ndarray, " P"],
    margin: float,
    labels: Int[ArrayLike, " N"] | None,
    largest_share: float = 1,
) -> Groups:
    """Join the `exact` groups by the rule, given links among their `distinct` images.

    A group holds less than `largest_share` of a class.
    """
    known = np.full(len(exact), -1) if labels is None else np.asarray(labels)
    if known.shape != exact.shape:
        raise ValueError(f"expected a label for each of {len(exact)} images, given {known.shape}")
    shares = _class_shares(known[distinct], _likest(links, similarities, margin, len(distinct)))
    near = np.arange(len(exact))
    masses = shares / largest_share
    near[distinct] = distinct[linkage.isolated_clusters(links, similarities, margin, masses)]
    return joined(exact, near)


def _likest(
    links: linkage.Links, similarities: Float[np.ndarray, " P"], least: float, count: int
) -> Int[np.ndarray, " M"]:
    """Return the other end of each image's best link, or itself if that is under `least`."""
    order = np.argsort(-similarities)
    best_first = links[order[similarities[order] >= least]]
    linked, places = np.unique(best_first.ravel(), return_index=True)
    likest = np.arange(count)
    likest[linked] = best_first[:, ::-1].ravel()[places]
    return likest


def _class_shares(
    labels: Int[np.ndarray, " M"], likest: Int[np.ndarray, " M"]
) -> Float[np.ndarray, " M"]:
    """Return each image's share of its class, so that a class's worth of images sums to 1.

    A class is whole without a few of its images: a stray or two in ten or more, and those whose
    `likest` image is of another class, since their labels may be wrong. Unlabelled images take the
    whole set for their class, without a tenth of it.
    """
    _, places, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    is_disputed = (labels[likest] != labels) & (labels[likest] >= 0)
    disputed = np.minimum(np.bincount(places, is_disputed), sizes // 4)
    sizes = sizes - np.minimum(sizes // 10, _MOST_STRAYS) - disputed
    return 1 / np.where(labels < 0, len(labels) - len(labels) // 10, sizes[places])


class Layouts(NamedTuple):
    hashes: Int[np.ndarray, " B"]
    layouts: Float[np.ndarray, "B 4 4 64"]
    richness: Float[np.ndarray, " B"]


def _layouts(tokens: Float[np.ndarray, "B L T D"]) -> Layouts:
    """Reduce each image's tokens to what `token_copies` compares.

    A layout [across, down, 64] is the spectrum of the patch tokens about their mean, over their
    norm, and projected at random. Richness is their effective rank, (tr G)^2 / tr G^2, less 1.
    """
    count, layers, length, width = tokens.shape
    pooling = pooling_matrix(math.isqrt(length - 1), 4)
    later = tokens[:, layers // 2 :, 1 : 1 + pooling.shape[1] ** 2].astype(np.float32)
    patches = np.kron(pooling, pooling) @ later
    patches /= np.sqrt(np.einsum("nltd,nltd->nl", patches, patches) + 1e-12)[..., None, None]
    centred = patches - patches.mean(axis=2, keepdims=True)
    gram = centred @ centred.mT
    rank = np.einsum("nltt->nl", gram) ** 2 / (np.sum(gram**2, axis=(2, 3)) + 1e-12)
    projection = np.random.default_rng(0).standard_normal((rank.shape[1], width, 64), np.float32)
    projected = (centred @ projection).sum(axis=1) / (64 * len(projection)) ** 0.5
    layouts = scipy.fft.dctn(projected.reshape(count, 4, 4, 64), axes=(1, 2), norm="ortho")
    # A ResNet's tokens, which are never negative, vary about twice as much on the same images.
    scale = np.where(patches.min(axis=(1, 2, 3)) < 0, 1, 0.5)
    richness = scale * np.maximum(rank.mean(axis=1) - 1, 0)
    return Layouts(_hashes(tokens), layouts.swapaxes(1, 2), richness)


def _hashes(arrays: Iterable[np.ndarray]) -> Int[np.ndarray, " N"]:
    return np.fromiter((hash(array.tobytes()) for array in arrays), np.int64)


def _firsts(keys: ArrayLike) -> Int[np.ndarray, " N"]:
    """Return the first row that has each row's key."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first[inverse]


def _chunks(rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


def _image_chunks(images: Pixels, rows: Int[np.ndarray, " B"]) -> Iterator[np.ndarray]:
    return _chunks(rows, 1 + _CHUNK_VALUES // math.prod(images.shape[1:]))
