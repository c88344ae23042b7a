"""Pixels as a viewer shows them: ranges, TIFF tags, colour profiles and DICOM."""

import dataclasses
import importlib.util
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms
from pydicom import Dataset, encaps, uid

from launch.data import sources
from launch.data.arrays import Columns
from launch.data.preparation import Survey
from launch.runtime.console import UserError
from tests.commands.test_image_files import COLOUR, FILES, GREY, read_by_format, save, write

BYTES = 0, 255


def fitted(images):
    survey = Survey(images if not hasattr(images, "stat") else files(images), "Images")
    return survey.fit(survey.shape(0, 0))


def files(path):
    return sources.read_unlabelled(str(path))


def by_decoder_2(images):
    return dataclasses.replace(images, decoder=2)


def like(images, trained_on=BYTES, channels=1):
    return Survey(images, "Images").like((8, 6, channels), trained_on)


@pytest.mark.parametrize("as_files", [False, True])
def test_a_few_hot_pixels_do_not_flatten_the_rest(tmp_path, as_files):
    clean = GREY.astype(np.uint16) * 4 + 1
    hot = clean.copy()
    hot[3, 0, :2] = 65535
    images, pixel_range = fitted(write(tmp_path, hot) if as_files else hot)
    assert pixel_range[0] == clean.min() and 0.95 * clean.max() < pixel_range[1] <= clean.max()
    assert np.abs(images.astype(int) - fitted(clean)[0])[hot == clean].max() <= 12
    np.testing.assert_array_equal(like(hot, pixel_range), images)


def test_sparse_images_keep_their_range():
    dots = np.eye(48).reshape(48, 8, 6)
    for images in dots, dots.astype(np.uint8), dots * 900:
        np.testing.assert_array_equal(fitted(images)[0][..., 0], 255 * dots)


@pytest.mark.parametrize("trained_on", [BYTES, (0, 1), (-1, 1), (0, 4095), (0, 65535)])
def test_no_image_depends_on_its_batch(trained_on):
    dark = GREY[0] % 2
    images = [dark, GREY[1], GREY[2] / 255, dark / 255, GREY[3] * 1.0, GREY[4] * np.uint16(16)]
    batches = [image[None] for image in images]
    alone = np.concatenate([like(batch, trained_on) for batch in batches])
    np.testing.assert_array_equal(like(batches, trained_on), alone)
    np.testing.assert_array_equal(like(np.stack(images[:2]), trained_on), alone[:2])
    np.testing.assert_array_equal(like(np.stack(images[2:5]), trained_on), alone[2:5])
    if trained_on == BYTES:
        expected = [dark, GREY[1], GREY[2], dark, GREY[3], GREY[4]]
        np.testing.assert_array_equal(alone[..., 0], expected)


def test_each_array_of_a_list_is_read_by_its_own_type():
    given = [COLOUR[0], COLOUR[1] / 255, GREY[2], GREY[3].astype("f4") / 255]
    expected = [*COLOUR[:2], *GREY[2:4, ..., None].repeat(3, axis=3)]
    batches = [image[None] for image in given]
    np.testing.assert_array_equal(fitted(batches)[0], expected)
    np.testing.assert_array_equal(like(batches, channels=3), expected)


@pytest.mark.parametrize("trained_on", [BYTES, (0, 1)])
def test_signed_floats_are_refused_by_a_run_that_saw_none(trained_on):
    with pytest.raises(UserError, match="unlike the training images"):
        like(GREY / 127.5 - 1, trained_on)


@pytest.mark.parametrize(("dtype", "value"), [("f4", "-9999"), ("f4", "nan"), ("u2", "65535")])
@pytest.mark.parametrize("images", [COLOUR, GREY[..., None]])
def test_missing_pixels_are_left_out_of_the_range(tmp_path, images, dtype, value):
    clean = (images.astype(dtype) * 3 + 500).astype(dtype)
    holed = clean.copy()
    holed[::4, :3, :3] = float(value)
    for row, image in enumerate(holed):
        options = {"photometric": "rgb"} if image.shape[2] == 3 else {}
        tag = 42113, "s", 0, value, True
        tifffile.imwrite(tmp_path / f"{row:02}.tif", image.squeeze(), extratags=[tag], **options)
    found, pixel_range = fitted(tmp_path)
    kept = holed == clean
    assert pixel_range == (clean[kept].min(), clean[kept].max())
    np.testing.assert_array_equal(found[kept], like(clean, pixel_range, images.shape[3])[kept])


