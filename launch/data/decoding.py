"""Encoded images, read as a viewer shows them, and only a few at a time."""

import contextlib
import functools
import importlib.util
import io
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Shaped
from PIL import ExifTags, Image, ImageCms, ImageMode, ImageOps, UnidentifiedImageError
from tqdm import tqdm

from launch.data import dicom, extras, tiffs
from launch.data.arrays import BANDS_SINCE, TAGS_SINCE, VIEWER_SINCE, Bands, Images, Pictures
from launch.runtime.console import UserError

# Pillow only recognises these, or hands them to another program.
_NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
_HEIF_SUFFIXES = ".heic", ".heics", ".heif", ".heifs", ".hif"
_QUARTER_TURNS = 5, 6, 7, 8  # EXIF's orientations that swap the sides.
_PIXELS_AT_ONCE = 1 << 27
_ROWS_AT_ONCE = 256
_WHITE, _GREY = (255, 255, 255), (128, 128, 128)
_NEARLY_WHITE = 224

Result = TypeVar("Result")


class Header(NamedTuple):
    """What a file says before it is decoded.

    Pillow reads grey of more than 8 bits whole (`is_deep`), but only colour's upper 8. TIFFs are
    read whole.
    """

    size: tuple[int, int]
    channels: int
    is_deep: bool
    is_truncated: bool = False
    has_frames: bool = False
    remark: str = ""


class _Damaged(UserError):
    """One file cannot be decoded."""


@functools.cache
def _formats() -> list[str]:
    if importlib.util.find_spec("pillow_heif"):
        importlib.import_module("pillow_heif").register_heif_opener()
    Image.init()
    return [name for name in Image.ID if name not in _NOT_DECODED]


@functools.cache
def _suffixes() -> tuple[str, ...]:
    formats = {*_formats(), "MPO"}  # The JPEG reader opens MPO files.
    known = (suffix for suffix, name in Image.registered_extensions().items() if name in formats)
    return *known, *_HEIF_SUFFIXES, *dicom.SUFFIXES


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_suffixes())


def may_be_dicom(path: Path) -> bool:
    """Whether a file is not named as an image of another format."""
    return path.suffix.lower() in dicom.SUFFIXES or not is_image_name(path.name)


def is_image(path: Path) -> bool:
    """By its name, or for DICOM by its content, since scanners name their files in many ways."""
    if not may_be_dicom(path):
        return True
    is_dicom = is_image_name(path.name) or (path.name != "DICOMDIR" and dicom.has_prefix(path))
    return is_dicom and not dicom.is_other_object(path)


def needs_extra(name: str) -> bool:
    return name.lower().endswith(_HEIF_SUFFIXES) and "HEIF" not in _formats()


@contextlib.contextmanager
def _opened(pictures: Pictures, row: int) -> Iterator[Any]:
    """A Pillow image, or `Bands`."""
    place, decoder = pictures.places[row], pictures.decoder
    try:
        if isinstance(file := pictures.open(row), Image.Image | np.ndarray):
            yield Bands(np.atleast_3d(file)) if isinstance(file, np.ndarray) else file.copy()
            return
        with file:
            if dicom.is_dicom(file):
                yield dicom.read(file, place, decoder)
            elif decoder >= BANDS_SINCE and (bands := tiffs.read_bands(file, place, decoder)):
                yield bands
            else:
                with Image.open(file, formats=_formats()) as image:
                    yield image
    except UserError:
        raise
    except Image.DecompressionBombError as error:
        raise _Damaged(f"{place} is too large. {str(error).partition(', could')[0]}.") from None
    except UnidentifiedImageError:
        if needs_extra(place):
            raise UserError(f"{place} is a HEIC image. {extras.how_to_install()}") from None
        raise _Damaged(f"{place} is empty, damaged or not an image.") from None
    except Exception as error:  # The decoders' errors share no base class.
        raise _Damaged(f"{place} cannot be read as an image: {str(error).strip()}.") from None


def _has_deep_colour(image: Any, decoder: int) -> bool:
    """Whether the file has 16 bits where Pillow gives 8."""
    settings = str([tile[3] for tile in getattr(image, "tile", ())])
    if decoder < TAGS_SINCE:
        return ";16" in settings
    if image.format == "JPEG2000":
        image.fp.seek(0)
        # The SIZ segment gives the first component's depth, less one.
        return image.fp.read(1 << 16).partition(b"\xff\x4f\xff\x51")[2][38:39] == b"\x0f"
    return ";16" in settings or (image.format == "PPM" and "65535" in settings)


def header(pictures: Pictures, row: int) -> Header:
    with _opened(pictures, row) as image:
        if isinstance(image, Bands):
            height, width, bands = image.pixels.shape
            is_deep = image.pixels.dtype != np.uint8
            return Header((height, width), bands, is_deep, False, image.has_frames, image.remark)
        mode = ImageMode.getmode(image.mode)
        is_deep = np.dtype(mode.typestr).itemsize > 1
        # PNG's own getexif decodes the pixels, and a TIFF's size is upright already.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        turned = orientation in _QUARTER_TURNS and image.format != "TIFF"
        return Header(
            size=image.size if turned else image.size[::-1],
            channels=1 if mode.basemode == "L" else 3,
            is_deep=is_deep,
            is_truncated=not is_deep and _has_deep_colour(image, pictures.decoder),
            # A camera's JPEG holds its preview as a second frame.
            has_frames=image.format != "MPO" and getattr(image, "is_animated", False),
        )


