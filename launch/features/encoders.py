"""From uint8 images to a model's inputs: as a pure function, and row by row on the host."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, UInt8
from tqdm import tqdm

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


class TokenEncoder:
    """A frozen backbone. An image goes through it once, if the cache or the memory has room."""

    def __init__(self, backbone: Backbone, task: Task, batch_size: int) -> None:
        self.backbone, self._task, self._batch_size = backbone, task, batch_size
        self._threads = min(devices.busy_threads(), -(-batch_size // _CPU_BATCH))
        self._identity = backbone.identity, task.image_shape
        self._cache = TokenCache(self._identity)
        self._remembered: dict[int, np.ndarray] = {}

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

    def __call__(self, images: UInt8[ArrayLike, "N H W C"]) -> Array:
        batched, weights, _ = self._network
        return self.backbone.summary(jax.jit(batched.function)(weights, images))

    def inputs(self, images: Pixels) -> Inputs:
        return self.tokens(images, self.backbone.summary)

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
                if not self.computed(images[rows], tokens.digests[rows])[1]:
                    break
                bar.update(len(rows))
        return tokens

    @property
    def _size(self) -> int:
        on_cpu = min(self._batch_size, _CPU_BATCH * jax.local_device_count())
        return self._batch_size if devices.has_accelerator() else on_cpu

    def known(self, digest: int) -> np.ndarray | None:
        found = self._remembered.get(digest)
        return self._cache.get(digest) if found is None else found

    def computed(self, images: Pixels, digests: np.ndarray) -> tuple[np.ndarray, bool]:
        """The images' tokens, and whether they were kept."""
        batched, _, weights = self._network
        tokens, is_kept = batched.joined(weights, images, self._size), True
        for digest, own in zip(digests.tolist(), tokens, strict=True):
            if not self._cache.put(digest, own):
                is_kept = len(self._remembered) * own.nbytes < _REMEMBERED_BYTES
                self._remembered |= {digest: own} if is_kept else {}
        return tokens, is_kept


class Tokens:
    def __init__(
        self, encoder: TokenEncoder, images: Pixels, summary: Callable[[Any], Any]
    ) -> None:
        self._encoder, self._images, self._summary = encoder, images, summary
        self.digests = digests_of(images)

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        distinct, places = np.unique(rows, return_inverse=True)
        parts = []
        for some in np.array_split(distinct, len(distinct) // 256 + 1):
            found: Any = [self._encoder.known(digest) for digest in self.digests[some].tolist()]
            if missing := [at for at, tokens in enumerate(found) if tokens is None]:
                again, _ = self._encoder.computed(
                    self._images[some[missing]], self.digests[some[missing]]
                )
                for at, tokens in zip(missing, again, strict=True):
                    found[at] = tokens
            parts.append(self._summary(np.stack(found)))
        return np.concatenate(parts)[places]


Encoder = PixelEncoder | TokenEncoder
_loaded: dict[Any, Any] = {}


def encoder_of(config: RunConfig, task: Task) -> Encoder:
    backbone = config.make_backbone(task)
    return TokenEncoder(backbone, task, config.batch_size) if backbone else PixelEncoder()
