"""A data set as it was published: which tables or folders give its labels and its splits."""

import collections
import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from launch.data import decoding, entries, files, folders, limits, table_files
from launch.data.arrays import GUESSED, Columns, Images, Source, split_called, words_of
from launch.data.entries import Entry
from launch.data.files import Tree
from launch.data.labels import NORMAL_NAMES
from launch.data.tables import NoLabels, Table
from launch.runtime.console import UserError, notice

_NAMED_FOR_USE = re.compile("metadata|label|class|annotation|trainval", re.IGNORECASE)
_NEVER_LABELS = re.compile("submission|predict|readme|licen[cs]e", re.IGNORECASE)
_OF_TABLES = re.compile(
    "meta(data)?|annotations?|labels|splits|(splits?[ _-]?)?(lists|csvs?)", re.IGNORECASE
)
_OF_IMAGES = re.compile("data(set)?|(file|photo|picture|upload|img|image)s?", re.IGNORECASE)
_SHARD = re.compile(r"-\d+-of-\d+.*|\d+(?=\.parquet)|(?<=part)-\d{5}[^/]*$")
_PART = re.compile(r"(.*[ _-])?(part|batch|chunk|shard|images)[ _-]?\d+", re.IGNORECASE)


class Tables:
    """The tables of images in a folder, and which of them give the labels and splits.

    `known` are the files whose labels are known, from class folders or one table of all splits.
    """

    table_type = Table
    split_names: Mapping[str, tuple[str, ...]] = {
        "trainval[^/]*$": ("train",),
        r"\beval(uation)?\b.*\.parquet$": ("test", "val"),
    }
    """Tables of such a name are the first of these splits that has no table of its own."""

    def __init__(self, tree: Tree, columns: Columns, known: Sequence[Entry] = ()) -> None:
        self.tree, self.known = tree, {entry.image: entry for entry in known}
        self.passed_over: dict[Path, str] = {}
        self.used: list[Table] = []
        self.pool: list[Entry] = []
        shards = (file for file in tree.files if file.suffix.lower() == ".parquet")
        limits.check_saved(sum(file.stat().st_size for file in shards), tree.root)
        described = {file.stem for file in tree.images if not split_called(file.stem)}
        found: dict[object, Table] = {}
        for path in tree.files:
            is_table = path.suffix.lower() in table_files.SUFFIXES and path.is_file()
            is_sidecar = path.suffix in (".txt", ".json") and path.stem in described
            if not is_table or is_sidecar or _NEVER_LABELS.search(path.stem):
                continue
            split = split_called(path.stem) or tree.split_of(path)
            try:
                table = self.table_type(path, tree, split, columns)
            except (UserError, OSError) as error:
                self.passed_over[path] = str(error)
                continue
            if table.file_column is None:  # Kaggle's archives often hold a table twice.
                found.setdefault((path.name, table.split, path.stat().st_size), table)
            elif table.first_file:
                found[path] = table
            else:
                self.passed_over[path] = f"{path} names no image in or below {tree.root}."
        self.all = list(found.values())
        for name, splits in self.split_names.items():
            self._name_split(name, splits)

    def _name_split(self, name: str, splits: Sequence[str]) -> None:
        free = [split for split in splits if all(table.split != split for table in self.all)]
        for table in self.all:
            if free and re.search(name, self.tree.id(table.path).lower()):
                table.split = free[0]

    def reasons(self, used: set[Path]) -> list[str]:
        return [
            reason
            for path, reason in self.passed_over.items()
            if path not in used and (path.suffix != ".txt" or split_called(path.stem))
        ][:5]

    def chosen(self, tables: Sequence[Table]) -> Sequence[Table]:
        """One table, or its shards, or its parts in several folders. Else class folders must do."""
        wholes = {_SHARD.sub("", table.path.as_posix()) for table in tables}
        names = {table.path if table.file_column is None else table.path.name for table in tables}
        if len(wholes) <= 1 or len(names) == 1:
            self.used += tables
            return tables
        if all(table.first_file in self.known for table in tables):
            return []
        raise UserError(
            f"{files.listing(table.path for table in tables)} are tables of the same split. Give "
            "one of them, or move the others out of the folder."
        )

    def _require_labels(self, table: Table, train: Table | None) -> None:
        """A column that is not headed as labels may be captions, or a test table's other facts."""
        labels = set(table.labels)
        if train is not None and labels == {"0"}:
            raise NoLabels(f"{table.path} has the label 0 on every row, as a placeholder.")
        is_other = train is not None and not table.label_headings <= train.label_headings
        if table.first_file in self.known:
            is_other |= not table.split or (train is None and len(labels) > len(table.rows) / 2)
        if is_other and not table.heads_its_labels:
            raise NoLabels(f"{table.path} has no column that is headed 'label'.")

    def _with_labels(self, tables: Sequence[Table], train: Table | None = None) -> Sequence[Table]:
        for table in tables:
            try:
                self._require_labels(table, train)
            except NoLabels as error:
                self.passed_over[table.path] = str(error)
        chosen = self.chosen([table for table in tables if table.path not in self.passed_over])
        self.pool += [entry for table in chosen for entry in table.pool]
        return chosen

    def _by_split(self) -> dict[str | None, list[Table]]:
        """Beside class folders, a table's name must say what it is for."""
        by_split, known = collections.defaultdict(list), self.known
        for table in self.all:
            name, first = table.path.stem, table.first_file
            if known and first is None:
                continue  # Numbers beside image files are features, not pixels.
            if known and first and first not in known:
                table.split = table.split or self.tree.split_of(first)
            is_named = split_called(name) or _NAMED_FOR_USE.search(name) or table.columns.label
            if not known or is_named or (table.split and first not in known):
                by_split[table.split].append(table)
            elif not table.split:
                self.passed_over[table.path] = f"To use {table.path}, give it as the data."
        return by_split

    def _of_all_splits(self, table: Table) -> list[Entry]:
        """Without a column for the splits, the images' folders may tell."""
        found = table.labelled()
        splits = [isinstance(x.image, Path) and self.tree.split_of(x.image) for x in found]
        if not table.roles["split"] and all(splits) and "train" in splits:
            return [entry._replace(split=str(to)) for entry, to in zip(found, splits, strict=True)]
        return found

    def distinct(self, found: list[Entry]) -> list[Entry]:
        """One entry for each file. Rows that give it different labels are refused."""
        return entries.without_repeats(found)

    def labelled(self) -> list[Entry]:
        """Every labelled image. A split's table beats its folders."""
        by_split = self._by_split()
        found = [x for table in self._with_labels(by_split["train"]) for x in table.labelled()]
        if not self.used and (tables := self._with_labels(by_split[None])):
            whole = self.distinct([x for table in tables for x in self._of_all_splits(table)])
            self.known = {entry.image: entry for entry in whole if isinstance(entry.image, Path)}
            found = [] if self.known else whole
        train, classes, known = next(iter(self.used), None), {x.label for x in found}, self.known
        for split in ("val", "test") if found else ("train", "val", "test"):
            if split != "train" and (tables := self._with_labels(by_split[split], train)):
                found += [entry for table in tables for entry in table.labelled()]
                continue
            # Lists without labels, which only say what is in the split.
            lists = [table for table in by_split[split] if table.first_file in known]
            for table in self.chosen([x for x in lists if not self.tree.split_of(x.path)]):
                rows = (row for row in table.unlabelled() if row.image in known)
                found += [known[row.image]._replace(split=split, origin=row.origin) for row in rows]
        listed, covered = entries.files_of(found + self.pool), {entry.split for entry in found}
        rest = [x for file, x in known.items() if file not in listed and x.split not in covered]
        return found + (rest if not classes or classes & {x.label for x in rest} else [])

    def with_groups(self, found: list[Entry]) -> list[Entry]:
        """A table may give the groups of images that it does not label."""
        groups: dict[Path, str] = {}
        for table in () if any(entry.group for entry in found) else self.all:
            if own := table.groups_by_file():
                groups |= own
                self.used += [table] * (table not in self.used)
        return [x._replace(group=groups.get(x.image, "")) for x in found] if groups else found


