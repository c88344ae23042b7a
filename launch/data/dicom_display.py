"""From a grey DICOM frame's stored values to what a viewer shows (PS3.3, C.11).

pydicom's own functions read only top-level tags, overflow in long lookup tables, and refuse empty
tags and narrow windows.
"""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, UInt8

from launch.data import intensities

DESCRIPTION = (
    "For a grey frame, take the rescale's tags from PixelValueTransformationSequence and the "
    "window's from FrameVOILUTSequence, in the first item of PerFrameFunctionalGroupsSequence or "
    "else of SharedFunctionalGroupsSequence, or else take them from the top level. Use a tag's "
    "first value or item, and count an empty tag as absent. Rescale: x is the stored value's entry "
    "in ModalityLUTSequence, or else stored * RescaleSlope + RescaleIntercept, where a slope that "
    "is absent or 0 is 1 and an absent intercept is 0. A table has LUTDescriptor[0] entries (0 "
    "means 65536), which are LUTData's 16-bit words, or its bytes if it is too short for that. A "
    "value's entry is number round(value) - LUTDescriptor[1], clipped to the table. Window: with a "
    "VOILUTSequence, y is x's entry over 2^b - 1, for the fewest bits b that hold every entry. "
    "Otherwise, with a WindowCenter c and a WindowWidth w > 0, y = (x - c + 0.5) / (w - 1) + 0.5, "
    "which for w = 1 is a step above c - 0.5; but y = 1 / (1 + exp(-4 (x - c) / w)) if "
    "VOILUTFunction is SIGMOID, and else y = (x - c) / w + 0.5 if it is LINEAR_EXACT, or w < 1, or "
    "w < 2 and some x is not whole. With neither, y runs from 0 at the least x to 1 at the "
    "greatest, apart from padding, and is 0 if those are equal. Take 1 - y for a "
    "PhotometricInterpretation of MONOCHROME1 or a PresentationLUTShape of INVERSE. The pixel is "
    "255 y, rounded (a half to even) and clipped to 0..255, but 0 for padding. Padding is any "
    "stored value that is not finite, or that lies from PixelPaddingValue to any "
    "PixelPaddingRangeLimit, or between their float forms. A padding tag or a LUTDescriptor[1] of "
    "32768 or more stands for itself less 65536, if the values that it refers to are signed. "
    "Stored values are if their type is; x is if it comes from no table, and they are or "
    "RescaleIntercept is negative."
)
_NARROW = "a DICOM window too narrow for whole numbers, which is applied as LINEAR_EXACT"
_WORD = 1 << 16


def _tags(scan: Any, macro: str) -> Any:
    """Return where the first frame has a macro's tags. Enhanced files nest them (C.7.6.16)."""
    for name in "PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence":
        if (groups := scan.get(name)) and (items := groups[0].get(macro)):
            return items[0]
    return scan


def _number(tags: Any, keyword: str) -> float | None:
    """Return a tag's first value, or None if it is absent or empty."""
    if keyword not in tags:
        return None
    try:
        element = tags[keyword]
        value = element.value[0] if element.VM > 1 else element.value
        return None if value is None or not str(value).strip() else float(value)
    except (TypeError, ValueError):
        raise ValueError(f"its {keyword} is not a number") from None


def _as_signed(value: float, is_signed: bool) -> float:
    """A tag that takes the pixels' sign is often saved without it."""
    return value - _WORD if is_signed and _WORD // 2 <= value < _WORD else value


def _entries(table: Any, scan: Any) -> Float[np.ndarray, " N"]:
    count = table.LUTDescriptor[0] % _WORD or _WORD
    if not isinstance(table.LUTData, bytes):
        return np.array(table.LUTData, float).reshape(-1)[:count]
    word = "<u2" if scan.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
    dtype = "u1" if len(table.LUTData) < 2 * count else word
    return np.frombuffer(table.LUTData, dtype)[:count].astype(float)


def _looked_up(values: np.ndarray, table: Any, scan: Any, is_signed: bool) -> np.ndarray:
    entries, first = _entries(table, scan), _as_signed(table.LUTDescriptor[1], is_signed)
    return entries[(values.round() - first).clip(0, len(entries) - 1).astype(int)]


def _padding(stored: np.ndarray, scan: Any) -> Bool[np.ndarray, "H W"]:
    """Find the pixels that only fill the frame to a rectangle (C.7.5.1.1.2)."""
    is_padding = ~np.isfinite(stored)
    for kind in "", "Float", "DoubleFloat":
        given = (_number(scan, f"{kind}PixelPadding{name}") for name in ("Value", "RangeLimit"))
        if ends := [_as_signed(x, stored.dtype.kind == "i") for x in given if x is not None]:
            is_padding |= (min(ends) <= stored) & (stored <= max(ends))
    return is_padding


def _windowed(
    values: Float[np.ndarray, "H W"], centre: float, width: float, function: str
) -> tuple[Float[np.ndarray, "H W"], str]:
    """Return the levels, with black at 0 and white at 1 (C.11.2.1.2), and any remark."""
    if function == "SIGMOID":
        return (1 + np.tanh(2 * (values - centre) / width)) / 2, ""
    # LINEAR takes 1 from the width, which suits whole numbers only.
    is_narrow = width < 1 or (width < 2 and (values % 1).any())
    if function == "LINEAR_EXACT" or is_narrow:
        return (values - centre) / width + 0.5, "" if function == "LINEAR_EXACT" else _NARROW
    if width == 1:
        return (values > centre - 0.5).astype(float), ""
    return (values - centre + 0.5) / (width - 1) + 0.5, ""


def shown(stored: np.ndarray, scan: Any) -> tuple[UInt8[np.ndarray, "H W"], str]:
    """Return the pixels as `DESCRIPTION` says, and any remark for the user."""
    is_padding, is_signed = _padding(stored, scan), stored.dtype.kind != "u"
    values = np.where(is_padding, 0, stored).astype(float)
    rescale = _tags(scan, "PixelValueTransformationSequence")
    if tables := rescale.get("ModalityLUTSequence"):
        values, is_signed = _looked_up(values, tables[0], scan, is_signed), False
    else:
        intercept = _number(rescale, "RescaleIntercept") or 0
        values = values * (_number(rescale, "RescaleSlope") or 1) + intercept
        is_signed |= intercept < 0

    window, remark = _tags(scan, "FrameVOILUTSequence"), ""
    centre, width = _number(window, "WindowCenter"), _number(window, "WindowWidth")
    if (tables := window.get("VOILUTSequence")) and tables[0].get("LUTData"):
        # Tables often claim more bits than they use.
        bits = int(_entries(tables[0], scan).max()).bit_length()
        levels = _looked_up(values, tables[0], scan, is_signed) / max(2**bits - 1, 1)
    elif centre is not None and width is not None and width > 0:
        function = str(window.get("VOILUTFunction") or "").strip().upper()
        levels, remark = _windowed(values, centre, width, function)
    else:
        real = values if is_padding.all() else values[~is_padding]
        levels = (values - real.min()) / (np.ptp(real) or 1)

    shape = scan.get("PresentationLUTShape")
    if scan.PhotometricInterpretation == "MONOCHROME1" or shape == "INVERSE":
        levels = 1 - levels
    return intensities.to_bytes(np.where(is_padding, 0, levels), (0, 1)), remark
