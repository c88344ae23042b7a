"""Grey DICOM images as decoders before `arrays.VIEWER_SINCE` showed them, for their models."""

from typing import Any

import numpy as np
from jaxtyping import UInt8

from launch.data import intensities


def shown(stored: np.ndarray, scan: Any) -> UInt8[np.ndarray, "H W"]:
    """Apply the top-level rescale and window with pydicom, or else stretch all the pixels."""
    from pydicom import pixels

    values = pixels.apply_modality_lut(stored, scan).astype(float)
    ends = values.min(), max(values.max(), values.min() + 1e-9)
    if scan.get("VOILUTSequence") or scan.get("WindowWidth"):
        # The output's range depends on several tags, so two extremes go through it too.
        given = np.append(values, (-1e9, 1e9))
        given = given.round().astype(int) if scan.get("VOILUTSequence") else given
        shown = pixels.apply_voi_lut(given, scan)
        values, ends = shown[:-2].reshape(values.shape), (float(shown[-2]), float(shown[-1]))
    is_inverted = scan.PhotometricInterpretation == "MONOCHROME1"
    return intensities.to_bytes(values, (ends[1], ends[0]) if is_inverted else ends)


DESCRIPTION = (
    "A grey frame goes through pydicom.pixels.apply_modality_lut. If the file has a VOILUTSequence "
    "or a WindowWidth, append -1e9 and 1e9 to the values, round them to integers if it has the "
    "former, and call apply_voi_lut: the two appended results are black and white. Otherwise the "
    "least and the greatest value are. MONOCHROME1 swaps the two. Map them linearly to 0 and 255, "
    "round and clip."
)
