"""Programs that know only an export's metadata, against the pixels that `predict` uses."""

from pathlib import Path

import imagecodecs
import numpy as np
import onnx
import pydicom
import pytest
from PIL import Image, ImageCms
from pydicom import pixels

from launch.data import in_memory, preparation
from launch.data.arrays import DECODER, ImageForm
from launch.runtime.console import UserError
from launch.shipping import metadata, onnx_file
from tests.commands.test_dicom import FORMS, groups
from tests.format_3.sources import table, write_scan
from tests.test_docs import DEPLOYED

RANDOM = np.random.RandomState(0)
SIZE = 10, 12


def as_predict_prepares(path, form):
    return preparation.prepared_like(in_memory.gathered([Path(path)]), form, "The images")[0]


# DICOM. Each of these functions follows the sentences of `preparation`, and not the package's code.


def first(tags, name, default=None):
    value = tags.get(name)
    if isinstance(value, pydicom.multival.MultiValue | pydicom.Sequence):
        value = value[0] if len(value) else None
    return default if value is None or value == "" else value


def macro(scan, name):
    for holder in "PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence":
        if found := first(first(scan, holder, {}), name):
            return found
    return scan


def signed(value, can_be_negative):
    return value - 65536 if can_be_negative and value >= 32768 else value


def entries(lut):
    count = lut.LUTDescriptor[0] or 65536
    return np.frombuffer(lut.LUTData, "u1" if len(lut.LUTData) < 2 * count else "<u2")[:count]


def entry(lut, values, can_be_negative):
    index = np.round(values) - signed(lut.LUTDescriptor[1], can_be_negative)
    return entries(lut)[index.clip(0, len(entries(lut)) - 1).astype(int)].astype(float)


def windowed(x, c, w, function):
    if function == "SIGMOID":
        return 1 / (1 + np.exp(-4 * (x - c) / w))
    if function == "LINEAR_EXACT" or w < 1 or (w < 2 and (x % 1).any()):
        return (x - c) / w + 0.5
    return (x > c - 0.5).astype(float) if w == 1 else (x - c + 0.5) / (w - 1) + 0.5


def grey_by_todays_words(scan, stored):
    is_signed = stored.dtype.kind == "i"
    is_padding = np.zeros(stored.shape, bool)
    if (value := first(scan, "PixelPaddingValue")) is not None:
        ends = [signed(x, is_signed) for x in (value, first(scan, "PixelPaddingRangeLimit", value))]
        is_padding = (min(ends) <= stored) & (stored <= max(ends))
    rescale = macro(scan, "PixelValueTransformationSequence")
    if lut := first(rescale, "ModalityLUTSequence"):
        x, can_be_negative = entry(lut, stored.astype(float), is_signed), False
    else:
        intercept = float(first(rescale, "RescaleIntercept", 0))
        x = stored * (float(first(rescale, "RescaleSlope", 1)) or 1.0) + intercept
        can_be_negative = is_signed or intercept < 0
    window = macro(scan, "FrameVOILUTSequence")
    c, w = first(window, "WindowCenter"), first(window, "WindowWidth", 0)
    if lut := first(window, "VOILUTSequence"):
        y = entry(lut, x, can_be_negative) / (2 ** int(entries(lut).max()).bit_length() - 1)
    elif c is not None and w > 0:
        y = windowed(x, float(c), float(w), first(window, "VOILUTFunction"))
    else:
        y = (x - x[~is_padding].min()) / (np.ptp(x[~is_padding]) or np.inf)
    is_inverse = first(scan, "PresentationLUTShape") == "INVERSE"
    if scan.PhotometricInterpretation == "MONOCHROME1" or is_inverse:
        y = 1 - y
    return np.where(is_padding, 0, 255 * y)


def grey_by_former_words(scan, stored):
    values = pixels.apply_modality_lut(stored, scan).astype(float)
    black, white = values.min(), values.max()
    if "VOILUTSequence" in scan or "WindowWidth" in scan:
        longer = np.append(values, [-1e9, 1e9])
        longer = longer.round().astype(int) if "VOILUTSequence" in scan else longer
        *values, black, white = pixels.apply_voi_lut(longer, scan).astype(float)
    if scan.PhotometricInterpretation == "MONOCHROME1":
        black, white = white, black
    return (np.reshape(values, stored.shape) - black) * (255 / (white - black))


