"""A model that learns by gradient steps, and resumes only on the same data."""

import copy
import dataclasses
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array, Float

from bda_jax import Generator, TrainState, metrics, warps
from bda_jax._core import groups as grouping
from bda_jax.gp.link import USUAL_SCALE, fit_link
from bda_jax.heads import HeldOut
from launch.configs import Config
from launch.data.arrays import Split
from launch.data.examples import Dataset, Examples, Pixels
from launch.models.base import Insights, Job, Model, Network, Sampler
from launch.runtime.console import UserError, notice
from launch.training import run as training
from launch.training.compiled import Compiled, Outputs
from launch.workdir import checkpoints, logbook, record, trees
from launch.workdir.checkpoints import Arrays, Snapshot
from launch.workdir.folder import Workdir
from launch.workdir.migrations import references
from launch.workdir.own_data import OwnData
from launch.workdir.record import Record
from launch.workdir.reference import Reference


def _without_generator(config: Config, arrays: Arrays) -> Config:
    """The config with a stand-in for its generator, which may need files that are gone.

    The stand-in keeps any learned warps, since predictions average flips by their probabilities.
    """
    fields = {
        x.name: arrays.get(f"generator-params-{x.name}") for x in dataclasses.fields(warps.Warps)
    }
    params = None if fields["flip"] is None else warps.Warps(**fields)  # type: ignore[arg-type]

    def refuse(*_: Any) -> Any:
        raise NotImplementedError("a prediction draws no samples")

    stand_in = Generator(lambda key, batch: (params, {}), refuse, is_frozen=True)
    changed = copy.copy(config)
    vars(changed)["make_generator"] = lambda task: stand_in
    return changed


