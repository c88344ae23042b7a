"""The data of a workdir that has no examples.csv, as the release that began it found them.

Each way in which a release read and split a source is tried, until the fingerprint is the run's.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from launch.configs import PretrainedAnomalyConfig, RunConfig
from launch.data import further, grouping, splits
from launch.data.arrays import Columns, Source
from launch.data.examples import Dataset, Description, Examples
from launch.data.splits import Group, Reading
from launch.runtime.console import UserError
from launch.workdir.migrations import readings
from launch.workdir.migrations.copies import former_pixel_copies


def _ungrouped(parts: Sequence[Examples], *_: Any) -> list[Examples]:
    """Formats 1 and 2 split without regard to groups."""
    return grouping.regrouped(parts, np.arange(sum(map(len, parts))))


def _grouped_as_format_3(
    parts: Sequence[Examples], given: Sequence[np.ndarray | None], *_: Any
) -> list[Examples]:
    copies = former_pixel_copies(np.concatenate([part.images for part in parts]))
    return grouping.joined(grouping.by_names(parts, given), copies)


def _groupings(first_format_version: int) -> Iterator[Group]:
    """A later release may have fitted the run again."""
    if first_format_version <= 2:
        yield _ungrouped
    if first_format_version <= 3:
        yield _grouped_as_format_3
    yield grouping.of_source


def _sources(config: RunConfig, reading: Reading, first_format_version: int) -> Iterable[Source]:
    columns = splits.columns_of(config)
    if first_format_version > 3:
        return [reading.read(config.data, columns)]
    needs_classes = not isinstance(config, PretrainedAnomalyConfig)
    return readings.former_sources(config.data, columns, needs_classes, first_format_version)


def _with_pool(
    data: Dataset, config: RunConfig, source: Source, pool: Any, recorded: Description, version: int
) -> Dataset:
    """With the pool that the run had, or else with the last that could be read."""
    found = data
    with contextlib.suppress(UserError):
        pools: Iterable[Any] = [pool]
        if config.unlabelled and pool is None:
            pools = readings.former_pools(config.unlabelled, Columns(config.file_column), version)
        for each in pools:
            found = further.with_pool(data, config, each, source.pool)
            if found.has_pool_of(recorded):
                break
    return found


def matching(
    config: RunConfig,
    reading: Reading,
    recorded: Description,
    first_format_version: int,
    given: Source | None,
    pool: Any,
) -> Dataset | None:
    """Return the data whose labelled images are the `recorded` ones, or else None.

    `given` and `pool` take the place of the config's sources.
    """
    version = first_format_version
    for source in [given] if given else _sources(config, reading, version):
        for group in _groupings(version):
            try:
                data = reading.divide(config, source, recorded.form, group)
            except UserError:
                continue
            if data.description.fingerprint != recorded.fingerprint:
                continue
            if group is _ungrouped:
                data = data.with_parts(
                    grouping.of_source(data.parts, [None] * len(data.parts), config.near_copies)
                )
            if version <= 2:  # Its release may have read a table's names in another encoding.
                names = {"class_names": recorded.class_names, "class_labels": recorded.class_labels}
                data = data._replace(description=data.description._replace(**names))  # type: ignore[arg-type]
            return _with_pool(data, config, source, pool, recorded, version)
    return None
