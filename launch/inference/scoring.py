"""A model's outputs for images: calibrated, and with their novelty."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, UInt8

from bda_jax import metrics
from bda_jax.gp.link import USUAL_SCALE
from bda_jax.heads import Fit
from bda_jax.interfaces import Moments
from bda_jax.metrics.uncertainty import epistemic_fraction
from launch.data.pixels import LazyImages, Pixels, chunks_of
from launch.models.base import FEW_IMAGES, Model, compiled
from launch.runtime import console
from launch.runtime.batches import Batched
from launch.training.compiled import Outputs
from launch.workdir.reference import Reference

_THUMBNAIL_SIDE = 8
_latent = Batched(lambda fit, features: fit.latent(features))


class Judged(NamedTuple):
    """What a model cannot tell, or was not asked, is None.

    Attributes:
        raw: The log probabilities before any temperature and link of a run of gradient steps.
        novelty: The latent variance of the reference's GP on the features, or else the model's own.
        epistemic_fraction: Of the entropy, the part that more labels could remove.
    """

    log_probs: Float[np.ndarray, "N K"]
    raw: Float[np.ndarray, "N K"]
    novelty: Float[np.ndarray, " N"] | None
    epistemic_fraction: Float[np.ndarray, " N"] | None
    features: Float[np.ndarray, "N D"] | None


def features_of(outputs: Outputs, images: Any) -> Float[np.ndarray, "N D"]:
    """The model's own, or else its probabilities beside a thumbnail."""
    if outputs.features is not None:
        return outputs.features.astype(np.float32)
    xp = outputs.log_probs.__array_namespace__()
    chunks = chunks_of(images) if isinstance(images, LazyImages) else [images]
    return xp.hstack([xp.exp(outputs.log_probs), xp.vstack([_thumbnails(x, xp) for x in chunks])])


def _thumbnails(images: Any, xp: Any) -> Any:
    thumbnails = images / np.float32(255)
    for axis in 1, 2:
        parts = xp.array_split(thumbnails, min(images.shape[axis], _THUMBNAIL_SIDE), axis)
        thumbnails = xp.stack([part.mean(axis) for part in parts], axis)
    return thumbnails.reshape(len(images), -1)


def novelty_of(outputs: Outputs, on_features: Moments | None) -> Any:
    """The mean latent variance of the GP on the features, or else the model's own, or None."""
    variance = outputs.variance if on_features is None else on_features[1]
    return None if variance is None else variance.mean(axis=1)


def latent_of(gp: Fit, features: Float[np.ndarray, "N D"]) -> Any:
    return _latent.joined(gp, features, FEW_IMAGES)


def calibrated(outputs: Outputs, reference: Reference) -> Any:
    """Apply the reference's temperature and link, to NumPy's arrays or to JAX's."""
    scores = outputs.log_probs / (reference.temperature or 1)
    if reference.link:
        return reference.link(scores / USUAL_SCALE, outputs.variance)
    if isinstance(scores, np.ndarray):
        return metrics.apply_temperature(scores, 1)
    return jax.nn.log_softmax(scores)


def batches(model: Model, images: Pixels) -> Iterator[tuple[np.ndarray, Outputs]]:
    """`model.batches`, with a progress bar."""
    with console.progress("Scoring", len(images)) as bar:
        for rows, outputs in model.batches(images):
            yield rows, outputs
            bar.update(len(rows))


def judge(
    model: Model, images: Pixels, reference: Reference, with_features: bool = False
) -> Judged:
    gp, scale = reference.feature_gp, reference.logit_scale

    def of_batch(rows: np.ndarray, outputs: Outputs) -> Judged:
        features: Any = features_of(outputs, images[rows]) if gp or with_features else None
        on_features = latent_of(gp, features) if gp else None
        fraction = None
        if latent := outputs.latent or on_features:
            mean, variance = latent
            fraction = epistemic_fraction(scale * mean, scale**2 * variance)
        in_float64 = outputs._replace(log_probs=outputs.log_probs.astype(float))
        return Judged(
            log_probs=calibrated(in_float64, reference),
            raw=outputs.log_probs,
            novelty=novelty_of(outputs, on_features),
            epistemic_fraction=fraction,
            features=features if with_features else None,
        )

    parts = [of_batch(rows, outputs) for rows, outputs in batches(model, images)]
    return jax.tree.map(lambda *each: np.concatenate(each), *parts)


class Traced(NamedTuple):
    log_probs: Float[Array, "N K"]
    novelty: Any


def traced(model: Model, images: UInt8[ArrayLike, "N H W C"], reference: Reference) -> Traced:
    """`judge` as a pure JAX function. The novelty is None if the model cannot tell it."""
    outputs, on_features = model.outputs(images), None
    if gp := reference.feature_gp:
        on_features = compiled(_latent.function)(gp, features_of(outputs, images))
    return Traced(calibrated(outputs, reference), novelty_of(outputs, on_features))
