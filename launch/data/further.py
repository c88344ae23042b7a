"""Further images, prepared as a run's own were: to predict, to score, or as an unlabelled pool."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from launch.configs import RunConfig
from launch.data import arrays, grouping, in_memory, labels, page_labels, sources, whole_sets
from launch.data.arrays import GUESSED, Columns, Images, Source
from launch.data.examples import Dataset, Description, Examples, Pixels
from launch.data.pixels import chunks_of
from launch.data.preparation import prepared_like
from launch.data.remarks import Remarks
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


def _offered(images: Images, like: Description, source: str) -> Examples:
    """Prepare a pool, without its damaged files."""
    where, remarks = "The unlabelled images", Remarks()
    pixels, rows, faults = whole_sets.readable(images, like.form, where, remarks)
    if pixels is None:
        raise UserError("\n".join([f"{where} cannot be used:", *faults.values()]))
    if faults:
        notice("\n".join(["Passing over unlabelled images:", *faults.values()]))
        images = arrays.take(images, rows)
    remarks.announce(where, like.image_shape)
    offered = Examples.of(pixels)
    return (
        offered
        if source == in_memory.NAME
        else offered.named_after(images, sources.root_of(source))
    )


def with_pool(
    data: Dataset, config: RunConfig, given: Any = None, of_source: Images | None = None
) -> Dataset:
    """`data` with the pool that is `given`, or in `config.unlabelled`, or else `of_source`.

    The run's own images are left out, so the labelled source can be the pool too, and the scores
    are still of images that training never saw. What is `given` may be prepared `Examples`.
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
    source = config.unlabelled or config.data
    offered = given if isinstance(given, Examples) else _offered(given, data.description, source)
    known = data.column("digests")
    pool = offered.take(~np.isin(offered.digests, known))
    own = f" {len(offered) - len(pool):,} are in the run's own splits." * (len(pool) < len(offered))
    notice(f"{len(pool):,} unlabelled images, of the {len(offered):,} given.{own}")
    fingerprint = hashlib.sha256()
    for chunk in chunks_of(pool.images):
        fingerprint.update(chunk.data)
    description = data.description._replace(
        num_unlabelled=len(pool),
        unlabelled_fingerprint=fingerprint.hexdigest(),
    )
    return data._replace(description=description, pool=pool) if len(pool) else data