def _like_folders(found: list[Entry], in_folders: list[Entry]) -> list[Entry]:
    """Where tables agree with class folders, the folders give the names and the order."""
    folder_of = {entry.image: entry.label for entry in in_folders}
    if not found or not all(isinstance(entry.image, Path) for entry in found):
        return found or in_folders
    pairs = {(entry.label, folder_of[entry.image]) for entry in found if entry.image in folder_of}
    names, labels = dict(pairs), {entry.label for entry in found}
    is_one_to_one = len(pairs) == len(names) == len({*names.values()}) == len(labels)
    if is_one_to_one and all(str(label).isdecimal() for label in labels):
        found = [entry._replace(label=names[entry.label]) for entry in found]
    ours, theirs = ({(x.image, x.label, x.split): x for x in part} for part in (found, in_folders))
    if ours.keys() != theirs.keys():
        return found
    return [ours[key]._replace(id=entry.id) for key, entry in theirs.items()]


def _class_names(tables: Sequence[Table]) -> list[str] | None:
    named = [table for table in tables if table.file_column is None and table.class_names]
    if other := [table for table in named if table.class_names != named[0].class_names]:
        raise UserError(f"{named[0].path} and {other[0].path} number their classes differently.")
    return named[0].class_names if named else None


def _with_masks(found: list[Entry], tree: Tree) -> list[Entry]:
    """Give the images the masks that are named after them, unless a table gives the masks."""
    if not tree.masks or any(entry.masks for entry in found):
        return found
    masks = collections.defaultdict(list)
    for mask, image in tree.masks.items():
        masks[image].append(mask)
    return [
        entry._replace(masks=tuple(masks[entry.image])) if isinstance(entry.image, Path) else entry
        for entry in found
    ]


