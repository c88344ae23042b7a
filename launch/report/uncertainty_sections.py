"""What the report says of rejection, label sets, suspect labels and overfitting."""

from typing import Any

import numpy as np

from bda_jax import metrics
from bda_jax.metrics import diagnostics
from bda_jax.metrics.decisions import groups_needed
from bda_jax.metrics.scores import outcomes
from launch.inference import uncertainty
from launch.inference.calibration import Examined
from launch.inference.uncertainty import DEFAULT_COVERAGE
from launch.report import plots
from launch.report.run import Run, cards
from launch.workdir import logbook

_REJECTED = 0.0, 0.05, 0.1, 0.25, 0.5
_MAX_ERRORS = 0.01, 0.02, 0.05, 0.1
_MOST_SUSPECTS = 12
_ERROR_GAP = 0.1
_NLPD_RATIO, _NLPD_RISE = 1.2, 0.02


def _sets(run: Run) -> dict[str, Any] | None:
    examples, held_out = run.scored.examples, run.predictor.reference.held_out
    if metrics.conformal_quantile(held_out.nll, DEFAULT_COVERAGE, held_out.groups) == np.inf:
        return None
    sets = uncertainty.label_sets(run.scored.log_probs, held_out, DEFAULT_COVERAGE)
    covered = sets[np.arange(len(sets)), examples.labels]
    return {
        "stated": DEFAULT_COVERAGE,
        "coverage": diagnostics.fraction(covered, examples.groups),
        "by_class": diagnostics.recalls(covered, examples.labels, examples.groups, sets.shape[1]),
        "size": sets.sum(axis=1).mean(),
    }


def _decisions(run: Run) -> list[dict[str, Any]]:
    """On the test images, or else on the held-out ones that set the thresholds."""
    held_out: Any = run.predictor.reference.held_out
    confidence, is_correct, groups = held_out.confidence, held_out.is_correct, held_out.groups
    if not run.scored.by:
        seen, groups = (
            outcomes(run.scored.log_probs, run.scored.examples.labels),
            run.scored.examples.groups,
        )
        is_novel = False if run.scored.is_novel is None else run.scored.is_novel
        confidence, is_correct = np.where(is_novel, 0, seen.confidence), seen.correct

    def row(max_error: float) -> dict[str, Any]:
        taken = confidence >= uncertainty.least_confidence(held_out, max_error)
        error = diagnostics.fraction(~is_correct[taken], groups[taken]) if taken.any() else None
        figures = {"accepted": taken.sum() / max(len(taken), 1), "error": error}
        return figures | {"max_error": max_error, "needed": groups_needed(max_error)}

    return [row(max_error) for max_error in _MAX_ERRORS]


def _rejection(run: Run) -> dict[str, Any]:
    examples = run.scored.examples
    seen, count = outcomes(run.scored.log_probs, examples.labels), len(examples)
    errors, order = diagnostics.rejection_errors(seen), np.argsort(-seen.confidence, kind="stable")
    return {
        "chart": plots.rejection(errors),
        "rows": [
            (
                n / count,
                seen.confidence[(kept := order[: count - n])[-1]],
                diagnostics.fraction(~seen.correct[kept], examples.groups[kept]),
            )
            for n in sorted({int(fraction * count) for fraction in _REJECTED})
        ],
        "sets": _sets(run),
        "decisions": _decisions(run),
    }


def _suspects(run: Run, examined: Examined) -> dict[str, Any]:
    train, doubted = run.data.train.take(examined.rows), examined.doubted
    return {
        "cards": cards(doubted[:_MOST_SUSPECTS], examined.log_probs, train),
        "doubted": len(doubted),
        "examined": len(train),
        "left_out": examined.error is None,
    }


def _overfitting(run: Run, examined: Examined) -> dict[str, Any]:
    """Two signs: held-out NLPD has risen from its best, or the training error is far lower."""
    signs: dict[str, Any] = {}
    if curve := logbook.figures(run.workdir.metrics_file).get("val_nlpd"):
        best, last = min(curve, key=curve.__getitem__), curve[max(curve)]
        if last > max(_NLPD_RATIO * curve[best], curve[best] + _NLPD_RISE):
            signs["rise"] = {"step": best, "best": curve[best], "last": last}
    is_val, own = run.result["val_error"] is not None, examined.error
    held_out = run.result["val_error" if is_val else "error"]
    if held_out is None or own is None:
        return signs
    count = len(run.data.val if is_val else run.scored.examples)
    # By its interval's lower end, or one mistake among a few images would count.
    least = diagnostics.proportion(held_out * count, count).low
    if least > max(own + _ERROR_GAP, 2 * own):
        signs["gap"] = {"train": own, "held_out": held_out, "count": count, "is_val": is_val}
    return signs


def contents(run: Run) -> dict[str, Any]:
    return {
        "rejection": _rejection(run) if len(run.scored.examples) else None,
        "suspects": _suspects(run, run.examined),
        "overfitting": _overfitting(run, run.examined),
    }
