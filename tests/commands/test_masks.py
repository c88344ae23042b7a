"""Masks: which files they are, which image each belongs to, and which pixels they mark."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

from launch.data import sources
from launch.data.masks import read_mask
from tests.commands.test_image_files import save

ROWS, COLUMNS = np.indices((48, 48))
DISC, SQUARE = np.hypot(ROWS - 16, COLUMNS - 16) < 10, (ROWS > 36) & (COLUMNS > 36)
WHITE = (255 * DISC).astype(np.uint8)


def write(folder, *patterns):
    """Three files for each pattern. One that starts with ! is of masks."""
    random = np.random.default_rng(0)
    for pattern in patterns:
        for n in range(3):
            photo = random.integers(256, size=(48, 48, 3), dtype=np.uint8)
            save(folder / pattern.lstrip("!").format(n), WHITE if pattern[0] == "!" else photo)
    return str(folder)


# The images with masks, their masks, and images without.
LAYOUTS = {
    "BUSI": ("with_GT/a/a ({}).png", ["with_GT/a/a ({})_mask.png", "with_GT/a/a ({})_mask_1.png"]),
    "a suffix": ("a/{}.jpg", ["a/{}-Segmentation.png"], "b/{}.jpg"),
    "a second suffix": ("a/{}.jpg", ["a/{}.mask.jpg"], "b/{}.jpg"),
    "a class called mask": ("a/mask_{}.jpg", ["a/mask_{}_mask.png"], "b/{}.jpg"),
    "a prefix": ("a/image_{}.png", ["a/mask_{}.png"], "b/image_{}.png"),
    "another format": ("a/Imgs/{}.jpg", ["a/Imgs/{}.png"], "b/Imgs/{}.jpg"),
    "anomalib": ("abnormal/{}.png", ["mask/{}.png"], "normal/{}.png"),
    "by class": ("cut/{}.png", ["masks/cut/{}_mask.png"], "good/{}.png", "dent/{}.png"),
    "named for a class": ("cut/{}.png", ["cut_masks/{}.png"], "good/{}.png", "dent/{}.png"),
    "inside a class": ("cut/{}.png", ["cut/GT/{}.bmp"], "good/{}.png"),
    "by name alone": ("b/b{}.png", ["GroundTruth/b{}.jpg"], "a/a{}.png"),
    "VisA": ("Images/Anomaly/{}.JPG", ["Masks/Anomaly/{}.png"], "Images/Normal/{}.JPG"),
    "MVTec LOCO": (
        "test/cut/{}.png",
        ["ground_truth/cut/{}/0.png", "ground_truth/cut/{}/1.png"],
        "test/good/{}.png",
        "train/good/{}.png",
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_masks_belong_to_their_images_and_are_never_examples(tmp_path, name):
    marked, masks, *others = LAYOUTS[name]
    source = write(tmp_path, marked, *(f"!{mask}" for mask in masks), *others)
    expected = {other.format(n): () for other in others for n in range(3)}
    expected |= {marked.format(n): tuple(tmp_path / x.format(n) for x in masks) for n in range(3)}
    found = {
        image: own
        for raw in sources.read(source).splits.values()
        for image, own in zip(raw.images.ids, raw.masks or [()] * len(raw.images), strict=True)
    }
    assert found == expected
    assert sorted(sources.read_unlabelled(source).ids) == sorted(expected)


@pytest.mark.parametrize(
    "patterns",
    [
        ("mask/{}.png", "face/{}.png"),
        ("with_mask/{}.png", "without_mask/{}.png"),
        ("a/{}.png", "a/{}_label.png", "b/{}.png"),
        ("a/{}.jpg", "a/{}.png", "b/{}.png"),
        ("a/{}.jpg", "!a/{}.png", "a/x{}.jpg", "a/y{}.jpg", "a/z{}.jpg", "b/{}.png"),
        ("!mask/{}.png", "!hat/{}.png"),
    ],
)
def test_photographs_and_drawings_that_are_only_named_like_masks(tmp_path, patterns):
    source = write(tmp_path, *patterns)
    assert len(sources.read(source).splits["train"].images) == 3 * len(patterns)
    assert len(sources.read_unlabelled(source)) == 3 * len(patterns)


def test_a_mask_that_may_be_of_two_images_is_of_neither(tmp_path, capsys):
    source = write(tmp_path, "cut/{}.png", "dent/{}.png", "!masks/{}.png")
    assert sources.summary(sources.read(source)) == "train: 6 images: cut 3, dent 3"
    assert "3 file(s) that are masks" in capsys.readouterr().err


def test_the_pool_has_no_masks(tmp_path):
    source = write(tmp_path, "a/{}.png", "b/{}.png", "unlabeled/{}.png", "!unlabeled/{}_mask.png")
    assert sources.read(source).pool.ids == [f"unlabeled/{n}.png" for n in range(3)]


def test_anomalibs_normal_tests_are_no_anomalies(tmp_path):
    source = write(tmp_path, "normal/{}.png", "abnormal/{}.png", "normal_test/{}.png")
    summary = sources.summary(sources.read(source, needs_classes=False))
    assert summary == "train: 6 images: abnormal 3, normal 3\ntest: 3 images: normal 3"


@pytest.mark.parametrize(
    "text",
    [
        "image,label,mask\n0.png,a,m0.png;m1.png",
        "image,label,masks\n0.png,a,\"['m0.png', 'm1.png']\"",
        "image,label,mask_1,mask_2\n0.png,a,m0.png,m1.png",
        "image,label,mask_path\n0.png,a,m0.png\n0.png,a,m1.png",
    ],
)
def test_a_table_gives_several_masks_of_an_image(tmp_path, text):
    write(tmp_path, "{}.png", "!m{}.png")
    (tmp_path / "a.csv").write_text(f"{text}\n1.png,b\n")
    masks = sources.read(str(tmp_path / "a.csv")).splits["train"].masks
    assert masks == ((tmp_path / "m0.png", tmp_path / "m1.png"), ())


def numbered(first, second, dtype=np.uint8):
    return (first * DISC + second * SQUARE).astype(dtype)


def with_palette(numbers, *colours):
    image = Image.fromarray(numbers)
    image.putpalette(np.ravel(colours).tolist())
    return image


BOTH = numbered(255, 255)
SHARP = {
    "numbers": numbered(1, 5),
    "a number and white": numbered(1, 255),
    "many numbers and white": np.where(SQUARE, 255, DISC * (1 + ROWS // 4)).astype(np.uint8),
    "16 bits": numbered(1, 65535, np.uint16),
    "one bit": BOTH > 0,
    "colours": np.dstack([numbered(255, 0), 0 * BOTH, numbered(0, 1)]),
    "a palette": with_palette(numbered(1, 2), (0, 0, 0), (0, 0, 0), (255, 255, 0)),
    "a palette without black": with_palette(numbered(1, 2), (68, 1, 84), (9, 9, 9), (0, 99, 0)),
    "a palette with white first": with_palette(1 - BOTH // 255, (255, 255, 255), (0, 0, 0)),
    "black on a clear sheet": np.dstack([0 * BOTH, BOTH]),
    "opaque": np.dstack([BOTH, BOTH | 255]),
}


@pytest.mark.parametrize("form", SHARP)
def test_every_number_but_0_is_a_defect(tmp_path, form):
    marked = read_mask([save(tmp_path / "mask.png", SHARP[form])], (48, 48))
    np.testing.assert_array_equal(marked, DISC | SQUARE)


def test_noise_and_soft_edges_are_no_defects(tmp_path):
    jpeg = save(tmp_path / "mask.jpg", WHITE, quality=60)
    soft = Image.fromarray(WHITE).filter(ImageFilter.GaussianBlur(1))
    with Image.open(jpeg) as image:
        forms = image.copy(), soft, soft.convert("P"), np.asarray(soft) * np.uint16(257)
    for path in jpeg, *(save(tmp_path / f"{n}.png", form) for n, form in enumerate(forms)):
        assert (read_mask([path], (48, 48)) != DISC).sum() <= 8


def test_several_masks_are_joined_and_a_thin_mark_survives_shrinking(tmp_path):
    paths = [save(tmp_path / f"{n}.png", (n == ROWS).astype(np.uint8)) for n in (0, 47)]
    assert read_mask(paths, (4, 4)).all(axis=1).tolist() == [True, False, False, True]
    assert not read_mask((), (4, 4)).any()