class Folder:
    """A folder of labelled images, whose class folders and tables are read together."""

    tables_type = Tables

    def __init__(self, tree: Tree, columns: Columns) -> None:
        self.tree, self.columns = tree, columns
        self.images = [file for file in tree.examples if file not in tree.pool]

    def in_class_folders(self) -> list[Entry]:
        return folders.read(self.tree, self.images)

    def with_normal_tests(self, found: list[Entry]) -> list[Entry]:
        """Make anomalib's normal_test the normal class's test split, and not an anomaly."""
        normal = {x.label for x in found if str(x.label).lower() in NORMAL_NAMES}
        if len(normal) != 1:
            return found

        def is_normal_test(name: str) -> bool:
            rest = [word for word in words_of(name) if not split_called(word)]
            return split_called(name) == "test" and len(rest) == 1 and rest[0] in NORMAL_NAMES

        (label,) = normal
        return [
            x._replace(label=label, split="test") if is_normal_test(str(x.label)) else x
            for x in found
        ]

    def doubt(self, classes: set[str], tables: Tables, needs_classes: bool) -> str:
        """Say why folders of these names are no classes, if that is so. No table gave labels."""
        if classes and tables.all and all(map(_PART.fullmatch, classes)):
            return (
                f"The folders of {self.tree.root} are named like parts, and not like classes. "
                "Set config.label_column, or rename them."
            )
        is_container = all(map(_OF_IMAGES.fullmatch, classes))
        unread = [
            path
            for path in tables.passed_over
            if _NAMED_FOR_USE.search(path.stem) or (is_container and path.suffix != ".txt")
        ]
        if len(classes) == 1 and needs_classes and unread:
            return f"{files.listing(unread)} may hold the labels, but cannot be used."
        return ""

    def read(self, needs_classes: bool) -> Source:
        tree, in_folders, refusal = self.tree, [], files.nothing_readable(self.tree)
        try:
            in_folders = self.in_class_folders() if tree.readable else []
        except UserError as error:
            refusal = str(error)
        classes = {str(entry.label) for entry in in_folders if entry.split == "train"}
        known = folders.with_cub_splits(tree, in_folders) if len(classes) > 1 else []
        tables = self.tables_type(tree, self.columns, known)
        found = _like_folders(tables.labelled(), in_folders)
        is_labelled = bool(tables.used)
        if not is_labelled and (doubt := self.doubt(classes, tables, needs_classes)):
            found, refusal = [], doubt
        elif not needs_classes and all(entry.split != "train" for entry in found):
            found += folders.as_normal(tree, self.images)
        elif not needs_classes:
            found = self.with_normal_tests(found)
        found = _with_masks(tables.with_groups(found), tree)
        used = {table.path for table in tables.used}
        if not found:
            raise UserError("\n".join([refusal, *tables.reasons(used), files.FORMS]))
        for role in self.columns.named:
            if not (is_labelled if role == "label" else used):
                for table in tables.all:
                    table.named(role)
                cause = f"config.{role}_column is set, but no table in {tree.root} is used."
                raise UserError("\n".join([cause, *tables.reasons(used)]))
        if used:
            notice(f"Reading {files.listing(table.path for table in tables.used)}.")
        used |= entries.files_of(found + tables.pool)
        why = "that no table labels" if is_labelled else "outside the class folders"
        unused = [file for file in tree.files if file not in used and file not in tree.pool]
        files.report_unused(unused, why, tree.masks)
        for reason in tables.reasons(used):
            notice(f"Not used: {reason}")
        if not is_labelled:
            folders.report_empty_classes(found, tree.readable)
        marked = [file for file in tree.examples if file in tree.pool and file not in used]
        pool = tables.pool + [Entry(file, tree.id(file), (tree.root, 0)) for file in marked]
        return entries.as_source(found, tree.root, _class_names(tables.used), pool)


