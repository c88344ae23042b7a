"""The interface of a learned model, which hides how it learned."""

import abc
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, UInt8

from bda_jax.heads import HeldOut
from launch.data.arrays import Split
from launch.data.examples import Dataset, Examples, Pixels
from launch.features import encoders
from launch.features.encoders import Encoder
from launch.runtime.batches import Batched
from launch.runtime.console import UserError
from launch.training.compiled import Outputs
from launch.workdir.folder import Workdir
from launch.workdir.own_data import OwnData
from launch.workdir.record import Record
from launch.workdir.reference import Reference

FEW_IMAGES = 64
"""Up to this many images do not pay for a larger batch."""

compiled = functools.lru_cache(maxsize=8)(jax.jit)


class Job(NamedTuple):
    """What a model learns from. Without a `workdir`, it writes nothing.

    Attributes:
        data: With their final groups.
        started: The `time.perf_counter` at which the run began, before it read its data.
        encoding_started: That at which the images first went to the `encoder`.
    """

    record: Record
    data: Dataset
    encoder: Encoder
    workdir: Workdir | None
    started: float
    encoding_started: float


class Network(NamedTuple):
    """`function(params, inputs)` gives the `Outputs` of a batch of the encoder's inputs."""

    function: Batched
    params: Any
    batch_size: int


class Explanation(NamedTuple):
    """A training image is explained by the fit without its group.

    Attributes:
        maps: Over the whole image: how unusual each place is, or its support for the label.
        nearest: The 3 training images of most weight in the prediction, as rows of the run's
            training set. -1 stands for none, as with a sparse GP.
    """

    maps: Float[np.ndarray, "N h w"]
    nearest: Int[np.ndarray, "N 3"]


class Sampler(NamedTuple):
    """A trained generator.

    Attributes:
        draw: From a seed and some images with their labels, to a sample for each label.
        needs_images: Whether `draw` reads the images, and not only their labels.
    """

    draw: Callable[[int, Split], Split]
    needs_images: bool


class Insights(NamedTuple):
    """What a report can show of a model's insides. By default there is nothing.

    Attributes:
        layers: A GP's, each with a `kernel` and an `inducing` set.
        patch_responses: From images to the last layer's responses [N, rows, columns, K].
        ridges: Each candidate ridge, with its leave-one-out NLPD and its log evidence.
        generator_ranges: What a generator has learned: by title, a value for each class.
        calibrated_by: How it left training images out to calibrate itself, if it did.
    """

    layers: Sequence[Any] = ()
    patch_responses: Callable[[Pixels], Array | None] = lambda images: None
    ridges: Sequence[tuple[float, ...]] = ()
    generator_ranges: Mapping[str, list[float]] = {}
    calibrated_by: str | None = None


class Model(abc.ABC):
    """A function of images, and all that depends on how it was learned."""

    record: Record

    # From a config to a model, and from a workdir.

    @staticmethod
    @abc.abstractmethod
    def load_data(own: OwnData) -> Dataset:
        """Read the data of a run that starts, or that goes on in its workdir."""

    @staticmethod
    @abc.abstractmethod
    def admit(
        begun: Record, new: Record, data: Dataset, workdir: Workdir, overwrite: bool
    ) -> Record:
        """Return the record with which a begun run goes on, or refuse its `data`."""

    @classmethod
    @abc.abstractmethod
    def learn(cls, job: Job) -> Self:
        """Train or fit the model. Every process of a run must call it."""

    @classmethod
    @abc.abstractmethod
    def open(cls, workdir: Workdir, record: Record) -> tuple[Self, Reference]:
        """Read a workdir's model, and what it keeps of its held-out images."""

    @abc.abstractmethod
    def save(self, workdir: Workdir, reference: Reference) -> None:
        """Write what `open` reads, but for config.json."""

    @abc.abstractmethod
    def finish(self, workdir: Workdir, result: Mapping[str, Any]) -> None:
        """Complete the log of a run whose model is saved, and remove its leftovers."""

    # Predictions.

    @property
    @abc.abstractmethod
    def network(self) -> Network: ...

    @functools.cached_property
    def encoder(self) -> Encoder:
        return encoders.encoder_of(self.record.choice.config, self.record.task)

    def outputs(self, images: UInt8[ArrayLike, "N H W C"]) -> Outputs:
        """Compute the outputs of all the images at once, as a pure JAX function."""
        network = self.network
        return compiled(network.function.function)(network.params, self.encoder(images))

    def batches(self, images: Pixels) -> Iterator[tuple[np.ndarray, Outputs]]:
        """Yield each batch's rows and outputs, in NumPy. Tokens come from the cache."""
        if len(images) == 0:
            raise UserError("Expected at least one image, given none.")
        function, params, size = self.network
        if len(images) <= FEW_IMAGES:
            size = min(size, FEW_IMAGES)
        for rows, outputs in function(params, self.encoder.inputs(images), size):
            yield rows, outputs.checked()

    def joined_outputs(self, images: Pixels) -> Outputs:
        parts = (outputs for _, outputs in self.batches(images))
        return jax.tree.map(lambda *each: np.concatenate(each), *parts)

    # What it knows of its training images.

    @abc.abstractmethod
    def held_out(self, train: Examples, every_image: bool = False) -> HeldOut:
        """Predict training images, each without its group, as far as that needs no training.

        The result may have no rows. Unless `every_image` is set, it may be a sample.
        """

    def outliers(self) -> Int[np.ndarray, " M"]:
        """The training images that it set aside as unlike the others."""
        return np.zeros(0, int)

    def held_out_novelty(self) -> Float[np.ndarray, " M"]:
        """The variances of `held_out`, as far as the model keeps them."""
        return np.zeros(0)

    @abc.abstractmethod
    def cross_validated(
        self, data: Dataset, folds: int, load_whole: Callable[[], Dataset]
    ) -> Float[np.ndarray, "N K"]:
        """Predict every training image without its group, by `folds` new runs if need be.

        Only new runs need the unlabelled and the synthetic images, which `load_whole` reads too.
        """

    @abc.abstractmethod
    def scaling(self, outputs: Outputs | None, val: Examples) -> Reference:
        """Fit any temperature and link that its outputs still need, on the validation images."""

    @property
    def logit_scale(self) -> float:
        """The factor from its latent function to its logits."""
        return 1.0

    def training_features(self) -> Float[ArrayLike, "N D"] | None:
        """The features of the training images that the model holds, if any."""
        return None

    # Figures.

    @property
    @abc.abstractmethod
    def step(self) -> int:
        """The last step, or the number of batches."""

    @abc.abstractmethod
    def times(self) -> dict[str, float | None]:
        """`train_seconds` and `wall_seconds`."""

    @abc.abstractmethod
    def objective(self, train: Examples) -> float:
        """The figure that the config's `objective_name` names."""

    @abc.abstractmethod
    def insights(self) -> Insights: ...

    # What only some models can do.

    def curves(self, workdir: Workdir) -> dict[str, dict[int, float]] | None:
        """The learning curves: each figure's values by step."""
        return None

    @property
    def sampler(self) -> Sampler | None:
        """The generator, if there is one."""
        return None

    @property
    def has_maps(self) -> bool:
        """Whether it can `explain`."""
        return False

    def explain(
        self, images: Pixels, labels: Int[np.ndarray, " N"], reference: Reference
    ) -> Explanation:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what is compiled."""
        kind = type(self)
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(kind, name, None), functools.cached_property)
        }
