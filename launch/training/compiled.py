"""A config's algorithm, compiled for the devices and applied to whole splits."""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from bda_jax import Algorithm, Batch, TrainState
from bda_jax.interfaces import Images, Metrics
from launch.configs import Config, Task
from launch.data import feed
from launch.data.arrays import Split
from launch.data.batch_rows import Plan, RowChooser, Rows, epoch_order
from launch.data.examples import Pixels
from launch.features.encoders import PixelInputs
from launch.runtime import devices
from launch.runtime.batches import Batched
from launch.runtime.console import UserError

_MOST_PREDICTED = 1024
"""A batch that is sized for a node's training would be too large for one device's predictions."""
_MOST_INIT_VALUES = 1 << 26
"""A thousand large images, as floats, would take more memory than the rest of a run."""


class Outputs(NamedTuple):
    """What a model makes of a batch. What it does not have is None.

    Attributes:
        latent: A GP's mean and variance, each [N, K].
    """

    log_probs: Any
    latent: tuple[Any, Any] | None
    features: Any

    @property
    def variance(self) -> Any:
        return None if self.latent is None else self.latent[1]

    def checked(self) -> Self:
        if np.isnan(self.log_probs).any():
            raise UserError(
                "The model predicts NaN. In a new workdir, a lower learning rate may help, or a "
                "larger config.ridge."
            )
        return self


class _Stream(enum.IntEnum):
    INIT = 0
    TRAIN = 1
    PREDICT = 2
    SAMPLE = 3


def _key(seed: Int[ArrayLike, ""], stream: _Stream) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.key(seed), stream)


def _last_or_not_finite(values: Float[Array, " T"]) -> Float[Array, ""]:
    finite = jnp.isfinite(values)
    return values[jnp.where(finite.all(), -1, finite.argmin())]


class CompiledSteps:
    """`(state, shared, own) -> state, metrics`, for a feed's `shared` and `own` inputs.

    The seed is an argument of the program, so runs that differ in it share one cache entry.
    """

    def __init__(self, pmapped: Any, seed: int) -> None:
        self._pmapped, self._seed = pmapped, devices.replicate(np.int32(seed))

    def __call__(self, state: TrainState, shared: Any, own: Any) -> tuple[TrainState, Metrics]:
        return self._pmapped(state, shared, own, self._seed)

    def lower(self, state: TrainState, shared: Any, own: Any) -> Any:
        return self._pmapped.lower(state, shared, own, self._seed)