def groups_by_file(path: Path, columns: Columns) -> dict[Path, str]:
    """What a table, or the tables in a folder, say of images that need have no label."""
    tables = Tables(Tree(path), columns).all if path.is_dir() else [lone_table(path, columns)]
    return {file: group for table in tables for file, group in table.groups_by_file().items()}


def root_of_table(path: Path) -> Path:
    """Return a table's folder, or the one above a folder with a name such as annotations."""
    return path.parent.parent if _OF_TABLES.fullmatch(path.parent.name) else path.parent


def lone_table(path: Path, columns: Columns, table_type: type[Table] = Table) -> Table:
    return table_type(path, Tree(root_of_table(path)), split_called(path.stem), columns)


def read_table(table: Table) -> Source:
    """A table by itself. Without a column of splits, it is all one split, whatever its name."""
    path, found = table.path, table.labelled()
    if not table.roles["split"]:
        found = [entry._replace(split="train") for entry in found]
    others = [f for f in path.parent.glob(f"*{path.suffix}") if split_called(f.stem) and f != path]
    if table.split == "train" and others:
        notice(f"Not using {files.listing(sorted(others))}. Give the folder to use every split.")
    listed = entries.files_of(found + table.pool)
    beside = {file for folder in {file.parent for file in listed} for file in folder.glob("[!.]*")}
    files.report_unused(sorted(filter(decoding.is_image, beside - listed)), f"not in {path.name}")
    return entries.as_source(found, path, _class_names([table]), table.pool)


def read_unlabelled_folder(tree: Tree) -> Images:
    """The files but masks, or else the images in the test split's tables or the only ones."""
    if (pictures := tree.unlabelled()) is not None:
        return pictures
    tables = Tables(tree, GUESSED)
    if not (inside := [table for table in tables.all if table.file_column is None]):
        raise UserError("\n".join([files.nothing_readable(tree), *tables.reasons(set())]))
    chosen = tables.chosen([table for table in inside if table.split == "test"] or inside)
    notice(f"Reading {files.listing(table.path for table in chosen)}.")
    return entries.images_of([entry for table in chosen for entry in table.unlabelled()])


def _other_images(table: Table, known: set[Path]) -> Iterator[Images]:
    """Yield the images that a table holds, or names apart from the `known` files."""
    with contextlib.suppress(UserError):  # A table that is broken gives none.
        for found in table.every_image():
            if new := [x for x in found if not (isinstance(x.image, Path) and x.image in known)]:
                yield entries.images_of(new)


def every_image_in_folder(tree: Tree) -> Iterator[Images]:
    if tree.readable:
        yield tree.pictures(tree.readable)
    for table in Tables(tree, GUESSED).all:
        yield from _other_images(table, {*tree.readable})


def every_image_of_table(path: Path) -> Iterator[Images]:
    """Yield the images inside a table, or else the files below its root and any that it names."""
    try:
        table = lone_table(path, GUESSED)
    except UserError:  # Its columns are unclear, but the files are there all the same.
        table = None
    if table and table.file_column is None:
        yield from _other_images(table, set())
        return
    tree = table.tree if table else Tree(root_of_table(path))
    if tree.readable:
        yield tree.pictures(tree.readable)
    if table:
        yield from _other_images(table, {*tree.readable})
