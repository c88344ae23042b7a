"""A config's data, read as its workdir has read them before."""

import dataclasses
from typing import Any

from launch.configs import OnePassConfig, RunConfig
from launch.data import further, in_memory, normal, sources, splits
from launch.data.arrays import Source
from launch.data.examples import Dataset, Description
from launch.runtime.console import UserError
from launch.workdir.migrations import readings as former_readings
from launch.workdir.record import Record


def load(
    config: RunConfig, last: Description | None, source: Source | None = None, pool: Any = None
) -> Dataset:
    """`source` and `pool` take the place of the config's own.

    A refit keeps the `last` size, channels and range, so that its cached tokens still serve.
    """
    source = source or _source(config, last)
    return further.with_pool(_labelled(config, last, source), config, pool, source.pool)


def _source(config: RunConfig, last: Description | None) -> Source:
    given = config.data, splits.columns_of(config), config.needs_classes
    if last is None or last.is_split_by_group:
        return sources.read(*given)
    return next(former_readings.former_sources(*given, last.former_reading))


def _labelled(config: RunConfig, last: Description | None, source: Source) -> Dataset:
    keeps_form = last and (last.former_reading or isinstance(config, OnePassConfig))
    read: Any = splits.load if config.needs_classes else normal.load
    return read(config, source, last if keeps_form else None)


def reload(record: Record, moved_to: str | None, remedy: str, with_pool: bool = False) -> Dataset:
    """A run's own data, checked against its fingerprint."""
    config, data = record.choice.config, moved_to or record.choice.config.data
    if data == in_memory.NAME:
        raise UserError("The run was fitted in memory: `ImageClassifier` takes its images again.")
    pool = data if config.unlabelled == config.data else config.unlabelled
    config = dataclasses.replace(config, data=data, unlabelled=pool)
    try:
        source = _source(config, record.data)
        found = (load if with_pool else _labelled)(config, record.data, source)
    except UserError as error:
        raise UserError(f"{error} That is the run's own data.{remedy}") from None
    if found.description.fingerprint != record.data.fingerprint:
        raise UserError(f"{config.data} has changed since the run.{remedy}")
    return found
