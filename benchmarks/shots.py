"""Simulated repeats: further photographs of the object in an image."""

import numpy as np
from PIL import Image, ImageTransform


def shots(image: np.ndarray, random: np.random.Generator, count: int = 3) -> np.ndarray:
    """`count` views of a uint8 image [H, W, C], each with its own framing, exposure and noise.

    A view is turned by up to 10 degrees, so two differ by up to 20. It keeps 80 to 95% of each
    side, and is shifted by up to 5%.
    """
    height, width, channels = image.shape
    padded = np.pad(image, ((height, height), (width, width), (0, 0)), "reflect")
    planes = [Image.fromarray(padded[..., channel]) for channel in range(channels)]
    size, views = np.array([width, height]), []
    for _ in range(count):
        angle = np.radians(random.uniform(-10, 10))
        turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        linear = random.uniform(0.8, 0.95) * turn
        offset = size * (1.5 + random.uniform(-0.05, 0.05, 2)) - linear @ size / 2
        affine = ImageTransform.AffineTransform(np.column_stack([linear, offset]).ravel().tolist())
        warped = [
            p.transform((width, height), affine, resample=Image.Resampling.BICUBIC) for p in planes
        ]
        view = np.stack([np.asarray(plane) for plane in warped], axis=-1) / 255
        exposed = 255 * random.uniform(0.75, 1.2) * view ** random.uniform(0.8, 1.25)
        views.append(exposed + random.normal(0, 2, view.shape))
    return np.clip(views, 0, 255).round().astype(np.uint8)


def frames(image: np.ndarray, random: np.random.Generator, count: int) -> np.ndarray:
    """`count` frames of a burst, from a uint8 image [H, W, C], each with its own noise.

    A frame keeps 90% of each side, and is shifted by up to 5%, so two differ by up to 10%.
    """
    height, width, _ = image.shape
    source, size, views = Image.fromarray(image.squeeze()), np.array([width, height]), []
    for _ in range(count):
        corner = size * random.uniform(0, 0.1, 2)
        box = (*corner, *(corner + 0.9 * size))
        view = source.resize((width, height), Image.Resampling.BICUBIC, box)
        noisy = np.atleast_3d(view) + random.normal(0, 2, image.shape)
        views.append(noisy.clip(0, 255).round().astype(np.uint8))
    return np.stack(views)
