"""DICOM as scanners and anonymisers write it, against the standard's formulas."""

import imagecodecs
import numpy as np
import pytest
from pydicom import dcmread, encaps, uid

from launch.data import decoding, sources
from launch.data.arrays import DECODER, GUESSED
from launch.runtime.console import UserError
from tests.commands.test_pixels import fitted
from tests.format_3.sources import RAMP, table, tags, write_scan

LEVELS = RAMP // 257
RESCALE = {"RescaleSlope": 2, "RescaleIntercept": -1000}
WINDOW = {"WindowCenter": -744.5, "WindowWidth": 511}
WRONG = {"WindowCenter": 9, "WindowWidth": 9}


def groups(rescale=None, window=None):
    macros = {"PixelValueTransformationSequence": rescale, "FrameVOILUTSequence": window}
    return [tags(**{name: [tags(**own)] for name, own in macros.items() if own})]


def shown(path):
    return fitted(path)[0][0, ..., 0]


# Each shows its stored values as LEVELS.
FORMS = {
    "shared groups": (LEVELS, {"SharedFunctionalGroupsSequence": groups(RESCALE, WINDOW)}),
    "per-frame groups": (
        LEVELS,
        {
            "SharedFunctionalGroupsSequence": groups(RESCALE),
            "PerFrameFunctionalGroupsSequence": groups(window=WINDOW) + groups(window=WRONG),
            **WRONG,
        },
    ),
    "a table of 65,536 entries": (RAMP, {"VOILUTSequence": table(range(65536))}),
    "a table of bytes": (LEVELS, {"VOILUTSequence": table(range(256), 0, 8, "u1")}),
    "a table of bytes in words": (LEVELS + 300, {"VOILUTSequence": table(range(256), 300, 8)}),
    "a falling table": (255 - LEVELS, {"VOILUTSequence": table(range(255, -1, -1))}),
    "a table from below 0": (
        LEVELS,
        {"RescaleIntercept": -100, "VOILUTSequence": table(range(256), 65436)},
    ),
    "a modality table": (
        LEVELS,
        {"ModalityLUTSequence": table(range(0, 512, 2)), "WindowCenter": 255.5, "WindowWidth": 511},
    ),
    "empty tags": (
        LEVELS,
        {"RescaleSlope": None, "RescaleIntercept": None, "VOILUTFunction": ""}
        | {"WindowCenter": 128, "WindowWidth": 256},
    ),
    "a narrow window": (
        LEVELS,
        {"RescaleSlope": 0.002, "WindowCenter": 0.255, "WindowWidth": 0.51},
    ),
    "a window just over 1": (
        LEVELS,
        {"RescaleSlope": 0.004, "WindowCenter": 0.51, "WindowWidth": 1.02},
    ),
    "inverted": (
        255 - LEVELS,
        {"PresentationLUTShape": "INVERSE", "WindowCenter": 128, "WindowWidth": 256},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_rescale_and_the_window(tmp_path, form):
    stored, values = FORMS[form]
    for rows in slice(None), slice(4, 12):  # The latter would fail if it were only stretched.
        path = write_scan(tmp_path / "1.dcm", stored[rows], **values)
        np.testing.assert_array_equal(shown(path), LEVELS[rows])


def test_a_sigmoid_window(tmp_path):
    window = {"WindowCenter": 100, "WindowWidth": 80, "VOILUTFunction": "SIGMOID"}
    expected = 255 / (1 + np.exp(-4 * (LEVELS - 100.0) / 80))
    assert np.abs(shown(write_scan(tmp_path / "1.dcm", LEVELS, **window)) - expected).max() <= 0.5


@pytest.mark.parametrize("window", [{}, {"WindowCenter": 0, "WindowWidth": 0}, {"WindowWidth": 9}])
@pytest.mark.parametrize(
    ("dtype", "fill", "padding"),
    [
        ("i2", -2000, {"PixelPaddingValue": -2000}),
        ("i2", -2000, {"PixelPaddingValue": 63536}),
        ("u2", 63536, {"PixelPaddingValue": 63536}),
        ("i2", -2500, {"PixelPaddingValue": -2000, "PixelPaddingRangeLimit": -3000}),
    ],
)
def test_padding_is_black_and_sets_no_range(tmp_path, dtype, fill, padding, window):
    stored = np.pad(LEVELS.astype(dtype) + 900, 2, constant_values=fill)
    path = write_scan(tmp_path / "1.dcm", stored, **padding, **window)
    np.testing.assert_array_equal(shown(path), np.pad(LEVELS, 2))


def test_narrow_windows_get_one_notice(tmp_path, capsys):
    for n in range(3):
        write_scan(tmp_path / f"{n}.dcm", LEVELS, **FORMS["a narrow window"][1])
    fitted(tmp_path)
    (said,) = capsys.readouterr().err.splitlines()
    assert said.startswith("3 image(s)") and "window too narrow" in said


def test_12_bit_jpeg_and_a_syntax_without_a_decoder(tmp_path):
    scan = dcmread(path := write_scan(tmp_path / "1.dcm", WindowCenter=2040.5, WindowWidth=4081))
    frame = imagecodecs.jpeg8_encode(LEVELS * 16, level=100, bitspersample=12)
    scan.update({"BitsStored": 12, "HighBit": 11, "PixelData": encaps.encapsulate([bytes(frame)])})
    scan["PixelData"].VR, scan["PixelData"].is_undefined_length = "OB", True
    scan.file_meta.TransferSyntaxUID = uid.JPEGExtended12Bit
    scan.save_as(path)
    np.testing.assert_array_equal(shown(path), LEVELS)
    scan.file_meta.TransferSyntaxUID = uid.MPEG2MPML
    scan.save_as(path)
    with pytest.raises(UserError, match=r"1\.dcm .* in MPEG2.*Save it uncompressed"):
        shown(path)


def test_a_file_without_a_preamble(tmp_path):
    path = write_scan(tmp_path / "1.dcm")
    scan = tags(**{x.keyword: x.value for x in dcmread(path)})
    scan.save_as(path, implicit_vr=True)
    assert b"DICM" not in path.read_bytes()
    np.testing.assert_array_equal(shown(path), LEVELS)


def test_an_export_with_reports_and_other_suffixes(tmp_path, capsys):
    names = ["a/1.IMA", "a/2.dcm", "b/1.img", "b/IM1"]
    for name in names:
        write_scan(tmp_path / name)
    write_scan(tmp_path / "a/outline.dcm", SOPClassUID=uid.SegmentationStorage)
    for name in "a/report.dcm", "b/SR1":
        report = tags(SOPClassUID=uid.BasicTextSRStorage, SOPInstanceUID="1.2")
        report.save_as(tmp_path / name, implicit_vr=True, enforce_file_format=True)
    assert sources.read(str(tmp_path)).splits["train"].images.ids == names
    assert "3 file(s) of DICOM that are no pictures" in capsys.readouterr().err
    assert len(fitted(tmp_path)[0]) == 4
    with pytest.raises(UserError, match=r"report\.dcm is a DICOM file that is no picture"):
        fitted(tmp_path / "a/report.dcm")


@pytest.mark.parametrize(
    ("scans", "expected"),
    [
        ("P7,,1 P3,,2 P7,,3 P3,,4", "0101"),
        ("ANON,,1 ANON,,2 ANON,,1 P1,,3 P1,,4", "01022"),
        ("Anonymized,Doe^John,1 Anonymized,Doe^John,2 P1,Ann,3 P1,Ann,4", "0122"),
        ("0000,,1 0000,,2 0007,,3 0007,,4", "0122"),
        ("0,,1 0,,2 1,,3 1,,4", "0011"),
        ("ANON1,,1 ANON1,,2 ANONB,,3 ANONB,,4", "0011"),
        ("42,Same,1 42,Same,2 42,Same,1 42,Same,2", "0101"),
        ("42,Ann,1 42,Bo,2 42,Ann,3 42,Bo,4", "0101"),
        ("42,,1,19500101 42,,2,19600101 P1,,3 P1,,4", "0122"),
    ],
)
def test_patients_are_numbered_and_dummy_ids_give_way(tmp_path, scans, expected):
    keywords = "PatientID", "PatientName", "StudyInstanceUID", "PatientBirthDate"
    for n, scan in enumerate(scans.split()):
        write_scan(tmp_path / f"a/{n}.dcm", **dict(zip(keywords, scan.split(","), strict=False)))
    raw = sources.read(str(tmp_path)).splits["train"]
    assert raw.groups.tolist() == [*expected]
    assert [*sources.groups_of(str(tmp_path), raw.images, GUESSED).values()] == [*expected]


def test_the_description_is_of_the_models_own_decoder():
    today, former = decoding.description(DECODER), decoding.description(3)
    for words in "FrameVOILUTSequence", "PixelPaddingValue", "(128, 128, 128)":
        assert words in today and words not in former
