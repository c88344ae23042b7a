"""A run of gradient steps: started or resumed in a workdir, or in memory."""

import time
from typing import NamedTuple

import numpy as np

from bda_jax import TrainState, gp
from launch.data import manifest
from launch.data.arrays import Split
from launch.data.examples import Dataset
from launch.runtime import devices, hosts
from launch.runtime.console import UserError, notice
from launch.training import loop
from launch.training.compiled import Compiled
from launch.training.monitor import WorkdirMonitor
from launch.training.progress import parameter_counts, small_batch_warning
from launch.training.stepper import Stepper
from launch.workdir import checkpoints, logbook
from launch.workdir.checkpoints import Snapshot
from launch.workdir.folder import Workdir
from launch.workdir.record import Record


class Finished(NamedTuple):
    record: Record
    compiled: Compiled
    last: Snapshot


def _stepper(model: Compiled, data: Dataset) -> Stepper:
    """Training sees the labelled images, the pool with the label -1, and the synthetic images."""
    further = [part.split for part in (data.pool, data.synthetic) if part is not None]
    if not further:
        return Stepper(model, data.train.split)
    return Stepper(model, Split(*map(np.concatenate, zip(data.train.split, *further, strict=True))))


def _warm_started(state: TrainState, source: Workdir) -> TrainState:
    record = source.read()
    arrays = checkpoints.newest(source.checkpoints, with_optimizers=False) or {}
    if not any(name.startswith("classifier-params-layers-") for name in arrays):
        raise UserError(f"config.warm_start must be a GP's workdir, and {source.path} is not.")
    template = Compiled(record.choice.config, record.task).template()
    shallower = checkpoints.filled(checkpoints.without_optimizers(template), arrays)
    try:
        params = gp.warm_start(shallower.classifier.params, state.classifier.params)
    except ValueError as error:
        raise UserError(f"Cannot start from {source.path}: {error}.") from None
    return state._replace(classifier=state.classifier._replace(params=params))


def _initial(model: Compiled, data: Dataset, trust_code: bool) -> Snapshot:
    state = model.init(data.train.split)
    if source := model.config.starts_from:
        state = _warm_started(state, Workdir(source, trust_code))
    return Snapshot(state, 0.0)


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


def train(record: Record, data: Dataset, workdir: Workdir | None, started: float) -> Finished:
    """Bring the run to `config.steps`, from the writer's record and checkpoint.

    Without a `workdir`, it starts afresh and writes nothing.
    """
    config, plan = record.choice.config, None
    if devices.is_writer():
        saved_step = max(checkpoints.saved_steps(workdir.checkpoints), default=0) if workdir else 0
        if saved_step < config.steps:
            record = record.rescheduled()
        plan = record.schedule_steps, record.first_steps, saved_step
    schedule_steps, first_steps, saved_step = hosts.exchange(plan)[0]
    record = record._replace(schedule_steps=schedule_steps, first_steps=first_steps)
    model = Compiled(config, record.task)
    template, stepper = model.template(data.train.split), _stepper(model, data)
    if workdir:
        checkpoints.require_savable(template)
    # Across processes, `pmap` cannot be lowered on shapes alone.
    compiles_first = saved_step < config.steps and not hosts.several()
    if compiles_first:
        stepper.compile(devices.replicated_shapes(template), saved_step)

    start = Snapshot(template, 0.0)
    if devices.is_writer() and workdir:
        restored = checkpoints.restore(workdir.checkpoints, template)
        start = restored or _initial(model, data, workdir.trust_code)
        del restored
        _rewind(workdir, record, int(start.state.step))
        workdir.write_manifest(manifest.serialised(data, config))
    elif devices.is_writer():
        start = _initial(model, data, trust_code=False)
    times = hosts.exchange([start.train_seconds, start.wall_seconds])[0]
    start = Snapshot(devices.replicate(hosts.from_writer(start.state)), *times)
    if (step := int(start.state.step)) == config.steps:
        return Finished(record, model, start)
    if not compiles_first:
        stepper.compile(start.state, step)
    wall_seconds = (start.wall_seconds or start.train_seconds) + time.perf_counter() - started
    start = start._replace(wall_seconds=wall_seconds)
    if workdir is None:
        return Finished(record, model, loop.train(stepper, start, config.steps, loop.Monitor()))
    notice(parameter_counts(start.state))
    if warning := small_batch_warning(record.choice.name, config, record.task):
        notice(warning)
    monitor = WorkdirMonitor(model, data, workdir, step)
    with monitor.watching():
        return Finished(record, model, loop.train(stepper, start, config.steps, monitor))
