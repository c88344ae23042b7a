import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bda_jax import Batch, augmentations

KEYS = jax.random.split(jax.random.key(0), 300)


def repeated(image, index=0):
    batch = Batch.of(np.tile(image, (len(KEYS), 1, 1, 1)), np.zeros(len(KEYS), int))
    return batch._replace(ids=jnp.full(len(KEYS), index))


def test_rotation_and_shift_match_numpy():
    image = jnp.arange(50.0).reshape(5, 5, 2)
    turned = augmentations.rotate_and_shift(image, jnp.pi / 2, jnp.zeros(2))
    np.testing.assert_allclose(turned, np.rot90(image), atol=1e-4)
    moved = augmentations.rotate_and_shift(image, 0.0, jnp.array([1.0, 0.0]))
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
    moved = np.asarray(augmentations.pmda()(KEYS, repeated(image)))
    grid = np.indices((41, 61))
    dots = np.einsum("nhwc,dhw->cnd", moved, grid) / moved.sum(axis=(1, 2)).T[..., None]
    shift = np.abs(dots.mean(axis=0) - [20, 30]).max(axis=0)
    degrees = np.abs(np.rad2deg(np.arctan2(*(dots[1] - dots[0]).T))).max()
    np.testing.assert_allclose([*shift, degrees], [4.1, 6.1, 10], rtol=0.05)
