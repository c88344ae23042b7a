"""What another program needs to know to use an exported model as `launch.predict` does."""

from typing import Any

import numpy as np

from bda_jax.metrics.uncertainty import label_set_limits
from launch.inference import uncertainty
from launch.inference.predictor import Predictor

_COVERAGES = 0.8, 0.9, 0.95, 0.99
_MAX_ERRORS = 0.01, 0.02, 0.05, 0.1
_PREPARATION = (
    "With Pillow: call draft(None, (draft_side, draft_side)), apply the EXIF orientation, convert "
    "any ICC profile to sRGB, and put transparent pixels on white. Map pixels of over 8 bits "
    "linearly from pixel_range to 0..255, rounded and clipped. Resize the whole image to "
    "image_shape with Image.resize (bicubic, antialiased; no crop or padding), each band alone "
    "unless it is RGB. Last, convert to mode: L is 0.299 R + 0.587 G + 0.114 B, and RGB repeats "
    "grey. A null mode keeps the bands."
)
_NOVELTY = "An image is novel if novelty > novelty_threshold. A null threshold is never reached."
_DECISIONS = (
    "Its label set, for a coverage, has the top class and each class whose probability is at least "
    "its entry in label_set_thresholds. It is accepted, for a max_error, if it is not novel and "
    "its top probability is at least that in accept_thresholds."
)


def describe(predictor: Predictor) -> dict[str, Any]:
    """As JSON's types. It names no file, path or group."""
    data, reference = predictor.record.data, predictor.reference
    held_out, count = reference.held_out, len(data.class_names)

    def finite(value: float | None) -> float | None:
        return None if value is None or value == np.inf else float(value)

    def least_confidence(error: float) -> float | None:
        is_known = held_out.confidence is not None
        return finite(uncertainty.least_confidence(held_out, error)) if is_known else None

    def least_probabilities(coverage: float) -> list[float]:
        known = held_out.labels, held_out.groups
        return np.exp(-label_set_limits(held_out.set_scores, count, coverage, *known)).tolist()

    of_any = {
        "image_shape": data.image_shape,
        "mode": {1: "L", 3: "RGB"}.get(data.image_shape[2]),
        "draft_side": max(4 * max(data.image_shape[:2]), 512),
        "pixel_range": data.pixel_range,
        "preparation": _PREPARATION,
        "novelty_threshold": finite(reference.novelty_threshold),
        "rules": _NOVELTY,
    }
    if predictor.finds_anomalies:
        return of_any
    return of_any | {
        "class_names": data.class_names,
        "label_set_thresholds": {level: least_probabilities(level) for level in _COVERAGES},
        "accept_thresholds": {error: least_confidence(error) for error in _MAX_ERRORS},
        "rules": f"{_NOVELTY} {_DECISIONS}",
    }
