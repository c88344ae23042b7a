"""One run from start to end: load the data, start or resume, train, and write the result."""

import contextlib
import dataclasses
import time
import zlib
from typing import Any

import jax

from bda_jax import TrainState, gp
from launch.configs import GPConfig, choice
from launch.configs.choice import Choice
from launch.data import first_release, sources, splits, unlabelled
from launch.data.splits import Dataset
from launch.runtime import devices, hosts, stops
from launch.runtime.console import UserError, notice
from launch.training import loop, results, validation
from launch.training.model import Model
from launch.training.stepper import Stepper
from launch.workdir import checkpoints, logbook
from launch.workdir.checkpoints import Checkpoint
from launch.workdir.folder import Workdir
from launch.workdir.record import Record

_SOURCES = "data", "unlabelled"


def choose(name: str, overrides: dict[str, Any]) -> Choice:
    return located(choice.choose(name, **overrides))


def located(chosen: Choice) -> Choice:
    """With its data and weights named in a way that holds from any working directory."""
    paths: Any = {name: sources.canonical(getattr(chosen.config, name)) for name in _SOURCES}
    return chosen._replace(config=dataclasses.replace(chosen.config.pinned(), **paths))


def _require_same_run(chosen: Choice, data: Dataset) -> None:
    """Each process has its own command line and its own copy of the data."""
    settings = dataclasses.asdict(chosen.config)
    for path in *_SOURCES, "backbone":
        settings.pop(path, None)
    hosts.require_same(
        {f"config.{name}": value for name, value in settings.items()}
        | {
            "the config file's checksum": zlib.crc32(chosen.code().encode()),
            "the data's digest": data.description.fingerprint[:16],
            "the unlabelled images' digest": data.description.unlabelled_fingerprint[:16],
        }
    )


def _warm_started(state: TrainState, source: str) -> TrainState:
    model, checkpoint = Workdir(source).load()
    if not isinstance(model.config, GPConfig):
        raise UserError(f"config.warm_start must be a GP's workdir, and {source} is not.")
    shallower = jax.device_get(checkpoint.state.classifier.params)
    try:
        params = gp.warm_start(shallower, state.classifier.params)
    except ValueError as error:
        raise UserError(f"Cannot start from {source}: {error}.") from None
    return state._replace(classifier=state.classifier._replace(params=params))


def _initial_state(model: Model, data: Dataset) -> TrainState:
    config, state = model.config, model.init(data.train)
    if isinstance(config, GPConfig) and config.warm_start:
        return _warm_started(state, config.warm_start)
    return state


def _restore_or_init(
    model: Model, template: TrainState, data: Dataset, workdir: Workdir
) -> Checkpoint:
    def template_at(step: int) -> TrainState:
        return model.without_frozen(model.template_at(template, step))

    if checkpoint := checkpoints.restore(workdir.checkpoints, template_at):
        return checkpoint._replace(state=model.with_frozen(checkpoint.state))
    return Checkpoint(_initial_state(model, data), 0.0)


def _rewind(workdir: Workdir, record: Record, model: Model, step: int) -> None:
    """Delete logs and results written after `step`, write config.json, and say what comes next."""
    config = model.config
    if step > config.steps:
        raise UserError(f"{workdir.path} is at step {step}, past config.steps={config.steps}.")
    if step < config.steps:
        for path in workdir.final_files:
            path.unlink(missing_ok=True)
    workdir.write(record, config.used_values(model.task))
    if (reached := logbook.rewind(workdir, step)) > step:
        notice(
            f"An earlier process reached step {reached} but left no readable checkpoint of it: "
            f"it was killed, or it failed. What it logged after step {step} is dropped."
        )
    if step == config.steps:
        longer = f" --workdir={workdir.path} with a larger --config.steps extends it."
        notice(f"The run has finished its {step} steps.{'' if model.algorithm.finish else longer}")
        return
    if step:
        notice(f"Resuming from step {step}.")
    if record.first_steps and config.schedule != "constant":
        notice(f"The learning rate now follows the schedule of a run of {config.steps} steps.")


