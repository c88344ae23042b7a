"""A trained classifier."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, UInt8

from bda_jax.metrics.uncertainty import label_set_limits
from launch.data import grouping, splits
from launch.data.examples import Dataset, Pixels
from launch.inference import audit, calibration, results, scoring, suggestions, uncertainty
from launch.inference.audit import DEFAULT_FOLDS, Audit
from launch.inference.calibration import Examined
from launch.inference.columns import prediction_columns
from launch.inference.trained import Evaluation, Request, Result, Score, Table, Trained
from launch.inference.uncertainty import DEFAULT_COVERAGE, EXPORTED_COVERAGES, Uncertainty
from launch.models.base import Model
from launch.runtime.console import UserError, notice
from launch.workdir.reference import Reference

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
    scores = (
        Score("val_error", "Validation error %", scale=100, decimals=2),
        Score("error", "Test error %", scale=100, decimals=2, is_plotted=True),
        Score("error_with_copies", "Test error % with copies", scale=100, decimals=2),
        Score("nlpd", "NLPD", decimals=3, is_plotted=True),
        Score("nlpd_with_copies", "NLPD with copies", decimals=3),
        Score("nlpd_misclassified", "NLPD on mistakes", decimals=2),
        Score("ece", "ECE", decimals=3),
        Score("neg_elbo", "Negative ELBO", decimals=0),
        Score("neg_log_evidence", "Negative log evidence", decimals=0),
        Score("train_objective", "Training objective", decimals=0),
    )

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
        return self._audit_own_data(data, folds)

    def audited(self, data: Dataset, folds: int, load_whole: Callable[[], Dataset]) -> Audit:
        return audit.audit(self.model, data, folds, load_whole)

    @staticmethod
    def audit_summary(audit: Audit) -> str:
        return (
            f"The model would give {(audit.label != audit.suggested).sum():,} of the "
            f"{len(audit.id):,} training images another label."
        )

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
            "label_set_thresholds": {x: least_probabilities(x) for x in EXPORTED_COVERAGES},
            "accept_thresholds": {x: least_confidence(x) for x in _EXPORTED_MAX_ERRORS},
            "rules": _DECISIONS,
        }

    def check(self, request: Request) -> None:
        if request.coverage and not request.uncertainty:
            raise UserError("--coverage applies to the label sets, which need --uncertainty.")
        if request.uncertainty:
            uncertainty.warn_of_full_sets(
                self.reference.held_out, request.coverage or DEFAULT_COVERAGE
            )
        if request.max_error:
            uncertainty.warn_of_no_promise(self.reference.held_out, request.max_error)

    def table(self, images: Pixels, request: Request) -> Table:
        # Plain predictions must not need the run's own data.
        reference = self.reference if request != Request() else self.saved_reference
        judged, found, accepted, counts = self.judge(images), None, None, {}
        if request.uncertainty:
            found = uncertainty.of(judged, reference, request.coverage or DEFAULT_COVERAGE)
        if request.max_error:
            accepted = uncertainty.accepted(judged, reference, request.max_error)
            counts["accepted"] = int(accepted.sum())
        if (is_novel := uncertainty.is_novel(judged, reference)) is not None:
            counts["novel"] = int(is_novel.sum())
        return Table(
            prediction_columns(self.class_names, judged.log_probs, found, accepted), counts
        )

    def announce(self, counts: Mapping[str, int], total: int, request: Request) -> None:
        if (accepted := counts.get("accepted")) is not None:
            notice(
                f"{accepted:,} of {total:,} predictions ({accepted / total:.0%}) are accepted. "
                "Any others need review."
            )
        if "novel" in counts:
            uncertainty.announce_novel(counts["novel"], total, request.uncertainty)
        elif request == Request() and not self.saved_reference.has_thresholds:
            notice(
                "The model has no threshold for images that are unlike the training set. The "
                "command that trained the run saves one when it finishes."
            )

    def evaluated(self, data: Dataset) -> Evaluation:
        model, reference = self.model, self.saved_reference
        scored = results.held_out(model, reference, data)
        validated = results.validated(model, data)
        return Evaluation(results.result(model, reference, scored, validated, data.train), scored)

    def rescored(self, split: str, source: str | None) -> Result:
        model, reference = self.model, self.saved_reference
        own: Dataset | None
        if source is None and split == "test":
            own = self.own_data(remedy=" --data= scores other data.")
            scored = results.held_out(model, reference, own)
        else:
            examples, judged, is_seen, own = self._to_score(split, source, self.judge)
            scored = results.of_judged(judged, reference, examples, is_seen)
        if len(scored.examples) == 0:
            raise UserError(f"The run has no {split} images.")
        finished = self.workdir.result(self.step) if self.workdir else {}
        validated = {name: finished.get(name) for name in ("val_error", "val_nlpd")}
        if own and not finished:
            validated = results.validated(model, own)
        train = own.train if own else None
        return results.result(model, reference, scored, validated, train)

    @staticmethod
    def summary(result: Result) -> str:
        return results.summary(result)

    def _explained_labels(self, images: Pixels) -> Int[np.ndarray, " N"]:
        return self.judge(images).raw.argmax(axis=1)
