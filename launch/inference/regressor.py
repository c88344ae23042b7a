"""A model of a number for each image: its intervals, and its scores."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import jax
import numpy as np
import scipy
from jaxtyping import Array, ArrayLike, Float, Int, UInt8

from bda_jax import metrics
from bda_jax.heads import RegressionFit
from bda_jax.metrics.regression import Estimates
from launch.data import grouping, splits, targets
from launch.data.examples import Dataset, Examples, Pixels
from launch.inference import calibration, overlays, results, scoring, suggestions, uncertainty
from launch.inference.audit import DEFAULT_FOLDS, Audit
from launch.inference.trained import Evaluation, Request, Result, Score, Table, Trained
from launch.inference.uncertainty import DEFAULT_COVERAGE, EXPORTED_COVERAGES
from launch.models.base import Model
from launch.models.closed_form import ClosedForm
from launch.runtime.console import UserError, notice
from launch.workdir.reference import Reference, Residuals

_SUSPECT = 0.99
_INTERVALS = (
    "Its interval, for a coverage, is value -+ deviation times that entry of interval_factors. A "
    "null factor means that the model had too few labels for that coverage."
)


class Scored(NamedTuple):
    """Images with their estimates. `by` says how training images were held out; None for others."""

    examples: Examples
    estimates: Estimates
    by: str | None = None


class Regressor(Trained):
    """A model of a number for each image. Call it on images for those, as a pure JAX function."""

    purpose = "predicts numbers"
    estimator_name = "ImageRegressor"
    reading = splits.Reading(targets.load, targets.read)
    scores = (
        Score("val_mae", "Validation MAE"),
        Score("mae", "Test MAE", is_plotted=True),
        Score("rmse", "RMSE", is_plotted=True),
        Score("r2", "R²", decimals=3),
        Score("coverage", "Coverage %", scale=100, decimals=1),
        Score("interval_width", "Interval width"),
    )

    @property
    def _fit(self) -> RegressionFit:
        return cast(RegressionFit, cast(ClosedForm, self.model).fit)

    def _estimated(self, images: Pixels) -> tuple[Estimates, Float[np.ndarray, " N"]]:
        """Return the estimates, in float64, and the novelty."""
        latents = [outputs.latent for _, outputs in scoring.batches(self.model, images)]
        mean, variance = jax.tree.map(lambda *each: np.concatenate(each)[:, 0], *latents)
        return self._fit.estimates(mean, variance), variance

    @classmethod
    def calibrated(cls, model: Model, data: Dataset) -> Self:
        """Keep the residuals of the training images, each without its group, and of the others."""
        grouping.announce_seen(data)
        regressor, train, val = cls(model, Reference()), data.train, data.unseen(data.val)
        residuals = regressor._fit.held_out_estimates().residuals(train.targets)
        # An image that a model chose to have labelled is no fair sample.
        residuals, novelty, groups = (
            x[train.is_random] for x in (residuals, model.held_out_novelty(), train.groups)
        )
        if len(val):
            estimates, of_val = regressor._estimated(val.images)
            residuals = np.append(residuals, estimates.residuals(val.targets))
            novelty, groups = np.append(novelty, of_val), np.append(groups, val.groups)
        reference = Reference(
            calibration.novelty_threshold(novelty, groups), residuals=Residuals(residuals, groups)
        )
        regressor.saved_reference = reference.knowing(data)
        if too_few := regressor.too_few():
            notice(f"Warning: there are no intervals. {too_few}")
        return regressor

    @property
    def _residuals(self) -> Residuals:
        assert self.reference.residuals is not None
        return self.reference.residuals

    def interval_factor(self, coverage: float = DEFAULT_COVERAGE) -> float | None:
        """How many deviations an interval reaches to each side; None with too few labels."""
        values, groups = self._residuals
        factor = metrics.conformal_quantile(np.abs(values), coverage, groups)
        return factor if factor < math.inf else None

    def too_few(self, coverage: float = DEFAULT_COVERAGE) -> str:
        """Say why there are no intervals of this coverage, if that is so."""
        if self.interval_factor(coverage) is not None:
            return ""
        return (
            f"A coverage of {coverage:g} needs {uncertainty.groups_for(coverage):,} labelled "
            f"images of different groups, and there are {len(np.unique(self._residuals.groups)):,}"
            ". Add some, or ask for a lower coverage."
        )

    def bounds(
        self, estimates: Estimates, coverage: float = DEFAULT_COVERAGE
    ) -> Float[np.ndarray, "N 2"]:
        """The lower and the upper end of each interval: infinite with `too_few` labels."""
        uncertainty.require_fraction("coverage", coverage)
        values, groups = self._residuals
        return metrics.prediction_intervals(estimates, values, coverage, groups=groups)

    def estimate(self, images: UInt8[ArrayLike, "N H W C"]) -> Estimates:
        """Each prepared image's value, and the GP's standard deviation for it."""
        return self._estimated(self._pixels(images))[0]

    def novelty(self, images: UInt8[ArrayLike, "N H W C"]) -> Float[np.ndarray, " N"]:
        """The GP's latent variance, as a fraction of the training targets' variance."""
        return self._estimated(self._pixels(images))[1]

    def exported(self, images: UInt8[ArrayLike, "N H W C"]) -> dict[str, Array]:
        mean, variance = (x[:, 0] for x in self.model.outputs(images).latent or ())
        return self._fit.estimates(mean, variance)._asdict() | {"novelty": variance}

    def predicted(self, images: Pixels) -> dict[str, Any]:
        estimates, novelty = self._estimated(images)
        return estimates._asdict() | {"novelty": novelty}

    def rules(self) -> dict[str, Any]:
        factors = {coverage: self.interval_factor(coverage) for coverage in EXPORTED_COVERAGES}
        return {"interval_factors": factors, "rules": _INTERVALS}

    def check(self, request: Request) -> None:
        super().check(request._replace(uncertainty=False, coverage=None))
        if too_few := self.too_few(request.coverage or DEFAULT_COVERAGE):
            notice(f"Warning: lower and upper are left empty. {too_few}")

    def table(self, images: Pixels, request: Request) -> Table:
        coverage, empty = request.coverage or DEFAULT_COVERAGE, [None] * len(images)
        estimates, novelty = self._estimated(images)
        too_few = self.too_few(coverage)
        lower, upper = (empty, empty) if too_few else self.bounds(estimates, coverage).T
        threshold = self.reference.novelty_threshold
        is_novel = None if threshold is None else novelty > threshold
        columns = {"value": estimates.value, "lower": lower, "upper": upper}
        if request.uncertainty:
            columns |= {"novelty": novelty, "is_novel": empty if is_novel is None else is_novel}
        return Table(columns, {} if is_novel is None else {"novel": int(is_novel.sum())})

    def announce(self, counts: Mapping[str, int], total: int, request: Request) -> None:
        if "novel" in counts:
            uncertainty.announce_novel(counts["novel"], total, request.uncertainty)

    def suggest(self, images: UInt8[ArrayLike, "N H W C"], count: int) -> Int[np.ndarray, " M"]:
        """The rows of up to `count` prepared images to label next, as `launch.suggest` chooses."""
        suggestions.require_count(count)
        pixels = self._pixels(images)
        features = self.model.joined_outputs(pixels).features
        return suggestions.covering(self.model, self.reference, pixels, features, None, count)

    def audit(self, data: str | Path | None = None, folds: int = DEFAULT_FOLDS) -> Audit:
        """What `launch.audit` writes. It reads the run's own data, from `data` if they moved."""
        return self._audit_own_data(data, folds)

    def audited(self, data: Dataset, folds: int, load_whole: Callable[[], Dataset]) -> Audit:
        estimates, train = self._fit.held_out_estimates(), data.train
        distances = np.abs(estimates.residuals(train.targets))
        order = np.argsort(-distances, kind="stable")
        suspicion = scipy.special.erf(distances / math.sqrt(2))
        return Audit(*(x[order] for x in (train.ids, train.targets, estimates.value, suspicion)))

    @staticmethod
    def audit_summary(audit: Audit) -> str:
        return (
            f"{np.sum(audit.suspicion > _SUSPECT):,} of the {len(audit.id):,} training images have "
            f"a suspicion above {_SUSPECT}, where about {1 - _SUSPECT:.0%} of right labels would."
        )

    def _scored(self, examples: Examples) -> Scored:
        none = Estimates(np.zeros(0), np.zeros(0))
        return Scored(examples, self.estimate(examples.images) if len(examples) else none)

    def _validated(self, data: Dataset) -> Result:
        val, estimates, _ = self._scored(data.unseen(data.val))
        scores = metrics.regression_scores(estimates.value, val.targets) if len(val) else {}
        return {f"val_{name}": scores.get(name) for name in ("mae", "rmse")}

    def _result(self, scored: Scored, validated: Result) -> Result:
        """What the data cannot tell is None."""
        truth = scored.examples.targets
        scores: Result = dict.fromkeys(["mae", "rmse", "r2", "coverage", "interval_width"])
        if len(truth):
            scores |= metrics.regression_scores(scored.estimates.value, truth)
        if len(truth) and not self.too_few():
            lower, upper = self.bounds(scored.estimates).T
            # By the residuals, since rounding would put the one that sets the width on either side.
            distances = np.abs(scored.estimates.residuals(truth))
            scores["coverage"] = float(np.mean(distances <= self.interval_factor()))
            scores["interval_width"] = float(np.mean(upper - lower))
        result = {"step": self.step, "num_examples": len(truth)} | scores | self.model.times()
        return result | validated | ({"scored_by": scored.by} if scored.by else {})

    def evaluated(self, data: Dataset) -> Evaluation:
        """Score the test images; without any, the training images, each without its group."""
        scored = self._scored(data.unseen(data.test))
        if len(scored.examples) == 0:
            is_fair, by = data.train.is_random, self.record.choice.config.held_out_name
            estimates = Estimates(*(x[is_fair] for x in self._fit.held_out_estimates()))
            scored = Scored(data.train.take(is_fair), estimates, by)
        return Evaluation(self._result(scored, self._validated(data)), scored)

    def rescored(self, split: str, source: str | None) -> Result:
        if source is None and split == "test":
            return self.evaluated(self.own_data(remedy=" --data= scores other data.")).result
        examples, estimates, is_seen, _ = self._to_score(split, source, self.estimate)
        is_fair = ~is_seen & examples.is_random
        scored = Scored(examples.take(is_fair), Estimates(*(x[is_fair] for x in estimates)))
        if len(scored.examples) == 0:
            raise UserError(f"The run has no {split} images.")
        if is_seen.any():
            notice(f"{is_seen.sum():,} images in the training images' groups are left out.")
        finished = self.workdir.result(self.step) if self.workdir else {}
        return self._result(scored, {name: finished.get(name) for name in ("val_mae", "val_rmse")})

    @staticmethod
    def subject(data: Dataset) -> str:
        values = data.column("targets")
        return f"with targets from {values.min():g} to {values.max():g}"

    @staticmethod
    def summary(result: Result) -> str:
        if result["mae"] is None:
            return "There are no held-out scores."
        r2 = "" if result["r2"] is None else f", R² {result['r2']:.3f}"
        text = (
            f"Mean absolute error {result['mae']:.4g}, RMSE {result['rmse']:.4g}{r2}, on "
            f"{results.scored_images(result)}."
        )
        if result["coverage"] is None:
            return text
        # The training images set the intervals' width, so their coverage would be no news.
        held = "" if "scored_by" in result else f", and cover {result['coverage']:.0%} of them"
        width = result["interval_width"]
        return f"{text} {DEFAULT_COVERAGE:.0%} intervals are {width:.4g} wide on average{held}."

    def overlay(
        self, image: UInt8[np.ndarray, "H W ..."], values: Float[np.ndarray, "h w"]
    ) -> UInt8[np.ndarray, "H W 3"]:
        """Draw in red the patches that add more than the mean one, whatever the value's sign."""
        return overlays.drawn(image, values - values.mean(), 0)