def _start(chosen: Choice, data: Dataset, workdir: Workdir) -> tuple[Model, Stepper, Checkpoint]:
    """The model, its compiled step, and the writer's starting point on every process's devices."""
    config, writes, plan = chosen.config, devices.is_writer(), None
    if writes:
        record = workdir.admit(chosen, data.description)
        saved_step = max(checkpoints.saved_steps(workdir.checkpoints), default=0)
        if saved_step < config.steps:
            record = record.rescheduled()
        plan = record.schedule_steps, record.first_steps, saved_step
    *schedule, saved_step = hosts.exchange(plan)[0]
    model = Model(config, data.description, *schedule)
    template = model.template(data.train)
    checkpoints.require_savable(template)
    stepper = Stepper(model, unlabelled.after_labelled(data))
    # Across processes, `pmap` cannot be lowered on shapes alone.
    compiles_first = saved_step < config.steps and not hosts.several()
    if compiles_first:
        stepper.compile(devices.replicated_shapes(template), saved_step)

    start = Checkpoint(template, 0.0)
    if writes:
        start = _restore_or_init(model, template, data, workdir)
        _rewind(workdir, record, model, int(start.state.step))
    step = hosts.exchange(int(start.state.step) if writes else None)[0]
    state = start.state if writes else model.template_at(template, step)
    state = devices.replicate(hosts.from_writer(state))
    start = Checkpoint(state, *hosts.exchange(start[1:])[0])
    if int(state.step) < config.steps and not compiles_first:
        stepper.compile(state, int(state.step))
    return model, stepper, start


def load_data(chosen: Choice, workdir: Workdir) -> Dataset:
    """The config's data, read as they were when the run in `workdir` began."""
    is_old = hosts.exchange(devices.is_writer() and workdir.is_from_first_release())[0]
    return splits.load(chosen.config, first_release.read(chosen.config.data) if is_old else None)


def train(chosen: Choice, workdir: Workdir, data: Dataset | None = None) -> dict[str, Any]:
    """Bring the run in `workdir` to `config.steps`, and write and return its result.

    Every process of a run calls it, and only the writer opens `workdir`. `data` takes the place of
    the config's own.
    """
    started = time.perf_counter()
    # One of several processes cannot just end on a signal, even when it has nothing to save.
    signals = stops.deferred() if hosts.several() else contextlib.nullcontext()
    with signals, hosts.together(), contextlib.ExitStack() as stack:
        data = data or load_data(chosen, workdir)
        data = unlabelled.added(data, chosen.config)
        chosen = chosen._replace(config=chosen.config.for_training_set(data.description.num_images))
        _require_same_run(chosen, data)
        notice(
            f"{len(data.train.labels):,} training, {len(data.val.labels):,} validation and "
            f"{len(data.test.labels):,} test images of {len(data.description.class_names)} "
            f"classes, on {jax.device_count()} {jax.default_backend()} device(s). "
            f"Workdir: {workdir.path}"
        )
        if devices.is_writer():
            stack.enter_context(workdir.locked())
        model, stepper, checkpoint = _start(chosen, data, workdir)
        if int(checkpoint.state.step) < chosen.config.steps:
            earlier = checkpoint.wall_seconds or checkpoint.train_seconds
            checkpoint = checkpoint._replace(wall_seconds=earlier + time.perf_counter() - started)
            checkpoint = loop.train(model, stepper, data, checkpoint, workdir)
        result = results.conclude(model, checkpoint, data, workdir)
        if status := stops.status():
            raise SystemExit(status)
    return result


def in_memory(chosen: Choice, data: Dataset) -> tuple[Record, Checkpoint]:
    """The record and the last checkpoint that `train` would write, with no file and no report."""
    data = unlabelled.added(data, chosen.config)
    config, started = (
        chosen.config.for_training_set(data.description.num_images),
        time.perf_counter(),
    )
    record = Record(
        chosen._replace(config=config), data.description, config.steps, jax.default_backend()
    )
    model = record.model()
    stepper, step = Stepper(model, unlabelled.after_labelled(data)), 0
    stepper.compile(devices.replicated_shapes(model.template(data.train)), step)
    state, ready = devices.replicate(_initial_state(model, data)), time.perf_counter()
    while step < config.steps:
        steps = stepper.next_steps(step)
        state, metrics = stepper(state, steps)
        loop.finite(metrics, steps)
        step = steps.stop
    state, ended = jax.block_until_ready(model.finish(state)), time.perf_counter()
    checkpoint = Checkpoint(state, ended - ready, ended - started)
    temperature = validation.measure(model, checkpoint, data.val).temperature
    state = jax.device_get(model.without_frozen(state))
    return record, checkpoint._replace(state=state, temperature=temperature)
