"""A labelling workdir whose project is moved, copied or changed: today's, and format 3's."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from launch import audit, predictor, train
from launch.data import sources
from launch.data.arrays import Columns
from launch.label_page.store import Mark
from launch.runtime import hosts
from launch.runtime.console import UserError
from launch.workdir.folder import Workdir
from launch.workdir.migrations import labelling
from tests.commands import running
from tests.format_2.write import write_backbone
from tests.format_3 import write_more
from tests.format_3.write_more import BACKBONE, COLOURS
from tests.pretrained.page import Page, rows_of

MARKS = {
    **{f"{COLOURS[row % 3]} {row:02}.png": Mark(COLOURS[row % 3], "random") for row in range(6)},
    "red 06.png": Mark("red", "chosen"),
    "day 2/green 10.png": Mark("green", "grid"),
    "blue 08.png": Mark("", "chosen"),
    "day 2/red 09.png": Mark("blue", "chosen"),
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The backbone lies outside the projects, as the Hub's cache does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("home"))
        write_backbone()
    return folder


def settings_of(home):
    return BACKBONE | {"backbone": str(home / "backbone")}


@pytest.fixture(params=["today", "format 3"])
def project(request, home, tmp_path):
    """photos/ and labelled/, with `MARKS`."""
    project = tmp_path / "project"
    shutil.copytree(write_more.SAVED / "photos", project / "photos")
    if request.param == "today":
        store = Page(project / "photos", project / "labelled", settings_of(home), COLOURS).store
        for name, mark in MARKS.items():
            store.mark({name: mark})
        return project
    workdir = shutil.copytree(write_more.SAVED / "labelled", project / "labelled")
    for file in "config.json", "labels.csv", "labelling/state.json":
        text = (workdir / file).read_text().replace("/project/backbone", str(home / "backbone"))
        (workdir / file).write_text(text.replace(f"{write_more.PLACE}/", f"{project}/"))
    return project


def page_of(project):
    return Page(project / "photos", project / "labelled", {})


def trained(project):
    """The labels that `launch.train --workdir` learns from, by id."""
    train.main([f"--workdir={project}/labelled"])
    rows = rows_of((project / "labelled" / "examples.csv").read_text())
    return {row["id"]: row["label"] for row in rows if row["split"] == "train"}


def labels_of(marks):
    return {name: mark.label for name, mark in marks.items() if mark.label}


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_the_page_resumes_with_every_label_skip_and_undo(relocate, project, tmp_path):
    there = Path(relocate(project, tmp_path / "elsewhere"))
    page = page_of(there)
    assert page.store.marks == MARKS and page.store.classes == COLOURS
    state = page.sync()
    assert (state["left"], state["skipped"], state["random"]) == (8, 1, 6)
    *earlier, last = page.sync(wantsHistory=True)["history"]
    assert len(earlier) == len(MARKS) - 1 and last["tiles"][0]["name"] == "day 2/red 09.png"
    page.act("undo", of=last["id"])
    page.mark(["green 07.png"])
    expected = labels_of(MARKS) | {"green 07.png": "green"}
    del expected["day 2/red 09.png"]
    assert {name: label for name, (label, _) in page.saved().items()} == expected
    if project.exists():
        assert page_of(project).store.marks == MARKS


def test_the_images_and_the_workdir_may_move_apart(project, tmp_path):
    photos = shutil.move(project / "photos", tmp_path / "disk" / "heap")
    workdir = shutil.move(project / "labelled", tmp_path / "runs" / "a" / "mine")
    assert Page(Path(photos), workdir, {}).store.marks == MARKS
    assert len(sources.read(f"{workdir}/labels.csv").splits["train"].images) == 9


def test_a_copy_trains_on_its_own_labels_and_images(project, tmp_path):
    alone = shutil.copytree(project / "labelled", tmp_path / "alone" / "labelled").parent
    whole = shutil.copytree(project, tmp_path / "whole")
    page_of(project).act("rename", old="blue", new="green")
    assert trained(alone) == labels_of(MARKS)
    shutil.rmtree(project)
    assert trained(whole) == labels_of(MARKS)
    assert predictor.load(whole / "labelled").class_names == ("blue", "green", "red")


def test_a_renamed_image_keeps_its_label_and_so_does_one_that_comes_back(project, tmp_path, capsys):
    photos = project / "photos"
    (photos / "red 00.png").rename(photos / "day 2" / "first.png")
    (photos / "blue 02.png").rename(tmp_path / "away.png")
    expected = dict(MARKS)
    expected["day 2/first.png"] = expected.pop("red 00.png")
    away = expected.pop("blue 02.png")
    assert trained(project) == labels_of(expected)
    assert "1 labelled image(s) are not in" in capsys.readouterr().err
    page = page_of(project)
    assert page.store.marks == expected and "blue 02.png" in capsys.readouterr().err
    assert page.sync()["absent"] == 1
    page.act("rename", old="blue", new="navy")
    (tmp_path / "away.png").rename(photos / "blue 02.png")
    assert page_of(project).store.marks["blue 02.png"] == away._replace(label="navy")


def test_labels_follow_the_images_through_a_renumbering(project, tmp_path):
    page_of(project)
    photos = project / "photos"
    (photos / "red 00.png").rename(tmp_path / "away.png")
    (photos / "green 01.png").rename(photos / "red 00.png")
    (photos / "blue 08.png").rename(photos / "green 01.png")
    marks = page_of(project).store.marks
    assert (marks["red 00.png"].label, marks["green 01.png"].label) == ("green", "")
    assert len(marks) == len(MARKS) - 1
    (tmp_path / "away.png").rename(photos / "back.png")
    assert page_of(project).store.marks == marks | {"back.png": MARKS["red 00.png"]}


def test_an_unlabelled_image_that_takes_a_name_gets_no_label(project, tmp_path):
    page_of(project)
    photos, expected = project / "photos", dict(MARKS)
    unlabelled = sorted({str(x.relative_to(photos)) for x in photos.rglob("*.png")} - {*MARKS})
    (photos / "red 00.png").rename(tmp_path / "first.png")
    (photos / unlabelled[0]).rename(photos / "red 00.png")
    (photos / "green 01.png").rename(photos / "renumbered.png")
    (photos / "blue 02.png").rename(tmp_path / "second.png")
    expected["renumbered.png"] = expected.pop("green 01.png")
    away = {"first.png": expected.pop("red 00.png"), "second.png": expected.pop("blue 02.png")}
    assert page_of(project).store.marks == expected
    (photos / unlabelled[1]).rename(photos / "blue 02.png")
    assert trained(project) == labels_of(expected)
    assert page_of(project).store.marks == expected
    for name in away:
        (tmp_path / name).rename(photos / name)
    assert page_of(project).store.marks == expected | away


def test_another_configs_run_on_a_table_in_its_workdir_is_left_alone(project, home):
    (workdir := project / "own").mkdir()
    rows = [f"../photos/{name},{label}\n" for name, label in labels_of(MARKS).items()]
    (workdir / "labels.csv").write_text("".join(["file,label\n", *rows]))
    running.train("pretrained_linear", workdir / "labels.csv", workdir, **settings_of(home))
    with pytest.raises(UserError, match="not labelled here"):
        Page(project / "photos", workdir, {})
    assert (workdir / "model.npz").exists()


def test_an_edited_image_keeps_its_label_but_another_heap_gets_none(project, tmp_path):
    other = shutil.copytree(project / "photos", tmp_path / "other")
    for file in [*other.rglob("*.png"), project / "photos" / "red 03.png"]:
        Image.open(file).transpose(Image.Transpose.FLIP_TOP_BOTTOM).save(file)
    assert page_of(project).store.marks == MARKS
    (other / "red 03.png").unlink()
    page = Page(other, project / "labelled", {})
    assert page.sync()["left"] == 17
    assert page.store.marks == {f"../project/photos/{name}": x for name, x in MARKS.items()}
    assert page_of(project).store.marks == MARKS


def test_no_file_that_is_passed_on_holds_a_path_or_a_patient(project, tmp_path):
    trained(project)
    workdir = project / "labelled"
    audit.main([f"--workdir={workdir}", f"--output={tmp_path}/audit.csv"])
    assert {x["id"] for x in rows_of((tmp_path / "audit.csv").read_text())} == {*labels_of(MARKS)}
    for name in "report.html", "labels.csv", "examples.csv":
        assert str(tmp_path.parent) not in (workdir / name).read_text(), name
    assert not any(b"Patient" in x.read_bytes() for x in workdir.rglob("*") if x.is_file())
    groups = {x["file"]: x["group"] for x in rows_of((workdir / "labels.csv").read_text())}
    assert groups["red 00.png"] == groups["day 2/red 09.png"] != groups["red 03.png"]


def test_the_report_says_which_images_are_scored_and_shows_the_others(project):
    trained(project)
    report = " ".join((project / "labelled" / "report.html").read_text().split())
    assert "6 of the 9 training images are scored" in report
    chosen = report.partition('<section id="chosen">')[2].partition("</section>")[0]
    assert "Of the 3 images that were chosen" in chosen and "day 2/red 09.png" in chosen


def test_a_table_that_a_spreadsheet_saved_gives_the_same_labels(project):
    page_of(project)
    table = project / "labelled" / "labels.csv"
    text = table.read_text().replace(",", ";") + "\n;;\ngreen 07.png;green\n"
    table.write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    assert page_of(project).store.marks == MARKS | {"green 07.png": Mark("green", "random")}


def test_format_3s_labelling_workdir_predicts_as_it_did(home, tmp_path):
    workdir = shutil.copytree(write_more.SAVED / "labelled", tmp_path / "labelled")
    saved = json.loads((workdir / "config.json").read_text())
    saved["config"]["backbone"] = str(home / "backbone")
    (workdir / "config.json").write_text(json.dumps(saved))
    model = predictor.load(workdir)
    images = model.read(shutil.copytree(write_more.SAVED / "photos", tmp_path / "photos"))[1]
    expected = np.load(write_more.SAVED / "expected.npz")["labelled"]
    np.testing.assert_allclose(model(images), expected, atol=1e-3)
    assert set(model.audit().id) == {*labels_of(MARKS)}


def test_the_writer_upgrades_format_3s_labels_without_the_other_processes(tmp_path, monkeypatch):
    workdir = Workdir(shutil.copytree(write_more.SAVED / "labelled", tmp_path / "labelled"))
    photos = shutil.copytree(write_more.SAVED / "photos", tmp_path / "photos")
    (photos / "red 00.png").rename(photos / "renamed.png")
    monkeypatch.setattr(hosts, "_is_together", True)
    monkeypatch.setattr(hosts, "several", lambda: True)
    monkeypatch.setattr(hosts, "_all_gather", lambda _: pytest.fail("it waits for the others"))
    labelling.upgrade(workdir)
    assert all(row["digest"] for row in rows_of(workdir.labels_file.read_text()))


def test_a_workdir_in_another_project_labels_none_of_its_namesakes(project, tmp_path):
    other = shutil.copytree(project, tmp_path / "other")
    for file in (other / "photos").rglob("*.png"):
        Image.open(file).transpose(Image.Transpose.FLIP_TOP_BOTTOM).save(file)
    assert page_of(other).sync()["left"] == 18


def test_patients_follow_their_table_through_a_renumbering(project):
    page_of(project)
    table = project / "photos" / "patients.csv"
    table.write_text(table.read_text().replace("green 07.png,Patient-7", "green 07.png,Patient-0"))
    groups = page_of(project).store.groups
    assert groups["green 07.png"] == groups["red 00.png"] != groups["day 2/green 16.png"]


def test_images_that_a_table_lists_elsewhere_keep_their_labels_when_it_moves(home, tmp_path):
    photos = shutil.copytree(write_more.SAVED / "photos", tmp_path / "server")
    (project := tmp_path / "project").mkdir()
    (project / "list.csv").write_text("\n".join(["file", *map(str, photos.glob("*.png"))]))
    page = Page(project / "list.csv", project / "run", settings_of(home), COLOURS)
    page.mark([str(photos / "red 00.png")], label="red")
    moved = Path(shutil.move(project, tmp_path / "deeper" / "project"))
    marks = Page(moved / "list.csv", moved / "run", {}).store.marks
    assert marks == {"../../server/red 00.png": Mark("red", "chosen")}


def test_labels_come_back_with_their_heap(project, tmp_path):
    (tmp_path / "other").mkdir()
    Image.new("RGB", (20, 12), "red").save(tmp_path / "other" / "red 00.png")
    Page(tmp_path / "other", project / "labelled", {}).mark(["red 00.png"], label="green")
    marks = page_of(project).store.marks
    assert marks == MARKS | {"../../other/red 00.png": Mark("green", "chosen")}


def test_a_named_column_of_the_pages_table_is_used(project):
    page_of(project)
    table = project / "labelled" / "labels.csv"
    lines = table.read_text().splitlines()
    table.write_text("\n".join([f"{lines[0]},second", *(f"{x},k{len(x) % 2}" for x in lines[1:])]))
    found = sources.read(str(table), Columns(label="second", group="none")).splits["train"]
    assert set(found.labels) == {"k0", "k1"} and found.groups is None
