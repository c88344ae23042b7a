"""Scientific TIFFs, optional readers, and what is said of files that are not read."""

import importlib.util
import pickle

import numpy as np
import pytest
import scipy.io
import tifffile

from launch.data import decoding, further
from launch.data.arrays import ImageForm
from launch.data.preparation import prepared_like
from launch.runtime.console import UserError
from tests.commands.test_data import load
from tests.commands.test_image_files import (
    COLOUR,
    FILES,
    GREY,
    LABELS,
    NAMES,
    as_arrays,
    assert_same,
    converted,
    cut,
    read_by_format,
    save,
    write,
)


def bands(count, dtype, scale=1):
    values = np.random.default_rng(0).integers(0, 256, (len(GREY), 16, 14, count))
    return (values * scale).astype(dtype)


def write_tiffs(folder, images, first=False, **options):
    for name, image in zip(FILES, images, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        image = np.moveaxis(image, 2, 0) if first else image
        tifffile.imwrite((folder / name).with_suffix(".tif"), image, **options)
    return folder


CONTIGUOUS = {"photometric": "minisblack", "planarconfig": "contig", "metadata": None}


@pytest.mark.parametrize(
    ("images", "options"),
    [
        (bands(2, "u1"), CONTIGUOUS),
        (bands(3, "u1"), CONTIGUOUS),
        (bands(3, "u2", 12), {"photometric": "rgb"}),
        (bands(4, "u1"), {"photometric": "rgb"}),
        (bands(4, "u2", 40), {"photometric": "rgb", "extrasamples": [0]}),
        (bands(6, "i2", -3), CONTIGUOUS | {"compression": "zlib", "tile": (16, 16)}),
        (bands(13, "u2", 40), CONTIGUOUS | {"compression": "lzw", "byteorder": ">"}),
        (bands(13, "f4", 0.01), CONTIGUOUS | {"planarconfig": "separate", "first": True}),
        (bands(13, "u2", 40), {}),
        (bands(5, "u2", 40), {"first": True}),
        (bands(2, "u2", 40), {"first": True, "imagej": True, "metadata": {"axes": "CYX"}}),
        (bands(5, "u1"), {"first": True, "ome": True, "metadata": {"axes": "CYX"}}),
        (bands(1, "f8", 0.01), {}),
    ],
)
def test_every_band_of_a_tiff_is_a_channel(tmp_path, images, options):
    data = load(write_tiffs(tmp_path / "tiffs", images, **options))
    assert data.description.image_shape == images.shape[1:]
    assert_same(data, as_arrays(tmp_path, images))


def test_slices_are_no_bands_and_the_unused_ones_are_named(tmp_path, capsys):
    images = bands(5, "u1")
    write_tiffs(tmp_path / "tiffs", images, first=True, imagej=True, metadata={"axes": "ZYX"})
    assert_same(load(tmp_path / "tiffs"), as_arrays(tmp_path, images[..., 0]))
    assert "00.tif, have more frames than the one used" in capsys.readouterr().err


def test_compressed_tiffs_without_their_codecs_name_the_extra(tmp_path, monkeypatch):
    images = bands(4, "u1")
    write_tiffs(tmp_path, images, photometric="rgb", extrasamples=[0], compression="lzw")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(tifffile.TiffPageSeries, "asarray", lambda _: int("no codec"))
    with pytest.raises(UserError, match=r"is a compressed TIFF.*bda-jax\[formats\]"):
        load(tmp_path)
    released = read_by_format(2, tmp_path).splits["train"].images
    np.testing.assert_array_equal(
        prepared_like(released, ImageForm((16, 14, 3), (0, 255), 2), ""), images[..., :3]
    )


def test_mixed_bands_are_refused(tmp_path):
    save(write_tiffs(tmp_path, bands(6, "u1"), **CONTIGUOUS) / "ant" / "rgb.png", COLOUR[0])
    with pytest.raises(UserError, match=r"number of bands: .*17.tif has 6, .*rgb.png has 3"):
        load(tmp_path)


@pytest.mark.parametrize("shape", [(14, 14, 14), (6, 16, 16), (8, 8, 8, 1)])
def test_volumes_are_refused(tmp_path, shape):
    with pytest.raises(UserError, match=r"is of volumes.*Only 2-D images"):
        as_arrays(tmp_path, np.zeros((18, *shape), np.uint8))


def test_every_damaged_image_of_every_split_is_named(tmp_path):
    train, test = write(tmp_path / "train"), write(tmp_path / "test")
    (train / FILES[9]).write_bytes(b"")
    for path in train / FILES[2], test / FILES[4]:
        cut(path, None)
    with pytest.raises(UserError) as error:
        load(tmp_path)
    first, *causes = str(error.value).splitlines()
    assert first == "3 images cannot be used:"
    paths = train / FILES[2], train / FILES[9], test / FILES[4]
    assert all(map(str.startswith, causes, map(str, paths)))


def test_a_class_without_a_readable_image_is_named(tmp_path, capsys):
    for name in "fly", "moth":
        (write(tmp_path) / name).mkdir()
    (tmp_path / "moth" / "1.cr2").write_bytes(b"raw")
    assert load(tmp_path).description.class_names == NAMES
    said = capsys.readouterr().err
    assert f"no class is made of {tmp_path / 'fly'}, {tmp_path / 'moth'}," in said
    assert "moth/1.cr2" in said


def test_heic_without_its_reader_names_the_extra(tmp_path, monkeypatch, capsys):
    photo = converted("RGB", ".heic")(write(tmp_path) / "moth" / "1", COLOUR[0])
    others = [name for name in decoding._formats() if name != "HEIF"]
    monkeypatch.setattr(decoding, "_formats", lambda: others)
    like = load(tmp_path).description
    said = capsys.readouterr().err
    assert f'{photo}. Reading it needs the "formats" extra' in said
    assert f"no class is made of {photo.parent}," in said
    for source in photo, photo.parent:
        with pytest.raises(UserError, match=r"1.heic.*bda-jax\[formats\]"):
            further.unlabelled(str(source), like)


def test_parquet_without_its_reader_names_the_extra(tmp_path, monkeypatch):
    (tmp_path / "train.parquet").touch()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    for source in tmp_path, tmp_path / "train.parquet":
        with pytest.raises(UserError, match=r"train.parquet is a Parquet file.*bda-jax\[formats\]"):
            load(source)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("train_32x32.mat", "a MATLAB file"),
        ("data_batch_1", "a pickle"),
        ("data.h5", "an HDF5 file"),
        ("cifar.tar.gz", "an archive"),
        ("train-0000.tar", "a WebDataset shard"),
        ("data_batch_1.bin", "a binary batch of CIFAR"),
        ("brain.nii.gz", "a volume"),
    ],
)
def test_other_formats_are_refused_with_the_accepted_forms(tmp_path, name, cause):
    if name.endswith(".mat"):
        scipy.io.savemat(tmp_path / name, {"X": GREY, "y": LABELS})
    else:
        (tmp_path / name).write_bytes(pickle.dumps({"data": GREY}))
    with pytest.raises(UserError, match=f"{name} is {cause}.*folder for each class.*npz"):
        load(tmp_path / name)
    with pytest.raises(UserError, match=f"{name} is {cause}.*\n.*folder for each class.*npz"):
        load(tmp_path)