@functools.lru_cache(16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is broken or of another mode, which viewers ignore too."""
    with contextlib.suppress(ImageCms.PyCMSError):
        profiles = io.BytesIO(profile), ImageCms.createProfile("sRGB")
        modes = mode, mode.replace("CMYK", "RGB")
        return ImageCms.buildTransform(*profiles, *modes, flags=ImageCms.Flags.NOCACHE)
    return None


def _background(image: Image.Image, decoder: int) -> tuple[int, int, int]:
    """Return white, or grey for an RGBA image that would vanish on white. Black shows on both."""
    rgba = np.asarray(image)
    opacity, is_light = rgba[..., 3], rgba[..., :3].min(axis=2) >= _NEARLY_WHITE
    is_mostly_light = opacity[is_light].sum() > opacity[~is_light].sum()
    return _GREY if is_mostly_light and decoder >= VIEWER_SINCE else _WHITE


def applies_profiles(decoder: int) -> bool:
    """Whether a decoder converts an image with a colour profile to sRGB."""
    return decoder >= TAGS_SINCE


def description(decoder: int) -> str:
    """Say in prose how a decoder turns a transparent image, and a DICOM file, into 8-bit pixels."""
    background = "white"
    if decoder >= VIEWER_SINCE:
        background = (
            f"white, or on the grey {_GREY} if the pixels whose R, G and B are all at least "
            f"{_NEARLY_WHITE} hold more than half of the sum of alpha"
        )
    return (
        "Before it is resized, an image with transparency is converted to RGBA and put, with "
        f"Pillow's Image.alpha_composite, on {background}. {dicom.description(decoder)}"
    )


def _shown(image: Any, side: int, decoder: int) -> tuple[np.ndarray, bool]:
    image.draft(None, (max(4 * side, 512),) * 2)
    ImageOps.exif_transpose(image, in_place=True)
    mode, profile = ImageMode.getmode(image.mode), image.info.get("icc_profile")
    if np.dtype(mode.typestr).itemsize > 1:
        return np.asarray(image)[..., None], False
    image = image.convert("RGBA") if image.has_transparency_data or image.mode == "P" else image
    if profile and applies_profiles(decoder) and (transform := _to_srgb(profile, image.mode)):
        image = transform.apply(image)
    if transparent := image.mode == "RGBA" and image.getextrema()[3][0] < 255:
        background = Image.new("RGBA", image.size, _background(image, decoder))
        image = Image.alpha_composite(background, image)
    return np.atleast_3d(image.convert("L" if mode.basemode == "L" else "RGB")), transparent


def pixels(pictures: Pictures, row: int, side: int) -> tuple[Shaped[np.ndarray, "H W C"], bool]:
    """An image upright, in grey, RGB or all its bands, and whether it had transparency.

    A JPEG far larger than `side` is decoded at a fraction of its size.
    """
    with _opened(pictures, row) as image:
        is_decoded = isinstance(image, Bands)
        found = (image.pixels, False) if is_decoded else _shown(image, side, pictures.decoder)
    if found[0].dtype.kind == "f" and not np.isfinite(found[0]).all():
        raise _Damaged(f"{pictures.places[row]} has a NaN or infinite pixel.")
    return found


def progress(count: int, is_shown: bool = True) -> tqdm:
    hidden = None if is_shown else True  # None hides it where there is no terminal.
    return tqdm(total=count, desc="Reading", unit="image", delay=2, leave=False, disable=hidden)


def attempts(
    work: Callable[[int], Result], rows: Sequence[int], largest: int = 0
) -> tuple[dict[int, Result], dict[int, str]]:
    """Return `work(row)` by row, and for each damaged file the cause instead.

    It takes one core, or several if the `largest` image's pixels are given.
    """

    def attempt(row: int) -> Result | _Damaged:
        try:
            return work(row)
        except _Damaged as error:
            return error

    threads = max(min(os.cpu_count() or 1, 8, _PIXELS_AT_ONCE // largest), 1) if largest else 1
    # Pillow warns of odd metadata and of large images, neither of which harms the pixels.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(threads) as pool:
        found = dict(zip(rows, (pool.map if threads > 1 else map)(attempt, rows), strict=True))
    results = {row: x for row, x in found.items() if not isinstance(x, _Damaged)}
    return results, {row: str(x) for row, x in found.items() if row not in results}


def faults(images: Images) -> dict[int, str]:
    """Why each file that cannot be decoded cannot, by its row."""
    if not isinstance(images, Pictures):
        return {}
    causes: dict[int, str] = {}
    with progress(len(images)) as bar:
        for first in range(0, len(images), _ROWS_AT_ONCE):
            rows = range(len(images))[first : first + _ROWS_AT_ONCE]
            causes |= attempts(lambda row: pixels(images, row, side=1)[1], rows)[1]
            bar.update(len(rows))
    return causes


def refusal(parts: Sequence[Images], first: str) -> UserError:
    """After the `first` damaged file, try all the others, so that they can be mended in one go."""
    causes = [cause for part in parts for cause in faults(part).values()]
    lines = [f"{len(causes):,} images cannot be used:", *causes] if causes[1:] else [first]
    return UserError("\n".join(lines))
