"""A heap of images, read a few at a time, and the little that choosing among them needs of each."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from bda_jax.metrics import copies
from launch.configs.choice import Choice
from launch.data import arrays, decoding, sources, splits
from launch.data.arrays import Images, Source
from launch.data.examples import Description, Pixels
from launch.data.preparation import Survey
from launch.features import encoders
from launch.runtime.console import UserError, notice
from launch.workdir.grids import as_image
from launch.workdir.record import Record

_THUMBNAIL = 32, 32


def existing_labels(source: str, chosen: Choice) -> Source | None:
    """Those that the source has. One folder of images is no class."""
    try:
        found = sources.read(source, splits.columns_of(chosen.config))
    except UserError as error:
        if splits.columns_of(chosen.config).named.keys() - {"file"}:
            raise
        notice(f"Starting without labels. {str(error).splitlines()[0]}")
        return None
    if len({x for raw in found.splits.values() for x in raw.labels.ravel().tolist()}) < 2:
        return None
    notice(f"Starting from these labels, unless --noexisting_labels:\n{sources.summary(found)}")
    return found


class Pool:
    """Images in the form of `like`, or else in the one that suits them all.

    Attributes:
        faults: Why a row cannot be read. It grows while they are encoded.
        vectors: The last layer's class token of each image so far, and any embedding after it.
        groups: Of near copies, once all are encoded.
    """

    def __init__(self, images: Images, chosen: Choice, like: Description | None = None) -> None:
        self.images = images = arrays.decoded_for(images, like.form) if like else images
        self.config = chosen.config
        self.faults = decoding.faults(images, decoding.header)
        if len(self.faults) == len(images):
            raise UserError("\n".join(["No image can be read:", *self.faults.values()]))
        if like is None:
            survey = self._survey([row for row in range(len(self)) if row not in self.faults])
            shape = survey.shape(self.config.image_size, self.config.max_image_size)
            like = Description((), (), (), shape, survey.pixel_range(max(shape[:2])), "")
        self.record = Record.new(chosen, like)
        self.vectors, self.groups = np.zeros((0, 1), np.float32), np.arange(len(self))
        self.embedding_size = 0

    def __len__(self) -> int:
        return len(self.images)

    def _survey(self, rows: list[int]) -> Survey:
        return Survey(arrays.take(self.images, rows), "The images")

    def picture(self, row: int, side: int) -> np.ndarray:
        """In its own proportions, with no side longer than `side`."""
        survey = self._survey([row])
        return survey.like(survey.shape(0, side), self.record.data.pixel_range)[0]

    def pixels(self, rows: list[int]) -> Pixels:
        """Black for an image that cannot be read."""
        like = self.record.data
        pixels = np.zeros((len(rows), *like.image_shape), np.uint8)
        if not (places := [at for at, row in enumerate(rows) if row not in self.faults]):
            return pixels
        some = [rows[at] for at in places]
        try:
            pixels[places] = self._survey(some).like(like.image_shape, like.pixel_range)
        except UserError:
            if not (faults := decoding.faults(arrays.take(self.images, some))):
                raise
            self.faults = self.faults | {some[at]: cause for at, cause in faults.items()}
            return self.pixels(rows)
        return pixels

    def encode(self, on_chunk: Callable[[np.ndarray, Pixels], object]) -> None:
        """Fill `vectors` in the order of the rows, and then `groups`. No tokens are kept."""
        encoder = encoders.encoder_of(self.config, self.record.task)
        assert isinstance(encoder, encoders.TokenEncoder)
        pooled: Any = encoder.backbone.pooled
        whole, thumbnails = self.vectors, []

        def tokens_of(rows: np.ndarray) -> Float[np.ndarray, "B L T D"]:
            pixels = self.pixels(rows.tolist())
            tokens = encoders.Tokens(encoder, pixels, lambda tokens: tokens)[np.arange(len(rows))]
            vectors = tokens.pooled[:, -1, 0]
            if tokens.embedding is not None:
                self.embedding_size = tokens.embedding.shape[1]
                vectors = np.hstack([vectors, tokens.embedding])
            nonlocal whole
            if len(whole) == 0:
                whole = np.empty((len(self), vectors.shape[1]), np.float32)
            whole[rows] = vectors
            self.vectors = whole[: rows[-1] + 1]
            for image in map(as_image, pixels):
                image.thumbnail(_THUMBNAIL)
                thumbnails.append(np.atleast_3d(np.asarray(image)))
            on_chunk(rows, pixels)
            return pooled(tokens)

        by_tokens = copies.token_copies(_OnDemand(len(self), tokens_of))
        if self.config.near_copies:
            self.groups = copies.joined(by_tokens, copies.pixel_copies(np.stack(thumbnails)))
        else:
            self.groups = copies.exact_copies(np.stack(thumbnails))


class _OnDemand:
    def __init__(self, count: int, read: Callable[[np.ndarray], np.ndarray]) -> None:
        self._count, self._read = count, read

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self._read(rows)
