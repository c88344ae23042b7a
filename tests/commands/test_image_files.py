"""Folders and CSVs of image files, against the same pixels given as arrays."""

import shutil
import struct
import unicodedata
import zlib
from types import SimpleNamespace

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageFile

from launch.data import further, limits
from launch.data.arrays import Columns
from launch.predictor import Predictor
from launch.runtime.console import UserError
from launch.workdir.migrations import readings
from tests import tiny
from tests.commands import running
from tests.commands.running import prepare_like
from tests.commands.test_data import idx_bytes, load, write_idx

pillow_heif.register_heif_opener()  # To write such files.

NAMES = ("ant", "bee wasp", "émeu")
GREY, LABELS = tiny.stripes(18)
GREY, LABELS = GREY[np.argsort(LABELS, kind="stable"), :, :6], np.sort(LABELS)
COLOUR = np.stack([GREY, GREY // 2, 255 - GREY], axis=-1)
FILES = [f"{NAMES[label]}/{row:02}.png" for row, label in enumerate(LABELS)]


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def write(folder, images=GREY, files=FILES):
    for name, image in zip(files, images, strict=True):
        save(folder / name, image)
    return folder


def read_by_format(version, source):
    """What a run that began with that workdir format first takes the source for."""
    return next(readings.former_sources(str(source), Columns(), True, version))


def as_arrays(tmp_path, images=GREY, **settings):
    np.savez(tmp_path / "clean.npz", x_train=images, y_train=np.array(NAMES)[LABELS])
    return load(tmp_path / "clean.npz", **settings)


def assert_same(data, expected):
    assert data.description.class_names == expected.description.class_names
    assert data.description.fingerprint == expected.description.fingerprint


def converted(mode, suffix=".png", **options):
    return lambda path, x: save(
        path.with_suffix(suffix), Image.fromarray(x).convert(mode), **options
    )


def deep(change, suffix=".png", dtype="<u2"):
    return lambda path, x: save(path.with_suffix(suffix), change(x.astype(float)).astype(dtype))


def turned(suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    return lambda path, x: save(path.with_suffix(suffix), np.rot90(x), exif=exif, lossless=True)


def colour_in_16_bits(path, x, factor=257):
    """Pillow cannot write these."""

    def chunk(kind, content):
        checksum = struct.pack(">I", zlib.crc32(kind + content))
        return struct.pack(">I", len(content)) + kind + content + checksum

    rows = b"".join(b"\0" + (row.astype(int) * factor).astype(">u2").tobytes() for row in x)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", *x.shape[1::-1], 16, 2, 0, 0, 0))
    body = chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + body)


ANY_FORMS = {
    "upper case": converted("RGB", ".PNG"),
    "bmp": converted("RGB", ".bmp"),
    "tiff": converted("RGB", ".TIF", compression="tiff_lzw"),
    "cmyk": converted("CMYK", ".tiff"),
    "webp": converted("RGB", ".webp", lossless=True),
    "rgba": converted("RGBA"),
    "rgba tiff": converted("RGBA", ".tif"),
    "heic": converted("RGB", ".HEIC", quality=-1, chroma=444, matrix_coefficients=0),
    **{suffix: converted("RGB", suffix) for suffix in (".jp2", ".tga", ".pcx", ".qoi", ".sgi")},
    "wrong suffix": converted("RGB", ".jpg", format="PNG"),
    "palette": lambda path, x: save(path, Image.fromarray(x).convert("RGB").quantize()),
    **{f"turned {suffix}": turned(suffix) for suffix in (".png", ".webp", ".tif")},
}
GREY_FORMS = {
    "grey and alpha": converted("LA"),
    "gif": converted("L", ".gif"),
    "16 bits": deep(lambda x: x * 257),
    "16 bits shifted": deep(lambda x: x * 256, ".tif"),
    "16 bits big-endian": deep(lambda x: x * 257, ".tif", ">u2"),
    "16 bits pgm": deep(lambda x: x * 257, ".pgm"),
    "12 bits shifted": deep(lambda x: x * 16),
    "12 bits": deep(lambda x: np.round(x * 4095 / 255)),
    "8 bits in 16": deep(lambda x: x),
    "float": deep(lambda x: x / 255, ".tif", "f4"),
}


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize(
    ("images", "form"),
    [pytest.param(GREY, form, id=name) for name, form in (ANY_FORMS | GREY_FORMS).items()]
    + [
        pytest.param(COLOUR, form, id=f"colour {name}")
        for name, form in (ANY_FORMS | {"16 bits": colour_in_16_bits}).items()
    ],
)
def test_each_form_alone_or_mixed_gives_the_clean_data(tmp_path, images, form, every):
    for row, (name, image) in enumerate(zip(FILES, images, strict=True)):
        (save if row % every else form)(tmp_path / "images" / name, image)
    data = load(tmp_path / "images")
    assert_same(data, as_arrays(tmp_path, images))
    prepared = further.unlabelled(str(tmp_path / "images"), data.description)[1]
    np.testing.assert_array_equal(prepared, images.reshape(prepared.shape))


def test_large_turned_jpegs_are_scaled_down_upright(tmp_path, capsys):
    large = np.asarray(Image.fromarray(COLOUR[0]).resize((1200, 1600)))
    photo = turned(".JPG")(tmp_path / "photo", large)
    for name in FILES[::3]:
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, (tmp_path / "images" / name).with_suffix(".JPG"))
    data = load(tmp_path / "images")
    expected = np.asarray(Image.fromarray(large).resize((24, 32)), int)
    assert np.abs(data.train.images - expected).max() <= 3
    assert "images of 1600x1200 are resized to 32x24" in capsys.readouterr().err


def test_mixed_sizes_take_the_median_or_the_setting(tmp_path, capsys):
    write(tmp_path)
    save(tmp_path / FILES[0], np.full((40, 90), 77, np.uint8))
    save(tmp_path / FILES[1], np.full((2, 2), 77, np.uint8))
    like = load(tmp_path).description
    assert "3 sizes, 2x2 to 40x90, are resized to 8x6" in capsys.readouterr().err
    images = further.unlabelled(str(tmp_path), like)[1][..., 0]
    assert (images[:2] == 77).all()
    np.testing.assert_array_equal(images[2:], GREY[2:])
    assert load(tmp_path, max_image_size=4).description.image_shape == (4, 3, 1)
    assert load(tmp_path, max_image_size=4, image_size=9).description.image_shape == (9, 9, 1)


def test_files_and_arrays_are_scaled_down_alike(tmp_path):
    data = load(write(tmp_path / "images", COLOUR), max_image_size=4)
    assert_same(data, as_arrays(tmp_path, COLOUR, max_image_size=4))
    from_files = further.unlabelled(str(tmp_path / "images"), data.description)[1]
    np.testing.assert_array_equal(prepare_like(COLOUR / 255, data.description), from_files)
    np.testing.assert_array_equal(
        from_files[[FILES.index(name) for name in data.test.ids.tolist()]], data.test.images
    )


def test_transparency_is_white_whatever_lies_under_it(tmp_path, capsys):
    like = load(write(tmp_path)).description
    ink = np.zeros((8, 6, 4), np.uint8)
    ink[..., 3] = GREY[0]
    images = further.unlabelled(str(save(tmp_path / "ink.png", ink)), like)[1]
    np.testing.assert_array_equal(images[0, ..., 0], 255 - GREY[0])
    assert "ink.png, have transparent pixels" in capsys.readouterr().err


def test_deep_images_share_the_training_range(tmp_path):
    scans = 1000 + 3 * GREY.astype(np.uint16)
    scans[0, 0, :2] = 1000, 1765
    write(tmp_path / "data" / "train", scans)
    write(tmp_path / "data" / "test", [np.full((8, 6), 2000, np.uint16)], FILES[:1])
    data = load(tmp_path / "data")
    assert data.description.pixel_range == (1000, 1765)
    assert (data.test.images == 255).all()

    faint = save(tmp_path / "faint.png", 1030 + 3 * (GREY[0] % 2).astype(np.uint16))
    images = further.unlabelled(str(faint), data.description)[1]
    np.testing.assert_array_equal(images[0, ..., 0], 10 + GREY[0] % 2)
    with pytest.raises(UserError, match=r"eight.png has 8 bits.*1000 to 1765"):
        further.unlabelled(str(save(tmp_path / "eight.png", GREY[0])), data.description)


def test_further_images_take_the_training_form(tmp_path, capsys):
    grey, colour = (as_arrays(tmp_path, images).description for images in (GREY, COLOUR))
    sixteen = save(tmp_path / "deep.png", GREY[0].astype(np.uint16) * 257 + 1)
    np.testing.assert_array_equal(further.unlabelled(str(sixteen), grey)[1][0, ..., 0], GREY[0])
    np.testing.assert_array_equal(prepare_like(GREY, colour), np.stack([GREY] * 3, axis=-1))
    luma = COLOUR @ [0.299, 0.587, 0.114]
    assert np.abs(prepare_like(COLOUR, grey)[..., 0] - luma).max() < 0.51
    assert "colour images are made grey" in capsys.readouterr().err
    floats = as_arrays(tmp_path, GREY / 255).description
    assert (prepare_like(np.full((1, 20, 20), 0.02), floats) == 5).all()
    with pytest.raises(UserError, match="looks like one image"):
        prepare_like(COLOUR[0], colour)


def test_a_list_of_arrays_and_pil_images_of_any_sizes(tmp_path):
    like = as_arrays(tmp_path, COLOUR).description
    large, dark = COLOUR[1].repeat(2, axis=0), np.full((3, 9, 3), 1 / 255)
    with Image.open(turned(".png")(tmp_path / "photo", COLOUR[2])) as photo:
        palette = Image.fromarray(large).quantize()
        prepared = prepare_like(
            [COLOUR[0], large, photo, palette, GREY[3], COLOUR[4].astype(float), dark], like
        )
    resized = prepare_like(large[None], like)[0]
    grey, ones = np.dstack([GREY[3]] * 3), np.ones_like(resized)
    expected = [COLOUR[0], resized, COLOUR[2], resized, grey, COLOUR[4], ones]
    np.testing.assert_array_equal(prepared, expected)
    with pytest.raises(UserError, match="at least one image"):
        prepare_like([], like)
    prepared = Predictor(SimpleNamespace(record=SimpleNamespace(data=like)), None).prepare(
        [COLOUR[0], large]
    )
    np.testing.assert_array_equal(prepared, [COLOUR[0], resized])


def test_litter_and_wrapping_change_nothing(tmp_path, capsys):
    files = [unicodedata.normalize("NFD", name) for name in FILES]
    inner = write(tmp_path / "download" / "insects", files=files)
    for name in ".DS_Store", "ant/Thumbs.db", "ant/._00.png", "../__MACOSX/ant/00.png", "notes.txt":
        (inner / name).parent.mkdir(parents=True, exist_ok=True)
        (inner / name).write_bytes(b"litter")
    save(inner / "ant" / ".ipynb_checkpoints" / "00-checkpoint.png", GREY[0])
    save(inner / "overview.png", GREY[0])
    (inner / "ant" / "loop").symlink_to(inner)
    assert_same(load(tmp_path / "download"), as_arrays(tmp_path))
    skipped = [line for line in capsys.readouterr().err.splitlines() if "Not using 1 file" in line]
    assert [line.rpartition("/")[2] for line in skipped] == ["notes.txt.", "overview.png."]


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        (("train", "val", "test"), "{split}/{file}"),
        (("Training", "valid", "Test"), "{split}/{file}"),
        (("seg_train", "validation", "test set"), "{split}/{split}/{file}"),
        (("train", "val", "test"), "{label}/{split}/{name}"),
    ],
)
def test_split_folders(tmp_path, names, pattern):
    files = [
        pattern.format(split=names[row % 3], file=file, label=file[:-7], name=file[-6:])
        for row, file in enumerate(FILES)
    ]
    data = load(write(tmp_path, files=files))
    assert data.description.class_names == NAMES
    for first, split in enumerate(data[:3]):
        np.testing.assert_array_equal(split.images[..., 0], GREY[first::3])
        np.testing.assert_array_equal(split.labels, LABELS[first::3])
    assert data.test.ids.tolist() == files[2::3]


