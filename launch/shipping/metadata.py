"""What another program needs to know to use an exported model as `launch.predict` does."""

from typing import Any

import numpy as np

from launch.data import decoding, intensities
from launch.data.arrays import ImageForm
from launch.inference.trained import Trained

_PREPARATION = (
    "With Pillow: call draft(None, (draft_side, draft_side)) and apply the EXIF orientation. If "
    "applies_icc_profile is true, convert a colour image from any ICC profile to sRGB. Map pixels "
    "of over 8 bits linearly from pixel_range to 0..255, rounded and clipped. Refuse such an image "
    "if it leaves pixel_range by more than half of that range's width, and an image of 8 bits "
    "unless takes_8_bits is true. Resize the whole image to image_shape with Image.resize "
    "(bicubic, antialiased; no crop or padding), each band alone unless it is RGB. Last, convert "
    "to mode: L is 0.299 R + 0.587 G + 0.114 B, and RGB repeats grey. A null mode keeps the bands."
)
_NOVELTY = "An image is novel if novelty > novelty_threshold. A null threshold is never reached."


def of_images(form: ImageForm) -> dict[str, Any]:
    """Return the part of the metadata that says how a file becomes the model's input."""
    return {
        "image_shape": form.shape,
        "mode": {1: "L", 3: "RGB"}.get(form.shape[2]),
        "draft_side": max(4 * max(form.shape[:2]), 512),
        "applies_icc_profile": decoding.applies_profiles(form.decoder),
        "pixel_range": form.pixel_range,
        "takes_8_bits": form.pixel_range in intensities.STANDARD_RANGES,
        "preparation": f"{_PREPARATION} {decoding.description(form.decoder)}",
    }


def describe(trained: Trained) -> dict[str, Any]:
    """Return the metadata, as JSON's types. It names no file, path or group."""
    threshold, own = trained.reference.novelty_threshold, trained.rules()
    return {
        **of_images(trained.record.data.form),
        "novelty_threshold": None if threshold in (None, np.inf) else float(threshold),
        **own,
        "rules": f"{_NOVELTY} {own.get('rules', '')}".strip(),
    }
