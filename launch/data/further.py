"""Further images, prepared as a run's own were: to predict, to score, or as an unlabelled pool."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from launch.configs import RunConfig
from launch.data import arrays, decoding, grouping, in_memory, labels, page_labels, sources
from launch.data.arrays import GUESSED, Columns, Images, Source
from launch.data.examples import Dataset, Description, Examples, Pixels
from launch.data.preparation import prepared_like
from launch.runtime.console import UserError, notice


def unlabelled(
    source: str, like: Description, columns: Columns = GUESSED
) -> tuple[list[str], Pixels]:
    """The ids and images of a source, in its order."""
    images = sources.read_unlabelled(source, columns=columns)
    return arrays.ids_of(images), prepared_like(images, like.form, source)


def labelled(
    source_name: str,
    split_name: str,
    like: Description,
    columns: Columns = GUESSED,
    near_copies: bool = True,
    read: Callable[[str, Columns], Source] = sources.read,
) -> Examples:
    """A split of another source. A lone split is always used."""
    source = read(source_name, columns)
    if len(source.splits) == 1:
        (split_name,) = source.splits
        notice(f"{source_name} has no splits: all of it is scored.")
    if split_name not in source.splits:
        raise UserError(
            f"{source_name} has no {split_name} split, only {', '.join(source.splits)}."
        )
    raw = source.splits[split_name]
    numbers = labels.numbered_like(raw, source.class_names, like.class_names, like.class_labels)
    images = prepared_like(raw.images, like.form, raw.where)
    examples = Examples.of(images, numbers).described_by(raw, sources.root_of(source_name))
    return grouping.of_source([examples], [raw.groups], near_copies)[0]


def with_pool(
    data: Dataset, config: RunConfig, given: Any = None, of_source: Images | None = None
) -> Dataset:
    """`data` with the pool that is `given`, or in `config.unlabelled`, or else `of_source`.

    The run's own images are left out, so the labelled source can be the pool too, and the scores
    are still of images that training never saw.
    """
    if not config.unlabelled and of_source is None:
        return data
    try:
        config.check_pool(len(data.train))
    except UserError as error:
        if config.unlabelled:
            raise
        notice(f"Not using the {len(of_source):,} unlabelled images of {config.data}. {error}")  # type: ignore[arg-type]
        return data
    if config.unlabelled and given is None:
        given = sources.read_unlabelled(config.unlabelled, "train", Columns(config.file_column))
        given = page_labels.without_foreign(given, config.data)
    given = of_source if given is None else given
    where = "The unlabelled images"
    try:
        offered = Examples.of(prepared_like(given, data.description.form, where))
    except UserError:
        faults = decoding.faults(given)
        if not 0 < len(faults) < len(given):
            raise
        notice("\n".join(["Passing over unlabelled images:", *faults.values()]))
        given = arrays.take(given, [row for row in range(len(given)) if row not in faults])
        offered = Examples.of(prepared_like(given, data.description.form, where))
    if (source := config.unlabelled or config.data) != in_memory.NAME:
        offered = offered.named_after(given, sources.root_of(source))
    known = data.column("digests")
    pool = offered.take(~np.isin(offered.digests, known))
    own = f" {len(offered) - len(pool):,} are in the run's own splits." * (len(pool) < len(offered))
    notice(f"{len(pool):,} unlabelled images, of the {len(offered):,} given.{own}")
    description = data.description._replace(
        num_unlabelled=len(pool),
        unlabelled_fingerprint=hashlib.sha256(pool.images.data).hexdigest(),
    )
    return data._replace(description=description, pool=pool) if len(pool) else data
