"""A model that a head fits in closed form, and fits again when its data change."""

import dataclasses
import functools
import math
import shutil
import time
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from bda_jax.heads import Fit, HeldOut
from bda_jax.heads.batches import padded_batches
from launch.configs.one_pass import TrainingSet
from launch.data import manifest
from launch.data.examples import Dataset, Examples, Pixels, digests_of
from launch.features.encoders import PixelInputs, TokenEncoder
from launch.fitting import changes, sums
from launch.models.base import Explanation, Insights, Job, Model, Network
from launch.runtime import devices, heap, hosts
from launch.runtime.batches import Batched
from launch.runtime.console import UserError, notice
from launch.training.compiled import Outputs
from launch.workdir import logbook, trees
from launch.workdir.folder import Workdir
from launch.workdir.migrations import fits
from launch.workdir.own_data import OwnData
from launch.workdir.record import Record
from launch.workdir.reference import Fitted, Reference, SavedFit

_MOST_EXPLAINED = 32
_MAP_CELL = 14
"""The side of a map's cell, in the pixels that the backbone sees."""
_NEAREST = 3


@Batched
def _outputs(fit: Fit, inputs: Any) -> Outputs:
    with jax.default_matmul_precision("highest"):
        return Outputs(fit.log_probs(inputs), fit.latent(inputs), fit.features(inputs))


def _last_fit(workdir: Workdir | None, record: Record) -> SavedFit | None:
    """Read the writer's, if there is one. A damaged one raises a `UserError`."""
    if workdir and devices.is_writer() and (begun := workdir.begun()):
        return workdir.read_fit(begun.record(record.choice))
    return None


def _fitted(job: Job) -> Fitted:
    record, train, pool = job.record, job.data.train, job.data.pool
    training_set = TrainingSet(
        inputs=job.encoder.inputs(train.images),
        labels=train.labels,
        groups=train.groups,
        targets=train.targets,
        pool=None if pool is None else job.encoder.inputs(pool.images),
        total=functools.partial(sums.total, record, job.workdir),
    )
    make_fit = devices.with_products_in(np.float32, record.choice.config.make_fit)
    try:
        with heap.unmapping_large_blocks():
            fit = make_fit(record.task, training_set)
    except ValueError as error:
        raise UserError(f"The config's model does not fit this data: {error}.") from None
    now = time.perf_counter()
    return Fitted(fit, now - job.encoding_started, now - job.started)


