"""Near copies are joined, and look-alikes are not."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter

from bda_jax.metrics import linkage
from bda_jax.metrics.copies import exact_copies, is_blank, joined, pixel_copies, token_copies
from benchmarks.shots import frames, shots
from launch.data import grouping
from launch.data.examples import Examples
from tests import tiny


def jpeg(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG")
    return np.asarray(Image.open(file))


def scenes(count, shape=(48, 64, 3), seed=0):
    """Random pictures with detail at several scales, as photographs have."""
    noise = np.random.default_rng(seed).normal(size=(count, *shape))
    mixed = sum(scale * gaussian_filter(noise, (0, scale, scale, 1)) for scale in (1, 2, 4, 8))
    return (128 + 35 * mixed / mixed.std()).clip(0, 255).astype(np.uint8)


def discs(centres, noise, side=32):
    y, x = np.mgrid[:side, :side] / side
    masks = np.stack([np.hypot(y - down, x - across) < 0.25 for down, across in centres])
    grain = np.random.default_rng(0).normal(0, noise, (*masks.shape, 3))
    return (60 + 130 * masks[..., None] + grain).astype(np.uint8)


def test_joined_takes_connected_components_in_order_of_appearance():
    assert joined(*np.array([[7, 7, 3, 3, 9, -1], [5, 2, 2, 0, 1, 8]])).tolist() == [
        0,
        0,
        0,
        0,
        1,
        2,
    ]
    assert joined(np.array([9, 4, 9])).tolist() == [0, 1, 0]
    assert joined(np.zeros(0, int), np.zeros(0, int)).tolist() == []


CHANGES = {
    "exact": lambda x: x,
    "jpeg": jpeg,
    "gain": lambda x: x // 2,
    "gamma": lambda x: 255 * (x / 255) ** 0.6,
    "noise": lambda x: (x + np.random.default_rng(x[0, 0]).normal(0, 5, x.shape)).clip(0, 255),
    "shift": lambda x: np.roll(x, (2, -3), (0, 1)),
    "crop": lambda x: Image.fromarray(x[3:-2, 2:-4]).resize((64, 48)),
    "turn": lambda x: Image.fromarray(x).rotate(5, Image.Resampling.BICUBIC, fillcolor="grey"),
    "mirror": lambda x: x[:, ::-1],
    "upside down": lambda x: x[::-1],
    "quarter turn": lambda x: Image.fromarray(np.rot90(x)).resize((64, 48)),
    "grey": lambda x: Image.fromarray(x).convert("L").convert("RGB"),
    "smaller": lambda x: Image.fromarray(x).resize((32, 24)).resize((64, 48)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_copies_join_their_originals(change):
    images = scenes(20)
    copies = np.stack([np.asarray(CHANGES[change](x), np.uint8) for x in images[:6]])
    assert pixel_copies(np.concatenate([images, copies])).tolist() == [*range(20), *range(6)]


@pytest.mark.parametrize(("objects", "count"), [(6, 3), (4, 10)])
def test_shots_of_one_object_are_joined(objects, count):
    random = np.random.default_rng(0)
    images = np.concatenate([shots(x, random, count) for x in scenes(objects, (96, 96, 3))])
    assert pixel_copies(images).tolist() == np.arange(objects).repeat(count).tolist()


def bursts(counts, shape=(32, 32, 3)):
    """The frames of one object for each count, and each frame's object."""
    random, objects = np.random.default_rng(0), scenes(len(counts), shape)
    each = [frames(x, random, count) for x, count in zip(objects, counts, strict=True)]
    return np.concatenate(each), np.arange(len(counts)).repeat(counts)


@pytest.mark.parametrize(
    "counts",
    [[2, 1], [13] * 10, [3, 13, 20, 40] * 3, [20] * 6 + [1] * 30, [300, 100, 3, 1] + [1] * 60],
    ids=["three images", "objects alone", "uneven", "beside single ones", "long"],
)
def test_an_object_is_one_group_however_many_frames_it_has(counts):
    images, objects = bursts(counts)
    assert pixel_copies(images).tolist() == objects.tolist()


