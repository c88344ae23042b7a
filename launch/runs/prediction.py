"""A source to a table of predictions, by batches that outlive a kill."""

import collections
import hashlib
import json
from typing import BinaryIO, NamedTuple

import jax
import numpy as np

from launch.data import arrays, further, table_writing
from launch.data.arrays import Images
from launch.data.examples import Pixels
from launch.data.slices import Slices
from launch.inference import streaming
from launch.inference.trained import Request, Trained
from launch.report.overlay_folder import OverlayFolder
from launch.runtime.console import notice
from launch.workdir import record
from launch.workdir.saved_batches import SavedBatch, SavedBatches


class _Read(NamedTuple):
    """A batch's key, and its prepared images unless its results are saved already."""

    key: str
    images: Pixels | None


def _identity(trained: Trained, request: Request) -> bytes:
    """Hash all that a row depends on but its image: the model, flags, libraries and device."""
    assert trained.workdir
    settings = record.as_json(trained.record, trained.workdir.path)
    whole = hashlib.sha256(json.dumps([settings, trained.record.choice.code(), request]).encode())
    # As they were loaded, since training may have replaced the files by now.
    for leaf in jax.tree.leaves((trained.model.network.params, trained.saved_reference)):
        whole.update(np.asarray(leaf).tobytes())
    return whole.digest()


class Prediction:
    """The predictions for all `images`, and any overlays. `where` names the images in messages."""

    def __init__(
        self,
        trained: Trained,
        request: Request,
        images: Images,
        where: str,
        saved: SavedBatches,
        overlays: OverlayFolder | None,
    ) -> None:
        self._trained, self._request, self._images = trained, request, images
        self._saved, self._overlays = saved, overlays
        self._slices = Slices(images, trained.record.data.form, where)
        self._identity, self.ids = _identity(trained, request), arrays.ids_of(images)
        self._batches: dict[str, range] = {}
        self._num_reused = 0

    def _read(self, rows: range) -> _Read:
        names = json.dumps([rows.start, self.ids[rows.start : rows.stop]]).encode()
        content = further.content_digest(self._images, rows)
        key = hashlib.sha256(self._identity + content + names).hexdigest()[:32]
        is_done = key in self._saved and (not self._overlays or self._overlays.has(key, rows))
        return _Read(key, None if is_done else self._slices.prepare(rows))

    def _score(self, rows: range, read: _Read) -> None:
        key, images = read
        self._batches[key] = rows
        if images is None:
            self._num_reused += len(rows)
            return
        table = self._trained.table(images, self._request)
        columns = {"id": self.ids[rows.start : rows.stop]} | table.columns
        if self._overlays:
            self._overlays.draw(key, self._trained, self._images, rows, images)
        self._saved[key] = SavedBatch(
            table_writing.header_text(columns), table_writing.rows_text(columns), table.counts
        )

    def score(self) -> None:
        """Compute and save each batch that is not saved yet."""
        streaming.streamed(self._trained.model, len(self.ids), self._read, self._score)
        self._slices.announce()
        if self._num_reused:
            notice(f"{self._num_reused:,} images were scored already, before the command stopped.")

    def write(self, file: BinaryIO) -> None:
        """Join the saved batches into the table, and say what they hold."""
        counts, is_ascii = collections.Counter[str](), True
        for key in self._batches:
            batch = self._saved[key]
            counts.update(batch.counts)
            is_ascii &= batch.header.isascii() and batch.rows.isascii()
        file.write(table_writing.start(is_ascii) + table_writing.encoded(batch.header))
        for key in self._batches:
            file.write(table_writing.encoded(self._saved[key].rows))
        self._trained.announce(counts, len(self.ids), self._request)

    def name_overlays(self) -> None:
        assert self._overlays
        self._overlays.finish(self._batches.items(), self.ids)