@pytest.mark.parametrize("classes", [("bus", "car", "train"), ("2", "10", "11")])
def test_class_names_that_look_like_splits_or_numbers(tmp_path, classes):
    files = [f"{classes[label]}/{row:02}.png" for row, label in enumerate(LABELS)]
    assert load(write(tmp_path, files=files)).description.class_names == classes


def test_an_unlabelled_test_folder_is_left_out(tmp_path, capsys):
    write(tmp_path / "data" / "train")
    save(tmp_path / "data" / "test" / "1.png", GREY[0])
    assert_same(load(tmp_path / "data"), as_arrays(tmp_path))
    assert "outside the class folders" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["1.png", "2.png"], "no class folders"),
        (["train/1.png", "test/2.png"], "no class folders"),
        (["ant/1.png", "ant/2.png"], "single class 'ant'"),
        (["ant/1.png", "bee/2.png"], "one image of each class"),
        (["test/ant/1.png", "test/bee/2.png"], "no training split"),
        (["ant/1.png", "bee/2.png", "test/ant/3.png"], "both the split test/ and ant/"),
        (["train/ant/1.png", "val/ant/2.png", "valid/ant/3.png"], "two val splits"),
        (["train/ant/1.png", "train/bee/2.png", "test/Ant/3.png"], "'Ant'.*Did you mean ant"),
    ],
)
def test_unclear_folders_are_refused(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        load(write(tmp_path, GREY[: len(files)], files))


def test_a_folder_with_a_table_points_to_it(tmp_path):
    write(tmp_path / "images", GREY[:2], ["1.png", "2.png"])
    (tmp_path / "labels.csv").touch()
    with pytest.raises(
        UserError, match=r"no class folders.\n.*labels.csv has no column.*\n.*Parquet"
    ):
        load(tmp_path)


def test_float_and_16_bit_files_are_not_given_one_range(tmp_path):
    write(tmp_path, GREY.astype(np.uint16) * 257)
    save(tmp_path / "ant" / "float.tif", np.float32(GREY[0] / 255))
    with pytest.raises(UserError, match=r"float.tif has float pixels and .*17.png whole ones"):
        load(tmp_path)


def cut(path, x):
    path.write_bytes(path.read_bytes()[:60])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (cut, "cannot be read as an image"),
        (lambda path, x: path.write_bytes(b""), "is empty, damaged or not an image"),
        (lambda path, x: path.write_text("<html>404</html>"), "is empty, damaged or not an image"),
        (lambda path, x: save(path, np.float32(x[..., 0]) * np.nan, format="TIFF"), "has a NaN"),
        (lambda path, x: colour_in_16_bits(path, x, 16), "holds 12-bit colour"),
    ],
)
def test_a_broken_image_is_named(tmp_path, spoil, message):
    spoil(write(tmp_path) / FILES[7], COLOUR[7])
    with pytest.raises(UserError, match=f"bee wasp/07.png {message}"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("owner", "limit", "value", "message"),
    [
        (limits, "MOST_IMAGES", 17, "more than 17 images"),
        (limits, "MOST_CLASSES", 2, "3 classes, and the limit is 2"),
        (limits, "LONGEST_SIDE", 7, "8x8 are over the limit of 7.*--config.image_size="),
        (Image, "MAX_IMAGE_PIXELS", 20, "00.png is too large.*40 pixels"),
    ],
)
def test_limits_come_before_any_decoding(tmp_path, monkeypatch, owner, limit, value, message):
    write(tmp_path)
    monkeypatch.setattr(owner, limit, value)
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    with pytest.raises(UserError, match=message):
        load(tmp_path, image_size=8, max_image_size=4)


