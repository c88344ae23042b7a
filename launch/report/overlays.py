"""Maps drawn over images: as a folder of files, and as a report's cards."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from launch.data import arrays, decoding
from launch.data.arrays import Images, Pictures
from launch.data.examples import Examples, Pixels
from launch.inference.trained import Trained
from launch.runtime.console import UserError
from launch.runtime.storage import replacing
from launch.workdir.grids import as_image


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"--maps must be a new or empty folder, and {folder} is not.")


def write(folder: Path, trained: Trained, source: Images, prepared: Pixels) -> None:
    """ID.png for each image, at its own size. One of over 8 bits is shown as it was prepared."""
    taken, maps = set(), trained.maps(prepared)
    source = arrays.decoded_for(source, trained.record.data.form)
    for row, name in enumerate(arrays.ids_of(source)):
        is_file = isinstance(source, Pictures)
        pixels = decoding.pixels(source, row, 1 << 30)[0] if is_file else source[row]  # type: ignore[arg-type, index]
        if pixels.dtype != np.uint8:
            pixels = np.asarray(as_image(prepared[row]).resize(pixels.shape[1::-1]))
        # A table's id can lead out of the folder, or be given twice.
        name = "/".join(part for part in name.split("/") if part.strip("."))
        name += f".{row}" * (name.casefold() in taken)
        taken.add(name.casefold())
        with replacing(folder / f"{name}.png") as file:
            Image.fromarray(trained.overlay(pixels, maps[row])).save(file, "PNG")


def cards(
    trained: Trained, shown: Examples, train: Examples, labels: np.ndarray | None = None
) -> list[dict[str, Any]]:
    """Each image's overlay and nearest training images, if the model has those."""
    if not (trained.has_maps and len(shown)):
        return [{}] * len(shown)
    return [
        {"overlay": trained.overlay(image, values), "nearest": train.take(rows[rows >= 0])}
        for image, values, rows in zip(
            shown.images, *trained.explain(shown.images, labels), strict=True
        )
    ]
