"""Further images, prepared as a run's own were: to predict, to score, or as an unlabelled pool."""

import contextlib
import hashlib
from collections.abc import Callable
from typing import Any, BinaryIO, cast

import numpy as np

from launch.configs import RunConfig
from launch.data import arrays, in_memory, labels, page_labels, sources, whole_sets
from launch.data.arrays import GUESSED, Columns, Images, Raw, Source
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


def content_digest(images: Images, rows: range) -> bytes:
    """Hash those images as they are saved, without decoding them."""
    if isinstance(images, np.ndarray):
        part = images[rows.start : rows.stop]
        return hashlib.sha256(f"{part.dtype}{part.shape}".encode() + part.tobytes()).digest()
    whole = hashlib.sha256()
    for row in rows:
        # The decoder names a file that cannot be read.
        with contextlib.suppress(OSError), cast(BinaryIO, images.open(row)) as file:
            whole.update(hashlib.sha256(file.read()).digest())
    return whole.digest()


def labelled(
    source_name: str,
    split_name: str,
    like: Description,
    columns: Columns = GUESSED,
    read: Callable[[str, Columns], Source] = sources.read,
) -> tuple[Examples, Raw]:
    """List a split of another source, without its pixels or groups, which the `Raw` can give.

    A lone split is always used.
    """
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
    examples = Examples.of(np.zeros((len(numbers), 0, 0, 0), np.uint8), numbers)
    return examples.described_by(raw, sources.root_of(source_name)), raw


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
