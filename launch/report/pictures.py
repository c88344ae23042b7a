"""Arrays of pixels as data URIs."""

import base64
import io

import numpy as np
from jaxtyping import UInt8
from PIL import Image

_LONGEST_SIDE = 96


def data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _as_image(pixels: UInt8[np.ndarray, "H W C"]) -> Image.Image:
    return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])


def _png(image: Image.Image) -> str:
    content = io.BytesIO()
    image.save(content, "PNG")
    return data_uri(content.getvalue(), "png")


def thumbnail(pixels: UInt8[np.ndarray, "H W C"]) -> str:
    """An image that is not RGB shows its first channel."""
    image = _as_image(pixels)
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return _png(image)


def mosaic(tiles: UInt8[np.ndarray, "N H W C"], columns: int) -> str:
    """Small images in rows, a transparent pixel apart."""
    count, height, width, _ = tiles.shape
    rows = -(-count // columns)
    sheet = Image.new("RGBA", (columns * (width + 1) - 1, rows * (height + 1) - 1))
    for number, tile in enumerate(tiles):
        row, column = divmod(number, columns)
        sheet.paste(_as_image(tile), (column * (width + 1), row * (height + 1)))
    return _png(sheet)