def test_a_burst_that_is_most_of_its_class_is_still_a_group():
    images, objects = bursts([40, 13, 3, 20])
    assert pixel_copies(images, objects % 2).tolist() == objects.tolist()


def test_bursts_that_are_longer_than_a_leaf_of_the_search_stay_whole(monkeypatch):
    monkeypatch.setattr(linkage, "_PAIRS_PER_PARTITION", 1)
    monkeypatch.setattr(linkage, "_SMALLEST_LEAF", 32)
    images, objects = bursts([150, 100, 70, 30])
    assert pixel_copies(images).tolist() == objects.tolist()


def test_a_camera_that_pans_makes_one_group():
    strip = scenes(1, (32, 132, 1))[0]
    images = [*(strip[:, n : n + 32] for n in range(100)), *scenes(20, (32, 32, 1), seed=1)]
    assert pixel_copies(np.stack(images)).tolist() == [0] * 100 + [*range(1, 21)]


def test_versions_at_any_angle_with_black_corners_are_joined():
    angles = np.random.default_rng(0).uniform(0, 360, (20, 3))
    images = [
        np.asarray(Image.fromarray(x).rotate(angle, Image.Resampling.BILINEAR))
        for x, own in zip(scenes(20, (64, 64, 3)), angles, strict=True)
        for angle in own
    ]
    objects = np.arange(20).repeat(3)
    assert pixel_copies(np.stack(images), objects % 2).tolist() == objects.tolist()


def forms(kinds):
    """A page of each kind's printed boxes, with other digits in them, scanned a little askew."""
    random, pages = np.random.default_rng(0), []
    for kind in kinds:
        printer, page = np.random.default_rng(kind + 1), Image.new("L", (200, 260), 250)
        pen = ImageDraw.Draw(page)
        for top in range(10, 240, 20):
            left = printer.integers(50, 130)
            pen.text((printer.integers(30), top), str(printer.integers(10**6)), fill=0)
            pen.rectangle([left, top, left + 60, top + 14], outline=0, fill=200)
            pen.text((left + 3, top + 2), str(random.integers(10**4)), fill=60)
        pages.append(page.rotate(random.normal(0, 0.5), Image.Resampling.BILINEAR, fillcolor=250))
    return np.stack(pages)[..., None]


@pytest.mark.parametrize(("classes", "count"), [(6, 4), (4, 10), (2, 40)])
def test_a_template_is_its_class_and_no_copy(classes, count):
    labels = np.arange(classes).repeat(count)
    assert pixel_copies(images := forms(labels), labels).tolist() == [*range(len(labels))]
    assert pixel_copies(images).max() < classes  # Only the labels tell them from bursts.


def test_a_template_stays_a_class_with_a_stray_a_wrong_label_a_blank_and_an_exact_copy():
    images = forms([0] * 10 + [9] + [1] * 7 + [2] * 6)
    images = np.concatenate([images, 0 * images[:1], images[:1]])
    labels = np.array([0] * 11 + [1] * 6 + [2] * 8 + [0])
    parts = grouping.of_source([Examples.of(images, labels)], [None], near_copies=True)
    assert groups_of(parts) == [*range(25), 0]


def test_templates_that_the_classes_share_are_no_copies():
    images = forms([0] * 12 + [1] * 12)
    assert pixel_copies(images, np.arange(24) % 2).tolist() == [*range(24)]


def blanks():
    """Black, white, a colour, faint noise, and a scanner's small mark: each of them twice."""
    images = np.zeros((5, 48, 64, 3), np.uint8)
    images[1], images[2], images[4, 2:6, 2:6] = 255, (200, 30, 90), 255
    images[3] = np.random.default_rng(0).normal(10, 5, images.shape[1:]).clip(0)
    return images.repeat(2, axis=0)