def scan_by_the_metadata(path, about):
    scan = pydicom.dcmread(path)
    stored = pixels.pixel_array(scan, index=0)
    if stored.ndim == 3:
        levels = stored * (255 / (2**scan.BitsStored - 1))
    elif "FrameVOILUTSequence" in about["preparation"]:
        levels = grey_by_todays_words(scan, stored)
    else:
        assert "apply_voi_lut" in about["preparation"]
        levels = grey_by_former_words(scan, stored)
    image = Image.fromarray(np.uint8(levels.round().clip(0, 255)))
    return np.atleast_3d(image.resize(about["image_shape"][1::-1]).convert(about["mode"]))


STORED = RANDOM.randint(700, 1400, (16, 16)).astype(np.uint16)
PADDED = np.where(np.eye(16), -2000, STORED).astype(np.int16)
RESCALE = {"RescaleSlope": 1, "RescaleIntercept": -1024}
WINDOW = {"WindowCenter": [40, 300], "WindowWidth": [400, 1500]}
SCANS = {
    "classic": (STORED, RESCALE | WINDOW),
    "enhanced": (STORED, {"SharedFunctionalGroupsSequence": groups(RESCALE, WINDOW)}),
    "inverted": (STORED, RESCALE | WINDOW | {"kind": "MONOCHROME1"}),
    "windowless": (STORED, RESCALE),
    "inverted and windowless": (STORED, {"kind": "MONOCHROME1"}),
    "frames": (np.stack([STORED, STORED.T]), RESCALE | WINDOW),
    "sigmoid": (STORED, RESCALE | WINDOW | {"VOILUTFunction": "SIGMOID"}),
    "colour": (RANDOM.randint(65536, size=(16, 16, 3)).astype(np.uint16), {"kind": "RGB"}),
    "padded": (PADDED, {"PixelPaddingValue": -2000, "kind": "MONOCHROME1"}),
    "a table": (STORED, {"VOILUTSequence": table(np.arange(500) ** 2 // 300, 800)}),
}
TODAYS_SCANS = {f"with {name}": scan for name, scan in FORMS.items()} | {
    "a step": (STORED, {"WindowCenter": 1000, "WindowWidth": 1}),
    "a slope of 0": (STORED, {"RescaleSlope": 0, "RescaleIntercept": 5}),
    "blank": (np.full_like(STORED, 9), {}),
}


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")  # pydicom's sigmoid, at -1e9.
@pytest.mark.parametrize(
    ("name", "decoder"),
    [(name, DECODER) for name in SCANS | TODAYS_SCANS] + [(name, 3) for name in SCANS],
)
def test_the_metadatas_words_give_predicts_pixels_of_a_dicom_file(name, decoder, tmp_path):
    stored, tags = (SCANS | TODAYS_SCANS)[name]
    path = write_scan(tmp_path / "scan.dcm", stored, **tags)
    for shape in (16, 16, 1), (*SIZE, 3):
        form = ImageForm(shape, (0, 255), decoder)
        found = scan_by_the_metadata(path, metadata.of_images(form))
        np.testing.assert_array_equal(found, as_predict_prepares(path, form))
    assert name == "blank" or np.ptp(found) > 100


@pytest.mark.parametrize(("level", "decoder"), [(20, DECODER), (240, DECODER), (240, 3)])
def test_the_metadatas_words_give_a_transparent_images_background(level, decoder, tmp_path):
    rgba = np.dstack([np.full((*SIZE, 3), level), RANDOM.randint(256, size=SIZE)]).astype(np.uint8)
    Image.fromarray(rgba).save(path := tmp_path / "shape.png")
    form = ImageForm((*SIZE, 3), (0, 255), decoder)
    words, alpha = metadata.of_images(form)["preparation"], rgba[..., 3]
    is_light = alpha[(rgba[..., :3] >= 224).all(axis=2)].sum() > alpha.sum() / 2
    has_grey = "on the grey (128, 128, 128) if the pixels whose R, G and B are all at least 224"
    background = (128, 128, 128) if is_light and has_grey in words else "white"
    found = Image.alpha_composite(Image.new("RGBA", SIZE[::-1], background), Image.open(path))
    np.testing.assert_array_equal(found.convert("RGB"), as_predict_prepares(path, form))


# The program of the docs.

PHOTO = Image.fromarray(RANDOM.randint(256, size=(20, 30, 3)).astype(np.uint8))
DEEP = RANDOM.randint(65536, size=(20, 30, 3)).astype(np.uint16)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
BGR = SRGB.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
TURNED = Image.Exif()
TURNED[0x0112] = 6


def saved(image, kind="PNG", **options):
    return lambda path: image.save(path, kind, **options)


def with_alpha(image):
    image = image.copy()
    image.putalpha(PHOTO.getchannel(0))
    return image


EIGHT_BITS = {
    "JPEG": saved(PHOTO, "JPEG"),
    "large and rotated": saved(PHOTO.resize((1500, 1100)), "JPEG", exif=TURNED),
    "rotated PNG": saved(PHOTO, exif=TURNED),
    "palette": saved(PHOTO.quantize()),
    "grey": saved(PHOTO.convert("L")),
    "binary": saved(PHOTO.convert("1")),
    "opaque RGBA": saved(PHOTO.convert("RGBA")),
    "CMYK": saved(PHOTO.convert("CMYK"), "JPEG"),
    "profile": saved(PHOTO, "JPEG", icc_profile=BGR, exif=TURNED),
    "palette with a profile": saved(PHOTO.quantize(), icc_profile=BGR),
    "RGBA with a profile": saved(PHOTO.convert("RGBA"), icc_profile=BGR),
    "grey with a profile": saved(PHOTO.convert("L"), icc_profile=BGR),
}
OTHERS = {
    "16 bits": saved(Image.fromarray(DEEP[..., 0]), exif=TURNED),
    "12 bits": saved(Image.fromarray(DEEP[..., 0] >> 4)),
    "8 bits in 16": saved(Image.fromarray(DEEP[..., 0] >> 8)),
    "16-bit colour": lambda path: Path(path).write_bytes(imagecodecs.png_encode(DEEP)),
    "float TIFF": saved(Image.fromarray(np.float32(DEEP[..., 0] / 65535)), "TIFF"),
    "transparent": saved(with_alpha(PHOTO)),
    "transparent grey": saved(with_alpha(PHOTO.convert("L"))),
    "transparent palette": saved(PHOTO.quantize(4), transparency=0),
    "transparent colour": saved(PHOTO, transparency=PHOTO.getpixel((0, 0))),
    "broken profile": saved(PHOTO, icc_profile=b"broken"),
    "CMYK with another mode's profile": saved(PHOTO.convert("CMYK"), "JPEG", icc_profile=BGR),
}
# Each model's form, and the files that the program must not refuse.
MODELS = {
    "colour": (ImageForm((*SIZE, 3), (0, 255)), [*EIGHT_BITS, "8 bits in 16"]),
    "grey": (ImageForm((*SIZE, 1), (0, 255)), EIGHT_BITS),
    "from before profiles": (ImageForm((*SIZE, 3), (0, 255), 2), EIGHT_BITS),
    "floats": (ImageForm((*SIZE, 3), (0, 1)), EIGHT_BITS),
    "16 bits": (ImageForm((*SIZE, 1), (0, 65535)), [*EIGHT_BITS, "16 bits", "12 bits"]),
    "12 bits": (ImageForm((*SIZE, 3), (0, 4095)), [*EIGHT_BITS, "12 bits"]),
    "its own range": (ImageForm((*SIZE, 1), (300, 3900)), ["12 bits"]),
}


@pytest.mark.parametrize("model", MODELS)
def test_the_docs_program_gives_predicts_pixels_or_refuses_the_file(model, tmp_path, monkeypatch):
    def pixels_as_outputs(images):
        flat = images.reshape(len(images), -1).astype(np.float32)
        return {"probabilities": flat, "novelty": flat[:, 0]}

    monkeypatch.chdir(tmp_path)
    (program,), (form, must_take) = DEPLOYED, MODELS[model]
    about = metadata.of_images(form) | {"class_names": [""] * 360, "novelty_threshold": 0}
    onnx.save(onnx_file.translated(pixels_as_outputs, form.shape, about), "model.onnx")
    for name, write in (EIGHT_BITS | OTHERS).items():
        write("photo.jpg")
        try:
            exec(program, found := {})
        except (ValueError, Image.UnidentifiedImageError, ImageCms.PyCMSError):
            assert name not in must_take
        else:
            expected = as_predict_prepares("photo.jpg", form)
            np.testing.assert_array_equal(found["probs"][0], expected.ravel(), name)


def test_a_model_that_refuses_8_bits_says_so(tmp_path):
    form, _ = MODELS["its own range"]
    PHOTO.save(tmp_path / "photo.png")
    with pytest.raises(UserError, match="has 8 bits"):
        as_predict_prepares(tmp_path / "photo.png", form)
    assert metadata.of_images(form)["takes_8_bits"] is False
