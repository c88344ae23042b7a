"""From uint8 images to a model's inputs: as a pure function, and row by row on the host."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, UInt8
from tqdm import tqdm

from bda_jax.heads.batches import concatenated
from bda_jax.heads.fit import Inputs
from launch.configs import RunConfig, Task
from launch.configs.one_pass import Backbone
from launch.data import feed
from launch.data.examples import Pixels, digests_of
from launch.features.cache import TokenCache
from launch.runtime import devices
from launch.runtime.batches import Batched

_CPU_BATCH = 2
"""Images for each device or thread. A larger batch is no faster, and its padding costs time."""
_BATCHES_PER_THREAD = 8
"""At a time. After each such round, the threads wait for the slowest."""
_REMEMBERED_BYTES = 200 << 20
_READ_AT_ONCE = 256
_ENTRY_VERSION = 2
"""Of what a cached entry holds: since 2, a batch of one image."""


class PixelInputs:
    """An array of rows gives those images in [-1, 1]."""

    def __init__(self, images: Pixels) -> None:
        self._images = images

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, rows: np.ndarray) -> Float[np.ndarray, "B H W C"]:
        return self._images[rows] / np.float32(127.5) - 1


class PixelEncoder:
    def __call__(self, images: UInt8[ArrayLike, "N H W C"]) -> Array:
        return feed.as_pixels(images)

    def inputs(self, images: Pixels) -> Inputs:
        return PixelInputs(images)

    def pooled(self, images: Pixels) -> Inputs | None:
        return None


class Computed(NamedTuple):
    """Each image's tokens as a batch of one, and whether there was room to keep them."""

    tokens: list[Any]
    is_kept: bool


class TokenEncoder:
    """A frozen backbone. An image goes through it once, if the cache or the memory has room."""

    def __init__(self, backbone: Backbone, task: Task, batch_size: int) -> None:
        self.backbone, self._task, self._batch_size = backbone, task, batch_size
        self._threads = min(devices.busy_threads(), -(-batch_size // _CPU_BATCH))
        self._identity = _ENTRY_VERSION, backbone.identity, task.image_shape
        self._cache = TokenCache(self._identity)
        self._remembered: dict[int, Any] = {}

    @functools.cached_property
    def _network(self) -> tuple[Batched, Any, Any]:
        # Within a process, a refit spares the loading and the compilation too.
        if _loaded.keys() != {key := (self._identity, devices.local_mesh(), self._threads)}:
            tokens, weights = self.backbone.load()
            tokens = devices.with_products_in(self._task.dtype, tokens)
            batched = Batched(lambda w, x: tokens(w, feed.as_pixels(x)), self._threads)
            _loaded.clear()
            with jax.ensure_compile_time_eval():
                _loaded[key] = batched, weights, devices.replicate(weights)
        return _loaded[key]

    def __call__(self, images: UInt8[ArrayLike, "N H W C"]) -> Any:
        batched, weights, _ = self._network
        return self.backbone.summary(jax.jit(batched.function)(weights, images))

    def inputs(self, images: Pixels) -> Inputs:
        return self.tokens(images, self.backbone.summary)

    def pooled(self, images: Pixels) -> Inputs | None:
        """The tokens in which to look for near copies, if the backbone has such."""
        return self.tokens(images, self.backbone.pooled) if self.backbone.pooled else None

    def tokens(self, images: Pixels, summary: Callable[[Any], Any]) -> Inputs:
        """An array of rows indexes them. As many as can be kept are computed now."""
        tokens = Tokens(self, images, summary)
        is_known = self._cache.claim(tokens.digests.tolist())
        is_known = np.array(is_known, bool) | np.isin(
            tokens.digests, np.array([*self._remembered], np.uint64)
        )
        distinct = np.unique(tokens.digests, return_index=True)[1]
        missing = np.sort(distinct[~is_known[distinct]])
        with tqdm(total=len(missing), desc="Tokens", unit="image", delay=2, disable=None) as bar:
            size = self._size * _BATCHES_PER_THREAD * self._threads
            for rows in (missing[first : first + size] for first in range(0, len(missing), size)):
                if not self.computed(images[rows], tokens.digests[rows]).is_kept:
                    break
                bar.update(len(rows))
        return tokens

    @property
    def _size(self) -> int:
        on_cpu = min(self._batch_size, _CPU_BATCH * jax.local_device_count())
        return self._batch_size if devices.has_accelerator() else on_cpu

    def known(self, digest: int) -> Any:
        """Return an image's tokens as a batch of one, or None if they were not kept."""
        found = self._remembered.get(digest)
        return self._cache.get(digest) if found is None else found

    def computed(self, images: Pixels, digests: np.ndarray) -> Computed:
        """Run the backbone, and keep the tokens in the cache, or else in memory."""
        batched, _, weights = self._network
        whole = batched.joined(weights, images, self._size)
        tokens, is_kept = [whole[at : at + 1] for at in range(len(images))], True
        size = sum(part.nbytes for part in jax.tree.leaves(tokens[0]))
        for digest, own in zip(digests.tolist(), tokens, strict=True):
            if self._cache.put(digest, own):
                continue
            is_kept = len(self._remembered) * size < _REMEMBERED_BYTES
            if is_kept:
                self._remembered[digest] = own
        return Computed(tokens, is_kept)


class Tokens:
    """An array of rows gives the `summary` of those images' tokens."""

    def __init__(
        self, encoder: TokenEncoder, images: Pixels, summary: Callable[[Any], Any]
    ) -> None:
        self._encoder, self._images, self._summary = encoder, images, summary
        self.digests = digests_of(images)

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, rows: np.ndarray) -> Any:
        chunks = np.array_split(rows, len(rows) // _READ_AT_ONCE + 1)
        return concatenated(self._summary(self._read(chunk)) for chunk in chunks)

    def _read(self, rows: np.ndarray) -> Any:
        digests = self.digests[rows].tolist()
        row_of = dict(zip(digests, rows, strict=True))
        found = {digest: self._encoder.known(digest) for digest in row_of}
        if missing := [digest for digest, tokens in found.items() if tokens is None]:
            again = np.array([row_of[digest] for digest in missing])
            computed = self._encoder.computed(self._images[again], self.digests[again])
            found.update(zip(missing, computed.tokens, strict=True))
        return concatenated(found[digest] for digest in digests)


Encoder = PixelEncoder | TokenEncoder
_loaded: dict[Any, Any] = {}


def encoder_of(config: RunConfig, task: Task) -> Encoder:
    backbone = config.make_backbone(task)
    return TokenEncoder(backbone, task, config.batch_size) if backbone else PixelEncoder()
