"""Columns that a user names, groups, the labelling page's table, and a source's own pool."""

import csv

import numpy as np
import pytest

from launch.data import sources
from launch.data.arrays import Columns
from launch.data.table_writing import _cell
from launch.runtime.console import UserError
from tests.commands.test_image_files import FILES, GREY, LABELS, NAMES, read_by_format, save, write

PATIENTS = [f"Smith{row // 6}" for row in range(18)]
LESIONS = [f"L{row // 2}" for row in range(18)]
KINDS = [NAMES[label] for label in LABELS]
FLAT = [f"{row:02}.png" for row in range(18)]


def table(path, **columns):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def train(source, **columns):
    return sources.read(str(source), Columns(**columns)).splits["train"]


@pytest.fixture
def flat(tmp_path):
    return write(tmp_path, files=FLAT)


@pytest.mark.parametrize("whole_folder", [False, True])
def test_named_columns_override_every_guess(flat, whole_folder):
    columns = {"file": FLAT[::-1], "Scan": FLAT, "label": LESIONS, "dx": KINDS, "set": PATIENTS}
    path = table(flat / "a.csv", **columns, lesion=LESIONS)
    raw = train(flat if whole_folder else path, file="scan", label="dx", group="set")
    assert (raw.images.ids, raw.labels.tolist(), raw.groups.tolist()) == (FLAT, KINDS, PATIENTS)
    assert sources.read_unlabelled(str(path), columns=Columns("Scan")).ids == FLAT
    assert sources.read_unlabelled(str(path), columns=Columns("absent")).ids == FLAT[::-1]


@pytest.mark.parametrize("role", Columns._fields)
def test_a_name_that_is_no_heading_is_refused(tmp_path, role):
    with pytest.raises(UserError, match=f"config.{role}_column is set"):
        train(write(tmp_path), **{role: "dx"})
    with pytest.raises(UserError, match=f"config.{role}_column is set"):
        train("fashion_sample", **{role: "dx"})
    for source in table(tmp_path / "labels.csv", file=FILES, label=KINDS), tmp_path:
        with pytest.raises(UserError, match=f"config.{role}_column is 'dx'.* 'file', 'label'"):
            train(source, **{role: "dx"})


def test_the_coarsest_obvious_column_is_the_group_and_never_the_label(flat, capsys):
    patients = [*PATIENTS[:-2], "", "N/A"]
    path = table(flat / "a.csv", file=FLAT, lesion_id=LESIONS, dx=KINDS, PatientName=patients)
    raw = train(path)
    assert (raw.labels.tolist(), raw.groups.tolist()) == (KINDS, [*PATIENTS[:-2], "", ""])
    said = capsys.readouterr().err
    assert "'PatientName' are kept together" in said and "Smith" not in said
    assert train(path, label="dx", group="none").groups is None
    path = table(flat / "a.csv", file=FLAT, subject=PATIENTS)
    with pytest.raises(UserError, match=r"config\.label_column"):
        train(path)
    assert train(path, label="subject").groups is None
    assert read_by_format(2, path).splits["train"].labels.tolist() == PATIENTS


@pytest.mark.parametrize("columns", [{"patient": PATIENTS}, {"patient": PATIENTS, "label": KINDS}])
@pytest.mark.parametrize("group", ["", "patient"])
def test_class_folders_take_their_groups_from_a_table(tmp_path, columns, group):
    table(write(tmp_path) / "metadata.csv", file=FILES, **columns)
    raw = train(tmp_path, group=group)
    assert (raw.labels.tolist(), raw.groups.tolist()) == (KINDS, PATIENTS)


def test_groups_of_arrays(tmp_path):
    arrays = {"x_train": GREY, "y_train": LABELS, "x_test": GREY[:2], "y_test": LABELS[:2]}
    np.savez(tmp_path / "a.npz", **arrays, groups_train=LABELS, groups_test=[2.0, np.nan])
    found = sources.read(str(tmp_path / "a.npz")).splits
    assert found["train"].groups.tolist() == [*map(str, LABELS)]
    assert found["test"].groups.tolist() == ["2", ""]
    np.savez(tmp_path / "a.npz", **arrays, groups_train=[1])
    with pytest.raises(UserError, match="groups_train needs one value for each image"):
        train(tmp_path / "a.npz")


def test_the_labelling_pages_table_is_read_back(tmp_path):
    names, labels = ["=a.png", "'b.png", "-c.png", "d.png"], ["=1+1", "'tis", "@home", "-1"]
    write(tmp_path, GREY[:4], names)
    names[3] = str(tmp_path / "d.png")
    cells = {"file": [*map(_cell, names)], "label": [*map(_cell, labels)]}
    raw = train(
        table(tmp_path / "labels.csv", **cells, selection=["chosen", "random", "", "Chosen"])
    )
    assert (raw.images.ids, raw.labels.tolist()) == (names, labels)
    assert raw.is_random.tolist() == [False, True, True, False]
    with pytest.raises(UserError, match="line 3: the selection 'chsen'"):
        train(table(tmp_path / "labels.csv", **cells, selection=["chosen", "chsen", "", ""]))
    raw = train(table(tmp_path / "labels.csv", file=names, label=cells["label"]))
    assert (raw.labels.tolist(), raw.is_random) == (cells["label"], None)


@pytest.mark.parametrize(
    ("classes", "pool"), [("", "no_label"), ("train", "unlabeled"), ("train", "train/Unlabelled")]
)
def test_a_folder_marked_as_unlabelled_is_the_pool(tmp_path, classes, pool):
    write(tmp_path / classes)
    assert sources.read(str(tmp_path)).pool is None
    save(tmp_path / pool / "1.png", GREY[0])
    source = sources.read(str(tmp_path))
    assert source.splits["train"].labels.tolist() == KINDS
    assert source.pool.ids == [f"{pool}/1.png"]
    if pool == "no_label":
        assert pool in read_by_format(2, tmp_path).splits["train"].labels
