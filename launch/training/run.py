"""A run of gradient steps: started or resumed in a workdir, or in memory."""

import time

import jax
import numpy as np

from bda_jax import TrainState, gp
from launch.configs import GPConfig
from launch.data.arrays import Split
from launch.data.examples import Dataset
from launch.runtime import devices, hosts
from launch.runtime.console import UserError, notice
from launch.training import loop
from launch.training.model import Model
from launch.training.stepper import Stepper
from launch.workdir import checkpoints, logbook
from launch.workdir.checkpoints import Checkpoint
from launch.workdir.folder import Workdir
from launch.workdir.record import Record


def _stepper(model: Model, data: Dataset) -> Stepper:
    """Training sees the labelled images, and then the pool with the label -1."""
    if data.pool is None:
        return Stepper(model, data.train.split)
    pairs = zip(data.train.split, data.pool.split, strict=True)
    return Stepper(model, Split(*map(np.concatenate, pairs)))


def _warm_started(state: TrainState, source: Workdir) -> TrainState:
    record = source.read()
    if not isinstance(record.choice.config, GPConfig):
        raise UserError(f"config.warm_start must be a GP's workdir, and {source.path} is not.")
    shallower = Model(record.choice.config, record.task).restore(source).state.classifier.params
    try:
        params = gp.warm_start(shallower, state.classifier.params)
    except ValueError as error:
        raise UserError(f"Cannot start from {source.path}: {error}.") from None
    return state._replace(classifier=state.classifier._replace(params=params))


def _initial_state(model: Model, data: Dataset, trust_code: bool = False) -> TrainState:
    config, state = model.config, model.init(data.train.split)
    if isinstance(config, GPConfig) and config.warm_start:
        return _warm_started(state, Workdir(config.warm_start, trust_code))
    return state


def _rewind(workdir: Workdir, record: Record, step: int) -> None:
    """Delete logs and results written after `step`, write config.json, and say what comes next."""
    config = record.choice.config
    if step > config.steps:
        raise UserError(f"{workdir.path} is at step {step}, past config.steps={config.steps}.")
    if step < config.steps:
        for path in workdir.final_files:
            path.unlink(missing_ok=True)
    workdir.write(record)
    if (reached := logbook.rewind(workdir, step)) > step:
        notice(
            f"An earlier process reached step {reached} but left no readable checkpoint of it: "
            f"it was killed, or it failed. What it logged after step {step} is dropped."
        )
    if step == config.steps:
        longer = f"--workdir={workdir.path} with a larger --config.steps extends it."
        notice(f"The run has finished its {step} steps. {longer}")
        return
    if step:
        notice(f"Resuming from step {step}.")
    if record.first_steps and config.schedule != "constant":
        notice(f"The learning rate now follows the schedule of a run of {config.steps} steps.")


def train(
    record: Record, data: Dataset, workdir: Workdir, started: float
) -> tuple[Record, Model, Checkpoint]:
    """Bring the run to `config.steps`, from the writer's record and checkpoint."""
    config, writes, plan = record.choice.config, devices.is_writer(), None
    if writes:
        saved_step = max(checkpoints.saved_steps(workdir.checkpoints), default=0)
        record = record.rescheduled() if saved_step < config.steps else record
        plan = record.schedule_steps, record.first_steps, saved_step
    schedule_steps, first_steps, saved_step = hosts.exchange(plan)[0]
    record = record._replace(schedule_steps=schedule_steps, first_steps=first_steps)
    model = Model(config, record.task)
    template, stepper = model.template(data.train.split), _stepper(model, data)
    checkpoints.require_savable(template)
    # Across processes, `pmap` cannot be lowered on shapes alone.
    compiles_first = saved_step < config.steps and not hosts.several()
    if compiles_first:
        stepper.compile(devices.replicated_shapes(template), saved_step)

    start = Checkpoint(template, 0.0)
    if writes:
        start = checkpoints.restore(workdir.checkpoints, template) or Checkpoint(
            _initial_state(model, data, workdir.trust_code), 0.0
        )
        _rewind(workdir, record, int(start.state.step))
    start = Checkpoint(
        devices.replicate(hosts.from_writer(start.state)), *hosts.exchange(start[1:])[0]
    )
    if (step := int(start.state.step)) == config.steps:
        return record, model, start
    if not compiles_first:
        stepper.compile(start.state, step)
    wall_seconds = (start.wall_seconds or start.train_seconds) + time.perf_counter() - started
    start = start._replace(wall_seconds=wall_seconds)
    return record, model, loop.train(model, stepper, data, start, workdir)


def in_memory(record: Record, data: Dataset) -> tuple[Model, Checkpoint]:
    """The last checkpoint that `train` would write, but for its temperature."""
    started, model, step = time.perf_counter(), Model(record.choice.config, record.task), 0
    stepper = _stepper(model, data)
    stepper.compile(devices.replicated_shapes(model.template(data.train.split)), step)
    state, ready = devices.replicate(_initial_state(model, data)), time.perf_counter()
    while step < model.config.steps:
        steps = stepper.next_steps(step)
        state, metrics = stepper(state, steps)
        loop.finite(metrics, steps)
        step = steps.stop
    state, ended = jax.device_get(state), time.perf_counter()
    return model, Checkpoint(state, ended - ready, ended - started)
