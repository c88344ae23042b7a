"""A model of normal images alone: its threshold, and its scores."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, UInt8
from PIL import Image

from bda_jax import metrics
from bda_jax.metrics import diagnostics
from launch.data import normal, splits
from launch.data.examples import Dataset, Examples, Pixels
from launch.data.masks import read_mask
from launch.inference import scoring
from launch.inference.trained import Evaluation, Request, Result, Score, Table, Trained
from launch.models.base import Model
from launch.runtime.console import UserError, notice
from launch.workdir.reference import Reference

_MASK_SIDE = 256
_HEADLINES = {
    "auroc": "AUROC {:.3f}.",
    "pixel_auroc": "Pixel AUROC {:.3f}.",
    "peak_on_defect": "The map's peak is on the defect in {:.0%} of the images with masks.",
    "detected": "{:.0%} of the anomalous images are flagged.",
    "false_alarms": "{:.0%} of the normal test images are flagged.",
}


class Scored(NamedTuple):
    """The test images. If none of those is normal, the training images follow, each left out."""

    examples: Examples
    novelty: Float[np.ndarray, " N"]


def located(maps: Float[np.ndarray, "N h w"], masks: Sequence[tuple[Path, ...]]) -> dict[str, Any]:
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


class Detector(Trained):
    """A model of normal images. Call it on images for their novelty, as a pure JAX function."""

    purpose = "knows only normal images"
    estimator_name = "AnomalyDetector"
    reading = splits.Reading(normal.load, normal.read)
    scores = (
        Score("auroc", "AUROC", decimals=3, is_plotted=True),
        Score("pixel_auroc", "Pixel AUROC", decimals=3),
        Score("detected", "Detected %", scale=100, decimals=1),
        Score("false_alarms", "False alarms %", scale=100, decimals=1),
    )

    @classmethod
    def calibrated(cls, model: Model, data: Dataset) -> Self:
        """The threshold is a conformal quantile of the training images' held-out novelty.

        Those that look defective have no part in it.
        """
        if len(outliers := model.outliers()):
            notice(
                f"Warning: {len(outliers):,} of the normal training images look defective, and are "
                f"set aside: {', '.join(data.train.ids[outliers])}. If they are good, set "
                "config.max_contamination=0."
            )
        rate = model.record.choice.config.false_alarm_rate
        novelty, groups = (
            np.delete(x, outliers) for x in (model.held_out_novelty(), data.train.groups)
        )
        threshold = metrics.conformal_quantile(novelty, 1 - rate, groups)
        detector = cls(model, Reference(threshold if threshold < math.inf else None).knowing(data))
        if detector.threshold is None:
            notice(f"Warning: is_novel is left empty. {detector.too_few()}")
        return detector

    @property
    def threshold(self) -> float | None:
        """The novelty above which an image is flagged; None with too few normal images."""
        return self.reference.novelty_threshold

    def too_few(self) -> str:
        """Say why there is no threshold."""
        rate, groups = self.record.choice.config.false_alarm_rate, self.reference.groups
        assert groups is not None
        count = len(
            np.unique(np.delete(groups[: self.record.task.num_train], self.model.outliers()))
        )
        return (
            f"A false-alarm rate of {100 * rate:g}% needs {math.ceil(round(1 / rate - 1, 9)):,} "
            f"normal images of different groups, and there are {count:,}. Add some, or raise "
            "config.false_alarm_rate."
        )

    def exported(self, images: UInt8[ArrayLike, "N H W C"]) -> dict[str, Array]:
        return {"novelty": scoring.traced(self.model, images, self.reference).novelty}

    def predicted(self, images: Pixels) -> dict[str, Any]:
        return {"novelty": self.novelty(images)}

    def check(self, request: Request) -> None:
        super().check(request)
        if self.threshold is None:
            notice(f"Warning: is_novel is left empty. {self.too_few()}")

    def table(self, images: Pixels, request: Request) -> Table:
        novelty = self.novelty(images)
        if self.threshold is None:
            return Table({"novelty": novelty, "is_novel": [None] * len(images)}, {})
        is_novel = novelty > self.threshold
        return Table({"novelty": novelty, "is_novel": is_novel}, {"novel": int(is_novel.sum())})

    def announce(self, counts: Mapping[str, int], total: int, request: Request) -> None:
        if (flagged := counts.get("novel")) is None:
            return
        rate, aside = self.record.choice.config.false_alarm_rate, len(self.model.outliers())
        notice(
            f"{flagged:,} of {total:,} images ({flagged / total:.0%}) are flagged, where at most "
            f"{100 * rate:g}% of normal ones would be."
            + (f" So is any image like the {aside:,} that training set aside." if aside else "")
        )

    def _scored(self, data: Dataset) -> Scored:
        """Without the normal test images that training has seen a copy of."""
        test = data.test.take(~data.is_seen(data.test) | (data.test.labels == 1))
        if seen := len(data.test) - len(test):
            notice(
                f"{seen:,} normal test images share a group with a training image, and are left "
                "out."
            )
        novelty = self.novelty(test.images) if len(test) else np.zeros(0)
        if (test.labels == 0).any():
            return Scored(test, novelty)
        both = Examples.joined([test, data.train])
        return Scored(both, np.append(novelty, self.model.held_out_novelty()))

    def evaluated(self, data: Dataset) -> Evaluation:
        """What the data cannot tell is None."""
        examples, novelty = scored = self._scored(data)
        is_bad = examples.labels == 1
        has_normal = (data.unseen(data.test).labels == 0).any()

        def flagged(rows: Bool[np.ndarray, " N"]) -> float | None:
            if self.threshold is None or not rows.any():
                return None
            return float(np.mean(novelty[rows] > self.threshold))

        result: Result = {
            "step": self.step,
            "num_examples": len(examples),
            "num_anomalous": int(is_bad.sum()),
            **self.model.times(),
            "novelty_threshold": self.threshold,
            "auroc": diagnostics.auroc(novelty, is_bad),
            "detected": flagged(is_bad),
            "false_alarms": flagged(~is_bad & has_normal),
            "set_aside": data.train.ids[self.model.outliers()].tolist(),
        }
        has_mask = np.array([len(masks) > 0 for masks in examples.masks], bool)
        if has_mask.any():
            shown = examples.take(has_mask | ~is_bad)
            result |= located(self.maps(shown.images), shown.masks.tolist())
        return Evaluation(result, scored)

    def rescored(self, split: str, source: str | None) -> Result:
        if split != "test" or source:
            raise UserError(
                "A model of anomalies scores its own test images. Add others to its data and train "
                "again, or give them to launch.predict."
            )
        return self.evaluated(self.own_data()).result

    @staticmethod
    def summary(result: Result) -> str:
        known = [name for name in _HEADLINES if result.get(name) is not None]
        headlines = [_HEADLINES[name].format(result[name]) for name in known]
        return " ".join(headlines) or "There are no test images to score."

    def _map_floor(self, values: Float[np.ndarray, "h w"]) -> float:
        """A normal image's peak."""
        return float(np.median(self.model.held_out_novelty()))
