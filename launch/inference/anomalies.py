"""The threshold and the scores of a model of normal images alone."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image

from bda_jax import metrics
from bda_jax.metrics import diagnostics
from launch.data.examples import Dataset, Examples
from launch.data.masks import read_mask
from launch.inference.predictor import Predictor
from launch.runtime.console import notice
from launch.workdir.reference import Reference

_MASK_SIDE = 256


class Scored(NamedTuple):
    """The test images. If none of those is normal, the training images follow, each left out."""

    examples: Examples
    novelty: Float[np.ndarray, " N"]


def too_few(predictor: Predictor) -> str:
    rate, known = predictor.record.choice.config.false_alarm_rate, predictor.reference
    groups = known.groups[: predictor.record.task.num_train]  # type: ignore[index]
    return (
        f"A false-alarm rate of {100 * rate:g}% needs {math.ceil(round(1 / rate - 1, 9)):,} normal "
        f"images of different groups, and there are {len(np.unique(groups)):,}. Add some, or raise "
        "config.false_alarm_rate."
    )


def calibrate(predictor: Predictor, data: Dataset) -> None:
    """The threshold is a conformal quantile of the training images' novelty without their group."""
    fit: Any = predictor.fit
    rate, groups = predictor.record.choice.config.false_alarm_rate, data.train.groups
    threshold = metrics.conformal_quantile(fit.held_out().variance, 1 - rate, groups)
    predictor.saved_reference = Reference(threshold if threshold < math.inf else None).knowing(data)
    if threshold == math.inf:
        notice(f"Warning: is_novel is left empty. {too_few(predictor)}")


def scored(predictor: Predictor, data: Dataset) -> Scored:
    """Without the normal test images that training has seen a copy of."""
    fit: Any = predictor.fit
    test = data.test.take(~data.is_seen(data.test) | (data.test.labels == 1))
    if seen := len(data.test) - len(test):
        notice(
            f"{seen:,} normal test images share a group with a training image, and are left out."
        )
    novelty = predictor.novelty(test.images) if len(test) else np.zeros(0)
    if (test.labels == 0).any():
        return Scored(test, novelty)
    return Scored(Examples.joined([test, data.train]), np.append(novelty, fit.held_out().variance))


def located(maps: Float[np.ndarray, "N h w"], masks: list[tuple[Path, ...]]) -> dict[str, Any]:
    """The pixel AUROC, and how often the patch of a map's peak touches an image's masks."""
    height, width = maps.shape[1:]
    zoom = max(_MASK_SIDE // max(height, width), 1)
    shape = zoom * height, zoom * width
    marked = np.array([read_mask(paths, shape) for paths in masks])
    fine = [Image.fromarray(x).resize(shape[::-1], Image.Resampling.BILINEAR) for x in maps]
    touched = marked.reshape(-1, height, zoom, width, zoom).any((2, 4)).reshape(len(maps), -1)
    hits = touched[np.arange(len(maps)), maps.reshape(len(maps), -1).argmax(axis=1)]
    return {
        "pixel_auroc": diagnostics.auroc(np.ravel(fine), marked.ravel()),  # type: ignore[arg-type]
        "peak_on_defect": float(hits[touched.any(axis=1)].mean()) if touched.any() else None,
    }


def result(predictor: Predictor, data: Dataset, scored: Scored) -> dict[str, Any]:
    """The object in result.json. What the data cannot tell is None."""
    (examples, novelty), learned = scored, predictor.learned
    threshold, is_bad = predictor.reference.novelty_threshold, examples.labels == 1
    has_normal = (data.unseen(data.test).labels == 0).any()

    def flagged(rows: np.ndarray) -> float | None:
        return float(np.mean(novelty[rows] > threshold)) if rows.any() and threshold else None

    figures: dict[str, Any] = {
        "step": predictor.step,
        "num_examples": len(examples),
        "num_anomalous": int(is_bad.sum()),
        "train_seconds": learned.train_seconds,
        "wall_seconds": learned.wall_seconds,
        "novelty_threshold": threshold,
        "auroc": diagnostics.auroc(novelty, is_bad),
        "detected": flagged(is_bad),
        "false_alarms": flagged(~is_bad & has_normal),
    }
    masks = np.fromiter((data.masks.get(name, ()) for name in examples.ids), object)
    if masks.astype(bool).any():
        rows = masks.astype(bool) | ~is_bad
        figures |= located(predictor.maps(examples.images[rows]), masks[rows].tolist())
    return figures


def summary(result: dict[str, Any]) -> str:
    """The headline, for a person."""
    forms = {
        "auroc": "AUROC {:.3f}.",
        "pixel_auroc": "Pixel AUROC {:.3f}.",
        "peak_on_defect": "The map's peak is on the defect in {:.0%} of the images with masks.",
        "detected": "{:.0%} of the anomalous images are flagged.",
        "false_alarms": "{:.0%} of the normal test images are flagged.",
    }
    told = [
        form.format(result[name]) for name, form in forms.items() if result.get(name) is not None
    ]
    return " ".join(told) or "There are no test images to score."
