"""Sources, as earlier releases read them: each class undoes what the next format guessed anew."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path

from launch.data import dicom, entries, folders, layouts, sources
from launch.data.arrays import GUESSED, Columns, Images, Source, split_called
from launch.data.files import Tree
from launch.data.table_files import Row, TableFile
from launch.data.tables import Table
from launch.runtime.console import UserError

_FIRST_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
)


class _Tree2(Tree):
    """Format 2 knew no DICOM files, and no folders of unlabelled images."""

    @cached_property
    def images(self) -> list[Path]:
        return [file for file in super().images if not dicom.may_be(file)]

    @cached_property
    def pool(self) -> set[Path]:
        return set()


class _TableFile2(TableFile):
    encodings = "utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"

    def is_escaped(self, top: list[Row]) -> bool:
        return False

    def card(self) -> None:
        return None


class _Table2(Table):
    file_type = _TableFile2

    def optional_roles(self, free: list[int]) -> dict[str, list[int]]:
        return {"group": [], "mask": [], "selection": []}

    @property
    def may_combine(self) -> bool:
        return True


class _Tables2(layouts.Tables):
    table_type = _Table2
    split_names: Mapping[str, tuple[str, ...]] = {"trainval[^/]*$": ("train",)}


class _Folder2(layouts.Folder):
    tables_type = _Tables2

    def doubt(self, classes: set[str], tables: layouts.Tables) -> str:
        return ""


def _format_2(path: Path) -> Source:
    if path.is_dir():
        return _Folder2(_Tree2(path), GUESSED).read(needs_classes=True)
    tree = _Tree2(layouts.root_of_table(path))
    return layouts.read_table(_Table2(path, tree, split_called(path.stem), GUESSED))


def _format_1(folder: Path) -> Source:
    """Read labels from class folders alone, masks and all."""
    tree = _Tree2(folder)
    images = [file for file in tree.images if file.name.lower().endswith(_FIRST_SUFFIXES)]
    return entries.as_source(folders.read(tree, images, keep_masks=True), folder, None)


def former_sources(
    data: str, columns: Columns, needs_classes: bool, first_format_version: int
) -> Iterator[Source]:
    """Yield each way in which a release may have read `data`, likeliest first, and then today's.

    A way that refuses the data is skipped. If all do, the first refusal is raised.
    """
    ways: list[Callable[[], Source]] = []
    if (path := sources.locate(data)) and sources.root_of(data):
        if first_format_version == 1 and path.is_dir():
            ways.append(partial(_format_1, path))
        if first_format_version <= 2:
            ways.append(partial(_format_2, path))
    ways.append(partial(sources.read, data, columns, needs_classes))
    refusals = []
    for read in ways:
        try:
            source = read()
        except UserError as error:
            refusals.append(error)
        else:
            yield source
    if len(refusals) == len(ways):
        raise refusals[0]


def former_pools(source: str, file_column: str, first_format_version: int) -> Iterator[Images]:
    """Yield each way in which a release may have read unlabelled images, and then today's."""
    path = sources.locate(source)
    if path and sources.is_folder(path) and first_format_version <= 2:
        tree = _Tree2(path)
        if tree.readable:
            yield tree.pictures(tree.readable)
    yield sources.read_unlabelled(source, "train", Columns(file_column))
