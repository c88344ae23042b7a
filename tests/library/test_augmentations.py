import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from bda_jax import Batch, augmentations
from bda_jax.augmentations.fixed import rotate_and_shift
from bda_jax.augmentations.trivial_augment import Operation, operate

KEYS = jax.random.split(jax.random.key(0), 300)


def repeated(image, index=0):
    batch = Batch.of(np.tile(image, (len(KEYS), 1, 1, 1)), np.zeros(len(KEYS), int))
    return batch._replace(ids=jnp.full(len(KEYS), index))


def test_rotation_and_shift_match_numpy():
    image = jnp.arange(50.0).reshape(5, 5, 2)
    turned = rotate_and_shift(image, jnp.pi / 2, jnp.zeros(2))
    np.testing.assert_allclose(turned, np.rot90(image), atol=1e-4)
    moved = rotate_and_shift(image, 0.0, jnp.array([1.0, 0.0]))
    np.testing.assert_allclose(moved, image[np.array([0, 0, 1, 2, 3])])


@pytest.mark.parametrize(("copies", "distinct"), [(1, 2), (4, 5), (9, 10), (None, len(KEYS))])
def test_the_fixed_set_holds_the_original_and_its_copies(copies, distinct):
    image = np.random.default_rng(0).uniform(-1, 1, (6, 8, 3)).astype(np.float32)
    augment = jax.jit(augmentations.pmda(copies))
    seen = np.unique(np.asarray(augment(KEYS, repeated(image))), axis=0)
    assert len(seen) == distinct
    if copies:
        assert (seen == image).all(axis=(1, 2, 3)).sum() == 1
        other = np.asarray(augment(KEYS, repeated(image, index=1)))
        assert len(np.unique(np.concatenate([seen, other]), axis=0)) == 2 * distinct - 1


def test_pmda_fills_the_papers_ranges_and_never_flips():
    image = np.zeros((41, 61, 2), np.float32)
    image[20, 20, 0] = image[20, 40, 1] = 1
    moved = np.asarray(jax.jit(augmentations.pmda())(KEYS, repeated(image)))
    grid = np.indices((41, 61))
    dots = np.einsum("nhwc,dhw->cnd", moved, grid) / moved.sum(axis=(1, 2)).T[..., None]
    shift = np.abs(dots.mean(axis=0) - [20, 30]).max(axis=0)
    degrees = np.abs(np.rad2deg(np.arctan2(*(dots[1] - dots[0]).T))).max()
    np.testing.assert_allclose([*shift, degrees], [4.1, 6.1, 10], rtol=0.05)


@pytest.mark.parametrize("flip", [False, True])
def test_standard_gives_every_crop_of_the_padded_image_and_nothing_else(flip):
    image = np.random.default_rng(0).uniform(-1, 1, (8, 9, 2)).astype(np.float32)
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)), "edge")
    crops = [padded[row : row + 8, column : column + 9] for row, column in np.ndindex(3, 3)]
    crops += [crop[:, ::-1] for crop in crops] if flip else []
    seen = jax.jit(augmentations.standard(flip=flip))(KEYS, repeated(image))
    np.testing.assert_array_equal(np.unique(np.asarray(seen), axis=0), np.unique(crops, axis=0))


IN_PILLOW = {
    Operation.IDENTITY: lambda image: image,
    Operation.ROTATE: lambda image: image.rotate(15, Image.Resampling.BILINEAR),
    Operation.SHEAR_ROWS: lambda image: affine(image, 1, 0, 0, 0.15, 1, -2.4),
    Operation.SHEAR_COLUMNS: lambda image: affine(image, 1, 0.15, -2.4, 0, 1, 0),
    Operation.SHIFT_ROWS: lambda image: affine(image, 1, 0, 0, 0, 1, -5),
    Operation.SHIFT_COLUMNS: lambda image: affine(image, 1, 0, -5, 0, 1, 0),
    Operation.BRIGHTNESS: lambda image: ImageEnhance.Brightness(image).enhance(1.45),
    Operation.COLOUR: lambda image: ImageEnhance.Color(image).enhance(1.45),
    Operation.CONTRAST: lambda image: ImageEnhance.Contrast(image).enhance(1.45),
    Operation.SHARPNESS: lambda image: ImageEnhance.Sharpness(image).enhance(1.45),
    Operation.POSTERISE: lambda image: ImageOps.posterize(image, 6),
    Operation.SOLARISE: lambda image: ImageOps.solarize(image, 128),
    Operation.AUTOCONTRAST: ImageOps.autocontrast,
    Operation.EQUALISE: ImageOps.equalize,
}


def affine(image, *coefficients):
    kind = Image.Transform.AFFINE
    return image.transform(image.size, kind, coefficients, Image.Resampling.BILINEAR)


@pytest.mark.parametrize("operation", Operation)
def test_each_trivial_operation_matches_pillow(operation):
    pixels = (30 + 180 * np.random.default_rng(0).random((32, 32, 3)) ** 2).astype(np.uint8)
    ours = jax.jit(operate)(pixels.astype(np.float32) / 127.5 - 1, int(operation), 0.5)
    expected = np.asarray(IN_PILLOW[operation](Image.fromarray(pixels)))
    # Pillow truncates to whole levels, and fills with black where we repeat the edges.
    np.testing.assert_allclose((ours[6:-6, 6:-6] + 1) * 127.5, expected[6:-6, 6:-6], atol=2)
