"""Prepared images: an array, or for a large set a view that reads rows on demand."""

import functools
import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from jaxtyping import Int, UInt8, UInt64

_CHUNK_BYTES = 1 << 24


class Part(Protocol):
    """Images of one shape. An array of rows [B] indexes them, and gives an array."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Any, /) -> np.ndarray: ...


class LazyImages:
    """Images [N, H, W, C] that stay where they are, such as on disk, until they are indexed.

    Indexing the first axis reads those rows into an array. `take` and `np.concatenate` give views,
    `np.asarray` reads them all, and NumPy's other functions refuse them.

    Args:
        places: Each image's row among those of all `parts` in turn. By default it has them all.
    """

    dtype, ndim = np.dtype(np.uint8), 4

    def __init__(
        self,
        parts: Sequence[Part],
        image_shape: Sequence[int],
        places: Int[np.ndarray, " N"] | None = None,
    ) -> None:
        self._parts, self._starts = parts, np.cumsum([0, *map(len, parts)])
        self._places = np.arange(self._starts[-1]) if places is None else places
        self.shape = (len(self._places), *image_shape)
        self.nbytes = math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> np.ndarray:
        if isinstance(rows, tuple):  # [..., 0] would give the first image.
            raise IndexError("lazy images are indexed by their rows alone")
        places = np.asarray(self._places[rows])
        shape, places = (*places.shape, *self.shape[1:]), places.ravel()
        part_of = np.searchsorted(self._starts, places, side="right") - 1
        images = np.empty((len(places), *self.shape[1:]), np.uint8)
        for number in np.unique(part_of):
            is_own = part_of == number
            own = self._parts[number][places[is_own] - self._starts[number]]
            if is_own.all():
                return own.reshape(shape)
            images[is_own] = own
        return images.reshape(shape)

    def __iter__(self) -> Iterator[UInt8[np.ndarray, "H W C"]]:
        return (image for chunk in chunks_of(self) for image in chunk)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if function is not np.concatenate or arguments[1:] or keywords:
            return NotImplemented
        (parts,) = arguments
        if len(shapes := {part.shape[1:] for part in parts}) > 1:
            raise ValueError(f"expected images of one shape, given {sorted(shapes)}")
        whole = LazyImages(list(parts), self.shape[1:])
        whole.digests = np.concatenate([digests_of(part) for part in parts])
        return whole

    @functools.cached_property
    def digests(self) -> UInt64[np.ndarray, " N"]:
        """Views inherit them, so that a set is read for them once."""
        return _hashed(self)

    def take(self, rows: np.ndarray) -> "LazyImages":
        view = LazyImages(self._parts, self.shape[1:], self._places[rows])
        if "digests" in vars(self):
            view.digests = self.digests[rows]
        return view


Pixels: TypeAlias = UInt8[Any, "N H W C"]
"""A NumPy array, or `LazyImages`."""


def taken(images: Pixels, rows: np.ndarray) -> Pixels:
    """Return those rows. Lazy images stay lazy."""
    return images.take(rows) if isinstance(images, LazyImages) else images[rows]


def chunks_of(images: Pixels) -> Iterator[UInt8[np.ndarray, "B H W C"]]:
    """Yield all the images in turn, as contiguous arrays of a few megabytes."""
    size = 1 + _CHUNK_BYTES // math.prod(images.shape[1:])
    return (np.ascontiguousarray(images[at : at + size]) for at in range(0, len(images), size))


def _hashed(images: Pixels) -> UInt64[np.ndarray, " N"]:
    hashes = (hashlib.blake2b(image.tobytes(), digest_size=8).digest() for image in images)
    return np.frombuffer(b"".join(hashes), "<u8")


def digests_of(images: Pixels) -> UInt64[np.ndarray, " N"]:
    return images.digests if isinstance(images, LazyImages) else _hashed(images)