class Compiled:
    """The compiled functions of one run. It holds no training state."""

    def __init__(self, config: Config, task: Task) -> None:
        self.config, self.task = config, task
        try:
            algorithm = config.wrap_algorithm(config.make_algorithm(task), task)
        except ValueError as error:
            raise UserError(f"The config's model cannot be built: {error}.") from None
        self.algorithm: Algorithm = jax.tree.map(
            lambda part: devices.with_products_in(task.dtype, part) if callable(part) else part,
            algorithm,
        )
        # One program for all three outputs, in which the compiler merges what they share.
        self.outputs = Batched(self._outputs)
        # Gradients take several times a prediction's memory.
        self.prediction_size = min(4 * config.batch_size, _MOST_PREDICTED)

    @property
    def plan(self) -> Plan:
        """What the algorithm's batches hold."""
        config, task = self.config, self.task
        return Plan(
            config.batch_size,
            config.seed,
            unlabelled=config.unlabelled_per_batch if task.num_unlabelled else 0,
            with_partners=self.algorithm.needs_partners,
            num_synthetic=task.num_synthetic,
        )

    def init(self, train: Split) -> TrainState:
        order = epoch_order(self.config.seed, 0, len(train.labels))
        most = 1 + _MOST_INIT_VALUES // int(np.prod(self.task.image_shape))
        rows = order[: min(self.config.init_size(self.task), most)]
        batch = feed.as_batch(train.take(rows), rows)
        try:
            return self.algorithm.init(_key(self.config.seed, _Stream.INIT), batch)
        except ValueError as error:
            raise UserError(f"The config's model does not fit this data: {error}.") from None

    def template(self, train: Split | None = None) -> TrainState:
        """A state's shapes and types. Without `train`, they are found on random images."""
        if train is None:
            noise = np.random.RandomState(0).randint(256, size=(16, *self.task.image_shape))
            train = Split(noise.astype(np.uint8), np.zeros(len(noise), np.int32))
        try:
            return jax.eval_shape(lambda: self.init(train))
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            # A user's `init` may need the pixels' values, as k-means in NumPy does.
            state = self.init(train)
            return jax.eval_shape(lambda: state)

    def predicts_from(self, template: TrainState) -> bool:
        """Whether a state of those shapes has all that a prediction reads."""
        images = jax.ShapeDtypeStruct((1, *self.task.image_shape), np.float32)
        try:
            jax.eval_shape(self._outputs, self.seeded(template), images)
        except Exception:  # A user's code may fail in any way on what is missing.
            return False
        return True

    def compile_steps(self, batches: feed.Feed, count: int = 1) -> CompiledSteps:
        """`count` steps in one call, which donates the state.

        Each metric is the last step's, or else the first value that is not finite.
        """

        def steps(
            state: TrainState, shared: Any, own: Any, seed: Int[Array, ""]
        ) -> tuple[TrainState, Metrics]:
            def step(state: TrainState, _: None = None) -> tuple[TrainState, Metrics]:
                batch = batches.batch(shared, own, state.step)
                return self.algorithm.step(_key(seed, _Stream.TRAIN), state, batch)

            if count == 1:
                return step(state)
            state, metrics = jax.lax.scan(step, state, length=count)
            return state, jax.tree.map(_last_or_not_finite, metrics)

        pmapped = jax.pmap(
            steps, devices.AXIS, in_axes=(None, None, 0, None), out_axes=None, donate_argnums=0
        )
        return CompiledSteps(pmapped, self.config.seed)

    def seeded(self, state: TrainState) -> tuple[TrainState, Any]:
        """What `outputs` shares among its batches."""
        return state, np.int32(self.config.seed)

    def _outputs(self, seeded: tuple[TrainState, Array], images: Images) -> Outputs:
        given = _key(seeded[1], _Stream.PREDICT), seeded[0], images
        views: Any = self.algorithm.predict, self.algorithm.latent, self.algorithm.features
        return Outputs(*(view and view(*given) for view in views))

    def log_probs(self, state: TrainState, images: Pixels) -> Float[np.ndarray, "N K"]:
        """Before any calibration."""
        batches = self.outputs(self.seeded(state), PixelInputs(images), self.prediction_size)
        return np.concatenate([outputs.checked().log_probs for _, outputs in batches])

    def start_log_probs(
        self, state: TrainState, images: Pixels
    ) -> Callable[[], Float[np.ndarray, "N K"]]:
        """Start `log_probs`, and return what waits for them. The state may then be donated."""
        outputs = self.outputs.started(
            self.seeded(state),
            PixelInputs(images),
            self.prediction_size,
            lambda outputs: Outputs(outputs.log_probs, None, None),
        )
        return lambda: outputs().checked().log_probs

    def _of_each(
        self,
        apply: Callable[..., Any],
        stream: _Stream,
        with_partners: bool = False,
        run: Callable[..., Any] = Batched.joined,
    ) -> Callable[..., Any]:
        """`apply(key, state, batch)` as a function of a state and a whole split.

        Any partners come from that split.
        """
        plan = Plan(self.prediction_size, self.config.seed, with_partners=with_partners)

        def of_batch(seeded: tuple[TrainState, Array], own: tuple[Any, Rows]) -> Any:
            return apply(_key(seeded[1], stream), seeded[0], feed.with_companions(*own))

        batched = Batched(of_batch)

        def of_split(state: TrainState, split: Split) -> Any:
            every = np.arange(len(split.labels))[None]
            rows = RowChooser(split.labels, plan).with_companions(every, range(1))
            rows = jax.tree.map(lambda table: table[0].astype(np.int32), rows)
            own = jax.tree.map(split.take, rows._replace(own=None))._replace(own=split), rows
            return run(batched, self.seeded(state), own, self.prediction_size)

        return of_split

    def objective(self, state: TrainState, train: Split) -> float:
        """The training objective summed over `train`: a GP's negative ELBO."""
        per_image = self._of_each(self.algorithm.objective, _Stream.PREDICT)(state, train)
        return float(per_image.sum(dtype=np.float64))

    def _sample(self, seed: int, key: PRNGKeyArray, state: TrainState, batch: Batch) -> Split:
        draw: Any = self.algorithm.sample
        images, label_probs = draw(jax.random.fold_in(key, seed), state, batch)
        pixels = jnp.clip(jnp.round((images + 1) * 127.5), 0, 255).astype(jnp.uint8)
        return Split(pixels, label_probs.argmax(axis=1))

    def sampler(self, seed: int = 0) -> Callable[[TrainState, Split], Split]:
        """A function that draws a sample for each label of a split."""
        sample = functools.partial(self._sample, seed)
        return self._of_each(sample, _Stream.SAMPLE, self.algorithm.needs_partners)

    def sample_starter(self) -> Callable[[TrainState, Split], Callable[[], tuple[Split, Any]]]:
        """A `sampler` that starts, and returns what waits for the samples and their predictions."""

        def classified(key: PRNGKeyArray, state: TrainState, batch: Batch) -> tuple[Split, Array]:
            samples = self._sample(0, key, state, batch)
            log_probs = self.algorithm.predict(key, state, feed.as_pixels(samples.images))
            return samples, log_probs.argmax(axis=1)

        return self._of_each(
            classified, _Stream.SAMPLE, self.algorithm.needs_partners, Batched.started
        )
