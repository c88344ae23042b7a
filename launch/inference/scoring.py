"""A model's outputs for images: calibrated, and with their novelty."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, UInt8

from bda_jax import metrics
from bda_jax.gp.link import USUAL_SCALE
from bda_jax.heads import Fit
from bda_jax.metrics.uncertainty import epistemic_fraction
from launch.data.examples import Pixels
from launch.features.encoders import Encoder
from launch.features.outputs import Outputs
from launch.runtime.batches import Batched
from launch.runtime.console import UserError
from launch.workdir.reference import Reference

_FEW_IMAGES = 64
_THUMBNAIL_SIDE = 8
_compiled = functools.lru_cache(maxsize=8)(jax.jit)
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
    xp, thumbnails = outputs.log_probs.__array_namespace__(), images / np.float32(255)
    for axis in 1, 2:
        parts = xp.array_split(thumbnails, min(images.shape[axis], _THUMBNAIL_SIDE), axis)
        thumbnails = xp.stack([part.mean(axis) for part in parts], axis)
    return xp.hstack([xp.exp(outputs.log_probs), thumbnails.reshape(len(images), -1)])


def novelty_of(outputs: Outputs, on_features: Any) -> Any:
    latent = on_features or outputs.latent
    return latent and latent[1].mean(axis=1)


def latent_of(gp: Fit, features: Float[np.ndarray, "N D"]) -> Any:
    return _latent.joined(gp, features, _FEW_IMAGES)


class Scorer(NamedTuple):
    """Either kind of model. `outputs` takes the `params` and a batch of the encoder's inputs."""

    encoder: Encoder
    outputs: Batched
    params: Any
    batch_size: int
    temperature: float | None

    def batches(self, images: Pixels) -> Iterator[tuple[np.ndarray, Outputs]]:
        if len(images) == 0:
            raise UserError("Expected at least one image, given none.")
        # A few images should not pay for a large batch.
        size = min(self.batch_size, _FEW_IMAGES) if len(images) <= _FEW_IMAGES else self.batch_size
        for rows, outputs in self.outputs(self.params, self.encoder.inputs(images), size):
            yield rows, outputs.checked()

    def calibrated(self, outputs: Outputs, reference: Reference) -> Any:
        """For NumPy's arrays and JAX's."""
        scores, link = outputs.log_probs / (self.temperature or 1), reference.link
        if link:
            return link(scores / USUAL_SCALE, outputs.latent and outputs.latent[1])
        is_numpy = isinstance(scores, np.ndarray)
        return metrics.apply_temperature(scores, 1) if is_numpy else jax.nn.log_softmax(scores)

    def judge(self, images: Pixels, reference: Reference, with_features: bool = False) -> Judged:
        gp, scale = reference.feature_gp, reference.logit_scale

        def of_batch(rows: np.ndarray, outputs: Outputs) -> Judged:
            features: Any = features_of(outputs, images[rows]) if gp or with_features else None
            on_features: Any = gp and latent_of(gp, features)
            latent = outputs.latent or on_features
            return Judged(
                self.calibrated(
                    outputs._replace(log_probs=outputs.log_probs.astype(float)), reference
                ),
                outputs.log_probs,
                novelty_of(outputs, on_features),
                latent and epistemic_fraction(scale * latent[0], scale**2 * latent[1]),
                features if with_features else None,
            )

        parts = [of_batch(*batch) for batch in self.batches(images)]
        return jax.tree.map(lambda *each: np.concatenate(each), *parts)

    def traced(self, images: UInt8[ArrayLike, "N H W C"], reference: Reference) -> Judged:
        """`judge` as a pure JAX function, of the probabilities and the novelty alone."""
        inputs: Array = self.encoder(images)
        outputs, gp = _compiled(self.outputs.function)(self.params, inputs), reference.feature_gp
        on_features = gp and _compiled(_latent.function)(gp, features_of(outputs, images))
        novelty = novelty_of(outputs, on_features)
        return Judged(self.calibrated(outputs, reference), outputs.log_probs, novelty, None, None)