@dataclasses.dataclass(eq=False, repr=False)
class Stepped(Model):
    """`saved` has the leaves of the state by their names, and none of the optimisers'."""

    record: Record
    saved: Snapshot

    @classmethod
    def of(cls, record: Record, last: Snapshot) -> Self:
        leaves = checkpoints.named_leaves(checkpoints.without_optimizers(last.state))
        return cls(record, last._replace(state=jax.device_get(leaves)))

    @functools.cached_property
    def compiled(self) -> Compiled:
        """The whole algorithm, with any generator."""
        return Compiled(self.record.choice.config, self.record.task)

    @functools.cached_property
    def state(self) -> TrainState:
        return checkpoints.filled(
            checkpoints.without_optimizers(self.compiled.template()), self.saved.state
        )

    @staticmethod
    def load_data(own: OwnData) -> Dataset:
        data = own.resume() if own.begun else own.discover(None)
        if own.config.unlabelled and data.pool is None:
            raise UserError(
                f"Every image of config.unlabelled ({own.config.unlabelled}) is one of the run's "
                "training, validation or test images. Give other images, or label fewer with "
                "config.train_size."
            )
        return data

    @staticmethod
    def admit(
        begun: Record, new: Record, data: Dataset, workdir: Workdir, overwrite: bool
    ) -> Record:
        workdir.refuse(record.data_differences(begun, new.data))
        if max(checkpoints.saved_steps(workdir.checkpoints), default=0) >= new.choice.config.steps:
            return begun._replace(data=new.data)  # A finished run predicts as it was trained.
        if begun.platform != new.platform and new.choice.config.precision == "auto":
            notice(
                f"The run moves from {begun.platform} to {new.platform}: networks compute in "
                "bfloat16 on an accelerator and in float32 on a CPU."
            )
        return begun._replace(data=new.data, platform=new.platform)

    @classmethod
    def learn(cls, job: Job) -> Self:
        trained = training.train(job.record, job.data, job.workdir, job.started)
        model = cls.of(trained.record, trained.last)
        model.compiled = trained.compiled
        model.state = checkpoints.filled(
            checkpoints.without_optimizers(trained.last.state), model.saved.state
        )
        model.network = model._network(model.compiled, model.state)
        return model

    @classmethod
    def open(cls, workdir: Workdir, record: Record) -> tuple[Self, Reference]:
        arrays = checkpoints.newest(workdir.checkpoints, with_optimizers=False)
        if arrays is None:
            raise UserError(f"{workdir.path} has no checkpoint to read.")
        model = cls(record, checkpoints.snapshot_of(arrays))
        model.network  # noqa: B018 (Refuses a checkpoint that does not fit the model.)
        reference = workdir.read_reference(model.step)
        if record.choice.config.calibrate and not reference.temperature:
            temperature = references.temperature(arrays, lambda: workdir.result(model.step))
            reference = reference._replace(temperature=temperature)
            if not temperature:
                notice(
                    f"Warning: the probabilities are uncalibrated. {workdir.path} has no "
                    f"temperature for step {model.step}: one is fitted when a run with validation "
                    "images finishes."
                )
        return model, reference

    def save(self, workdir: Workdir, reference: Reference) -> None:
        """A checkpoint that is there already is not written again."""
        if self.step not in checkpoints.saved_steps(workdir.checkpoints):
            workdir.path.mkdir(parents=True, exist_ok=True)
            with checkpoints.Saver(workdir.checkpoints) as saver:
                saver.save(self.saved)
        trees.write(workdir.reference_file(self.step), reference)

    def finish(self, workdir: Workdir, result: Mapping[str, Any]) -> None:
        """The loop has logged every step."""

    @staticmethod
    def _network(compiled: Compiled, state: TrainState) -> Network:
        shared = compiled.seeded(state._replace(authenticator=None))
        return Network(compiled.outputs, shared, compiled.prediction_size)

    @functools.cached_property
    def network(self) -> Network:
        chosen, arrays = self.record.choice, self.saved.state
        compiled = Compiled(_without_generator(chosen.config, arrays), self.record.task)
        template = checkpoints.without_optimizers(compiled.template())._replace(authenticator=None)
        if chosen.file and not compiled.predicts_from(template):
            return self._network(self.compiled, self.state)  # Its own `predict` asks the generator.
        return self._network(compiled, checkpoints.filled(template, arrays))

    def held_out(self, train: Examples, every_image: bool = False) -> HeldOut:
        """It has trained on them all."""
        none = np.zeros((0, self.record.task.num_classes), np.float32)
        return HeldOut(np.arange(0), none, None)

    def cross_validated(
        self, data: Dataset, folds: int, load_whole: Callable[[], Dataset]
    ) -> Float[np.ndarray, "N K"]:
        if self.record.data.num_unlabelled or self.record.data.num_synthetic:
            data = load_whole()
        train, num_classes = data.train, self.record.task.num_classes
        config = self.record.choice.config.for_cross_validation()
        chosen = self.record.choice._replace(config=config)
        fold_of = grouping.folds(train.labels, train.groups, folds)
        log_probs = np.zeros((len(train), num_classes))
        for fold in range(count := fold_of.max() + 1):
            notice(f"Training without fold {fold + 1} of {count}, for {config.steps:,} steps.")
            kept, left_out = train.take(fold_of != fold), train.take(fold_of == fold)
            counts = tuple(np.bincount(kept.labels, minlength=num_classes).tolist())
            described = data.description._replace(class_counts=counts)
            part = data._replace(train=kept, description=described)
            run = training.train(Record.new(chosen, described), part, None, time.perf_counter())
            log_probs[fold_of == fold] = run.compiled.log_probs(run.last.state, left_out.images)
        weights = grouping.shares(train.groups)
        temperature = metrics.fit_temperature(log_probs, train.labels, weights)
        return metrics.apply_temperature(log_probs, temperature)

    def scaling(self, outputs: Outputs | None, val: Examples) -> Reference:
        """The link is a GP's fall back, a calibrated network's floor, and equal recall."""
        config, counts = self.record.choice.config, np.array(self.record.data.class_counts)
        log_probs = outputs.log_probs if outputs else np.zeros((0, len(counts)))
        temperature = None
        if config.calibrate and outputs:
            weights = grouping.shares(val.groups)
            temperature = metrics.fit_temperature(log_probs, val.labels, weights)
        elif config.calibrate:
            notice("Warning: without validation images, the probabilities stay uncalibrated.")
        link = fit_link(
            log_probs / USUAL_SCALE / (temperature or 1),
            outputs.variance if outputs else None,
            val.labels,
            val.groups,
            counts,
            equal_recall=config.equal_recall,
            scale=USUAL_SCALE,
        )
        if not temperature:
            link = link.replace(floor=np.float32(0))
        return Reference(link=link, temperature=temperature)

    @property
    def step(self) -> int:
        return int(self.saved.state["step"])

    def times(self) -> dict[str, float | None]:
        return {"train_seconds": self.saved.train_seconds, "wall_seconds": self.saved.wall_seconds}

    def objective(self, train: Examples) -> float:
        return self.compiled.objective(self.state, train.split)

    def insights(self) -> Insights:
        config, state = self.record.choice.config, self.state
        params, ranges = state.classifier.params, {}
        if state.generator:
            ranges = config.describe_generator(state.generator.params, self.record.task)

        def responses(images: Pixels) -> Array | None:
            return config.patch_responses(params, images / np.float32(255))

        layers = config.describe_layers(params)
        return Insights(layers, responses, generator_ranges=ranges)

    def curves(self, workdir: Workdir) -> dict[str, dict[int, float]]:
        return logbook.figures(workdir.metrics_file)

    @property
    def sampler(self) -> Sampler | None:
        if not self.compiled.algorithm.sample:
            return None

        def draw(seed: int, sources: Split) -> Split:
            return self.compiled.sampler(seed)(self.state, sources)

        return Sampler(draw, self.compiled.algorithm.sample_needs_images)
