"""The one door to a trained model, for the commands, `launch.predictor` and the estimators."""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt8

from launch.data import further, grouping, in_memory, manifest, preparation, sources
from launch.data.arrays import Columns, Images
from launch.data.examples import Dataset, Examples, Pixels
from launch.data.pixels import LazyImages
from launch.data.slices import Slices
from launch.data.splits import Reading, columns_of
from launch.inference import overlays, scoring, seen, streaming
from launch.inference.audit import DEFAULT_FOLDS, Audit, require_folds
from launch.inference.scoring import Judged
from launch.inference.uncertainty import DEFAULT_COVERAGE, Uncertainty
from launch.models.base import Explanation, Model
from launch.runtime.console import UserError, notice
from launch.workdir.folder import Workdir
from launch.workdir.migrations import labelling
from launch.workdir.own_data import NOTHING, Begun, Given, OwnData
from launch.workdir.record import Record
from launch.workdir.reference import Reference

Result = dict[str, Any]
"""The object in result.json."""

_EXPORTED_BATCH = 8


class Request(NamedTuple):
    """What `launch.predict` is asked for beside its usual columns."""

    uncertainty: bool = False
    coverage: float | None = None
    max_error: float | None = None


class Table(NamedTuple):
    """Some images' rows of `launch.predict`.

    Attributes:
        columns: Those after the id.
        counts: How many of the images are "novel" or "accepted", where that can be told.
    """

    columns: dict[str, Any]
    counts: dict[str, int]


class ToScore(NamedTuple):
    """A split that `launch.evaluate` scores.

    Attributes:
        examples: Those of another source have no pixels.
        outputs: The model's, with a row for each.
        is_seen: Which to leave out as seen in training.
        own: The run's data, if the split is one of theirs.
    """

    examples: Examples
    outputs: Any
    is_seen: Bool[np.ndarray, " N"]
    own: Dataset | None


class Score(NamedTuple):
    """A key of result.json, as `launch.compare` shows it.

    Attributes:
        decimals: None suits a score in the user's own unit, and shows three significant digits.
    """

    key: str
    title: str
    scale: float = 1
    decimals: int | None = None
    is_plotted: bool = False


class Evaluation(NamedTuple):
    """A result, and the scored images behind it, in a form that the model's report takes."""

    result: Result
    scored: Any