def test_tags_apply_at_16_bits(tmp_path):
    deep, path = COLOUR[0].astype(np.uint16) * 257, tmp_path / "image.tif"

    def shown(image, channels, change=lambda x: x, **options):
        tifffile.imwrite(path, image, **options)
        return like(change(files(path)), (0, 65535), channels)[0].squeeze()

    ink = np.dstack([65535 - deep, 0 * deep[..., 0]])
    np.testing.assert_array_equal(shown(ink, 3, photometric="separated"), COLOUR[0])
    np.testing.assert_array_equal(shown(ink[..., 0], 1, photometric="miniswhite"), GREY[0])
    released = shown(ink[..., 0], 1, by_decoder_2, photometric="miniswhite")
    np.testing.assert_array_equal(released, 255 - GREY[0])
    for orientation in range(1, 9):
        rgb = {"photometric": "rgb", "extratags": [(274, "H", 1, orientation, True)]}
        expected = shown(COLOUR[0], 3, **rgb)
        np.testing.assert_array_equal(shown(deep, 3, **rgb), expected)
        grey = shown(deep[..., 0], 1, extratags=rgb["extratags"])
        np.testing.assert_array_equal(grey, expected[..., 0])


@pytest.mark.parametrize("kind", [{"imagej": True}, {"ome": True}, {}])
def test_a_tiff_that_is_cut_short_is_damaged(tmp_path, kind):
    planes, path = np.ones((3, 32, 32), np.uint16), tmp_path / "image.tif"
    tifffile.imwrite(path, planes, photometric="minisblack", metadata={"axes": "CYX"}, **kind)
    assert fitted(path)[0].shape == (1, 32, 32, 1)
    path.write_bytes(path.read_bytes()[:3500])
    with pytest.raises(UserError, match=r"image\.tif (cannot be read|is empty, damaged)"):
        fitted(path)


@pytest.mark.parametrize(
    ("suffix", "encode"),
    [
        (".ppm", lambda x: b"P6 6 8 65535\n" + x.astype(">u2").tobytes()),
        (".jp2", lambda x: imagecodecs.jpeg2k_encode(x, level=0, codecformat="jp2")),
    ],
)
def test_12_bit_colour_in_16_is_refused(tmp_path, suffix, encode):
    (path := tmp_path / f"image{suffix}").write_bytes(encode(COLOUR[0] * np.uint16(16)))
    with pytest.raises(UserError, match="holds 12-bit colour"):
        fitted(path)
    path.write_bytes(encode(COLOUR[0] * np.uint16(257)))
    assert np.abs(fitted(path)[0][0] - COLOUR[0].astype(int)).max() <= 1


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_colour_profile_is_converted_to_srgb(tmp_path, mode):
    # sRGB's profile with its red and blue primaries swapped.
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    image = Image.fromarray(COLOUR[0]).quantize().convert(mode)
    path = save(tmp_path / "image.png", image, icc_profile=swapped)
    assert np.abs(like(files(path), channels=3)[0] - COLOUR[0, ..., ::-1].astype(int)).max() <= 1
    np.testing.assert_array_equal(like(by_decoder_2(files(path)), channels=3)[0], COLOUR[0])
    save(path, image, icc_profile=b"broken")
    np.testing.assert_array_equal(like(files(path), channels=3)[0], COLOUR[0])


def scan(stored, kind="MONOCHROME2", bits=12, **tags):
    made = Dataset()
    made.SOPClassUID, made.SOPInstanceUID = uid.SecondaryCaptureImageStorage, "1.2.3"
    made.set_pixel_data(stored, kind, bits)
    made.update(tags)
    return made


def compressed(made, syntax, encode):
    made.PixelData = encaps.encapsulate([bytes(encode(made.pixel_array))])
    made["PixelData"].VR, made["PixelData"].is_undefined_length = "OB", True
    made.file_meta.TransferSyntaxUID = syntax
    return made


