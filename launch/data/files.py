"""The files below a folder: listing them, finding the one that a table means, naming the unused."""

import collections
import functools
import os
import re
import urllib.parse
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from launch.data import decoding, dicom, extras, limits, mask_files
from launch.data.arrays import Pictures, split_called
from launch.data.labels import names_pool, tidy
from launch.runtime.console import notice

Item = TypeVar("Item")

_SYSTEM_FILES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}
_ELSEWHERE = re.compile(r"/|\.\./|\w+:/")  # A path of another machine, or a URL.
_UPLOAD_PREFIX = re.compile(r"(?<=/)[0-9a-f]{8}-(?=[^/]+$)")  # Label Studio adds one.
_LEVELS_ABOVE = "..", "../.."
_WORKDIR_FILES = {
    *("config.json", "config.py", "examples.csv", "metrics.jsonl", "result.json", "report.html"),
    *("model.npz", "sums.npz", "classes.npy", "learned_ranges.json"),
    *("checkpoints", "samples", "tensorboard", "labelling"),
}
_NAMES_SHOWN = 20
_NOT_READ = {
    r"\d{3}\.tar$": "a WebDataset shard. Unpack it, and sort the images into folders by their .cls",
    r"\.(nii(\.gz)?|nrrd|mh[ad])$": "a volume, and only 2-D images are read. Save its slices",
    r"\.(tar|tgz|gz|bz2|xz|7z|rar)$": "an archive. Unpack it first",
    r"(_batch(_\d)?|^train|^test)\.bin$": "a binary batch of CIFAR. Give the TFDS name, such as "
    "cifar10, or load it with numpy.fromfile, and save it with numpy.savez",
    r"\.(xlsx?|ods|numbers)$": "a workbook. Save its sheet as CSV, and give that",
    r"\.mat$": "a MATLAB file. Load it with scipy.io.loadmat, and save it with numpy.savez",
    r"\.(h5|hdf5?)$": "an HDF5 file. Load it with h5py, and save it with numpy.savez",
    r"\.(p|pkl|pickle|pth?)$|_batch(_\d)?$": "a pickle, which can run code and is never opened",
    r"\.arrow$": "an Arrow file. Save the data set with to_parquet",
}
FORMS = (
    "Labelled data can be a folder for each class; a table of files and labels, or of pixels "
    "(CSV, a plain list, JSON records or Parquet), or a folder with such tables; an .npz file; a "
    "folder of IDX files; or a TFDS name."
)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


def _of_a_run(folder: Path, names: Container[str]) -> set[str]:
    """Return those of a folder's entries that a run has written, if it is a workdir."""
    if "config.json" not in names or not (folder / "config.json").is_file():
        return set()
    with (folder / "config.json").open("rb") as file:
        if b'"format_version"' not in file.read(64):
            return set()
    return _WORKDIR_FILES | ({"labels.csv"} if "labelling" in names else set())


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if (real := folder.resolve()) in above:
        return
    with os.scandir(folder) as listing:
        is_folder = {x.name: x.is_dir() for x in listing if not is_hidden(x.name)}
    of_a_run = _of_a_run(folder, is_folder)
    for name in sorted(sorted(is_folder), key=tidy):
        if name in of_a_run:
            continue
        if is_folder[name]:
            yield from _walk(folder / name, (*above, real))
        else:
            yield folder / name


