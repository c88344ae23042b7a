"""From uint8 images to a model's inputs: as a pure function, and row by row on the host."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt8, UInt64
from tqdm import tqdm

from bda_jax.heads.batches import concatenated
from bda_jax.heads.fit import Inputs
from launch.configs import RunConfig, Task
from launch.configs.one_pass import Backbone
from launch.data import feed, limits
from launch.data.pixels import Pixels, digests_of
from launch.features import cache
from launch.runtime import devices, hosts
from launch.runtime.batches import Batched, ahead
from launch.runtime.console import notice

_CPU_BATCH = 2
"""Images for each device or thread. A larger batch is no faster, and its padding costs time."""
_BYTES_PER_PIXEL = 4096
"""Of an accelerator's memory for each pixel of a batch: 200 MB for an image of 224 pixels."""
_MOST_GROWTH = 8
"""Of `config.batch_size`, on one accelerator."""
_BATCHES_PER_THREAD, _MOST_IN_A_ROUND = 8, 2048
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

    def share(self, images: Pixels) -> None:
        """There is no work to divide."""

    def transient(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class Computed(NamedTuple):
    """Each image's tokens as a batch of one, and whether there was room to keep them."""

    tokens: list[Any]
    is_kept: bool


def full_batch_size(batch_size: int, resolution: int) -> int:
    """Return the images in a backbone's batch that keeps this process's devices busy.

    An accelerator takes `batch_size` times a power of two that suits its memory.
    """
    if not devices.has_accelerator():
        return min(batch_size, _CPU_BATCH * jax.local_device_count())
    room = (devices.memory_limit() or 0) // (batch_size * resolution**2 * _BYTES_PER_PIXEL)
    growth = min(1 << max(room.bit_length() - 1, 0), _MOST_GROWTH)
    return batch_size * growth * jax.local_device_count()


class TokenEncoder:
    """A frozen backbone. An image goes through it once, if the cache or the memory has room.

    Attributes:
        round_size: How many images to give it at a time, to keep the devices busy.
    """

    def __init__(self, backbone: Backbone, task: Task, batch_size: int, resolution: int) -> None:
        self.backbone, self._task, self._batch_size = backbone, task, batch_size
        self._full_size = full_batch_size(batch_size, resolution)
        busy = min(devices.busy_threads(), -(-batch_size // _CPU_BATCH))
        self._threads = max(busy, devices.dispatches_in_flight())
        at_once = self._full_size * self._threads
        self.round_size = at_once * min(_BATCHES_PER_THREAD, -(-_MOST_IN_A_ROUND // at_once))
        self._identity = _ENTRY_VERSION, backbone.identity, task.image_shape
        self._cache = cache.TokenCache(self._identity)
        self._remembered: dict[int, Any] = {}
        self._is_transient = self._has_said_full = False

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
        missing = _first_rows(tokens.digests, self._are_missing(tokens.digests))
        with self._progress(len(missing)) as bar:
            for rows, pixels in ahead((x, images[x]) for x in _cut(missing, self.round_size)):
                computed = self.computed(pixels, tokens.digests[rows])
                if not computed.is_kept:
                    self._say_full(len(images), computed.tokens[0])
                    break
                bar.update(len(rows))
        return tokens

    def share(self, images: Pixels) -> None:
        """Divide among a run's processes the images whose tokens any of them lacks.

        All must call it, and each keeps all the tokens, as far as it has room.
        """
        if not hosts.are_sharing():
            return
        digests = digests_of(images)
        missing = _first_rows(digests, hosts.in_any(self._are_missing(digests)))
        size = max(self._full_size * self._threads, _READ_AT_ONCE) * jax.process_count()
        with self._progress(len(missing)) as bar:
            for rows in _cut(missing, size):
                own = rows[hosts.share_of(np.arange(len(rows)))]
                made = self.computed(images[own], digests[own]) if len(own) else Computed([], True)
                records = np.array([cache.as_record(tokens) for tokens in made.tokens])
                shares = zip(*map(hosts.arrays_of_each, (digests[own], records)), strict=True)
                is_kept = made.is_kept
                for sent, received in shares:
                    # On a shared disk, their sender has written them.
                    for at in np.flatnonzero(self._are_missing(sent)):
                        is_kept &= self._keep(int(sent[at]), cache.from_record(received[at, ...]))
                if not all(hosts.of_each(is_kept)):
                    break
                bar.update(len(rows))

    @contextlib.contextmanager
    def transient(self) -> Iterator[None]:
        """Inside, the cache is only read, and new tokens are held in memory until the end."""
        before = self._remembered, self._is_transient
        self._remembered, self._is_transient = dict(self._remembered), True
        try:
            yield
        finally:
            self._remembered, self._is_transient = before

    def _progress(self, count: int) -> tqdm:
        hidden = self._is_transient or None  # None hides it where there is no terminal.
        return tqdm(total=count, desc="Tokens", unit="image", delay=2, disable=hidden)

    def _are_missing(self, digests: UInt64[np.ndarray, " N"]) -> Bool[np.ndarray, " N"]:
        if not self._is_transient:
            self._cache.claim(digests.tolist())
        is_remembered = np.isin(digests, np.array([*self._remembered], np.uint64))
        return ~(np.array(self._cache.holds(digests.tolist()), bool) | is_remembered)

    def _say_full(self, count: int, one: Any) -> None:
        if not self._has_said_full:
            notice(
                f"The tokens of {count:,} images take {limits.gigabytes(count * _bytes_of(one))}, "
                f"and the cache is full. The rest are computed again at each pass, by every "
                f"process. A larger {cache.BOUND_VARIABLE} spares that."
            )
        self._has_said_full = True

    def known(self, digest: int) -> Any:
        """Return an image's tokens as a batch of one, or None if they were not kept."""
        found = self._remembered.get(digest)
        return self._cache.get(digest) if found is None else found

    def computed(self, images: UInt8[np.ndarray, "N H W C"], digests: np.ndarray) -> Computed:
        """Run the backbone, and keep the tokens."""
        batched, _, weights = self._network
        # A few images would be mostly padding in a full batch.
        are_few = 4 * len(images) <= self._full_size
        size = min(self._batch_size, self._full_size) if are_few else self._full_size
        whole = batched.joined(weights, images, size)
        tokens = [whole[at : at + 1] for at in range(len(images))]
        kept = [self._keep(*entry) for entry in zip(digests.tolist(), tokens, strict=True)]
        return Computed(tokens, all(kept))

    def _keep(self, digest: int, tokens: Any) -> bool:
        """Put them in the cache, or else in memory, and return whether there was room."""
        if not self._is_transient and self._cache.put(digest, tokens):
            return True
        if self._is_transient or len(self._remembered) * _bytes_of(tokens) < _REMEMBERED_BYTES:
            self._remembered[digest] = tokens
        return digest in self._remembered


def _bytes_of(tokens: Any) -> int:
    return sum(part.nbytes for part in jax.tree.leaves(tokens))


def _first_rows(digests: np.ndarray, is_wanted: Bool[np.ndarray, " N"]) -> Int[np.ndarray, " M"]:
    """Return the first row of each wanted image, in order."""
    firsts = np.unique(digests, return_index=True)[1]
    return np.sort(firsts[is_wanted[firsts]])


def _cut(rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (rows[first : first + size] for first in range(0, len(rows), size))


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
        chunks = _cut(rows, max(_READ_AT_ONCE, self._encoder.round_size))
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
    if (backbone := config.make_backbone(task)) is None:
        return PixelEncoder()
    resolution = getattr(config, "resolution", max(task.image_shape[:2]))
    return TokenEncoder(backbone, task, config.batch_size, resolution)