@pytest.mark.parametrize("near_copies", [False, True])
def test_a_patients_blank_image_joins_nothing(near_copies):
    images, patients = np.concatenate([blanks(), scenes(10) // 8]), np.arange(20) % 10
    assert is_blank(images).tolist() == [True] * 10 + [False] * 10
    parts = grouping.of_source([Examples.of(images)], [patients.astype(str)], near_copies)
    assert groups_of(parts) == patients.tolist()


def test_sparse_drawings_look_blank_and_still_join_their_copies():
    random, drawings = np.random.RandomState(0), []
    for _ in range(12):
        ImageDraw.Draw(page := Image.new("RGB", (224, 224), "white")).line(
            random.randint(40, 184, 8).tolist(), fill=0
        )
        drawings += [np.asarray(page), np.asarray(page), jpeg(np.asarray(page))]
    images = np.stack(drawings)
    assert is_blank(images).all()
    assert exact_copies(images).tolist()[:6] == [0, 0, 1, 2, 2, 3]
    parts = [Examples.of(images, np.arange(36) // 3 % 2)]
    assert groups_of(grouping.of_source(parts, [None], True)) == [*np.arange(36) // 3]


def groups_of(parts):
    return np.concatenate([part.groups for part in parts]).tolist()


def test_patients_who_each_have_a_blank_slice_stay_apart():
    images, patients = scenes(30), np.arange(30) // 5
    images[::5] = 0
    parts = [Examples.of(half, np.arange(15) % 2) for half in np.split(images, 2)]
    parts = grouping.of_source(parts, np.split(patients.astype(str), 2), near_copies=True)
    assert groups_of(parts) == patients.tolist()
    tokens = np.random.default_rng(0).normal(size=(30, 2, 17, 32))
    tokens[::5] = tokens[0]
    assert groups_of(grouping.with_tokens(parts, tokens)) == patients.tolist()
    tokens[6] = tokens[1] + 0.1
    assert groups_of(grouping.with_tokens(parts, tokens)) == np.maximum(patients - 1, 0).tolist()


def test_without_near_copies_only_exact_ones_and_a_table_join():
    images = scenes(5)
    parts = [Examples.of(np.stack([*images, images[0], images[1] // 2]))]
    given = [np.array(["", "", "a", "a", "", "", ""])]
    assert groups_of(grouping.of_source(parts, given, near_copies=False)) == [0, 1, 2, 2, 3, 0, 4]
    assert groups_of(grouping.of_source(parts, given, near_copies=True)) == [0, 1, 2, 2, 3, 0, 1]


def test_labels_must_match_the_images():
    with pytest.raises(ValueError, match="a label for each of 5 images"):
        pixel_copies(scenes(5), np.zeros(4, int))


def test_smooth_lesions_seen_thrice():
    coarse = np.random.default_rng(0).integers(0, 256, (30, 5, 5, 3), np.uint8)
    lesions = [np.asarray(Image.fromarray(x).resize((68, 68))) for x in coarse]
    images = np.stack([jpeg(x[n : n + 64, n : n + 64]) for x in lesions for n in (0, 2, 4)])
    assert pixel_copies(images).tolist() == np.arange(30).repeat(3).tolist()


def test_a_flat_drawing_joins_its_jpeg_alone():
    # Two discs at one distance from the centre would be turned copies.
    images = discs([(0.5 - 0.05 * n, 0.5) for n in range(8)], 0)
    assert pixel_copies(np.stack([*images, jpeg(images[5])])).tolist() == [*range(8), 5]


def class_colours():
    images = np.random.default_rng(0).integers(0, 90, (18, 12, 20, 3), np.uint8)
    images[np.arange(18), ..., np.arange(18) % 3] += 150
    return images


def common_background():
    images = scenes(1).repeat(30, axis=0)
    images[:, 16:32, 24:40] = scenes(30, (16, 16, 3), seed=1)
    return images


PLACES = 3 * [(0.3, 0.3), (0.5, 0.5), (0.7, 0.4), (0.4, 0.7), (0.7, 0.7)]
LOOK_ALIKES = {
    "stripes": lambda: tiny.stripes(81)[0][..., None],
    "few large stripes": lambda: tiny.stripes(9, side=48)[0][..., None],
    "class colours": class_colours,
    "one shape a class": lambda: discs(PLACES, 3),
    "one large shape a class": lambda: discs(PLACES, 3, side=256),
    "common background": common_background,
    "solid greys": lambda: np.arange(20, dtype=np.uint8).repeat(100).reshape(20, 10, 10, 1),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_stay_apart(name):
    images = LOOK_ALIKES[name]()
    assert pixel_copies(images).tolist() == list(range(len(images)))


def test_exact_copies_are_joined_even_if_they_are_a_whole_class():
    objects = np.arange(3).repeat(40)
    assert pixel_copies(scenes(3)[objects], objects).tolist() == objects.tolist()


def test_trees_find_the_copies_in_a_large_set():
    images = scenes(2200, (16, 16, 1))
    groups = pixel_copies(np.concatenate([images, images[:50, :, ::-1] // 2 + 40]))
    assert groups.tolist() == [*range(2200), *range(50)]


@pytest.mark.parametrize("shape", [(1, 2, 3), (1, 50, 1), (8, 8, 2), (10, 300, 5), (200, 200, 1)])
@pytest.mark.parametrize("count", [0, 1, 2, 5])
def test_any_shape_and_count(shape, count):
    images = np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)
    assert pixel_copies(images).tolist() == list(range(count))
    assert pixel_copies(np.concatenate([images, images])).tolist() == 2 * list(range(count))


class Lazy:
    def __init__(self, array):
        self.array, self.most = array, 0

    def __len__(self):
        return len(self.array)

    def __getitem__(self, rows):
        self.most = max(self.most, len(rows))
        return self.array[rows]


def repeated(layouts, count):
    """Tokens with a part common to all images, a part for each layout, and a little noise."""
    random = np.random.default_rng(1)
    tokens = layouts.repeat(count, axis=0) + 2 * random.normal(size=layouts.shape[-1])
    return (tokens + 0.2 * random.normal(size=tokens.shape)).astype(np.float16)


@pytest.mark.parametrize("shape", [(4, 17, 96), (1, 10, 40), (3, 50, 32)])
@pytest.mark.parametrize(("objects", "count"), [(6, 3), (20, 10), (4, 60), (40, 1)])
def test_tokens_join_shots_a_chunk_at_a_time(shape, objects, count):
    layouts = 2 * np.random.default_rng(0).normal(size=(objects, *shape))
    tokens = Lazy(np.pad(repeated(layouts, count), ((0, 0), (0, 0), (0, 0), (0, 8))))
    assert token_copies(tokens).tolist() == np.arange(objects).repeat(count).tolist()
    assert tokens.most <= 64


def test_tokens_do_not_take_a_plain_class_for_an_object():
    random = np.random.default_rng(0)
    colours = random.normal(size=(6, 4, 1, 96)).repeat(17, axis=2)
    shapes = random.integers(0, 2, (6, 1, 17, 1)) * colours
    for classes in colours, shapes:
        assert token_copies(repeated(3 * classes, 3)).tolist() == list(range(18))


def test_plain_objects_are_joined_only_where_repeats_are_usual():
    random = np.random.default_rng(0)
    outlines = random.integers(0, 2, (60, 1, 17, 1)) * random.normal(size=(60, 4, 1, 96))
    tokens, labels = repeated(3 * outlines, 3), np.arange(180) // 60
    assert token_copies(tokens, labels).tolist() == [*np.arange(180) // 3]
    few = [0, 1, *range(3, 180, 3)]
    assert token_copies(tokens[few], labels[few]).tolist() == [*range(61)]


def test_tokens_do_not_take_a_tight_class_for_an_object():
    tokens = repeated(2 * np.random.default_rng(0).normal(size=(3, 4, 17, 96)), 20)
    assert token_copies(tokens, np.arange(3).repeat(20)).tolist() == list(range(60))


@pytest.mark.parametrize("length", [2, 17])
@pytest.mark.parametrize("count", [0, 1, 2, 5])
def test_few_tokens(length, count):
    tokens = np.random.default_rng(0).normal(size=(count, 2, length, 16)).astype(np.float16)
    assert token_copies(np.concatenate([tokens, tokens])).tolist() == 2 * list(range(count))
