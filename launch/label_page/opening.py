"""From a folder and a workdir to a sitting, new or resumed."""

import dataclasses
import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np

from launch import configs
from launch.configs.choice import Choice
from launch.data import arrays, decoding, files, labels, page_labels, sources, splits
from launch.data.arrays import Columns, Pictures, Source
from launch.inference.pool import Pool, existing_labels
from launch.label_page.models import Models, remove_model
from launch.label_page.store import Mark, Store
from launch.runs import run
from launch.runtime.console import UserError, notice
from launch.workdir import record
from launch.workdir.folder import Workdir
from launch.workdir.migrations import labelling

_CONFIG = "pretrained_tick"


def _is_writable(file: str) -> bool:
    """Whether a table's cell gives this path back."""
    has_backslash = os.sep == "/" and "\\" in file
    return files.as_text(file) == file and not ({"\r", "\n"} & {*file} or has_backslash)


def _marks_of(source: Source, folder: Path, known: set[str]) -> dict[str, Mark]:
    marks = {}
    for raw in source.splits.values():
        classes, faults = labels.find_classes(raw, source.class_names), decoding.faults(raw.images)
        for row, file in enumerate(arrays.files_of(raw.images)):
            if file and (name := page_labels.id_of(file, folder)) in known and row not in faults:
                how = "random" if raw.is_random is None or raw.is_random[row] else "chosen"
                marks[name] = Mark(classes.names[classes.of_image[row]], how)
    return marks


def _could_be_labelled(saved: record.Parsed, workdir: Workdir, table: str) -> bool:
    """Whether a saved run is the one that the page would make of its `table`."""
    unknown = saved.settings.keys() - vars(configs.named(_CONFIG)).keys()
    if unknown or saved.settings["data"] != table:
        return False
    return not record.differences(saved, workdir.code_file, run.choose(_CONFIG, saved.settings))


def opened(
    source: str,
    workdir: Workdir,
    overrides: dict[str, Any],
    class_names: list[str],
    uses_labels: bool,
    max_error: float,
) -> Models:
    """The workdir holds a `pretrained_tick` run of labels.csv and the source when this returns."""
    source, is_new = sources.canonical(source), not workdir.labelling_file.exists()
    saved = record.parse(workdir.config_file) if workdir.config_file.exists() else None
    own = {"data": str(workdir.labels_file.resolve()), "unlabelled": source}
    if saved and is_new and not _could_be_labelled(saved, workdir, own["data"]):
        raise UserError(f"{workdir.path} holds a run that was not labelled here. Choose a new one.")
    given = run.choose(_CONFIG, (saved.settings if saved else {}) | overrides | own)
    columns: Any = dict.fromkeys(["file_column", "label_column", "group_column"], "")
    chosen: Choice = given._replace(config=dataclasses.replace(given.config, **columns))

    images = sources.read_unlabelled(source, columns=Columns(given.config.file_column))
    folder = sources.root_of(source)
    if not (isinstance(images, Pictures) and images.files and folder):
        raise UserError(f"The page labels image files, and {source} has none. Try launch.suggest.")
    names = [page_labels.id_of(file, folder) for file in images.files]
    # By a hash of each name, so that the draws so far stay a fair sample when files are added.
    keys = [hashlib.sha256(f"{chosen.config.seed} {id}".encode()).digest() for id in images.ids]
    drawn = sorted(range(len(images)), key=keys.__getitem__)
    is_same = saved and not record.differences(saved, workdir.code_file, chosen)
    pool = Pool(arrays.take(images, drawn), chosen, saved.data if saved and is_same else None)
    for row, at in enumerate(drawn):
        if not _is_writable(names[at]):
            pool.faults[row] = f"{files.as_text(names[at])} has a name that no table can hold."

    labelling.upgrade_locked(workdir, source)
    store, marks = Store(workdir, folder), {}
    store.group_column = given.config.group_column or store.group_column
    named = splits.columns_of(given.config)._replace(group=store.group_column)
    groups = sources.groups_of(source, images, named)
    by_name = {page_labels.id_of(file, folder): group for file, group in groups.items() if group}
    store.take_groups(by_name, replaces=bool(given.config.group_column))
    has_marks = bool(store.marks or store.absent)
    if is_new and uses_labels and not has_marks and (found := existing_labels(source, given)):
        marks = _marks_of(found, folder, set(filter(_is_writable, names)))
    with workdir.locked():
        if not saved:
            workdir.admit(chosen)
        store.start(marks, class_names if is_new or not store.classes else [])
        if not is_same:
            remove_model(workdir)
            workdir.write(pool.record)
        elif saved:
            workdir.write(saved.record(chosen))  # The images may have moved.
    if class_names and not chosen.config.text_prior:
        notice(
            "Guesses begin once two classes have a label. With --config.text_prior they begin at "
            "once, from the classes' names, after a download of 810 MB."
        )
    return Models(
        pool, [names[at] for at in drawn], np.argsort(drawn).tolist(), store, workdir, max_error
    )