def as_text(name: str) -> str:
    """A file's name as text that can be saved, whatever bytes it has."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _key(name: str) -> str:
    return tidy(as_text(name)).casefold()


class _Mapped(Sequence[Item]):
    """`function` of each name, computed when it is asked for."""

    def __init__(self, function: Callable[[str], Item], names: list[str]) -> None:
        self._function, self._names = function, names

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return _Mapped(self._function, self._names[at])
        return self._function(self._names[at])


class Tree:
    """A folder's files, sorted and listed on demand, without hidden ones and those of a run."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def walk(self) -> Iterator[Path]:
        """Yield the `files`, without keeping them."""
        images = 0
        for file in _walk(self.root):
            images += decoding.is_image_name(file.name)
            limits.check_count(images, self.root)
            yield file

    @functools.cached_property
    def files(self) -> list[Path]:
        return list(self.walk())

    @functools.cached_property
    def images(self) -> list[Path]:
        return [file for file in self.files if self.is_image(file)]

    def is_image(self, file: Path) -> bool:
        return decoding.is_image(file)

    @functools.cached_property
    def readable(self) -> list[Path]:
        return [file for file in self.images if not decoding.needs_extra(file.name)]

    @functools.cached_property
    def pool(self) -> set[Path]:
        """The images in folders that say that they have no label, as CVAT's no_label does."""
        folders = {file.parent for file in self.readable}
        marked = {folder for folder in folders if any(map(names_pool, self.parts(folder)))}
        return {file for file in self.examples if file.parent in marked}

    @functools.cached_property
    def masks(self) -> dict[Path, Path | None]:
        """The readable images that are masks, each with its image if that is clear."""
        return self.masks_among(self.readable)

    def masks_among(self, images: Sequence[Path]) -> dict[Path, Path | None]:
        return mask_files.find(self.root, images)

    @functools.cached_property
    def examples(self) -> list[Path]:
        """The readable images that are not masks."""
        return [file for file in self.readable if file not in self.masks]

    def pictures(self, files: Sequence[Path]) -> Pictures:
        return Pictures.of_files([self.id(file) for file in files], files)

    def unlabelled(self) -> Pictures | None:
        """The `examples` if there are any, and a notice of the other files.

        Only their names are kept, since a million `Path`s would take more memory than a model.
        """
        names, unused = [], []
        for file in self.walk():
            if self.is_image(file) and not decoding.needs_extra(file.name):
                names.append("/".join(self.parts(file)))
            else:
                unused.append(file)
        if not names:
            return None
        if masks := self.masks_among(_Mapped(self.root.joinpath, names)):
            names = [name for name in names if self.root / name not in masks]
        report_unused(sorted([*unused, *masks]), "", masks)
        paths = _Mapped(self.root.joinpath, names)
        places = _Mapped(lambda name: str(self.root / name), names)
        ids = [name if name.isascii() else as_text(name) for name in names]
        return Pictures(ids, places, lambda row: paths[row].open("rb"), files=paths)

    def parts(self, file: Path) -> tuple[str, ...]:
        return file.parts[len(self.root.parts) :]

    def id(self, file: Path) -> str:
        return as_text("/".join(self.parts(file)))

    def split_of(self, file: Path) -> str | None:
        """The split of the nearest folder above `file` that is named for one."""
        folders = self.parts(file)[:-1] if file.is_relative_to(self.root) else ()
        return next(filter(None, map(split_called, reversed(folders))), None)

    @functools.cached_property
    def _by_ending(self) -> dict[str, list[Path]]:
        """The images by each ending of their paths, with and without suffix."""
        found = collections.defaultdict(list)
        for file in self.images:
            parts = self.parts(file)
            for start in range(len(parts)):
                ending = _key("/".join(parts[start:]))
                for key in ending, ending.rpartition(".")[0]:
                    found[key].append(file)
        return found

    @functools.cached_property
    def _folders_with_images(self) -> set[Path]:
        folders = {file.parent for file in self.images}
        return {above for folder in folders for above in (folder, *folder.parents)}

    def path_in(self, address: str) -> str:
        """Undo a URL's escapes. On Windows, Label Studio writes its backslashes as %5C."""
        return urllib.parse.unquote(address).replace("\\", "/")

    def find_above(self, name: str, beside: Path) -> list[Path]:
        """Find a file that a table in a folder without images names from a folder above."""
        if beside in self._folders_with_images:
            return []
        paths = (os.path.normpath(beside / up / name) for up in _LEVELS_ABOVE)
        return [Path(path) for path in filter(os.path.isfile, paths)][:1]

    def find(self, name: str, beside: Path, split: str | None) -> list[Path]:
        """The images that `name` may mean, in a table that lies in the folder `beside`."""
        name = name.replace("\\", "/")
        if os.path.isfile(beside / name):  # noqa: PTH113 (Path.is_file raises on a long name)
            return [beside / name]
        spellings = [name.removeprefix("./"), name.removeprefix(f"{self.root.resolve().name}/")]
        if _ELSEWHERE.match(name):
            path = self.path_in(name).replace("?d=", "").partition("?")[0]
            for parts in path.split("/"), _UPLOAD_PREFIX.sub("", path).split("/"):
                spellings += ["/".join(parts[start:]) for start in range(len(parts))]
        found = next(filter(None, (self._by_ending.get(_key(text)) for text in spellings)), [])
        found = found or self.find_above(name, beside)
        # Splits often number their images alike.
        found = [file for file in found if file.is_relative_to(beside)] or found
        return [file for file in found if self.split_of(file) == (split or "train")] or found


def listing(files: Iterable[Path]) -> str:
    """The files' names. Many of a kind in one folder are given as a pattern and a count."""
    groups = collections.defaultdict(list)
    for file in files:
        groups[file.parent / f"*{file.suffix}"].append(str(file))
    names = [
        name
        for pattern, group in groups.items()
        for name in (group if len(group) <= 5 else [f"{len(group):,} of {pattern}"])
    ]
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if names[_NAMES_SHOWN:] else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def why_not_read(file: Path) -> str:
    causes = (cause for name, cause in _NOT_READ.items() if re.search(name, file.name.lower()))
    return next((f"{file} is {cause}." for cause in causes), "")


def nothing_readable(tree: Tree) -> str:
    others = f" It has {listing(tree.files)}." if tree.files else ""
    causes = filter(None, map(why_not_read, tree.files))
    remedy = extras.how_to_install() if tree.images else next(causes, "")
    return (
        f"{tree.root} holds no readable images, no table of them and no IDX files.{others} {remedy}"
    )


def report_unused(files: Sequence[Path], why_images: str, masks: Container[Path] = ()) -> None:
    groups = collections.defaultdict(list)
    for file in files:
        if decoding.needs_extra(file.name):
            groups["in the HEIC format", f" {extras.how_to_install()}"].append(file)
        elif file in masks:
            groups["that are masks", ""].append(file)
        elif decoding.is_image(file):
            groups[why_images, ""].append(file)
        elif decoding.is_image_name(file.name) or dicom.has_prefix(file):
            groups["of DICOM that are no pictures, such as reports", ""].append(file)
        else:
            groups["of no known image type", ""].append(file)
    for (why, remedy), group in groups.items():
        notice(f"Not using {len(group):,} file(s) {why}: {listing(group)}.{remedy}")
