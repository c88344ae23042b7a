"""Labels from folders' names: a folder for each class, with or without folders for the splits."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from launch.data.arrays import split_called
from launch.data.entries import Entry
from launch.data.files import Tree, as_text, is_hidden
from launch.runtime.console import UserError, notice

Layout = dict[Path, tuple[str, ...]]
"""The folders above each image that may be its split and its class."""

_NO_CLASS = re.compile("images|imgs|unknown|unlabell?ed", re.IGNORECASE)


def _unwrapped(layout: Layout, stays: Callable[[str, bool], object]) -> Layout:
    """Without the lone folders around the rest, until one `stays`, by its name or as the last."""
    while len(tops := {folders[0] for folders in layout.values() if folders}) == 1:
        if stays(tops.pop(), max(map(len, layout.values())) < 2):
            break
        layout = {file: folders[1:] for file, folders in layout.items()}
    return layout


def folders_above(tree: Tree, images: Sequence[Path]) -> Layout:
    """Return each image's folders, without one that unpacking an archive has doubled."""
    layout = {file: tree.parts(file)[:-1] for file in images}
    return {file: f[1:] if len(f) > 2 and f[0] == f[1] else f for file, f in layout.items()}


def _layout(tree: Tree, images: Sequence[Path]) -> Layout:
    layout = folders_above(tree, images)
    layout = _unwrapped(layout, lambda top, is_last: is_last or split_called(top))
    nested = {folders for folders in layout.values() if folders}
    if all(len(f) > 1 and split_called(f[1]) and not split_called(f[0]) for f in nested):
        # Each class has its own folders for the splits.
        return {file: folders[1::-1] for file, folders in layout.items()}
    return layout


def _split_folders(folder: Path, layout: Layout) -> dict[str, str]:
    """The split of each top folder that is one. A folder of images called train is a class."""
    tops = {folders[0] for folders in layout.values() if folders}
    parents = sorted({folders[0] for folders in layout.values() if len(folders) > 1})
    splits = {top: split for top in parents if (split := split_called(top))}
    others = sorted(top for top in tops if not split_called(top))
    if not splits and not others:
        raise UserError(f"{folder} has no class folders.")
    if len(splits) == 1 and others:
        raise UserError(
            f"{folder} has both the split {min(splits)}/ and {others[0]}/, which may be a class. "
            "Put the classes in train/, or give the folder that holds only classes."
        )
    for top, split in splits.items():
        if twins := [other for other in splits if other > top and splits[other] == split]:
            raise UserError(f"{folder} has two {split} splits, {top}/ and {twins[0]}/.")
    return splits


def read(tree: Tree, images: Sequence[Path]) -> list[Entry]:
    layout = _layout(tree, images)
    parts: dict[str, Layout] = {"train": layout}
    if split_of := _split_folders(tree.root, layout):
        parts = {"train": {}}
        for file, folders in layout.items():
            if folders and folders[0] in split_of:
                parts.setdefault(split_of[folders[0]], {})[file] = folders[1:]
    entries: list[Entry] = []
    known: set[str] = set()

    def is_class(top: str, is_last: bool) -> bool:
        """A lone folder is a class only if it can be nothing else."""
        return top in known or (is_last and not (split_called(top) or _NO_CLASS.fullmatch(top)))

    for split, part in parts.items():
        classes = {file: f[0] for file, f in _unwrapped(part, is_class).items() if f}
        known.update(classes.values())
        for file, name in classes.items():
            entries.append(Entry(file, tree.id(file), (tree.root, 0), as_text(name), split))
    if not entries:
        raise UserError(f"{tree.root} has no class folders.")
    return entries


def as_normal(tree: Tree, images: Sequence[Path]) -> list[Entry]:
    """The images outside any validation or test split, as one class."""
    normal = (file for file in images if tree.split_of(file) in (None, "train"))
    return [Entry(file, tree.id(file), (tree.root, 0), "normal") for file in normal]


def with_cub_splits(tree: Tree, entries: list[Entry]) -> list[Entry]:
    """CUB and NABirds number their images in one list, and mark the training ones in another."""

    def numbered(path: Path) -> dict[str, str]:
        lines = path.read_text("utf-8-sig", "replace").splitlines()
        return dict(line.strip().partition(" ")[::2] for line in lines)

    path = next((file for file in tree.files if file.name == "train_test_split.txt"), None)
    if path is None or path.with_name("images.txt") not in tree.files:
        return entries
    notice(f"The splits are those of {path}.")
    marks, names = numbered(path), numbered(path.with_name("images.txt"))
    splits = {
        path.parent / "images" / names[number]: "train" if marks[number] == "1" else "test"
        for number in names.keys() & marks
    }
    return [entry._replace(split=splits.get(entry.image, entry.split)) for entry in entries]


def report_empty_classes(entries: Sequence[Entry], images: Sequence[Path]) -> None:
    """Name the folders that lie beside class folders, and hold no image that can be read."""
    filled = {above for folder in {x.parent for x in images} for above in (folder, *folder.parents)}
    samples = {(entry.split, entry.label): entry.image for entry in entries}
    roots = {
        above.parent
        for (_, label), file in samples.items()
        for above in [folder for folder in file.parents if as_text(folder.name) == label][:1]
    }
    beside = sorted(path for root in roots for path in root.iterdir() if not is_hidden(path.name))
    if empty := [str(path) for path in beside if path not in filled and path.is_dir()]:
        notice(f"Warning: no class is made of {', '.join(empty)}, for want of a readable image.")
