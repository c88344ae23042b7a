"""The trained classifier, behind the commands, `launch.predictor` and the estimator."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt8

from bda_jax import TrainState
from bda_jax.heads import Fit
from bda_jax.metrics import copies
from launch.configs import OnePassConfig, PretrainedGPConfig
from launch.data import further, grouping, in_memory, preparation
from launch.data.arrays import Columns
from launch.data.examples import Dataset, Examples
from launch.features import encoders
from launch.features.outputs import Outputs
from launch.fitting import fit as fitting
from launch.inference import audit, calibration, explanations, suggestions, uncertainty
from launch.inference.audit import DEFAULT_FOLDS, Audit
from launch.inference.explanations import Explanation
from launch.inference.scoring import Judged, Scorer
from launch.inference.uncertainty import DEFAULT_COVERAGE, Uncertainty
from launch.runtime.batches import Batched
from launch.runtime.console import UserError, notice
from launch.training.model import Model
from launch.workdir import checkpoints, own_data, trees
from launch.workdir.checkpoints import Checkpoint
from launch.workdir.folder import Workdir
from launch.workdir.record import Record
from launch.workdir.reference import Fitted, Reference, SavedFit

_EXPORTED_BATCH = 8
_TOKEN_BATCH = 64


@Batched
def _outputs_of_fit(fit: Fit, inputs: Array) -> Outputs:
    with jax.default_matmul_precision("highest"):
        outputs: Any = fit.log_probs(inputs), fit.latent(inputs), fit.features(inputs)
    return Outputs(*outputs)


@dataclasses.dataclass(eq=False, repr=False)
class Predictor:
    """Call it on images for their probabilities, in the order of `class_names`.

    A model of anomalies has no classes, and its call gives each image's novelty.
    The call is a pure JAX function, so `jax.jit` and `jax.export` take it. The other methods are
    for NumPy, work in batches, and take a backbone's tokens from the cache.
    """

    record: Record
    learned: Checkpoint | Fitted
    saved_reference: Reference | None = None

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.record.data.class_names

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return self.record.data.image_shape

    @property
    def temperature(self) -> float | None:
        """None for a run that has not fitted one."""
        return self.learned.temperature if isinstance(self.learned, Checkpoint) else None

    @property
    def fit(self) -> Fit | None:
        """None for a run of gradient steps."""
        return self.learned.fit if isinstance(self.learned, Fitted) else None

    @property
    def finds_anomalies(self) -> bool:
        """Whether it learned from normal images alone."""
        return not self.record.choice.config.needs_classes

    @property
    def has_maps(self) -> bool:
        return self.finds_anomalies or isinstance(self.record.choice.config, PretrainedGPConfig)

    def require_classes(self, what: str) -> None:
        if self.finds_anomalies:
            raise UserError(f"{what} needs a classifier, and this model knows only normal images.")

    def require_maps(self) -> None:
        if not self.has_maps:
            raise UserError("Only pretrained_tick and pretrained_anomaly have maps.")

    @property
    def step(self) -> int:
        return self.record.schedule_steps if self.fit else int(self.state.step)

    @property
    def state(self) -> Any:
        """The `TrainState`; None for a closed-form fit."""
        return self.learned.state if isinstance(self.learned, Checkpoint) else None

    @functools.cached_property
    def model(self) -> Model:
        """A run of gradient steps, compiled."""
        return Model(self.record.choice.config, self.record.task)

    @functools.cached_property
    def encoder(self) -> encoders.Encoder:
        return encoders.encoder_of(self.record.choice.config, self.record.task)

    @functools.cached_property
    def scorer(self) -> Scorer:
        if isinstance(self.learned, Fitted):
            has_tokens = isinstance(self.encoder, encoders.TokenEncoder)
            size = _TOKEN_BATCH if has_tokens else self.record.choice.config.batch_size
            size = 1 if self.finds_anomalies else size  # One image is many patches.
            return Scorer(self.encoder, _outputs_of_fit, self.learned.fit, size, None)
        model, state = self.model, TrainState(*self.learned.state[:2], self.learned.state.generator)
        params = model.seeded(jax.device_get(state))
        return Scorer(self.encoder, model.outputs, params, model.prediction_size, self.temperature)

    @property
    def reference(self) -> Reference:
        """For a run that saved none, one from its own data, or else an empty one."""
        if self.saved_reference is None:
            try:
                data = self.own_data()
                notice("The model was saved without thresholds, so they are fitted on its data.")
                found = calibration.calibrated(
                    self.scorer, self.record.choice.config, self.fit, data
                )
                self.saved_reference = found[0]._replace(link=None)
            except (UserError, OSError) as error:
                notice(
                    "Warning: the model was saved without thresholds, and they cannot be fitted "
                    f"now. {error} So is_novel is left empty, as is novelty for a network."
                )
                self.saved_reference = Reference()
        return self.saved_reference

    def own_data(self, remedy: str = "") -> Dataset:
        return self.grouped(own_data.reload(self.record, None, remedy))

    def grouped(self, own: Dataset) -> Dataset:
        """The run's data, with all the groups that it was given or found."""
        if self.saved_reference is None or (groups := self.saved_reference.groups) is None:
            return fitting.with_twins(fitting.grouped(own, self.encoder), self.fit)
        train, val, test = grouping.joined(own[:3], groups)
        return own._replace(train=train, val=val, test=test)

    def has_seen(self, examples: Examples) -> Bool[np.ndarray, " N"]:
        """Which images of another source share a group with a copy of a training image."""
        try:
            own = own_data.reload(self.record, None, "")
        except (UserError, OSError) as error:
            notice(f"Warning: only exact copies of training images can be left out. {error}")
            known = (self.saved_reference or Reference()).digests[: self.record.task.num_train]
            return np.isin(examples.groups, examples.groups[np.isin(examples.digests, known)])
        apart = dataclasses.replace(examples, groups=examples.groups + own.train.groups.max() + 1)
        both = Examples.joined([own.train, examples])
        near = copies.pixel_copies(both.images, both.labels)
        train, test = grouping.joined([own.train, apart], near)
        data = fitting.grouped(
            Dataset(train, test.take(np.arange(0)), test, own.description), self.encoder
        )
        return data.is_seen(data.test)

    def _prepared(self, images: ArrayLike) -> Any:
        shape, dtype = jnp.shape(images), jnp.result_type(images)
        # A float's range cannot be seen under `jit`, and a wrong guess would go unnoticed.
        if dtype != np.uint8 or shape[1:] != self.image_shape:
            raise ValueError(
                f"expected uint8 images [N, {', '.join(map(str, self.image_shape))}], given "
                f"{dtype} {list(shape)}; the predictor's prepare(images) converts them"
            )
        return images

    def __call__(self, images: UInt8[ArrayLike, "N H W C"]) -> Float[Array, "N ..."]:
        if jax.export.is_symbolic_dim(count := jnp.shape(self._prepared(images))[0]):
            # The models tile their work by the batch's size, so they are given a fixed one.
            chunks = (count + _EXPORTED_BATCH - 1) // _EXPORTED_BATCH
            rows = jnp.arange(chunks * _EXPORTED_BATCH).reshape(chunks, _EXPORTED_BATCH)
            probs = jax.lax.map(self, jnp.take(images, rows, axis=0, mode="clip"))
            return jax.lax.collapse(probs, 0, 2)[jnp.arange(count)]
        judged: Any = self.scorer.traced(images, self.saved_reference or Reference())
        return judged.novelty if self.finds_anomalies else jnp.exp(judged.log_probs)

    def judge(self, images: UInt8[ArrayLike, "N H W C"], with_features: bool = False) -> Judged:
        """Without a saved reference, it does not read the run's data to make one."""
        reference = self.saved_reference or Reference()
        return self.scorer.judge(np.asarray(self._prepared(images)), reference, with_features)

    def novelty(self, images: UInt8[ArrayLike, "N H W C"]) -> Float[np.ndarray, " N"]:
        """Larger for an image less like the training set. `reference` has its threshold."""
        return self.judge(images).novelty  # type: ignore[return-value]

    def explain(
        self, images: UInt8[ArrayLike, "N H W C"], labels: Int[ArrayLike, " N"] | None = None
    ) -> Explanation:
        """The maps and the nearest training images. `labels` are by default the predicted ones."""
        self.require_maps()
        pixels, fit = np.asarray(self._prepared(images)), self.fit
        if labels is None:
            is_known = self.finds_anomalies and len(pixels)
            labels = np.zeros(len(pixels), int) if is_known else self.judge(pixels).raw.argmax(1)
        given: Any = fit, self.saved_reference or Reference(), pixels, self.encoder.inputs(pixels)
        return explanations.explain(self.record, *given, labels=np.asarray(labels))  # type: ignore[misc]

    def maps(self, images: UInt8[ArrayLike, "N H W C"]) -> Float[np.ndarray, "N h w"]:
        """Over the whole image: how unusual each place is, or its support for the image's label."""
        return self.explain(images).maps

    def overlay(
        self, image: UInt8[np.ndarray, "H W ..."], values: Float[np.ndarray, "h w"]
    ) -> UInt8[np.ndarray, "H W 3"]:
        """An image of any size, red where its map is above its mean, or a normal image's peak."""
        fit: Any = self.fit
        floor = np.median(fit.held_out().variance) if self.finds_anomalies else values.mean()
        return explanations.overlay(image, values, max(floor, 0))

    def uncertainty(
        self, images: UInt8[ArrayLike, "N H W C"], coverage: float = DEFAULT_COVERAGE
    ) -> Uncertainty:
        """What `launch.predict --uncertainty` writes, for prepared images."""
        self.require_classes("A label set")
        uncertainty.require_fraction("coverage", coverage)
        reference = self.reference
        return uncertainty.of(self.judge(images), reference, coverage)

    def accept(
        self, images: UInt8[ArrayLike, "N H W C"], max_error: float
    ) -> Bool[np.ndarray, " N"]:
        """Which predictions can go unchecked, as `launch.predict --max_error` decides."""
        self.require_classes("A decision")
        uncertainty.require_fraction("max_error", max_error)
        reference = self.reference
        return uncertainty.accepted(self.judge(images), reference, max_error)

    def suggest(self, images: UInt8[ArrayLike, "N H W C"], count: int) -> Int[np.ndarray, " M"]:
        """The rows of up to `count` prepared images to label next, as `launch.suggest` chooses."""
        self.require_classes("A suggestion")
        pixels = np.asarray(self._prepared(images))
        return suggestions.suggest(self.scorer, self.reference, pixels, count)

    def audit(self, data: str | Path | None = None, folds: int = DEFAULT_FOLDS) -> Audit:
        """What `launch.audit` writes. It reads the run's own data, from `data` if they moved."""
        self.require_classes("An audit")
        audit.require_folds(folds)
        remedy = " An audit needs the images that trained: --data= says where they are now."
        own = own_data.reload(self.record, str(data or ""), remedy, with_pool=not self.fit)
        return audit.audit(self.record, self.scorer, self.fit, self.grouped(own), folds)

    def prepare(self, images: Any) -> UInt8[np.ndarray, "N H W C"]:
        """An array, or a list of arrays, paths and PIL images, as the run prepared its own."""
        return preparation.prepared_like(
            in_memory.gathered(images), self.record.data.form, "The images"
        )

    def read(self, source: str | Path) -> tuple[list[str], UInt8[np.ndarray, "N H W C"]]:
        """The ids and the prepared images of whatever `launch.predict --data` takes."""
        columns = Columns(self.record.choice.config.file_column)
        return further.unlabelled(str(source), self.record.data, columns)

    def save(self, workdir: Workdir) -> None:
        """The model and config.json. A checkpoint that is there already is not written again."""
        if isinstance(self.learned, Fitted):
            trees.write(
                workdir.model_file, SavedFit(self.record.data, self.learned, self.saved_reference)
            )
        elif self.step not in checkpoints.saved_steps(workdir.checkpoints):
            workdir.path.mkdir(parents=True, exist_ok=True)
            with checkpoints.Saver(workdir.checkpoints) as saver:
                saver.save(self.learned)
        if self.saved_reference and not self.fit:
            trees.write(workdir.reference_file(self.step), self.saved_reference)
        workdir.write(self.record)

    @classmethod
    def load(cls, workdir: Workdir) -> Self:
        record = workdir.read()
        if isinstance(config := record.choice.config, OnePassConfig):
            if (saved := workdir.read_fit(record)) is None:
                raise UserError(
                    f"{workdir.path} has no model yet: a closed-form fit predicts only when it "
                    "has finished. The command that began it resumes."
                )
            config.pinned()
            record = record._replace(data=saved.description)
            return cls(record, saved.fitted, saved.reference)
        model = Model(config, record.task)
        checkpoint = model.restore(workdir)
        step = int(checkpoint.state.step)
        # Format 1 has the temperature in result.json.
        if config.calibrate and not checkpoint.temperature:
            checkpoint = checkpoint._replace(temperature=workdir.result(step).get("temperature"))
        if config.calibrate and not checkpoint.temperature:
            notice(
                f"Warning: the probabilities are uncalibrated. {workdir.path} has no temperature "
                f"for step {step}: one is fitted when a run with validation images finishes."
            )
        predictor = cls(record, checkpoint, workdir.read_reference(step))
        predictor.model = model
        return predictor

    def __getstate__(self) -> dict[str, Any]:
        """Without what is compiled."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
