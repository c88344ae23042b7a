"""A map, drawn over its image."""

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from launch.workdir.grids import as_image

_INK, _OPACITY = (255, 40, 0), 160
_CONTRAST = 1.25


def drawn(
    pixels: UInt8[np.ndarray, "H W ..."], values: Float[np.ndarray, "h w"], floor: float
) -> UInt8[np.ndarray, "H W 3"]:
    """Red where the map is above `floor`. A peak that is only just above it stays faint."""
    heat = (values - floor) / (max(values.max(), _CONTRAST * floor) - floor or 1)
    image = as_image(np.atleast_3d(pixels)).convert("RGB")
    small = Image.fromarray(heat.astype(np.float32))
    heat = np.asarray(small.resize(image.size, Image.Resampling.BILINEAR))
    image.paste(_INK, mask=Image.fromarray((_OPACITY * np.clip(heat, 0, 1)).astype(np.uint8)))
    return np.asarray(image)
