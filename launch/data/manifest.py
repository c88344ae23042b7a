"""examples.csv: the images that a run read, from which it finds them again without a guess."""

import collections
import contextlib
import csv
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from launch.configs import RunConfig
from launch.data import arrays, sources, whole_sets
from launch.data.arrays import ImageForm, Images, Pictures
from launch.data.examples import Dataset, Examples, column_of
from launch.data.files import as_text
from launch.data.pixels import Pixels, digests_of, taken
from launch.data.remarks import Remarks
from launch.data.table_writing import write_table
from launch.runtime import console
from launch.runtime.console import UserError, notice

POOL = "unlabelled"
"""The split of the unlabelled images."""
SYNTHETIC = "synthetic"
"""The split of an outside generator's images."""
HEADER = "id,label,split,group,selection,digest"
_SEARCHED_AT_ONCE, _SEARCHES_PER_SET = 256, 16


class Row(NamedTuple):
    """One image.

    Attributes:
        id: A path relative to the source, or a row's number in it.
        label: The name of its class, or its target.
        group: A number, so that no patient's name is stored.
        selection: "chosen" for an image that a model picked for labelling, or else "random".
        digest: Of the prepared pixels.
        file: The image's path, where a table names it in another way than by that.
        masks: The files that mark its defects.
    """

    id: str
    label: str
    split: str
    group: int
    selection: str
    digest: int
    file: str
    masks: tuple[str, ...]


Manifest = list[Row]


def _path_text(path: Path, root: Path | None) -> str:
    is_inside = root is not None and path.is_relative_to(root)
    return as_text((path.relative_to(root) if root and is_inside else path).as_posix())


def _rows(part: Examples, split: str, names: Sequence[str], source: str) -> Iterator[Row]:
    root = sources.root_of(source) if any(part.files) else None
    for at, (name, file) in enumerate(zip(part.ids, part.files, strict=True)):
        label = "" if split == POOL else names[part.labels[at]]
        yield Row(
            id=name,
            label=label if np.isnan(part.targets[at]) else repr(float(part.targets[at])),
            split=split,
            group=int(part.groups[at]),
            selection="random" if part.is_random[at] else "chosen",
            digest=int(part.digests[at]),
            file=_path_text(file, root) if file else name,
            masks=tuple(_path_text(mask, root) for mask in part.masks[at]),
        )


def _of(data: Dataset, config: RunConfig) -> Manifest:
    names, source = data.description.class_names, config.data
    rows = [row for x in arrays.SPLITS for row in _rows(getattr(data, x), x, names, source)]
    if data.pool is not None:
        rows += _rows(data.pool, POOL, names, config.unlabelled or source)
    if data.synthetic is not None:
        rows += _rows(data.synthetic, SYNTHETIC, names, config.synthetic_source)
    return rows


def serialised(data: Dataset, config: RunConfig) -> bytes:
    """The file's content. It has the columns `file` and `masks` only if a row needs them."""
    manifest = _of(data, config)
    columns = {
        "id": [row.id for row in manifest],
        "label": [row.label for row in manifest],
        "split": [row.split for row in manifest],
        "group": [str(row.group) if row.split in arrays.SPLITS else "" for row in manifest],
        "selection": [row.selection if row.split in arrays.SPLITS else "" for row in manifest],
        "digest": [f"{row.digest:016x}" for row in manifest],
    }
    if any(row.file != row.id for row in manifest):
        columns["file"] = [row.file for row in manifest]
    if any(row.masks for row in manifest):
        columns["masks"] = [json.dumps(row.masks) if row.masks else "" for row in manifest]
    write_table(content := io.BytesIO(), columns)
    return content.getvalue()


def parse(text: str) -> Manifest:
    """Read what `serialised` wrote. Other text raises a `ValueError`."""

    def row_of(written: dict[str, str]) -> Row:
        cells = {name: cell.removeprefix("'") for name, cell in written.items()}
        return Row(
            id=cells["id"],
            label=cells["label"],
            split=cells["split"],
            group=int(cells["group"] or 0),
            selection=cells["selection"],
            digest=int(cells["digest"], 16),
            file=cells.get("file", cells["id"]),
            masks=tuple(json.loads(cells.get("masks") or "[]")),
        )

    try:
        return [row_of(cells) for cells in csv.DictReader(io.StringIO(text, newline=""))]
    except (KeyError, AttributeError, TypeError, csv.Error) as error:
        raise ValueError(repr(error)) from None


