"""Near copies are joined, and look-alikes are not."""

import io

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from bda_jax.metrics.copies import joined, pixel_copies, token_copies
from benchmarks.shots import shots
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
    groups, truth = pixel_copies(images), np.arange(objects).repeat(count)
    assert joined(groups, truth).tolist() == truth.tolist()
    assert np.mean(np.bincount(groups)[groups] > 1) >= 0.8


def test_smooth_lesions_seen_thrice():
    coarse = np.random.default_rng(0).integers(0, 256, (30, 5, 5, 3), np.uint8)
    lesions = [np.asarray(Image.fromarray(x).resize((68, 68))) for x in coarse]
    images = np.stack([jpeg(x[n : n + 64, n : n + 64]) for x in lesions for n in (0, 2, 4)])
    assert pixel_copies(images).tolist() == np.arange(30).repeat(3).tolist()


def test_a_flat_drawing_joins_its_jpeg_alone():
    images = discs([(y, x) for y in (0.3, 0.4, 0.5, 0.6) for x in (0.3, 0.35, 0.4, 0.45)], 0)
    assert pixel_copies(np.stack([*images, jpeg(images[5])])).tolist() == [*range(16), 5]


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


def test_a_chain_stops_growing_but_exact_copies_do_not():
    strip = scenes(1, (32, 132, 1))[0]
    sizes = np.bincount(pixel_copies(np.stack([strip[:, n : n + 32] for n in range(100)])))
    assert 1 < sizes.max() <= 16
    assert pixel_copies(scenes(3).repeat(40, axis=0)).tolist() == np.arange(3).repeat(40).tolist()


def test_trees_find_the_copies_in_a_large_set():
    images = scenes(3200, (16, 16, 1))
    groups = pixel_copies(np.concatenate([images, images[:50, :, ::-1] // 2 + 40]))
    assert groups.tolist() == [*range(3200), *range(50)]


@pytest.mark.parametrize("shape", [(1, 1, 3), (1, 50, 1), (8, 8, 2), (9, 300, 5), (200, 200, 1)])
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
@pytest.mark.parametrize(("objects", "count"), [(6, 3), (20, 10), (40, 1)])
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


@pytest.mark.parametrize("length", [2, 17])
@pytest.mark.parametrize("count", [0, 1, 2, 5])
def test_few_tokens(length, count):
    tokens = np.random.default_rng(0).normal(size=(count, 2, length, 16)).astype(np.float16)
    assert token_copies(np.concatenate([tokens, tokens])).tolist() == 2 * list(range(count))
