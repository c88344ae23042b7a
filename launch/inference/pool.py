"""A heap of images, read a part at a time, and the little that choosing among them needs."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from bda_jax.heads.batches import concatenated
from bda_jax.metrics import copies
from launch.configs.choice import Choice
from launch.data import arrays, sources, splits, whole_sets
from launch.data.arrays import Images, Source
from launch.data.examples import Description
from launch.data.pixels import Pixels, taken
from launch.data.preparation import Survey
from launch.data.remarks import Remarks
from launch.features import encoders, near_copies
from launch.runtime.batches import ahead
from launch.runtime.console import UserError, notice
from launch.workdir.record import Record

EXISTING_LABELS_HELP = "Start from the labels that the source has, in class folders or a table."
_WHERE = "The images"
_FEWEST_AT_ONCE = 64
_USUAL_PART, _PARTS_PER_SET = 1024, 32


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
        prepared: All the pixels by then, which lie on disk if they are many.
    """

    def __init__(self, images: Images, chosen: Choice, like: Description | None = None) -> None:
        self.images = images = arrays.decoded_for(images, like.form) if like else images
        self.config = config = chosen.config

        def described(survey: Survey) -> Description:
            shape = survey.shape(config.image_size, config.max_image_size)
            return like or Description((), (), (), shape, survey.pixel_range(max(shape[:2])), "")

        side = config.image_size or config.max_image_size
        like, _, self.faults = whole_sets.of_readable(described, images, _WHERE, len(images), side)
        if like is None:
            raise UserError("\n".join(["No image can be read:", *self.faults.values()]))
        whole_sets.is_stored(len(images) * math.prod(like.image_shape))  # Refuses a small disk.
        self.record = Record.new(chosen, like)
        self.vectors, self.groups = np.zeros((0, 1), np.float32), np.arange(len(self))
        self.prepared: Pixels = np.zeros((0, *like.image_shape), np.uint8)
        self.embedding_size, self._remarks = 0, Remarks()

    def __len__(self) -> int:
        return len(self.images)

    def picture(self, row: int, side: int) -> np.ndarray:
        """In its own proportions, with no side longer than `side`."""
        survey = Survey(arrays.take(self.images, [row]), _WHERE)
        return survey.like(survey.shape(0, side), self.record.data.pixel_range)[0]

    def pixels(self, rows: Sequence[int], set_size: int = 0) -> Pixels:
        """Black for an image that cannot be read. With a large `set_size`, they are stored."""
        form, images = self.record.data.form, arrays.take(self.images, rows)
        skipped = {at for at, row in enumerate(rows) if row in self.faults}
        found = whole_sets.readable(images, form, _WHERE, self._remarks, set_size, skipped)
        if found.faults:
            self.faults = self.faults | {rows[at]: cause for at, cause in found.faults.items()}
        black, places = np.zeros((1, *form.shape), np.uint8), np.zeros(len(rows), int)
        places[found.rows] = 1 + np.arange(len(found.rows))
        return taken(
            black if found.result is None else np.concatenate([black, found.result]), places
        )

    def _parts(self) -> Iterator[Pixels]:
        """They begin small, so that the first vectors come soon."""
        first, most = 0, max(_USUAL_PART, len(self) // _PARTS_PER_SET)
        while rows := range(len(self))[first:][: min(max(first, _FEWEST_AT_ONCE), most)]:
            yield self.pixels(rows, len(self))
            first += len(rows)

    def encode(self, on_progress: Callable[[int], object]) -> None:
        """Fill `vectors` in the order of the rows, while the next part is decoded; then the rest.

        `on_progress` is told the number of each chunk's images. No tokens are held.
        """
        encoder = encoders.encoder_of(self.config, self.record.task)
        assert isinstance(encoder, encoders.TokenEncoder) and encoder.backbone.pooled
        size, whole, parts, layouts = max(_FEWEST_AT_ONCE, encoder.round_size), None, [], []
        for pixels in ahead(self._parts()):
            parts.append(pixels)
            of_part = encoders.Tokens(encoder, pixels, lambda tokens: tokens)
            for first in range(0, len(pixels), size):
                tokens = of_part[np.arange(len(pixels))[first : first + size]]
                vectors, done = tokens.pooled[:, -1, 0], len(self.vectors)
                if tokens.embedding is not None:
                    self.embedding_size = tokens.embedding.shape[1]
                    vectors = np.hstack([vectors, tokens.embedding])
                if whole is None:
                    whole = np.empty((len(self), vectors.shape[1]), np.float32)
                whole[done : done + len(vectors)] = vectors
                self.vectors = whole[: done + len(vectors)]
                layouts.append(copies.layouts_of(encoder.backbone.pooled(tokens)))
                on_progress(len(vectors))
        self._remarks.announce(_WHERE)
        self.prepared = np.concatenate(parts)
        self.groups = near_copies.by_layouts(self.prepared, concatenated(layouts), self.config)
