"""A trained classifier."""

import functools
from pathlib import Path
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, UInt8

from bda_jax.metrics.uncertainty import label_set_limits
from launch.data import further, grouping, splits
from launch.data.examples import Dataset, Examples, Pixels
from launch.features import near_copies
from launch.inference import audit, calibration, results, scoring, suggestions, uncertainty
from launch.inference.audit import DEFAULT_FOLDS, Audit
from launch.inference.calibration import Examined
from launch.inference.columns import prediction_columns
from launch.inference.trained import Evaluation, Request, Result, Trained
from launch.inference.uncertainty import DEFAULT_COVERAGE, Uncertainty
from launch.models.base import Model
from launch.runtime import console
from launch.runtime.console import UserError, notice
from launch.workdir.reference import Reference

_EXPORTED_COVERAGES = 0.8, 0.9, 0.95, 0.99
_EXPORTED_MAX_ERRORS = 0.01, 0.02, 0.05, 0.1
_DECISIONS = (
    "Its label set, for a coverage, has the top class and each class whose probability is at least "
    "its entry in label_set_thresholds. It is accepted, for a max_error, if it is not novel and "
    "its top probability is at least that in accept_thresholds."
)


class Predictor(Trained):
    """A classifier. Call it on images for their probabilities, in the order of `class_names`.

    The call is a pure JAX function, so `jax.jit` and `jax.export` take it. The other methods are
    for NumPy, work in batches, and take a backbone's tokens from the cache.
    """

    purpose = "classifies images"
    estimator_name = "ImageClassifier"
    reading = splits.Reading(splits.load)

    examined: Examined
    """What its calibration saw of the training images, for the report. It is not saved."""

    @classmethod
    def calibrated(cls, model: Model, data: Dataset) -> Self:
        grouping.announce_seen(data)
        reference, examined = calibration.calibrated(model, data)
        predictor = cls(model, reference)
        predictor.examined = examined
        return predictor

    @functools.cached_property
    def reference(self) -> Reference:
        """The thresholds. A run that saved none gets them from its own data, if it can."""
        if self.saved_reference.has_thresholds:
            return self.saved_reference
        try:
            data = self.own_data()
        except (UserError, OSError) as error:
            notice(
                "Warning: the model was saved without thresholds, and they cannot be fitted "
                f"now. {error} So is_novel is left empty, as is novelty for a network."
            )
            return self.saved_reference
        notice("The model was saved without thresholds, so they are fitted on its data.")
        self.saved_reference, _ = calibration.calibrated(self.model, data, self.saved_reference)
        return self.saved_reference

    def uncertainty(
        self, images: UInt8[ArrayLike, "N H W C"], coverage: float = DEFAULT_COVERAGE
    ) -> Uncertainty:
        """What `launch.predict --uncertainty` writes, for prepared images."""
        uncertainty.require_fraction("coverage", coverage)
        reference = self.reference
        return uncertainty.of(self.judge(images), reference, coverage)

    def accept(
        self, images: UInt8[ArrayLike, "N H W C"], max_error: float
    ) -> Bool[np.ndarray, " N"]:
        """Which predictions can go unchecked, as `launch.predict --max_error` decides."""
        uncertainty.require_fraction("max_error", max_error)
        reference = self.reference
        return uncertainty.accepted(self.judge(images), reference, max_error)

    def suggest(self, images: UInt8[ArrayLike, "N H W C"], count: int) -> Int[np.ndarray, " M"]:
        """The rows of up to `count` prepared images to label next, as `launch.suggest` chooses."""
        return suggestions.suggest(self.model, self.reference, self._pixels(images), count)

    def audit(self, data: str | Path | None = None, folds: int = DEFAULT_FOLDS) -> Audit:
        """What `launch.audit` writes. It reads the run's own data, from `data` if they moved."""
        audit.require_folds(folds)
        remedy = " An audit needs the images that trained: --data= says where they are now."
        read = functools.partial(self.own_data, remedy, moved_to=str(data or ""))
        return audit.audit(self.model, read(), folds, lambda: read(with_pool=True))

    def exported(self, images: UInt8[ArrayLike, "N H W C"]) -> dict[str, Array]:
        log_probs, novelty = scoring.traced(self.model, images, self.saved_reference)
        outputs = {"probabilities": jnp.exp(log_probs)}
        return outputs if novelty is None else outputs | {"novelty": novelty}

    def predicted(self, images: Pixels) -> dict[str, Any]:
        judged = self.judge(images)
        return {"probabilities": np.exp(judged.log_probs), "novelty": judged.novelty}

    def rules(self) -> dict[str, Any]:
        held_out = self.reference.held_out

        def least_confidence(max_error: float) -> float | None:
            if held_out.confidence is None:
                return None
            least = uncertainty.least_confidence(held_out, max_error)
            return None if least == np.inf else least

        def least_probabilities(coverage: float) -> list[float]:
            limits = label_set_limits(
                held_out.set_scores,
                len(self.class_names),
                coverage,
                held_out.labels,
                held_out.groups,
            )
            return np.exp(-limits).tolist()

        return {
            "class_names": self.class_names,
            "label_set_thresholds": {x: least_probabilities(x) for x in _EXPORTED_COVERAGES},
            "accept_thresholds": {x: least_confidence(x) for x in _EXPORTED_MAX_ERRORS},
            "rules": _DECISIONS,
        }

    def check(self, request: Request) -> None:
        """A classifier can give them all."""

    def columns(self, images: Pixels, request: Request) -> dict[str, Any]:
        # Plain predictions must not need the run's own data.
        reference = self.reference if request != Request() else self.saved_reference
        judged, found, accepted = self.judge(images), None, None
        if request.coverage:
            found = uncertainty.of(judged, reference, request.coverage)
        if request.max_error:
            accepted = uncertainty.accepted(judged, reference, request.max_error)
            notice(
                f"{accepted.sum():,} ({accepted.mean():.0%}) are accepted, and the rest need "
                "review."
            )
        if (is_novel := uncertainty.is_novel(judged, reference)) is not None:
            notice(
                f"{is_novel.sum():,} of {len(images):,} images ({is_novel.mean():.0%}) look unlike "
                "the training set, where about 5% of familiar ones would. "
                f"{'is_novel marks' if found else '--uncertainty marks'} them."
            )
        elif request == Request() and not reference.has_thresholds:
            notice(
                "The model has no threshold for images that are unlike the training set. The "
                "command that trained the run saves one when it finishes."
            )
        return prediction_columns(self.class_names, judged.log_probs, found, accepted)

    def evaluated(self, data: Dataset) -> Evaluation:
        model, reference = self.model, self.saved_reference
        scored = results.held_out(model, reference, data)
        validated = results.validated(model, data)
        return Evaluation(results.result(model, reference, scored, validated, data.train), scored)

    def _has_seen(self, examples: Examples) -> Bool[np.ndarray, " N"]:
        """Which images of another source share a group with a copy of a training image."""
        try:
            train = self.own_data().train
        except (UserError, OSError) as error:
            notice(f"Warning: only exact copies of training images can be left out. {error}")
            known = self.saved_reference.digests[: self.record.task.num_train]
            return np.isin(examples.groups, examples.groups[np.isin(examples.digests, known)])
        config = self.record.choice.config
        apart = [train.groups.astype(str), (-1 - examples.groups).astype(str)]
        with console.muted():
            train, test = grouping.of_source([train, examples], apart, config.near_copies)
        data = Dataset(train, test.take(np.arange(0)), test, self.record.data)
        data = near_copies.settled(data, config, self.model.encoder)
        return data.is_seen(data.test)

    def rescored(self, split: str, source: str | None) -> Result:
        model, reference, train = self.model, self.saved_reference, None
        finished = self.workdir.result(self.step) if self.workdir else {}
        validated = {name: finished.get(name) for name in ("val_error", "val_nlpd")}
        if source is None:
            own = self.own_data(remedy=" --data= scores other data.")
            examples, train = getattr(own, split), own.train
            is_seen = own.is_seen(examples)
            validated = validated if finished else results.validated(model, own)
        else:
            config = self.record.choice.config
            columns = splits.columns_of(config)
            examples = further.labelled(
                source, split, self.record.data, columns, config.near_copies
            )
            is_seen = self._has_seen(examples)
        if source is None and split == "test":
            scored = results.held_out(model, reference, own)
        elif split == "train" or is_seen.all():
            if is_seen.any():
                notice("The model has trained on these images, so the scores flatter it.")
            scored = results.scored(model, reference, examples, np.zeros_like(is_seen))
        else:
            scored = results.scored(model, reference, examples, is_seen)
        if len(scored.examples) == 0:
            raise UserError(f"The run has no {split} images.")
        return results.result(model, reference, scored, validated, train)

    @staticmethod
    def summary(result: Result) -> str:
        return results.summary(result)

    def _explained_labels(self, images: Pixels) -> Int[np.ndarray, " N"]:
        return self.judge(images).raw.argmax(axis=1)
