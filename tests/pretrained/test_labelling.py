"""`launch.suggest` without a workdir, and the server of `launch.label`, on a tiny backbone."""

import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from launch import audit, label, predict, suggest, train
from launch.inference import suggestions
from launch.label_page import models as models_module
from launch.label_page import stopping
from launch.label_page.store import NO_CLASS, Author, Mark, Store
from launch.runtime.console import UserError
from launch.workdir.folder import Workdir
from tests.pretrained.page import COLOURS, Page, flags_of, rows_of, write_photos


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos")


def suggested(source, output, settings, count, *more):
    arguments = f"--data={source}", f"--output={output}", f"--count={count}", *more
    suggest.main([*arguments, *flags_of(settings)])
    return [row["id"] for row in rows_of(output.read_text())]


def test_suggestions_need_no_model_and_start_from_any_labels(photos, tmp_path, settings, capsys):
    output = tmp_path / "next.csv"
    shutil.copy(photos / "red 00.png", photos / "red copy.png")
    assert {x.split()[0] for x in suggested(photos, output, settings, 3)} == {*COLOURS}
    assert "Passing over 2 files" in capsys.readouterr().err
    (photos / "labels.csv").write_text("file,label\nred 00.png,red\ngreen 01.png,green\n")
    ids = suggested(photos, output, settings, 30)
    assert ids[0].startswith("blue") and len(set(ids)) == len(ids) == 22
    assert not {"red 00.png", "red copy.png", "green 01.png", "cut.png"} & {*ids}
    assert len(suggested(photos, output, settings, 30, "--noexisting_labels")) == 24
    with pytest.raises(UserError, match="has its own settings"):
        suggested(photos, output, settings, 3, f"--workdir={tmp_path}")


def test_a_folder_whose_images_all_have_labels_gets_no_suggestion(photos, tmp_path, settings):
    for colour in "red", "green":
        (tmp_path / "all" / colour).mkdir(parents=True)
        for file in photos.glob(f"{colour} 0*.png"):
            shutil.copy(file, tmp_path / "all" / colour)
    with pytest.raises(UserError, match="Every image has a label already"):
        suggested(tmp_path / "all", tmp_path / "next.csv", settings, 3)


def test_names_guess_before_any_label_and_wrong_ones_give_way():
    truth = np.arange(60) % 3
    noise = np.random.RandomState(0).normal(0, 0.1, (60, 6))
    vectors = np.float32(np.tile(np.eye(3)[truth], 2) + noise)
    features = suggestions.standardised(vectors, 3)
    for shift, count in (0, 0), (1, 6):
        scores = suggestions.zero_shot(vectors, np.float32(20 * np.roll(np.eye(3), shift, 0)))
        labels = np.where(np.arange(60) < count, truth, -1)
        assert (suggestions.guessed(features, labels, 3, scores).argmax(axis=1) == truth).all()