def test_unlabelled_sources_keep_their_order(tmp_path):
    like = as_arrays(tmp_path).description
    write(tmp_path / "images")
    (tmp_path / "list.csv").write_text("".join(f"images/{name}\n" for name in FILES[::-1]), "utf-8")
    np.save(tmp_path / "images.npy", GREY / 255)
    np.savez(tmp_path / "lone.npz", GREY)
    np.savez(tmp_path / "both.npz", x_train=GREY[:2], y_train=LABELS[:2], x_test=GREY)
    (tmp_path / "scans-idx3-ubyte").write_bytes(idx_bytes(GREY))
    write_idx(tmp_path / "idx", {"x_train": GREY[:2], "x_test": GREY})
    numbered = [str(row) for row in range(18)], GREY
    expected = {
        "images": (FILES, GREY),
        f"images/{FILES[3]}": (["03.png"], GREY[3:4]),
        "list.csv": ([f"images/{name}" for name in FILES[::-1]], GREY[::-1]),
        **dict.fromkeys(["images.npy", "lone.npz", "both.npz", "clean.npz"], numbered),
        **dict.fromkeys(["scans-idx3-ubyte", "idx"], numbered),
    }
    for source, (ids, images) in expected.items():
        found = further.unlabelled(str(tmp_path / source), like)
        assert found[0] == ids
        np.testing.assert_array_equal(found[1], images[..., None])


def test_an_unbalanced_folder_smaller_than_a_batch_is_learned(tmp_path):
    images, labels = tiny.stripes(18)
    rows = [0, 3, 6, 9, 12, 15, 1, 4, 2]
    write(tmp_path / "data", images[rows], [f"train/{labels[row]}/{row}.png" for row in rows])
    write(tmp_path / "data", images[7:], [f"test/{labels[row]}/{row}.png" for row in range(7, 18)])
    assert load(tmp_path / "data").description.class_counts == (6, 2, 1)
    result = running.train("small_plain", tmp_path / "data", tmp_path / "run", steps=40)
    assert (result["num_examples"], result["error"]) == (
        8,
        0,
    )  # The other three are training images.
