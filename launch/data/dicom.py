"""DICOM files: which are images, and their first frames in 8 bits."""

import contextlib
import importlib.util
import logging
import warnings
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from launch.data import dicom_display, extras, former_dicom, intensities, limits
from launch.data.arrays import VIEWER_SINCE, Bands
from launch.runtime.console import UserError

SUFFIXES = ".dcm", ".dicom", ".ima"

# The tags (0008,0000), (0008,0005), (0008,0008) and (0008,0016), which begin no other image.
_FIRST_TAGS = tuple(bytes([8, 0, element, 0]) for element in (0x00, 0x05, 0x08, 0x16))
_NO_PICTURES = "Segmentation", "Spectroscopy"

logging.getLogger("pydicom").disabled = True  # It quotes the values that it objects to.


def _start(file: BinaryIO) -> bytes:
    start = file.read(132)
    file.seek(0)
    return start


def is_dicom(file: BinaryIO) -> bool:
    """Whether a file that is meant as an image is DICOM. Old scanners write no preamble."""
    start = _start(file)
    return start[128:] == b"DICM" or start.startswith(_FIRST_TAGS)


def has_prefix(path: Path) -> bool:
    """Whether a file says that it is DICOM. Scanners also use names like IM0001 and 1.2.840.1."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return _start(file)[128:] == b"DICM"
    return False


def read_tags(path: Path, *keywords: str) -> dict[str, str]:
    """Return those of the tags that a file has. One that cannot be read is named when decoded."""
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        with path.open("rb") as file:
            if not is_dicom(file):
                return {}
            pydicom = importlib.import_module("pydicom")
            scan = pydicom.dcmread(
                file, stop_before_pixels=True, force=True, specific_tags=keywords
            )
        scan.update(scan.file_meta)
        return {name: str(scan.get(name) or "").strip() for name in keywords if name in scan}
    return {}


def is_other_object(path: Path) -> bool:
    """Whether a DICOM file is a report, an index, a segmentation or the like, and no picture."""
    tags = read_tags(path, "SOPClassUID", "MediaStorageSOPClassUID", "Rows")
    if not (kind := tags.get("SOPClassUID") or tags.get("MediaStorageSOPClassUID")):
        return False
    from pydicom import uid

    name = uid.UID(kind).name
    # An image without its rows is damaged, which must be said.
    return any(word in name for word in _NO_PICTURES) or not ("Rows" in tags or "Image" in name)


def _first_frame(scan: Any) -> np.ndarray:
    from pydicom import encaps, pixels, uid

    syntax = scan.file_meta.TransferSyntaxUID
    if not any(f"{kind}PixelData" in scan for kind in ("", "Float", "DoubleFloat")):
        raise ValueError("it has no pixels")
    if syntax == uid.JPEGExtended12Bit and scan.BitsStored > 8:
        # pydicom reads these only with a plugin that the formats extra lacks.
        with contextlib.suppress(RuntimeError):
            return pixels.pixel_array(scan, index=0)
        import imagecodecs

        count = int(scan.get("NumberOfFrames") or 1)
        frame = imagecodecs.jpeg8_decode(
            encaps.get_frame(scan.PixelData, 0, number_of_frames=count)
        )
        spare = 16 - scan.BitsStored
        return (frame << spare).view(np.int16) >> spare if scan.PixelRepresentation else frame
    try:
        return pixels.pixel_array(scan, index=0)
    except RuntimeError:  # It lists the plugins that failed.
        raise ValueError(
            f"its pixels, in {syntax.name}, are damaged or have no decoder. Save it uncompressed"
        ) from None


def read(file: BinaryIO, place: str, decoder: int) -> Bands:
    """Return the first frame, in 8 bits."""
    if not importlib.util.find_spec("pydicom"):
        raise UserError(f"{place} is a DICOM file. {extras.how_to_install()}")
    from pydicom import dcmread, pixels, uid

    scan = dcmread(file, force=True)
    if "Rows" not in scan:
        raise ValueError("it is a DICOM file without an image, such as a report")
    if not scan.file_meta.get("TransferSyntaxUID"):
        is_implicit = scan.original_encoding[0]
        syntax = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
        scan.file_meta.TransferSyntaxUID = syntax
    limits.check_saved(8 * scan.Rows * scan.Columns, place)
    image, has_frames = _first_frame(scan), int(scan.get("NumberOfFrames") or 1) > 1
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        image = pixels.apply_color_lut(image, scan)[..., :3]
        return Bands(intensities.to_bytes(image, (0, np.iinfo(image.dtype).max)), has_frames)
    if image.ndim == 3:
        return Bands(intensities.to_bytes(image, (0, 2**scan.BitsStored - 1)), has_frames)
    if decoder < VIEWER_SINCE:
        with contextlib.suppress(Exception):  # What its release refused is shown as it is today.
            return Bands(former_dicom.shown(image, scan)[..., None], has_frames)
    image, remark = dicom_display.shown(image, scan)
    return Bands(image[..., None], has_frames, remark)


def description(decoder: int) -> str:
    """Say in prose what `read` does."""
    grey = dicom_display.DESCRIPTION if decoder >= VIEWER_SINCE else former_dicom.DESCRIPTION
    return (
        "A DICOM file gives its first frame, pydicom.pixels.pixel_array(scan, index=0), which is "
        "brought to 8 bits here and not by pixel_range. Colour is mapped linearly from 0..2^"
        "BitsStored - 1 to 0..255 and rounded, and PALETTE COLOR likewise from the whole range of "
        f"the type that apply_color_lut returns. {grey}"
    )
