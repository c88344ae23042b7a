"""Sources, as earlier releases read them: each class undoes what the next format guessed anew."""

import contextlib
import hashlib
import re
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from launch.data import decoding, dicom, entries, folders, layouts, patients, sources
from launch.data.arrays import GUESSED, Columns, Images, Source, split_called
from launch.data.entries import Entry
from launch.data.files import Tree
from launch.data.table_files import Row, TableFile
from launch.data.tables import Table
from launch.runtime.console import UserError

_FIRST_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
)
_DICOM_SUFFIXES = ".dcm", ".dicom"
_MASKS = re.compile(r"(\w+[ _-])?(masks?|segmentations?|annotations|labels)", re.IGNORECASE)
_IMAGES = re.compile("images", re.IGNORECASE)
_UNLABELLED = re.compile("no[ _-]?labels?|unlabell?ed([ _-]?(images|data))?", re.IGNORECASE)
_OF_TABLES = re.compile("meta(data)?|annotations?|labels|splits|lists|csvs?", re.IGNORECASE)


def _may_be_dicom(file: Path) -> bool:
    return file.suffix.lower() in _DICOM_SUFFIXES or not file.suffix[1:2].isalpha()


class _Tree3(Tree):
    """Format 3 knew fewer names of DICOM files and of pools, and left masks to `_Folder3`."""

    def is_image(self, file: Path) -> bool:
        if not file.suffix[1:2].isalpha():
            return file.name != "DICOMDIR" and dicom.has_prefix(file)
        return _may_be_dicom(file) or not decoding.may_be_dicom(file)

    @cached_property
    def pool(self) -> set[Path]:
        return {f for f in self.readable if any(map(_UNLABELLED.fullmatch, self.parts(f)[:-1]))}

    def masks_among(self, images: Sequence[Path]) -> dict[Path, Path | None]:
        return {}

    def path_in(self, address: str) -> str:
        return urllib.parse.unquote(address)

    def find_above(self, name: str, beside: Path) -> list[Path]:
        return []


class _TableFile3(TableFile):
    def records_in(self, content: Any) -> Any:
        return content


class _Table3(Table):
    file_type = _TableFile3
    mask_heading = "mask(file|path)?"

    def is_pooled(self, label: str | int) -> bool:
        return False


class _Tables3(layouts.Tables):
    table_type = _Table3

    def distinct(self, found: list[Entry]) -> list[Entry]:
        """Leave it to a file's last row to give its label."""
        return found


class _Folder3(layouts.Folder):
    tables_type = _Tables3

    def in_class_folders(self) -> list[Entry]:
        """Leave out only masks beside a folder called images, and attach only MVTec's."""

        def parents(names: tuple[str, ...], pattern: re.Pattern[str]) -> set[tuple[str, ...]]:
            return {names[:at] for at, name in enumerate(names) if pattern.fullmatch(name)}

        layout = folders.folders_above(self.tree, self.images)
        distinct = set(layout.values())
        of_images = {parent for names in distinct for parent in parents(names, _IMAGES)}
        of_masks = {names for names in distinct if parents(names, _MASKS) & of_images}
        found = folders.read(self.tree, [file for file in layout if layout[file] not in of_masks])
        masks = {
            file.parents[2] / "test" / file.parent.name / file.stem.removesuffix("_mask"): (file,)
            for file in self.images
            if self.tree.parts(file)[-3:-2] == ("ground_truth",)
        }
        return [entry._replace(masks=masks.get(entry.image.with_suffix(""), ())) for entry in found]

    def doubt(self, classes: set[str], tables: layouts.Tables, needs_classes: bool) -> str:
        return super().doubt(classes, tables, needs_classes=False)

    def with_normal_tests(self, found: list[Entry]) -> list[Entry]:
        return found


def _patients_3(files: Sequence[Path]) -> list[str]:
    """Number the patients in the order of their ids' hashes, on which the split depended."""
    hashes = []
    for file in files:
        tags = dicom.read_tags(file, "PatientID", "PatientName") if _may_be_dicom(file) else {}
        name = tags.get("PatientID") or tags.get("PatientName")
        hashes.append(hashlib.sha256(name.encode()).hexdigest() if name else "")
    numbers = {digest: f"{rank:07}" for rank, digest in enumerate(sorted({*hashes} - {""}))}
    return [numbers.get(digest, "") for digest in hashes]


class _Tree2(_Tree3):
    """Format 2 knew no DICOM files, and no folders of unlabelled images."""

    def is_image(self, file: Path) -> bool:
        return super().is_image(file) and not _may_be_dicom(file)

    @cached_property
    def pool(self) -> set[Path]:
        return set()


class _TableFile2(_TableFile3):
    encodings = "utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"

    def is_escaped(self, top: list[Row]) -> bool:
        return False

    def card(self) -> None:
        return None


class _Table2(_Table3):
    file_type = _TableFile2

    def optional_roles(self, free: list[int]) -> dict[str, list[int]]:
        return {"group": [], "mask": [], "selection": []}

    @property
    def may_combine(self) -> bool:
        return True


class _Tables2(_Tables3):
    table_type = _Table2
    split_names: Mapping[str, tuple[str, ...]] = {"trainval[^/]*$": ("train",)}


class _Folder2(_Folder3):
    tables_type = _Tables2

    def doubt(self, classes: set[str], tables: layouts.Tables, needs_classes: bool) -> str:
        return ""


def _root_of_table(path: Path) -> Path:
    return path.parent.parent if _OF_TABLES.fullmatch(path.parent.name) else path.parent


def _format_3(path: Path, columns: Columns, needs_classes: bool) -> Source:
    if path.is_dir():
        source = _Folder3(_Tree3(path), columns).read(needs_classes)
    else:
        tree = _Tree3(_root_of_table(path))
        source = layouts.read_table(_Table3(path, tree, split_called(path.stem), columns))
    return source if columns.group else patients.as_groups(source, _patients_3)


def _format_2(path: Path) -> Source:
    if path.is_dir():
        return _Folder2(_Tree2(path), GUESSED).read(needs_classes=True)
    tree = _Tree2(_root_of_table(path))
    return layouts.read_table(_Table2(path, tree, split_called(path.stem), GUESSED))


def _format_1(folder: Path) -> Source:
    """Read labels from class folders alone, masks and all."""
    tree = _Tree2(folder)
    images = [file for file in tree.images if file.name.lower().endswith(_FIRST_SUFFIXES)]
    return entries.as_source(folders.read(tree, images), folder, None)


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
        ways.append(partial(_format_3, path, columns, needs_classes))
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


def former_pools(data: str, columns: Columns, first_format_version: int) -> Iterator[Images]:
    """Yield a release's reading of `config.unlabelled`, masks and all, and then today's."""
    if (path := sources.locate(data)) and sources.is_folder(path):
        tree = _Tree2(path) if first_format_version <= 2 else _Tree3(path)
        with contextlib.suppress(UserError):
            yield layouts.read_unlabelled_folder(tree)
    yield sources.read_unlabelled(data, "train", columns)
