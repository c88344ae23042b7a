"""A config's algorithm, compiled for the devices and applied to whole splits."""

import enum
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from bda_jax import Algorithm, Batch, TrainState, metrics
from bda_jax._core.parallel import Frozen, global_rows
from bda_jax.interfaces import Metrics
from launch.configs import Config, Task
from launch.data import feed
from launch.data.arrays import Split
from launch.data.splits import Description
from launch.runtime import devices, hosts
from launch.runtime.console import UserError, notice

_FEW_IMAGES = 64


class Outputs(NamedTuple):
    """An algorithm's `predict`, `latent` and `features`. What it does not have is None."""

    log_probs: Float[np.ndarray, "N K"]
    latent: tuple[Float[np.ndarray, "N K"], Float[np.ndarray, "N K"]] | None = None
    features: Float[np.ndarray, "N D"] | None = None


Keep = Callable[[Any, np.ndarray], Any]
"""From a batch's outputs and images to what is kept of them: arrays with a row for each image."""


def _everything(outputs: Any, images: np.ndarray) -> Any:
    return outputs


def _if_it_applies(name: str, view: Callable[..., Any] | None, *arguments: Any) -> Any:
    """A user who replaces a classifier's `apply` may leave its other functions unable to run."""
    try:
        return view and view(*arguments)
    except Exception as error:
        notice(f"Warning: the model's `{name}` fails, and is left out: {error!r:.200}")
        return None


class _Stream(enum.IntEnum):
    INIT = 0
    TRAIN = 1
    PREDICT = 2
    SAMPLE = 3
    FINISH = 4


def _key(seed: Int[ArrayLike, ""], stream: _Stream) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.key(seed), stream)


def _with_float32_products(algorithm: Algorithm) -> Algorithm:
    """By default an accelerator rounds a product's float32 operands to TF32 or bfloat16."""

    def exact(function: Callable[..., Any]) -> Callable[..., Any]:
        def traced(*arguments: Any, **keywords: Any) -> Any:
            with jax.default_matmul_precision("highest"):
                return function(*arguments, **keywords)

        return traced

    return jax.tree.map(lambda field: exact(field) if callable(field) else field, algorithm)


def _with_frozen(state: TrainState, weights: Any) -> TrainState:
    parts = state.classifier.state | {"backbone": Frozen(weights)}
    return state._replace(classifier=state.classifier._replace(state=parts))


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


