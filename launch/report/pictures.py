"""Arrays of pixels as pictures and data URIs."""

import base64
import io

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from launch.workdir.grids import as_image, grid

_LONGEST_SIDE = 96
_LONGEST_SIDE_TO_JUDGE = 256


def data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _png(image: Image.Image) -> str:
    content = io.BytesIO()
    image.save(content, "PNG")
    return data_uri(content.getvalue(), "png")


def thumbnail(pixels: UInt8[np.ndarray, "H W C"]) -> str:
    """An image that is not RGB shows its first channel."""
    image = as_image(pixels)
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return _png(image)


def signed(values: Float[np.ndarray, "H W"]) -> str:
    """From red, for the most negative, through white to blue."""
    scaled = values[..., None] / (np.abs(values).max() or 1)
    ink = np.where(scaled > 0, [37, 99, 168], [196, 69, 60])
    return thumbnail(np.round(255 + np.abs(scaled) * (ink - 255)).astype(np.uint8))


def enlarged(pixels: UInt8[np.ndarray, "H W C"]) -> str:
    """Large enough to judge a label by. A photograph is a JPEG, in a tenth of the bytes."""
    if max(pixels.shape[:2]) <= _LONGEST_SIDE:
        return thumbnail(pixels)
    image, content = as_image(pixels), io.BytesIO()
    image.thumbnail((_LONGEST_SIDE_TO_JUDGE, _LONGEST_SIDE_TO_JUDGE))
    image.save(content, "JPEG", quality=88)
    return data_uri(content.getvalue(), "jpeg")


def mosaic(tiles: UInt8[np.ndarray, "N H W C"], columns: int) -> str:
    return _png(grid([tiles[at : at + columns] for at in range(0, len(tiles), columns)], gap=1))