@dataclasses.dataclass(eq=False, repr=False)
class ClosedForm(Model):
    record: Record
    fitted: Fitted

    @property
    def fit(self) -> Fit:
        return self.fitted.fit

    @staticmethod
    def load_data(own: OwnData) -> Dataset:
        """A refit is given the last fit's form, so that its cached tokens still serve."""
        return own.discover(own.given.form)

    @staticmethod
    def admit(
        begun: Record, new: Record, data: Dataset, workdir: Workdir, overwrite: bool
    ) -> Record:
        try:
            last = None if overwrite else _last_fit(workdir, begun)
        except UserError:
            last = None  # A damaged model is nothing to lose.
        if last:
            changes.require_overlap(last, data, workdir)
        return new._replace(first_format_version=begun.first_format_version)

    @classmethod
    def learn(cls, job: Job) -> Self:
        try:
            last = _last_fit(job.workdir, job.record)
        except UserError as error:
            notice(f"Fitting again. {error}")
            last = None
        if last and changes.is_current(last, job.record, job.data) and not hosts.several():
            notice("The data are as they were, so the run's fit stands.")
            model = cls(job.record, last.fitted)
        else:
            if job.workdir and devices.is_writer() and not last:
                job.workdir.write(job.record)
                job.workdir.write_manifest(manifest.serialised(job.data, job.record.choice.config))
            del last  # It may be as large as the new one.
            model = cls(job.record, _fitted(job))
        model.encoder = job.encoder
        return model

    @classmethod
    def open(cls, workdir: Workdir, record: Record) -> tuple[Self, Reference]:
        saved = workdir.read_fit(record)
        if saved is None:
            raise UserError(
                f"{workdir.path} has no model yet: a closed-form fit predicts only when it "
                "has finished. The command that began it resumes."
            )
        record.choice.config.pinned()  # Refuses other weights than the run's.
        record = fits.record_for(saved.fitted.fit, record._replace(data=saved.description))
        return cls(record, saved.fitted), saved.reference

    def save(self, workdir: Workdir, reference: Reference) -> None:
        trees.write(workdir.model_file, SavedFit(self.record.data, self.fitted, reference))

    def finish(self, workdir: Workdir, result: Mapping[str, Any]) -> None:
        workdir.sums_file.unlink(missing_ok=True)
        shutil.rmtree(workdir.checkpoints, ignore_errors=True)  # model.npz has taken their place.
        logbook.rewind(workdir, self.step - 1)
        figures = {
            name: value
            for name, value in result.items()
            if name.startswith("val_") or name.endswith("_seconds")
        }
        figures |= self.record.choice.config.describe_fit(self.fit)
        logbook.append(workdir, self.step, figures)

    @property
    def network(self) -> Network:
        batch_size = self.fit.batch_size or self.record.choice.config.batch_size
        return Network(_outputs, self.fit, batch_size)

    def held_out(self, train: Examples, every_image: bool = False) -> HeldOut:
        saved = self.fit.held_out()
        if len(saved.rows) and not every_image:
            return saved
        return self.fit.all_held_out(self.encoder.inputs(train.images), train.labels, train.groups)

    def held_out_novelty(self) -> Float[np.ndarray, " M"]:
        return np.asarray(self.fit.held_out().variance)

    def outliers(self) -> Int[np.ndarray, " M"]:
        return self.fit.set_aside()

    def cross_validated(
        self, data: Dataset, folds: int, load_whole: Callable[[], Dataset]
    ) -> Float[np.ndarray, "N K"]:
        return self.held_out(data.train, every_image=True).log_probs

    def scaling(self, outputs: Outputs | None, val: Examples) -> Reference:
        """None is needed: a head fits its own link."""
        return Reference()

    @property
    def logit_scale(self) -> float:
        return float(np.exp(self.fit.link.log_scale))

    def training_features(self) -> Float[ArrayLike, "N D"] | None:
        return self.fit.training_features()

    @property
    def step(self) -> int:
        return self.record.schedule_steps

    def times(self) -> dict[str, float | None]:
        return {
            "train_seconds": self.fitted.train_seconds,
            "wall_seconds": self.fitted.wall_seconds,
        }

    def objective(self, train: Examples) -> float:
        return -float(np.asarray(self.fit.log_evidence))

    def insights(self) -> Insights:
        fit = self.fit

        def responses(images: Pixels) -> Array | None:
            return fit.patch_responses(PixelInputs(images)[np.arange(len(images))])

        calibrated_by = self.record.choice.config.held_out_name
        return Insights(fit.layers(), responses, fit.ridge_scores(), calibrated_by=calibrated_by)

    @property
    def has_maps(self) -> bool:
        has_grid = not isinstance(self.encoder, TokenEncoder) or self.encoder.backbone.has_grid
        return self.fit.has_maps and has_grid

    def _map_shape(self) -> tuple[int, int]:
        height, width, _ = self.record.data.image_shape
        scale = self.record.choice.config.resolution / _MAP_CELL / math.sqrt(height * width)
        return max(round(height * scale), 1), max(round(width * scale), 1)

    def explain(
        self, images: Pixels, labels: Int[np.ndarray, " N"], reference: Reference
    ) -> Explanation:
        count = self.record.task.num_train
        groups = np.arange(count) if reference.groups is None else reference.groups[:count]
        group_of = dict(zip(reference.digests.tolist(), groups, strict=False))
        own_groups = np.array([group_of.get(x, -1) for x in digests_of(images).tolist()])
        size = min(self.network.batch_size, _MOST_EXPLAINED)
        maps, nearest = [], []
        for rows, x in padded_batches(self.encoder.inputs(images), np.arange(len(images)), size):
            is_absent = np.pad(own_groups[rows, None] == groups, ((0, size - len(rows)), (0, 0)))
            support = self.fit.support(
                x, np.resize(labels[rows], size), is_absent, self._map_shape()
            )
            weights = np.where(is_absent, 0, 0 if support.weights is None else support.weights)
            maps.append(support.maps[: len(rows)])
            nearest.append(_heaviest(weights[: len(rows)]))
        return Explanation(np.concatenate(maps, dtype=np.float32), np.concatenate(nearest))


def _heaviest(weights: Float[np.ndarray, "B N"]) -> Int[np.ndarray, "B 3"]:
    """The columns of each row's largest positive weights, and -1 once those run out."""
    weights = np.pad(weights, ((0, 0), (0, _NEAREST)))
    order = np.argsort(-weights, kind="stable")[:, :_NEAREST]
    return np.where(np.take_along_axis(weights, order, 1) > 0, order, -1)
