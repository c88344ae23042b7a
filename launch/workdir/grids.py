"""Images side by side, as in a workdir's samples."""

from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from launch.data.arrays import Split


def as_image(pixels: UInt8[np.ndarray, "H W C"]) -> Image.Image:
    return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])


def grid(rows: Sequence[UInt8[np.ndarray, "_N H W C"]], gap: int) -> Image.Image:
    """Rows of images, `gap` pixels apart on grey. If not RGB, they show their first channel."""
    height, width, channels = rows[0].shape[1:]
    size = max(map(len, rows)) * (width + gap) - gap, len(rows) * (height + gap) - gap
    sheet = Image.new("RGB" if channels == 3 else "L", size, "grey")
    for row, images in enumerate(rows):
        for column, image in enumerate(images):
            sheet.paste(as_image(image), (column * (width + gap), row * (height + gap)))
    return sheet


def write_grid(samples: Split, file: BinaryIO) -> None:
    """A PNG with a row for each class."""
    rows = [samples.images[samples.labels == label] for label in np.unique(samples.labels)]
    grid(rows, gap=2).save(file, "PNG")