@dataclasses.dataclass(eq=False, repr=False)
class Trained(abc.ABC):
    """A model with its thresholds. A subclass says what its outputs mean.

    The call is a pure JAX function, so `jax.jit` and `jax.export` take it. The other methods are
    for NumPy, work in batches, and take a backbone's tokens from the cache.
    """

    model: Model
    saved_reference: Reference
    workdir: Workdir | None = None

    purpose: ClassVar[str]
    """Ends the sentence "This model ...", where it cannot do what is asked."""
    estimator_name: ClassVar[str]
    reading: ClassVar[Reading]
    scores: ClassVar[tuple[Score, ...]]

    # What each kind of model has its own way of doing.

    @classmethod
    @abc.abstractmethod
    def calibrated(cls, model: Model, data: Dataset) -> Self:
        """Give a model that has just learned from `data` its thresholds."""

    @abc.abstractmethod
    def exported(self, images: UInt8[ArrayLike, "N H W C"]) -> dict[str, Array]:
        """Compute an exported file's outputs, as a pure JAX function. A call gives the first."""

    @abc.abstractmethod
    def table(self, images: Pixels, request: Request) -> Table:
        """A batch's rows of `launch.predict`. No row may depend on another image."""

    @abc.abstractmethod
    def evaluated(self, data: Dataset) -> Evaluation:
        """Score the model on the run's own data."""

    @abc.abstractmethod
    def rescored(self, split: str, source: str | None) -> Result:
        """What `launch.evaluate` prints, for a split of the run's data or of another source."""

    @staticmethod
    @abc.abstractmethod
    def summary(result: Result) -> str:
        """The headline, for a person."""

    # What a kind may change, or add.

    def predicted(self, images: Pixels) -> dict[str, Any]:
        """The `exported` outputs as `launch.predict` computes them, which an export must match."""
        return jax.device_get(self.exported(np.asarray(images)))

    def rules(self) -> dict[str, Any]:
        """An exported file's thresholds beside that of novelty, and how to apply them."""
        return {}

    def check(self, request: Request) -> None:
        """Before any image is read, refuse or warn of what `table` cannot give."""
        for flag, value in request._asdict().items():
            if value:
                raise self._refusal(f"--{flag}")

    def announce(self, counts: Mapping[str, int], total: int, request: Request) -> None:  # noqa: B027
        """Say what `launch.predict` found in `total` images, given the sums of their counts."""

    @staticmethod
    def subject(data: Dataset) -> str:
        """Ends the words "N test images ...", with which a run starts."""
        return f"of {len(data.description.class_names)} classes"

    def _map_floor(self, values: Float[np.ndarray, "h w"]) -> float:
        """The value above which a map is drawn."""
        return values.mean()

    def _refusal(self, what: str) -> UserError:
        return UserError(f"{what} needs a classifier, and this model {self.purpose}.")

    def uncertainty(
        self, images: UInt8[ArrayLike, "N H W C"], coverage: float = DEFAULT_COVERAGE
    ) -> Uncertainty:
        raise self._refusal("A label set")

    def accept(
        self, images: UInt8[ArrayLike, "N H W C"], max_error: float
    ) -> Bool[np.ndarray, " N"]:
        raise self._refusal("A decision")

    def suggest(self, images: UInt8[ArrayLike, "N H W C"], count: int) -> Int[np.ndarray, " M"]:
        raise self._refusal("A suggestion")

    def audit(self, data: str | Path | None = None, folds: int = DEFAULT_FOLDS) -> Audit:
        raise self._refusal("An audit")

    def audited(self, data: Dataset, folds: int, load_whole: Callable[[], Dataset]) -> Audit:
        """`audit`, with the run's data at hand. `load_whole` adds all that training needs."""
        raise self._refusal("An audit")

    @staticmethod
    def audit_summary(audit: Audit) -> str:
        """What an audit found, for a person."""
        raise NotImplementedError

    # What all share.

    @property
    def record(self) -> Record:
        return self.model.record

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.record.data.class_names

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return self.record.data.image_shape

    @property
    def temperature(self) -> float | None:
        """None for a run that has not fitted one."""
        return self.saved_reference.temperature

    @property
    def step(self) -> int:
        return self.model.step

    @property
    def reference(self) -> Reference:
        """The thresholds, and the held-out predictions that they come from."""
        return self.saved_reference

    def prepare(self, images: Any) -> UInt8[np.ndarray, "N H W C"]:
        """Prepare an array, or a list of arrays, paths and PIL images, as the run did its own."""
        form = self.record.data.form
        return preparation.prepared_like(in_memory.gathered(images), form, "The images")

    def list_source(self, source: str) -> Images:
        """Return the images of whatever `launch.predict --data` takes, without decoding them."""
        columns = Columns(self.record.choice.config.file_column)
        return sources.read_unlabelled(source, columns=columns)

    def read(self, source: str | Path) -> tuple[list[str], UInt8[np.ndarray, "N H W C"]]:
        """Return the ids and the prepared images of whatever `launch.predict --data` takes."""
        columns = Columns(self.record.choice.config.file_column)
        return further.unlabelled(str(source), self.record.data, columns)

    def _require_prepared(self, images: ArrayLike) -> None:
        shape, dtype = jnp.shape(images), jnp.result_type(images)
        # A float's range cannot be seen under `jit`, and a wrong guess would go unnoticed.
        if dtype != np.uint8 or shape[1:] != self.image_shape:
            raise ValueError(
                f"expected uint8 images [N, {', '.join(map(str, self.image_shape))}], given "
                f"{dtype} {list(shape)}; the predictor's prepare(images) converts them"
            )

    def _pixels(self, images: Any) -> Pixels:
        if isinstance(images, LazyImages):
            self._require_prepared(images[:0])
            return images
        self._require_prepared(images)
        return np.asarray(images)

    def __call__(self, images: UInt8[ArrayLike, "N H W C"]) -> Float[Array, "N ..."]:
        self._require_prepared(images)
        if not jax.export.is_symbolic_dim(count := jnp.shape(images)[0]):
            return next(iter(self.exported(images).values()))
        # The models tile their work by the batch's size, so they are given a fixed one.
        chunks = (count + _EXPORTED_BATCH - 1) // _EXPORTED_BATCH
        rows = jnp.arange(chunks * _EXPORTED_BATCH).reshape(chunks, _EXPORTED_BATCH)
        outputs = jax.lax.map(self, jnp.take(images, rows, axis=0, mode="clip"))
        return jax.lax.collapse(outputs, 0, 2)[jnp.arange(count)]

    def judge(self, images: UInt8[ArrayLike, "N H W C"], with_features: bool = False) -> Judged:
        """Compute the calibrated outputs. It never reads the run's data."""
        return scoring.judge(self.model, self._pixels(images), self.saved_reference, with_features)

    def novelty(self, images: UInt8[ArrayLike, "N H W C"]) -> Float[np.ndarray, " N"]:
        """Larger for an image less like the training set. `reference` has its threshold."""
        return self.judge(images).novelty  # type: ignore[return-value]

    @property
    def has_maps(self) -> bool:
        return self.model.has_maps

    def require_maps(self) -> None:
        if not self.has_maps:
            raise UserError(
                "Only pretrained_tick, pretrained_anomaly and pretrained_regression have maps, and "
                "only on a backbone that gives tokens or maps, not vectors alone."
            )

    def _explained_labels(self, images: Pixels) -> Int[np.ndarray, " N"]:
        """The output that each map is of, unless the caller says."""
        return np.zeros(len(images), int)

    def explain(
        self, images: UInt8[ArrayLike, "N H W C"], labels: Int[ArrayLike, " N"] | None = None
    ) -> Explanation:
        """Return the maps and the nearest training images, by default for the predicted labels."""
        self.require_maps()
        pixels = self._pixels(images)
        if len(pixels) == 0:
            raise UserError("Expected at least one image, given none.")
        shown = self._explained_labels(pixels) if labels is None else np.asarray(labels)
        return self.model.explain(pixels, shown, self.saved_reference)

    def maps(self, images: UInt8[ArrayLike, "N H W C"]) -> Float[np.ndarray, "N h w"]:
        """Each place's novelty, support for the image's label, or share of its value."""
        return self.explain(images).maps

    def overlay(
        self, image: UInt8[np.ndarray, "H W ..."], values: Float[np.ndarray, "h w"]
    ) -> UInt8[np.ndarray, "H W 3"]:
        """Draw a map in red over an image of any size."""
        return overlays.drawn(image, values, max(self._map_floor(values), 0))

    def own_data(
        self,
        remedy: str = "",
        moved_to: str | None = None,
        given: Given = NOTHING,
        with_pool: bool = False,
    ) -> Dataset:
        """Read the run's own data again, with the groups that it settled on.

        Args:
            remedy: Ends the message if they cannot be read.
            moved_to: Where they are now.
            given: The images of a run that was fitted in memory.
        """
        record, workdir = self.record, self.workdir
        text = workdir.manifest() if workdir else None
        begun = Begun(record.data, record.first_format_version, text)
        if workdir:
            labelling.upgrade(workdir)
        own = OwnData(record.choice.config, self.reading, begun, given)
        if moved_to:
            own = own.moved_to(moved_to)

        def completed(data: Dataset) -> Dataset:
            if (groups := self.saved_reference.groups) is not None:
                data = data.with_parts(grouping.regrouped(data.parts, groups))
            is_whole = data.has_pool_of(record.data) and data.has_synthetic_of(record.data)
            if workdir and not given.source and is_whole:
                with contextlib.suppress(OSError):  # The workdir may be someone else's.
                    workdir.write_manifest(manifest.serialised(data, own.config))
            return data

        try:
            return own.reload(with_pool, completed)
        except UserError as error:
            raise UserError(f"The run's own data cannot be read. {error}{remedy}") from None

    def _audit_own_data(self, moved_to: str | Path | None, folds: int) -> Audit:
        require_folds(folds)
        remedy = " An audit needs the images that trained: --data= says where they are now."
        read = functools.partial(self.own_data, remedy, moved_to=str(moved_to or ""))
        return self.audited(read(), folds, lambda: read(with_pool=True))

    def _of_other_source(self, split: str, source: str, score: Callable[[Pixels], Any]) -> ToScore:
        """Score each batch as it is read, and keep of it only what the search for copies needs."""
        config, like, model = self.record.choice.config, self.record.data, self.model
        examples, raw = further.labelled(source, split, like, columns_of(config), self.reading.read)
        slices = Slices(raw.images, like.form, raw.where)
        try:
            train = self.own_data().train
        except (UserError, OSError) as error:
            notice(f"Warning: only exact copies of training images can be left out. {error}")
            train = None
        first = len(train) if train else 0
        encoder = model.encoder if train else None
        sketcher = seen.Sketcher(first + len(examples), config.near_copies, encoder)
        if train:
            streaming.streamed(
                model,
                len(train),
                lambda rows: train.images[np.asarray(rows)],
                lambda _, images: sketcher.add(images),
                "Training images",
            )

        def of_batch(_: range, images: Pixels) -> Any:
            sketcher.add(images)
            return score(images)

        parts = streaming.streamed(model, len(examples), slices.prepare, of_batch)
        slices.announce()
        outputs = jax.tree.map(lambda *each: np.concatenate(each), *parts)
        examples = seen.grouped(examples, raw.groups, sketcher.sketches.take(slice(first, None)))
        if train:
            return ToScore(
                examples, outputs, seen.by_copies(train, examples, sketcher.sketches), None
            )
        known = self.saved_reference.digests[: self.record.task.num_train]
        return ToScore(examples, outputs, seen.by_digests(known, examples), None)

    def _to_score(self, split: str, source: str | None, score: Callable[[Pixels], Any]) -> ToScore:
        """Apply `score` to a split of `source`, or without one to a split of the run's own data."""
        if source is None:
            own = self.own_data(remedy=" --data= scores other data.")
            if len(examples := getattr(own, split)) == 0:
                raise UserError(f"The run has no {split} images.")
            found = ToScore(examples, score(examples.images), own.is_seen(examples), own)
        else:
            found = self._of_other_source(split, source, score)
        if split != "train" and not found.is_seen.all():
            return found
        if found.is_seen.any():
            notice("The model has trained on these images, so the scores flatter it.")
        return found._replace(is_seen=np.zeros_like(found.is_seen))

    def save(self, workdir: Workdir) -> None:
        """Write the model, its thresholds and config.json."""
        self.model.save(workdir, self.saved_reference)
        workdir.write(self.record)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle stands alone, without a workdir."""
        return {"model": self.model, "saved_reference": self.saved_reference}
