"""Where a GP on tokens looks in an image, and which training images it leans on."""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt8
from PIL import Image

from bda_jax.heads import Fit
from bda_jax.heads.anomalies import AnomalyFit
from bda_jax.heads.batches import padded_batches
from bda_jax.heads.fit import Inputs
from launch.data.examples import Pixels, digests_of
from launch.workdir.grids import as_image
from launch.workdir.record import Record
from launch.workdir.reference import Reference

_BATCH = 32
_CELL = 14
_NEAREST = 3
_INK, _OPACITY = (255, 40, 0), 160
_CONTRAST = 1.25


class Explanation(NamedTuple):
    """A training image is explained by the fit without its group.

    Attributes:
        maps: Over the whole image: how unusual each place is, or its support for the label.
        nearest: The 3 training images of most weight in the prediction, as rows of the run's
            training set. -1 stands for none, as with a sparse GP.
    """

    maps: Float[np.ndarray, "N h w"]
    nearest: Int[np.ndarray, "N 3"]


def explain(
    record: Record,
    fit: Fit,
    reference: Reference,
    images: Pixels,
    inputs: Inputs,
    labels: Int[np.ndarray, " N"],
) -> Explanation:
    count, (height, width, _) = record.task.num_train, record.data.image_shape
    scale = record.choice.config.resolution / _CELL / math.sqrt(height * width)
    shape = max(round(height * scale), 1), max(round(width * scale), 1)
    groups = np.arange(count) if reference.groups is None else reference.groups[:count]
    group_of = dict(zip(reference.digests.tolist(), groups, strict=False))
    own = np.array([group_of.get(digest, -1) for digest in digests_of(images).tolist()])
    maps, nearest, size = [], [], 1 if isinstance(fit, AnomalyFit) else _BATCH
    weights: Any
    for rows, x in padded_batches(inputs, np.arange(len(images)), size):
        is_absent = np.pad(own[rows, None] == groups, ((0, size - len(rows)), (0, 0)))
        found, weights = fit.support(x, np.resize(labels[rows], size), is_absent, shape)
        weights = np.where(is_absent, 0, 0 if weights is None else weights)[: len(rows)]
        weights = np.pad(weights, ((0, 0), (0, _NEAREST)))
        order = np.argsort(-weights, kind="stable")[:, :_NEAREST]
        nearest.append(np.where(np.take_along_axis(weights, order, 1) > 0, order, -1))
        maps.append(found[: len(rows)])
    return Explanation(np.concatenate(maps, dtype=np.float32), np.concatenate(nearest))


def overlay(
    pixels: UInt8[np.ndarray, "H W ..."], values: Float[np.ndarray, "h w"], floor: float
) -> UInt8[np.ndarray, "H W 3"]:
    """Red where the map is above `floor`. A peak that is only just above it stays faint."""
    heat = (values - floor) / (max(values.max(), _CONTRAST * floor) - floor or 1)
    image = as_image(np.atleast_3d(pixels)).convert("RGB")
    small = Image.fromarray(heat.astype(np.float32))
    heat = np.asarray(small.resize(image.size, Image.Resampling.BILINEAR))
    image.paste(_INK, mask=Image.fromarray((_OPACITY * np.clip(heat, 0, 1)).astype(np.uint8)))
    return np.asarray(image)
