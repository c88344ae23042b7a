"""What another program needs to know to use an exported model as `launch.predict` does."""

from typing import Any

import numpy as np

from launch.inference.trained import Trained

_PREPARATION = (
    "With Pillow: call draft(None, (draft_side, draft_side)), apply the EXIF orientation, convert "
    "any ICC profile to sRGB, and put transparent pixels on white. Map pixels of over 8 bits "
    "linearly from pixel_range to 0..255, rounded and clipped. Resize the whole image to "
    "image_shape with Image.resize (bicubic, antialiased; no crop or padding), each band alone "
    "unless it is RGB. Last, convert to mode: L is 0.299 R + 0.587 G + 0.114 B, and RGB repeats "
    "grey. A null mode keeps the bands."
)
_NOVELTY = "An image is novel if novelty > novelty_threshold. A null threshold is never reached."


def describe(trained: Trained) -> dict[str, Any]:
    """Return the metadata, as JSON's types. It names no file, path or group."""
    data, threshold = trained.record.data, trained.reference.novelty_threshold
    own = trained.rules()
    return {
        "image_shape": data.image_shape,
        "mode": {1: "L", 3: "RGB"}.get(data.image_shape[2]),
        "draft_side": max(4 * max(data.image_shape[:2]), 512),
        "pixel_range": data.pixel_range,
        "preparation": _PREPARATION,
        "novelty_threshold": None if threshold in (None, np.inf) else float(threshold),
        **own,
        "rules": f"{_NOVELTY} {own.get('rules', '')}".strip(),
    }
