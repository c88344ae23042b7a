"""Scientific TIFFs, of which Pillow would read only three bands, or only 8 bits."""

import importlib.util
import logging
import math
from typing import BinaryIO

import numpy as np
import tifffile
from PIL import Image, TiffImagePlugin

from launch.data import extras
from launch.data.arrays import TAGS_SINCE, Bands
from launch.runtime.console import UserError

# It logs odd metadata once for each file. What harms the pixels is checked here.
tifffile.logger().setLevel(logging.CRITICAL)

_PILLOW_GREYS = {"bool", "uint8", "uint16", "int16", "int32", "float32"}
_MIN_IS_WHITE, _CMYK = 0, 5


def _axes(series: tifffile.TiffPageSeries) -> str:
    """tifffile's letters: Y and X, S or C for bands, and others for frames."""
    if series.axes != "QYX":
        return series.axes
    # A bare 3-D array. The bands are the axis beside a square, or else the shorter end.
    first, middle, last = series.shape
    return "YXC" if middle != last and (first == middle or last < first) else "CYX"


def _is_opacity(band: np.ndarray) -> bool:
    """GDAL and tifffile mark any fourth band as alpha. True alpha is mostly clear or opaque."""
    return band.dtype.kind == "u" and np.isin(band, (0, np.iinfo(band.dtype).max)).mean() > 0.5


def _as_shown(image: np.ndarray, page: tifffile.TiffPage) -> np.ndarray:
    """By the tags. GDAL's missing pixels take the darkest level of the rest, to add no range."""
    if "GDAL_NODATA" in page.tags:
        value = np.array(float(page.tags.valueof("GDAL_NODATA")))
        missing = np.isnan(image) | np.isclose(image, value, rtol=1e-6, atol=0)
        image = np.where(missing, 0 if missing.all() else image[~missing].min(), image)
    white = 2**page.bitspersample - 1 if image.dtype.kind == "u" else 1
    if page.photometric == _MIN_IS_WHITE:
        image = white - image
    elif page.photometric == _CMYK and image.shape[2] == 4:
        light = (white - image[..., :3]) * (1 - image[..., 3:] / white)
        image = (light if white == 1 else light.round()).astype(image.dtype)
    orientation = page.tags.valueof("Orientation", 1)
    image = image.swapaxes(0, 1) if orientation > 4 else image
    image = image[::-1] if orientation in (3, 4, 7, 8) else image
    return image[:, ::-1] if orientation in (2, 3, 6, 7) else image


def read_bands(file: BinaryIO, place: str, decoder: int) -> Bands | None:
    """None for any file that Pillow reads as well."""
    is_tiff = file.read(4) in TiffImagePlugin.PREFIXES
    file.seek(0)
    if not is_tiff:
        return None
    reads_tags = decoder >= TAGS_SINCE
    with tifffile.TiffFile(file) as tiff:
        series, planes = tiff.series[0], (tiff.imagej_metadata or {}).get("images", 0)
        if planes * series.keyframe.size > sum(x.size for x in tiff.series) and reads_tags:
            raise ValueError("it is cut short")  # tifffile only logs this, and gives what is left.
        page, axes, dtype = series.keyframe, _axes(series), series.dtype.name
        count = math.prod(n for axis, n in zip(axes, series.shape, strict=True) if axis in "SC")
        colours = page.samplesperpixel - len(page.extrasamples)
        has_alpha = any(page.extrasamples) and count == page.samplesperpixel == colours + 1
        has_tags = page.photometric == _MIN_IS_WHITE or "GDAL_NODATA" in page.tags
        is_grey = count == 1 and dtype in _PILLOW_GREYS
        is_colour = count == colours and page.photometric > 1 and dtype == "uint8"
        if is_colour or (is_grey and (not (reads_tags and has_tags) or series.dtype.itemsize == 1)):
            return None
        if Image.MAX_IMAGE_PIXELS and series.size > 6 * Image.MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError(f"It has {series.size:,} values")
        try:
            array = series.asarray()
        except (ImportError, ValueError):
            if importlib.util.find_spec("imagecodecs") or page.compression == 1:
                raise
            if not reads_tags:
                return None
            raise UserError(f"{place} is a compressed TIFF. {extras.how_to_install()}") from None
        order = sorted(range(len(axes)), key=lambda at: "YXCS".find(axes[at]))
        sides = (array.shape[axes.index(axis)] for axis in "YX")
        frames = array.transpose(order).reshape(-1, *sides, count)
        if has_alpha and _is_opacity(frames[0, ..., -1]):
            return None
        return Bands(_as_shown(frames[0], page) if reads_tags else frames[0], len(frames) > 1)