class Model:
    """The compiled functions of one run. It holds no training state."""

    def __init__(
        self, config: Config, data: Description, schedule_steps: int, first_steps: int | None = None
    ) -> None:
        self.config, self.data = config, data
        self.task = Task(
            image_shape=data.image_shape,
            class_counts=data.class_counts,
            schedule_steps=schedule_steps,
            dtype=devices.compute_dtype(config.precision),
            axis_name=devices.AXIS,
            num_unlabelled=data.num_unlabelled,
            first_steps=first_steps,
        )
        try:
            self.algorithm = config.wrap_algorithm(config.make_algorithm(self.task), self.task)
        except ValueError as error:
            raise UserError(f"The config's model cannot be built: {error}.") from None
        self._frozen_weights = config.frozen_weights(self.task)
        if config.precision == "float32":
            self.algorithm = _with_float32_products(self.algorithm)

    @property
    def predict_key(self) -> PRNGKeyArray:
        return _key(self.config.seed, _Stream.PREDICT)

    def init(self, train: Split) -> TrainState:
        order = feed.epoch_order(self.config.seed, 0, len(train.labels))
        rows = order[: self.config.init_size(self.task)]
        batch = feed.as_batch(train.take(rows), rows)
        try:
            return self.algorithm.init(_key(self.config.seed, _Stream.INIT), batch)
        except ValueError as error:
            raise UserError(f"The config's model does not fit this data: {error}.") from None

    def template(self, train: Split | None = None) -> TrainState:
        """A state's shapes and types. Without `train`, they are found on random images."""
        if train is None:
            noise = np.random.RandomState(0).randint(256, size=(16, *self.data.image_shape))
            train = Split(noise.astype(np.uint8), np.zeros(len(noise), np.int32))
        try:
            return jax.eval_shape(lambda: self.init(train))
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            # A user's `init` may need the pixels' values, as k-means in NumPy does.
            state = self.init(train)
            return jax.eval_shape(lambda: state)

    def without_frozen(self, state: TrainState) -> TrainState:
        """`state` as a checkpoint holds it, without the weights that the config supplies."""
        return state if self._frozen_weights is None else _with_frozen(state, None)

    def with_frozen(self, state: TrainState) -> TrainState:
        """The inverse of `without_frozen`."""
        return state if self._frozen_weights is None else _with_frozen(state, self._frozen_weights)

    def is_ready(self, step: int) -> bool:
        """Whether a state at `step` can predict. A fit in one pass must have finished."""
        return self.algorithm.finish is None or step == self.config.steps

    def template_at(self, initial: TrainState, step: int) -> TrainState:
        """The `template` of a checkpoint at `step`, given the initial one."""
        if self.algorithm.finish is None or not self.is_ready(step):
            return initial
        return jax.eval_shape(self.algorithm.finish, self.predict_key, initial)

    def finish(self, state: TrainState) -> TrainState:
        """The state after the last step, which it donates."""
        if self.algorithm.finish is None:
            return state
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            solve = jax.jit(self.algorithm.finish, donate_argnums=1)
            return solve(_key(self.config.seed, _Stream.FINISH), state)

    def _first_epoch_only(self, batch: Batch, step: Int[Array, ""]) -> Batch:
        """The feed fills an epoch's last batch from the next, and one pass takes no image twice."""
        place = step * self.config.batch_size + global_rows(len(batch.mask), devices.AXIS)
        return batch._replace(mask=batch.mask & (place < self.data.num_images))

    def compile_steps(self, batches: feed.Feed, count: int = 1) -> CompiledSteps:
        """`count` steps in one call, which donates the state.

        Each metric is the last step's, or else the first value that is not finite.
        """

        def steps(
            state: TrainState, shared: Any, own: Any, seed: Int[Array, ""]
        ) -> tuple[TrainState, Metrics]:
            def step(state: TrainState, _: None = None) -> tuple[TrainState, Metrics]:
                batch = batches.batch(shared, own, state.step)
                if self.algorithm.finish:
                    batch = self._first_epoch_only(batch, state.step)
                return self.algorithm.step(_key(seed, _Stream.TRAIN), state, batch)

            if count == 1:
                return step(state)
            state, metrics = jax.lax.scan(step, state, length=count)
            return state, jax.tree.map(_last_or_not_finite, metrics)

        pmapped = jax.pmap(
            steps, devices.AXIS, in_axes=(None, None, 0, None), out_axes=None, donate_argnums=0
        )
        return CompiledSteps(pmapped, self.config.seed)

    def _over_split(
        self, apply: Callable[[PRNGKeyArray, TrainState, Batch], Any], stream: _Stream
    ) -> Callable[..., Any]:
        """`apply(key, state, batch)` as a function of a state and a whole split, or `only` rows.

        Every process must call it. Each works on its own part, and gets the whole result.
        """
        gathers = hosts.several()

        def on_device(state: TrainState, picked: Split, rows: Array, seed: Int[Array, ""]) -> Any:
            outputs = apply(_key(seed, stream), state, feed.as_batch(picked, rows))
            return jax.lax.all_gather(outputs, devices.AXIS) if gathers else outputs

        compiled = jax.pmap(
            on_device, devices.AXIS, in_axes=(None, 0, 0, None), out_axes=None if gathers else 0
        )
        # Gradients take several times a prediction's memory, but one pass has none.
        most = self.config.batch_size * (1 if self.algorithm.finish else 4)

        def over_split(
            state: TrainState,
            split: Split,
            only: np.ndarray | None = None,
            keep: Keep = _everything,
        ) -> Any:
            wanted = np.arange(len(split.labels)) if only is None else only
            # One pass has large batches, and a few images should not pay for a whole one.
            is_few = self.algorithm.finish and len(wanted) <= _FEW_IMAGES < most
            size = _FEW_IMAGES if is_few else most

            def one_batch(first: int) -> Any:
                rows = devices.deal(wanted[first : first + size], size)
                own = devices.own(rows)
                outputs = compiled(state, split.take(own), own, np.int32(self.config.seed))
                outputs = jax.device_get(jax.block_until_ready(outputs))
                outputs = jax.tree.map(lambda output: output[rows != devices.PADDING], outputs)
                return keep(outputs, split.images[wanted[first : first + size]])

            hosts.exchange()
            batches = map(one_batch, range(0, len(wanted), size))
            return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)

        return over_split

    @functools.cached_property
    def _predict(self) -> Callable[..., Any]:
        """One program for all three outputs, in which the compiler merges what they share."""

        def outputs(key: PRNGKeyArray, state: TrainState, batch: Batch) -> Outputs:
            given: Any = key, state, batch.images
            log_probs: Any = self.algorithm.predict(*given)
            latent = _if_it_applies("latent", self.algorithm.latent, *given)
            features = _if_it_applies("features", self.algorithm.features, *given)
            return Outputs(log_probs, latent, features)

        return self._over_split(outputs, _Stream.PREDICT)

    def predict(
        self, state: TrainState, split: Split, keep: Keep
    ) -> tuple[Float[np.ndarray, "N K"], Any]:
        """The log probabilities, and what `keep` takes from each batch's `Outputs`."""
        log_probs, kept = self._predict(
            state, split, keep=lambda outputs, images: (outputs.log_probs, keep(outputs, images))
        )
        if count := np.isnan(log_probs).any(axis=1).sum():
            remedy = "Other settings" if self.algorithm.finish else "A lower learning rate"
            remedy = "A larger config.ridge" if hasattr(self.config, "ridge") else remedy
            raise UserError(
                f"At step {int(state.step)}, the model predicts NaN for {count:,} of "
                f"{len(log_probs):,} images. {remedy}, in a new workdir, may help."
            )
        return log_probs, kept

    def outputs(self, state: TrainState, split: Split) -> Outputs:
        return self.predict(state, split, _everything)[1]

    def log_probs(self, state: TrainState, split: Split) -> Float[np.ndarray, "N K"]:
        return self.predict(state, split, lambda outputs, images: None)[0]

    @functools.cached_property
    def _leave_one_out(self) -> Callable[..., Outputs]:
        algorithm: Any = self.algorithm

        def outputs(key: PRNGKeyArray, state: TrainState, batch: Batch) -> Outputs:
            latent, features = algorithm.leave_one_out_latent, algorithm.features
            if algorithm.training_features:
                features = algorithm.training_features(key, state, batch)
            elif features:
                features = features(key, state, batch.images)
            log_probs = algorithm.leave_one_out(key, state, batch)
            return Outputs(log_probs, latent and latent(key, state, batch), features)

        return self._over_split(outputs, _Stream.PREDICT)

    def leave_one_out(
        self, state: TrainState, train: Split, only: Int[np.ndarray, " N"] | None = None
    ) -> Outputs | None:
        """Each training image's outputs given the others; None if the model has none."""
        return self._leave_one_out(state, train, only) if self.algorithm.leave_one_out else None

    def scores(self, state: TrainState, split: Split) -> dict[str, float | None]:
        return metrics.classification_scores(self.log_probs(state, split), split.labels)

    def objective(self, state: TrainState, train: Split) -> float:
        """The training objective summed over `train`: a GP's negative ELBO."""
        per_image = self._over_split(self.algorithm.objective, _Stream.PREDICT)(state, train)
        return float(per_image.sum(dtype=np.float64))

    def sampler(self, seed: int = 0) -> Callable[[TrainState, Split], Split]:
        """A function that draws a sample for each label of a split."""
        draw = self.algorithm.sample
        if draw is None:
            raise UserError("This run has no generator. Samples come from gmcem and acgan runs.")

        def sample(key: PRNGKeyArray, state: TrainState, batch: Batch) -> Split:
            images, label_probs = draw(jax.random.fold_in(key, seed), state, batch)
            pixels = jnp.clip(jnp.round((images + 1) * 127.5), 0, 255).astype(jnp.uint8)
            return Split(pixels, label_probs.argmax(axis=1))  # type: ignore[arg-type]

        return self._over_split(sample, _Stream.SAMPLE)

    def samples_need_images(self, state: TrainState) -> bool:
        """Whether the generator reads real images, and so cannot run from a workdir alone."""
        if self.algorithm.sample_needs_images is not None:
            return self.algorithm.sample_needs_images
        # A generator that does not say is tried on two inputs.
        sample, shape = self.sampler(), (self.task.num_classes, *self.data.image_shape)
        labels = np.arange(self.task.num_classes, dtype=np.int32)
        from_black, from_white = (
            sample(state, Split(np.full(shape, level, np.uint8), labels)) for level in (0, 255)
        )
        return not np.array_equal(from_black.images, from_white.images)