def readable(images: Images, form: ImageForm, set_size: int = 0) -> Iterator[tuple[Images, Pixels]]:
    """Yield parts of `images` with their pixels, without the files that cannot take that form."""
    try:
        pixels, rows, faults = whole_sets.readable(images, form, "The images", Remarks(), set_size)
    except UserError:
        if isinstance(images, Pictures) and len(images) > 1:
            for half in np.array_split(np.arange(len(images)), 2):
                yield from readable(arrays.take(images, half), form, set_size)
    else:
        if pixels is not None:
            yield arrays.take(images, rows) if faults else images, pixels


def _candidates(rows: Manifest, source: str) -> Iterator[Images]:
    """Yield the files at the rows' paths, and then every image of the source."""
    if root := sources.root_of(source):
        present = [row for row in rows if (root / row.file).is_file()]
        if present:
            yield Pictures.of_files([x.id for x in present], [root / x.file for x in present])
    size = max(_SEARCHED_AT_ONCE, len(rows) // _SEARCHES_PER_SET)
    for images in sources.every_image(source):
        if isinstance(images, Pictures):
            for first in range(0, len(images), size):
                yield arrays.take(images, range(len(images))[first : first + size])
        else:
            yield images


def _labels_and_targets(
    rows: Manifest, class_names: Sequence[str]
) -> tuple[Int[np.ndarray, " N"], Float[np.ndarray, " N"]]:
    """Read each label as a class, or else as a target of the first class, or else as -1."""
    numbers = {name: number for number, name in enumerate(class_names)}
    labels = np.array([numbers.get(row.label, -1) for row in rows], np.int32)
    targets = np.full(len(rows), np.nan)
    for at in np.flatnonzero(labels < 0):
        with contextlib.suppress(ValueError):
            targets[at], labels[at] = float(rows[at].label), 0
    return labels, targets


def load(rows: Manifest, source: str, form: ImageForm, class_names: Sequence[str]) -> Examples:
    """Find each row's image in the source: at its path, and else by its digest."""
    root = sources.root_of(source)
    parts: list[Pixels] = [np.empty((0, *form.shape), np.uint8)]
    places, count = np.zeros(len(rows), int), 0
    files: list[Path | None] = [None] * len(rows)
    digest_at: dict[Path | None, int] = {}
    wanted = collections.defaultdict(list)
    for at, row in enumerate(rows):
        wanted[row.digest].append(at)
    with console.muted():
        candidates = (
            x for some in _candidates(rows, source) for x in readable(some, form, len(rows))
        )
        while wanted and (found := next(candidates, None)):
            images, prepared = found
            kept: list[int] = []
            paths = arrays.files_of(images)
            for row_found, digest in enumerate(digests_of(prepared).tolist()):
                digest_at[paths[row_found]] = digest
                if digest in wanted:
                    for at in wanted.pop(digest):
                        places[at], files[at] = count + len(kept), paths[row_found]
                    kept.append(row_found)
            parts.append(taken(prepared, np.array(kept, int)))
            count += len(kept)
    if missing := sorted(at for places in wanted.values() for at in places):
        raise UserError(
            f"{source} has changed since the run: {len(missing):,} of its {len(rows):,} images are "
            f"gone or differ, such as {rows[missing[0]].id!r}."
        )

    ids, renamed = [row.id for row in rows], 0
    for at, (row, file) in enumerate(zip(rows, files, strict=True)):
        if root and digest_at.get(root / row.file) == row.digest:
            files[at] = root / row.file  # Of several copies, each keeps its own name.
        elif file:
            ids[at], renamed = _path_text(file, root), renamed + 1
    if renamed:
        notice(f"{renamed:,} of the run's images were found under other names in {source}.")
    labels, targets = _labels_and_targets(rows, class_names)
    return Examples(
        images=taken(np.concatenate(parts), places),
        labels=labels,
        ids=column_of(ids),
        digests=np.array([row.digest for row in rows], np.uint64),
        groups=np.array([row.group for row in rows], int),
        is_random=np.array([row.selection != "chosen" for row in rows], bool),
        files=column_of(files),
        masks=column_of([tuple(Path(root or "", x) for x in row.masks) for row in rows]),
        targets=targets,
    )
