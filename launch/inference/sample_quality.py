"""How near a generator's samples are to real images, on a pretrained backbone's features."""

from typing import Any

import jax
import numpy as np

from bda_jax import metrics, nets
from launch.data import feed
from launch.data.arrays import Split
from launch.data.examples import Dataset
from launch.runtime import backbones
from launch.runtime.console import UserError
from launch.training.sample_watch import rows_by_class

_RESOLUTION = 112
_BATCH_SIZE = 16


def scores(samples: Split, data: Dataset, backbone: str) -> dict[str, Any]:
    """Against as many test images, or else validation images, in even classes as the samples are.

    A warp is always near the training image that it came from, so those would flatter it.
    """
    held_out = data.unseen(data.test if len(data.test) else data.val).split
    counts = np.bincount(samples.labels)
    rows = np.concatenate(rows_by_class(held_out, len(counts), counts.max()))
    module, weights = backbones.load(backbone)
    tokens = nets.token_features(module, resolution=_RESOLUTION, num_layers=1, grid_size=1)

    @jax.jit
    def class_tokens(weights: Any, images: jax.Array) -> jax.Array:
        def of_one(image: jax.Array) -> jax.Array:
            return tokens(weights, feed.as_pixels(image[None]))[0, -1, 0]

        return jax.lax.map(of_one, images, batch_size=_BATCH_SIZE)

    try:
        features = class_tokens(weights, np.concatenate([held_out.images[rows], samples.images]))
        real, drawn = np.split(np.asarray(features), [len(rows)])
        precision, recall = metrics.precision_and_recall(real, drawn)
    except ValueError as error:
        raise UserError(
            f"Cannot score {len(samples.labels)} samples against {len(rows)} held-out images: "
            f"{error}."
        ) from None
    return {
        "num_samples": len(drawn),
        "num_real": len(real),
        "kernel_distance": metrics.kernel_distance(real, drawn),
        "precision": precision,
        "recall": recall,
    }
