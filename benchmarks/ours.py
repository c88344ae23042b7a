"""Our side: the compiled functions that `launch.train` calls, with its settings."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bda_jax import gp, kernels
from bda_jax.gp import strips
from benchmarks.arithmetic import matrix_operations
from benchmarks.whole_tensors import WholeTensorConfig
from benchmarks.worker import Work, serve
from launch import configs
from launch.configs.choice import Choice
from launch.data import feed, splits
from launch.data.examples import Dataset
from launch.features.encoders import PixelEncoder
from launch.inference.predictor import Predictor
from launch.models.base import Job
from launch.models.closed_form import ClosedForm
from launch.runtime import devices
from launch.training.compiled import Compiled
from launch.workdir.record import Record
from launch.workdir.reference import Reference


def _peak_bytes() -> int | None:
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def _model(config: configs.Config) -> tuple[Compiled, Dataset]:
    data = splits.load(config)
    return Compiled(config, Record.new(Choice("", config), data.description).task), data


def step(name: str, whole_tensors: bool = False, **settings: Any) -> Work:
    config = configs.named(name, **settings)
    model, data = _model(WholeTensorConfig(**vars(config)) if whole_tensors else config)
    state = devices.replicate(model.init(data.train.split))
    batches = feed.choose(data.train.split, model.plan)
    count = devices.steps_per_dispatch()
    advance, starts = model.compile_steps(batches, count), itertools.count(0, count)
    dispatches = 2 if devices.has_accelerator() else 1

    def run() -> None:
        nonlocal state
        for at in itertools.islice(starts, dispatches):
            state, metrics = advance(state, batches.shared, batches.inputs(range(at, at + count)))
        if not float(jax.block_until_ready((state, metrics))[1]["classifier_loss"]) < float("inf"):
            raise FloatingPointError(f"{name} diverged")

    def operations() -> float:
        return (
            matrix_operations(advance, state, batches.shared, batches.inputs(range(count))) / count
        )

    return Work(run, dispatches * count, _peak_bytes, operations)


def predict(name: str, **settings: Any) -> Work:
    model, data = _model(configs.named(name, **settings))
    state = model.init(data.train.split)
    # As `launch.evaluate` and `launch.predict` hold it.
    state = state._replace(classifier=state.classifier._replace(optimizer_state=None))
    state = devices.replicate(state)

    def operations() -> float:
        images = jnp.zeros((4 * model.config.batch_size, *model.task.image_shape))
        per_batch = matrix_operations(model.algorithm.predict, jax.random.key(0), state, images)
        return per_batch * len(data.test.labels) / len(images)

    return Work(lambda: model.log_probs(state, data.test.images), 1, _peak_bytes, operations)


def _grid(name: str, **settings: Any) -> tuple[Record, Dataset, Callable[[], Predictor]]:
    """A run, its data, and its whole fit: inducing patches, one pass and the solve."""
    config = configs.named(name, **settings)
    record = Record.new(Choice(name, config), (data := splits.load(config)).description)
    job = Job(record, data, PixelEncoder(), workdir=None, started=0, encoding_started=0)
    return record, data, lambda: Predictor(ClosedForm.learn(job), Reference())


def grid_fit(name: str, **settings: Any) -> Work:
    return Work(_grid(name, **settings)[2], 1, _peak_bytes)


def grid_predict(name: str, **settings: Any) -> Work:
    _, data, fit = _grid(name, **settings)
    predictor = fit()
    return Work(lambda: predictor.judge(data.test.images), 1, _peak_bytes)


def grid_features(name: str, statistics: bool, **settings: Any) -> Work:
    """A batch's whitened features, alone or with their Gram matrix."""
    record, data, _ = _grid(name, **settings)
    config, rows = record.choice.config, slice(record.choice.config.batch_size)
    images = feed.as_pixels(data.train.images[rows])
    features = config.make_model(record.task, images, data.train.labels[rows])._features()
    apply = jax.jit(lambda f, x: strips.gram(f(x)) if statistics else f(x))
    return Work(
        lambda: jax.block_until_ready(apply(features, images)),
        len(images),
        _peak_bytes,
        lambda: matrix_operations(apply, features, images) / len(images),
    )


def race(data: str, **settings: Any) -> Work:
    """A fit that must reach 2% error on the test images."""
    _, arrays, fit = _grid("mnist_tick_grid", data=data, **settings)
    predicted = fit().judge(arrays.test.images).log_probs.argmax(axis=1)
    if (error := np.mean(predicted != arrays.test.labels)) > 0.02:
        raise ValueError(f"The fit's error is {error:.2%}: is {data} MNIST?")
    return Work(fit, 1, _peak_bytes)


def exact(data: str, count: int) -> Work:
    arrays = np.load(data)
    images, labels = arrays["x_train"][:count] / np.float32(255), arrays["y_train"][:count]
    kernel = kernels.WeightedPatchSum(kernels.RBF(), 5, weights=jnp.ones((24, 24)))
    model = gp.ExactGP(kernel, num_classes=10)
    evidence = jax.jit(jax.value_and_grad(gp.ExactGP.log_marginal_likelihood))
    return Work(lambda: jax.block_until_ready(evidence(model, images, labels)), 1, _peak_bytes)


def matrix_product(side: int) -> Work:
    """What the machine can do in full float32 precision."""
    matrix = jax.random.normal(jax.random.key(0), (side, side))
    square = jax.jit(lambda matrix: jnp.matmul(matrix, matrix, precision="highest"))
    return Work(lambda: square(matrix).block_until_ready(), operations=lambda: 2 * side**3)


if __name__ == "__main__":
    devices.set_up()
    serve(step, predict, grid_fit, grid_predict, grid_features, race, exact, matrix_product)