def run_lengths(made):
    made.compress(uid.RLELossless, encoding_plugin="pydicom")
    return made


def lookup(values):
    table = Dataset()
    table.add_new("LUTDescriptor", "US", [len(values), 0, 16])
    table.add_new("LUTData", "OW", struct.pack(f"<{len(values)}H", *values))
    return [table]


WINDOW = {"WindowCenter": 1020.5, "WindowWidth": 2041}
SCANS = {
    "window": lambda x: scan(x, **WINDOW),
    "two windows": lambda x: scan(x, WindowCenter=[1020.5, 9], WindowWidth=[2041, 9]),
    "rescaled": lambda x: scan(x // 2 + 500, RescaleSlope=2, RescaleIntercept=-1000, **WINDOW),
    "signed": lambda x: scan(x.astype("i2") - 900, RescaleSlope=1, RescaleIntercept=900, **WINDOW),
    "inverted": lambda x: scan(2040 - x, "MONOCHROME1", **WINDOW),
    "lookup table": lambda x: scan(x // 8, VOILUTSequence=lookup(range(0, 65536, 257))),
    "colour": lambda x: scan(np.dstack([x // 8] * 3).astype("u1"), "RGB", 8),
    "frames": lambda x: scan(np.stack([x, 0 * x]), **WINDOW),
    "run lengths": lambda x: run_lengths(scan(x, **WINDOW)),
    "JPEG 2000": lambda x: compressed(
        scan(x, bits=16, **WINDOW),
        uid.JPEG2000Lossless,
        lambda x: imagecodecs.jpeg2k_encode(x, level=0, codecformat="j2k"),
    ),
    "lossless JPEG": lambda x: compressed(
        scan(x, bits=16, **WINDOW),
        uid.JPEGLosslessSV1,
        lambda x: imagecodecs.jpeg8_encode(x, lossless=True, predictor=1, bitspersample=16),
    ),
    "JPEG-LS": lambda x: compressed(
        scan(x, bits=16, **WINDOW), uid.JPEGLSLossless, imagecodecs.jpegls_encode
    ),
}


@pytest.mark.parametrize("form", SCANS)
def test_dicom_as_a_viewer_shows_it(tmp_path, form):
    path = tmp_path / "scan.dcm"
    SCANS[form](GREY[0].astype(np.uint16) * 8).save_as(path, enforce_file_format=True)
    np.testing.assert_array_equal(fitted(path)[0][0, ..., 0], GREY[0])


def test_a_window_clips_and_without_one_the_image_is_stretched(tmp_path):
    ramp = np.arange(48, dtype=np.uint16).reshape(8, 6)
    for tags, low, high in ({}, 0, 47), ({"WindowCenter": 18, "WindowWidth": 16}, 10, 25):
        scan(ramp, **tags).save_as(tmp_path / "scan.dcm", enforce_file_format=True)
        expected = np.interp(ramp, (low, high), BYTES).round()
        np.testing.assert_array_equal(fitted(tmp_path)[0][0, ..., 0], expected)


@pytest.mark.parametrize("suffix", [".dcm", ""])
def test_patients_are_groups_and_are_never_named(tmp_path, monkeypatch, capsys, caplog, suffix):
    for row, name in enumerate(FILES):
        (path := (tmp_path / name).with_suffix(suffix)).parent.mkdir(exist_ok=True)
        made = scan(GREY[row], bits=8, PatientID=f"Secret{row // 2}", PatientName="Secret^Ann")
        made.save_as(path, enforce_file_format=True)
    source = sources.read(str(tmp_path))
    groups = source.splits["train"].groups.tolist()
    assert groups[::2] == groups[1::2] and len({*groups}) == 9 and "Secret" not in str(groups)
    assert (summary := sources.summary(source)).startswith("train: 18 images in 9 groups")
    assert sources.read(str(tmp_path), Columns(group="none")).splits["train"].groups is None
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match=r"17(\.dcm)? cannot be read") as error:
        fitted(tmp_path)
    assert "Secret" not in "".join([summary, str(error.value), caplog.text, *capsys.readouterr()])
    assert read_by_format(2, write(tmp_path)).splits["train"].images.ids == FILES
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"is a DICOM file.*bda-jax\[formats\]"):
        fitted(tmp_path)
