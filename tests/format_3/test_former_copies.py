"""The groups that decided format 3's splits can still be found."""

import hashlib

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from launch.workdir.migrations.copies import former_pixel_copies


def pictures(count, shape):
    noise = np.random.RandomState(0).normal(size=(count, *shape))
    mixed = sum(scale * gaussian_filter(noise, (0, scale, scale, 1)) for scale in (1, 2, 4))
    return (128 + 35 * mixed / mixed.std()).clip(0, 255).astype(np.uint8)


def with_relatives(count, shape):
    """Exact, mirrored, darker and shifted copies, blank images, and a burst of 20 frames."""
    x = pictures(count, shape)
    burst = [np.roll(x[9], divmod(n, 5), (0, 1)) for n in range(1, 21)]
    relatives = x[:2], x[2:4, :, ::-1], x[4:6] // 2, np.roll(x[6:8], 1, 2), 0 * x[:3], burst
    return np.concatenate([x, *relatives])


# The number of groups and their digest, recorded with the release that wrote format 3.
@pytest.mark.parametrize(
    ("count", "shape", "num_groups", "digest"),
    [
        (12, (32, 32, 3), 28, "9a5897e90f01"),
        (20, (80, 96, 3), 41, "0c8d95b0f278"),
        (10, (6, 6, 1), 37, "abfeab67b7b2"),
        (3100, (16, 16, 1), 3105, "82adf1187176"),
    ],
)
def test_the_groups_are_those_of_the_release(count, shape, num_groups, digest):
    groups = former_pixel_copies(with_relatives(count, shape))
    assert groups.max() + 1 == num_groups
    assert hashlib.sha256(groups.astype("<i8")).hexdigest()[:12] == digest
