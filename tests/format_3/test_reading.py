"""Sources and pixels, against digests that each release gave, by its workdir format."""

import numpy as np
import pytest

from launch.data import sources
from launch.data.arrays import DECODER, GUESSED, ImageForm
from launch.data.preparation import prepared_like
from launch.runtime.console import UserError
from launch.workdir.migrations.readings import former_pools, former_sources
from tests.format_3.sources import FOLDERS, digest, reading_of, write_files, write_scan

READINGS = {
    "masks beside images": {1: "f68df0f05dea", 2: "f68df0f05dea", 3: "f68df0f05dea"},
    "a folder of masks": {1: "221dd57c776b", 2: "221dd57c776b", 3: "221dd57c776b"},
    "masks beside a folder of images": {1: "3720a7f21dde", 2: "7e9b8c0ea090", 3: "7e9b8c0ea090"},
    "MVTec": {1: "38c72fb77ca6", 2: "38c72fb77ca6", 3: "38c72fb77ca6"},
    "normal tests": {1: "b9ec10e9bdd8", 2: "b9ec10e9bdd8", 3: "b9ec10e9bdd8"},
    "pools": {1: "09d87188972a", 2: "09d87188972a", 3: "2c4c4fb3caca"},
    "scans": {1: "f30170ddbcb9", 2: "f30170ddbcb9", 3: "0aa81b38afdc"},
    "labels.json": {1: "e709288e8068", 2: "e709288e8068", 3: "e709288e8068"},
    "Windows": {1: "e709288e8068", 2: "e709288e8068", 3: "e709288e8068"},
    "a label that says there is none": {1: "e709288e8068", 2: "624f75431607", 3: "dd82ecfa4f81"},
}
PIXELS = {
    "colour.tif": {1: "cc5683636246", 2: "e377bf484428", 3: "e377bf484428"},
    "enhanced.dcm": {3: "72432263dbfe"},
    "icon.png": {1: "069af124b2f3", 2: "069af124b2f3", 3: "069af124b2f3"},
    "inverted.tif": {1: "72432263dbfe", 2: "72432263dbfe", 3: "346f6a25ad11"},
    "padded.dcm": {3: "0f139b58b8a9"},
    "profile.png": {1: "2d4e62abc14d", 2: "2d4e62abc14d", 3: "bb5ec472d9ae"},
    "table.dcm": {3: "57507906f65f"},
    "window.dcm": {3: "0d42825b8aae"},
}
CHANGED_SINCE = "enhanced.dcm", "icon.png", "padded.dcm", "table.dcm"


@pytest.mark.parametrize("name", FOLDERS)
def test_a_releases_reading_comes_first_and_todays_last(tmp_path, name):
    FOLDERS[name](tmp_path)
    given = str(tmp_path), GUESSED, name != "normal tests"
    today = reading_of(sources.read(*given))
    for version, recorded in READINGS[name].items():
        first, *_, last = map(reading_of, former_sources(*given, version))
        assert (first, last) == (recorded, today)
    assert (today == READINGS[name][3]) == (name in ("MVTec", "masks beside a folder of images"))


def test_a_released_run_keeps_its_masks_and_its_pool(tmp_path):
    FOLDERS["MVTec"](tmp_path)
    test = next(former_sources(str(tmp_path), GUESSED, False, 3)).splits["test"]
    assert test.masks[:4] == (*((tmp_path / f"ground_truth/cut/{n}_mask.png",) for n in "012"), ())
    assert [*map(len, former_pools(str(tmp_path), GUESSED, 3))] == [12, 9]


def test_a_file_with_two_labels_had_its_last_and_is_now_refused(tmp_path):
    for name in "ab":
        write_scan(tmp_path / f"{name}.dcm")
    (tmp_path / "labels.csv").write_text("file,label\na.dcm,x\nb.dcm,y\na.dcm,z")
    former = next(former_sources(str(tmp_path), GUESSED, True, 3))
    assert former.splits["train"].labels.tolist() == ["z", "y"]
    with pytest.raises(UserError, match="line 4: line 2 gives this file another label"):
        sources.read(str(tmp_path))


def test_only_if_every_reading_refuses_is_the_first_refusal_raised(tmp_path):
    for name in "a/1.IMA", "b/1.IMA":
        write_scan(tmp_path / name)
    assert len([*former_sources(str(tmp_path), GUESSED, True, 1)]) == 1
    with pytest.raises(UserError, match="holds no readable images"):
        next(former_sources(str(tmp_path), GUESSED._replace(label="dx"), True, 3))


def pixels(path, decoder):
    form = ImageForm((16, 16, 3), (0, 65535), decoder)
    return prepared_like(sources.read_unlabelled(str(path)), form, "")


@pytest.mark.parametrize("name", PIXELS)
def test_a_released_model_gets_its_releases_pixels(tmp_path, name):
    write_files(tmp_path)
    for decoder, recorded in PIXELS[name].items():
        assert digest(pixels(tmp_path / name, decoder).tobytes()) == recorded
    today = digest(pixels(tmp_path / name, DECODER).tobytes())
    assert (today != PIXELS[name][3]) == (name in CHANGED_SINCE)


def test_a_released_model_reads_a_scan_that_its_release_refused(tmp_path):
    path = write_scan(tmp_path / "1.dcm", WindowCenter=9000, WindowWidth=9000, VOILUTFunction="")
    np.testing.assert_array_equal(pixels(path, 3), pixels(path, DECODER))
