"""What a finished run keeps of its held-out images, and a closed-form model."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt64

from bda_jax.gp.link import ClassLink
from bda_jax.heads import Fit
from launch.data.examples import Dataset, Description


class HeldOutImages(NamedTuple):
    """Each was predicted by a model that never saw its group.

    Attributes:
        nll: -log p(y | x).
        confidence: The top probability, or 0 if the image is novel.
    """

    nll: Float[np.ndarray, " M"]
    is_correct: Bool[np.ndarray, " M"]
    confidence: Float[np.ndarray, " M"] | None
    labels: Int[np.ndarray, " M"] | None
    groups: Int[np.ndarray, " M"]

    @property
    def is_familiar(self) -> Bool[np.ndarray, " M"]:
        assert self.confidence is not None
        return self.confidence > 0

    @property
    def set_scores(self) -> Float[np.ndarray, " M"]:
        """A label set always has the top class, so a right one scores 0."""
        return np.where(self.is_correct, 0, self.nll)


class Residuals(NamedTuple):
    """A regression's errors in its own deviations, each by a model that never saw the group."""

    values: Float[np.ndarray, " M"]
    groups: Int[np.ndarray, " M"]


class Reference(NamedTuple):
    """The defaults are those of a model that has seen no held-out image.

    Attributes:
        logit_scale: The factor from the latent function to the logits.
        digests: With `labels` and `groups`, those of each training, validation and test image.
        feature_gp: For a model that is no GP, one on its features, whose variance is its novelty.
        link: What follows the temperature, for a model of gradient steps.
        temperature: What divides such a model's logits, if it is calibrated.
        residuals: What a model of numbers has in place of `held_out`.
    """

    novelty_threshold: float | None = None
    logit_scale: float = 1.0
    held_out: HeldOutImages = HeldOutImages(
        np.zeros(0), np.zeros(0, bool), np.zeros(0), None, np.zeros(0, int)
    )
    digests: UInt64[np.ndarray, " N"] = np.zeros(0, np.uint64)
    labels: Int[np.ndarray, " N"] | None = None
    groups: Int[np.ndarray, " N"] | None = None
    feature_gp: Fit | None = None
    link: ClassLink | None = None
    temperature: float | None = None
    residuals: Residuals | None = None

    @property
    def has_thresholds(self) -> bool:
        """False for the defaults, which a model has until its run has finished."""
        return len(self.digests) > 0

    def knowing(self, data: Dataset) -> "Reference":
        known: Any = {name: data.column(name) for name in ("digests", "labels", "groups")}
        return self._replace(**known)


class Fitted(NamedTuple):
    """A closed-form fit, with the times that a `Snapshot` has."""

    fit: Fit
    train_seconds: float
    wall_seconds: float | None


class SavedFit(NamedTuple):
    """model.npz. It has all that depends on the data, so one rename replaces the model whole."""

    description: Description
    fitted: Fitted
    reference: Reference


class Progress(NamedTuple):
    """sums.npz. The model is kept too, since another machine would round its parts otherwise."""

    fingerprint: str
    step: int
    model: Any
    sums: Any
