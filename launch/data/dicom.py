"""DICOM files: their pixels as a viewer shows them, and their patients as groups."""

import contextlib
import hashlib
import importlib.util
import logging
import warnings
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from jaxtyping import Shaped

from launch.data import extras, intensities, limits
from launch.data.arrays import Bands, Pictures, Source
from launch.runtime.console import UserError, notice

SUFFIXES = ".dcm", ".dicom"

logging.getLogger("pydicom").disabled = True  # It quotes the values that it objects to.


def is_dicom(file: BinaryIO) -> bool:
    has_prefix = file.read(132)[128:] == b"DICM"
    file.seek(0)
    return has_prefix


def may_be(path: Path) -> bool:
    """Scanners also name their files IM0001 or 1.2.840.1, with no suffix."""
    return path.suffix.lower() in SUFFIXES or not path.suffix[1:2].isalpha()


def _shown(stored: np.ndarray, scan: Any) -> Shaped[np.ndarray, "H W"]:
    """Rescaled, then through the first window (PS3.3, C.11), or else from darkest to lightest."""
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


def read(file: BinaryIO, place: str) -> Bands:
    """The first frame, in 8 bits."""
    if not importlib.util.find_spec("pydicom"):
        raise UserError(f"{place} is a DICOM file. {extras.how_to_install()}")
    from pydicom import dcmread, pixels

    scan = dcmread(file)
    limits.check_saved(8 * scan.Rows * scan.Columns, place)
    image = pixels.pixel_array(scan, index=0)
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        image = pixels.apply_color_lut(image, scan)[..., :3]
        image = intensities.to_bytes(image, (0, np.iinfo(image.dtype).max))
    elif image.ndim == 3:
        image = intensities.to_bytes(image, (0, 2**scan.BitsStored - 1))
    else:
        image = _shown(image, scan)[..., None]
    return Bands(image, int(scan.get("NumberOfFrames") or 1) > 1)


def _patient(path: Path) -> str:
    """A digest, since a group's name may be saved in a table."""
    if may_be(path):
        # A file that cannot be read is named when it is decoded.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            scan = importlib.import_module("pydicom").dcmread(path, stop_before_pixels=True)
            if name := str(scan.get("PatientID") or scan.get("PatientName") or ""):
                return hashlib.sha256(name.encode()).hexdigest()
    return ""


def with_patients(source: Source) -> Source:
    """Patients as the groups, unless there are groups, or anonymising left one name for all."""
    splits, patients = {}, set()
    for split, raw in source.splits.items():
        if raw.groups is not None or not isinstance(raw.images, Pictures):
            return source
        patients.update(own := [_patient(Path(place)) for place in raw.images.places])
        splits[split] = raw._replace(groups=np.array(own))
    if len(patients - {""}) < 2:
        return source
    notice("Each patient's DICOM images are kept together. config.group_column=none parts them.")
    return source._replace(splits=splits)