def test_a_sitting_leaves_an_ordinary_workdir(photos, tmp_path, settings, monkeypatch):
    monkeypatch.setattr(models_module, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(stopping, "FEWEST_RANDOM", 12)
    before = {path: path.read_bytes() for path in photos.iterdir()}
    page = Page(photos, tmp_path / "run", settings, COLOURS)
    names = sorted(name for name in page.models.ids if " " in name)
    page.mark(names[::2], "random")
    page.mark(names[1:2], label="red")
    page.mark(names[3:4], label="")
    page.mark(names[5:6], label=NO_CLASS)
    page.models.start()
    state = page.until("isCurrent")
    assert (state["left"], state["skipped"], state["unreadable"]) == (9, 1, 2)
    assert (state["outlook"]["random"], state["outlook"]["scored"]) == (12, 14)
    assert all(x["guess"] == x["name"].split()[0] for x in page.view("grid")[:3])
    assert not any("guess" in tile for tile in state["draws"])
    suspect = page.view("suspects")[0]
    assert (suspect["name"], suspect["label"], suspect["guess"]) == (names[1], "red", "blue")
    assert {x["name"] for x in page.view("predicted", "green")} == {*names[9:16:2]}
    why = page.get(f"why/{page.models.ids.index(names[9])}").json
    assert why["guess"] == why["nearest"][0]["label"] == "green" and "base64" in why["map"]
    table = page.downloaded()
    sources = [table[name]["source"] for name in (names[0], names[3], names[-1], "cut.png")]
    assert sources == ["person", "skipped", "model", "unreadable"] and len(table) == 26
    assert (table[names[5]]["label"], table[names[5]]["source"]) == ("", "no_class")
    assert "accept" in {row["decision"] for row in table.values()}
    page.mark(names[1:2])
    page.models.close()
    assert page.models.result["error"] == 0 and not page.models.problem

    workdir, output = f"--workdir={tmp_path}/run", tmp_path / "out.csv"
    assert names[5] not in page.workdir.manifest_file.read_text()
    assert Page(photos, tmp_path / "run", {}).sync()["earlier"] == page.sync()["outlook"]
    audit.main([workdir, f"--output={output}"])
    assert len(rows_of(output.read_text())) == 13
    predict.main([workdir, f"--output={output}", f"--data={photos / names[-1]}"])
    assert rows_of(output.read_text())[0]["label"] == "red"
    assert before == {path: path.read_bytes() for path in photos.iterdir()}
    for name in "cut.png", "empty.jpg":
        (photos / name).unlink()
    assert sorted(suggested(photos, output, {}, 20, workdir)) == names[3::2]


def test_train_finishes_a_killed_sitting_in_the_pools_form(photos, tmp_path, settings, capsys):
    for name in "red small.png", "green small.png":
        Image.new("L", (9, 9), len(name)).save(photos / name)
    page = Page(photos, tmp_path / "run", settings, COLOURS)
    page.mark(["red small.png", "green small.png"])
    page.mark(["blue 02.png"], label=NO_CLASS)
    (photos / "blue 02.png").rename(photos / "foreign.png")
    train.main([f"--workdir={tmp_path}/run"])
    data = json.loads((tmp_path / "run" / "config.json").read_text())["data"]
    assert (data["image_shape"], data["num_unlabelled"]) == ([12, 20, 3], 23)
    assert "cut.png" in capsys.readouterr().err
    again = Page(photos, tmp_path / "run", settings | {"resolution": 42}, ["pink"])
    assert again.models.store.classes == COLOURS
    assert len(again.models.store.marks) == 3 and not again.workdir.model_file.exists()


def test_the_draws_take_in_chosen_labels_but_ask_again_after_a_grid(photos, tmp_path, settings):
    (photos / "cut.png").unlink()
    page = Page(photos, tmp_path / "run", settings, COLOURS)
    first, second, third, fourth = (x["name"] for x in page.sync()["draws"][:4])
    page.mark([first, fourth])
    assert page.mark([second], "grid")["draws"][0]["name"] == second
    page = Page(photos, tmp_path / "run", settings)
    assert page.mark([second], "random")["draws"][0]["name"] == third
    page.mark([second], label="red")
    selections = {name: selection for name, (_, selection) in page.saved().items()}
    assert selections == {first: "random", second: "random", fourth: "chosen"}


def test_every_change_is_kept_and_can_be_undone_after_a_restart(photos, tmp_path):
    workdir, (a, b, c) = Workdir(tmp_path / "run"), ["red 00.png", "red 03.png", "red 06.png"]
    d, names = "red 09.png", ("=SUM(1)", '<b>é, "x"', "'7")
    steps = [
        lambda store: store.start({}, [*names]),
        lambda store: store.mark({a: Mark(names[0], "random"), b: Mark(names[1], "grid")}),
        lambda store: store.mark({c: Mark("", "chosen")}),
        lambda store: store.mark({c: Mark(NO_CLASS, "random")}),
        lambda store: store.mark({d: Mark("dog", "picked")}, Author(), new_class="dog"),
        lambda store: store.mark({a: Mark(names[2], "picked", first=names[0])}),
        lambda store: store.rename(names[0], "cat"),
        lambda store: store.rename(names[1], "cat"),
    ]
    states = []
    for step in steps:
        step(store := Store(workdir, photos))
        states.append((store.classes, store.marks))
    assert store.classes == ("cat", "'7", "dog") and store.marks[b] == Mark("cat", "grid")
    assert store.marks[a] == Mark("'7", "random", first="cat")
    for state in states[::-1]:
        store = Store(workdir, photos)
        assert (store.classes, store.marks) == state
        if state is not states[0]:
            store.undo(store.history[-1].author.action)
    for name in "", "n/a", "'7'\0", "=sum(1)", "1.0", "-1":
        with pytest.raises(UserError, match="cannot name a class"):
            store.rename(None, name)


def test_existing_labels_count_as_random_and_keep_their_groups(photos, tmp_path, settings):
    table = "file,label,patient\nred 00.png,red,p\nblue 02.png,blue,q\ncut.png,red,p\n"
    (photos / "labels.csv").write_text(table)
    page = Page(photos, tmp_path / "run", settings)
    assert page.saved() == {"red 00.png": ("red", "random"), "blue 02.png": ("blue", "random")}
    assert [row["group"] for row in rows_of(page.workdir.labels_file.read_text())] == ["1", "0"]
    assert not Page(photos, tmp_path / "other", settings, uses_labels=False).models.store.marks


@pytest.mark.parametrize("source", ["", "patients.csv"])
def test_new_labels_take_their_groups_from_a_table(source, photos, tmp_path, settings):
    (photos / "patients.csv").write_text("file,patient_id\nred 00.png,p\nblue 02.png,q\n")
    page = Page(photos / source, tmp_path / "run", settings, COLOURS)
    page.mark(["red 00.png", "blue 02.png"])
    assert [row["group"] for row in rows_of(page.workdir.labels_file.read_text())] == ["1", "0"]


def test_the_server_answers_only_its_own_page(photos, tmp_path, settings):
    page = Page(photos, tmp_path / "run", settings, COLOURS)
    row, client = page.models.ids.index("red 00.png"), page.client
    shown = Image.open(io.BytesIO(page.get(f"image/large/{row}").data))
    np.testing.assert_array_equal(shown, Image.open(photos / "red 00.png"))
    action = {"id": "a", "kind": "mark", "marks": page.marks(["red 00.png"]), "how": "chosen"}
    body, static = {"tab": "first", "actions": [action]}, "/secret/static/main.js"
    refused = [
        client.get("/"),
        client.get("/sécret/download"),
        client.get(static, headers={"Host": "other.test"}),
        client.post("/secret/sync", json=body),
        client.post("/secret/sync", json=body, headers={"Origin": "http://localhost:1"}),
        page.get("image/large/26"),
        page.get("static/../server.py"),
    ]
    assert [x.status_code for x in refused] == [403, 403, 400, 403, 403, 409, 404]
    for fields, cause in [
        ({"marks": [{"row": -1, "was": None, "label": "red"}]}, "cannot be read"),
        ({"marks": page.marks(["red 00.png"], "pink")}, "no class 'pink'"),
        ({"marks": page.marks(["red 00.png"], "RED"), "newClass": "RED"}, "cannot name a class"),
        ({"marks": None}, "cannot read that action"),
    ]:
        assert cause in page.refusal("mark", how="chosen", **fields)
    assert not page.workdir.labels_file.exists()
    assert client.get(static, headers={"Host": "[::1]:8765"}).status_code == 200


def test_a_workdir_has_one_page_and_a_page_needs_files(photos, tmp_path, settings):
    arguments = [f"--workdir={tmp_path}/run", *flags_of(settings)]
    with pytest.raises(UserError, match="labels image files"):
        label.main([*arguments, "--data=fashion_sample"])
    with (
        Workdir(tmp_path / "run" / "labelling").locked(),
        pytest.raises(UserError, match="Another"),
    ):
        label.main([*arguments, f"--data={photos}"])
