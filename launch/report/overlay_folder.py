"""The folder of `launch.predict --maps`, whose overlays stay hidden until all are drawn."""

import glob
import json
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from launch.data import arrays, decoding
from launch.data.arrays import Images, Pictures
from launch.data.examples import Pixels
from launch.inference.trained import Trained
from launch.runtime.console import UserError
from launch.runtime.storage import replacing
from launch.workdir import saved_batches
from launch.workdir.grids import as_image


class OverlayFolder:
    """ID.png for each image, at its own size. A batch's overlays wait under its key.

    So the folder never shows one of another model, or of an image that has since changed or gone.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._hidden = folder / ".unfinished"
        self._moves_file = self._hidden / "moves.json"

    def require_empty(self, output: Path) -> None:
        """Refuse a folder that holds anything but what an unfinished command has left.

        That may include its `output`, and the hidden files beside that.
        """
        if self._moves_file.exists():  # It was killed while it gave them their names.
            for waiting, name in json.loads(self._moves_file.read_bytes()).items():
                if (self.folder / name).exists() and not (self._hidden / waiting).exists():
                    os.renames(self.folder / name, self._hidden / waiting)
            self._moves_file.unlink()
        folder, output = self.folder.resolve(), output.parent.resolve() / output.name
        own = {folder / self._hidden.name}
        if saved_batches.folder_of(output).exists():
            own |= {output, *output.parents, *output.parent.glob(f".{glob.escape(output.name)}.*")}
        if folder.exists() and (not folder.is_dir() or any(x not in own for x in folder.iterdir())):
            raise UserError(f"--maps must be a new or empty folder, and {self.folder} is not.")

    def has(self, key: str, rows: range) -> bool:
        return all((self._hidden / key / str(row)).exists() for row in rows)

    def draw(
        self, key: str, trained: Trained, source: Images, rows: range, prepared: Pixels
    ) -> None:
        """Draw those rows of `source`. An image of over 8 bits is shown as it was prepared."""
        source = arrays.decoded_for(source, trained.record.data.form)
        for row, image, values in zip(rows, prepared, trained.maps(prepared), strict=True):
            is_file = isinstance(source, Pictures)
            pixels = decoding.pixels(source, row, 1 << 30)[0] if is_file else source[row]  # type: ignore[arg-type, index]
            if pixels.dtype != np.uint8:
                pixels = np.asarray(as_image(image).resize(pixels.shape[1::-1]))
            with replacing(self._hidden / key / str(row)) as file:
                Image.fromarray(trained.overlay(pixels, values)).save(file, "PNG")

    def finish(self, batches: Iterable[tuple[str, range]], ids: Sequence[str]) -> None:
        """Give the overlays of these batches their names, and drop all others."""
        moves, taken = {}, set()
        for key, rows in batches:
            for row in rows:
                # A table's id can lead out of the folder, or be given twice.
                name = "/".join(part for part in ids[row].split("/") if part.strip("."))
                name += f".{row}" * (name.casefold() in taken)
                taken.add(name.casefold())
                moves[f"{key}/{row}"] = f"{name}.png"
        with replacing(self._moves_file) as file:
            file.write(json.dumps(moves).encode())
        for waiting, name in moves.items():
            os.renames(self._hidden / waiting, self.folder / name)
        shutil.rmtree(self._hidden)
