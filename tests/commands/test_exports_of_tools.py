"""What labelling tools and published sets write: pools, JSON, escaped paths, icons and labels."""

import json

import numpy as np
import pytest
from PIL import Image

from launch import configs
from launch.data import labels, sources, splits
from launch.data.arrays import Raw, Source
from launch.runtime.console import UserError
from tests.commands.test_image_files import GREY, save
from tests.commands.test_layouts import LABELS, NAMES, assert_holds, each, publish
from tests.commands.test_pixels import fitted

POOLS = "_unlabeled __UNLABELLED__ Un-labeled 0_unlabeled UnlabeledImages unlabeled_2024 NoLabel"


@pytest.mark.parametrize(
    "pool", [*POOLS.split(), "not labelled", "no_label_images", "ant/_unlabeled", "unannotated/a"]
)
def test_a_pool_however_it_is_spelt_or_placed(tmp_path, pool):
    publish(tmp_path, [("all", "{name}/{row}.png"), ("val", pool + "/{n}.png")])
    summary = sources.summary(sources.read(str(tmp_path)))
    assert summary == "train: 18 images: ant 6, bee 6, sea fly 6\nunlabelled: 3"


@pytest.mark.parametrize("name", ["bottle_without_label", "labeled_and_unlabeled", "unknown"])
def test_names_that_are_no_pool(name):
    assert not labels.names_pool(name)


def test_a_table_marks_its_pool(tmp_path):
    publish(tmp_path, [("all", "{row}.png"), ("all", "a.csv", "file,label", "{row}.png,{name}")])
    path = tmp_path / "a.csv"
    path.write_text(path.read_text().replace("bee", "_unlabeled"))
    for source in tmp_path, path:
        summary = sources.summary(sources.read(str(source)))
        assert summary == "train: 12 images: ant 6, sea fly 6\nunlabelled: 6"


def targets(form, suffix="", rows=range(18)):
    return {f"{row:06}{suffix}": form(int(LABELS[row])) for row in rows}


JSON = {
    "numbers": {"classes": NAMES, "labels": targets(int)},
    "numbers as text": {"classes": NAMES, "labels": targets(lambda x: f"{x}.0")},
    "names": {"classes": None, "labels": targets(NAMES.__getitem__)},
    "records": {"classes": NAMES, "labels": targets(lambda x: {"label": x, "confidence": 0.9})},
    "lists": {"classes": NAMES, "labels": targets(lambda x: [x], ".jpg")},
    "pairs": {"labels": [*targets(NAMES.__getitem__, ".jpg").items()]},
    "a bare mapping": targets(NAMES.__getitem__, ".jpg"),
    "a mapping to records": targets(lambda x: {"label": NAMES[x], "by": "me"}, ".jpg"),
}


def with_json(folder, content, split="all"):
    publish(folder, [(split, "data/{row:06}.jpg")])
    (folder / "labels.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize("form", JSON)
def test_json_that_maps_files_to_labels(tmp_path, form):
    assert_holds(with_json(tmp_path, JSON[form]), ["all"])
    assert_holds(tmp_path / "labels.json", ["all"])


def test_fiftyones_splits_and_images_without_labels(tmp_path):
    for split, rows in ("train", range(9)), ("test", range(12, 18)):
        with_json(tmp_path / split, {"classes": NAMES, "labels": targets(int, rows=rows)}, split)
    assert_holds(tmp_path, ["train", "test"])
    given = targets(int, rows=range(9)) | {"000004": None}
    with_json(tmp_path / "train", {"classes": NAMES, "labels": given}, "train")
    source = sources.read(str(tmp_path))
    assert source.pool.files == [tmp_path / "train/data/000004.jpg"]
    assert len(source.splits["train"].images) == 8


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"images": [], "annotations": []}, "not a list of records"),
        ({"classes": ["ant"], "labels": targets(int)}, "none of its classes"),
        ({"labels": targets(lambda x: [{"label": x, "bounding_box": []}])}, "labels boxes"),
        ({"classes": NAMES, "labels": targets(lambda x: [0, 1])}, "several labels"),
    ],
)
def test_json_that_cannot_be_used_is_the_error(tmp_path, content, cause):
    with pytest.raises(UserError, match=f"labels.json.*{cause}"):
        sources.read(str(with_json(tmp_path, content)))


@pytest.mark.parametrize("folder", ["?d=photos%5C", "?d=C%3A%5cMy%20files%5cphotos%5c"])
def test_label_studio_on_windows(tmp_path, folder):
    task = (
        '{{"data": {{"image": "/data/local-files/' + folder + 'IMG%20{row}.png"}}, '
        '"annotations": [{{"result": [{{"value": {{"choices": ["{name}"]}}}}]}}]}}'
    )
    publish(tmp_path, [("all", "photos/IMG {row}.png"), ("all", "project-1.jsonl", "", task)])
    assert_holds(tmp_path, ["all"])
    (tmp_path / "project-1.jsonl").write_text("{")
    with pytest.raises(UserError, match=r"project-1\.jsonl is not valid JSON"):
        sources.read(str(tmp_path))


@pytest.mark.parametrize("table", ["split_csv/1cls.csv", "mine/a.csv", "folds/1/a.csv"])
def test_paths_from_a_folder_above_the_table(tmp_path, table):
    rows = "all", table, "object,split,label,image", "plate,{split},{name},plate/{row}.png"
    publish(tmp_path, [("all", "plate/{row}.png"), rows])
    assert_holds(tmp_path / table, ["train", "val", "test"])


def test_a_missing_file_is_not_replaced_by_its_namesake_above(tmp_path):
    layout = each("new/a.csv", "file,label", "{row}.png,{name}", splits=["all"])
    publish(tmp_path, [("all", "{row}.png"), ("train", "new/{row}.png"), *layout])
    with pytest.raises(UserError, match=r"there is no image '9\.png'"):
        sources.read(str(tmp_path / "new/a.csv"))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("hidden", [0, 255])
@pytest.mark.parametrize(("ink", "background"), [(255, 128), (235, 128), (128, 255), (0, 255)])
def test_an_icon_of_any_shade_keeps_its_shape(tmp_path, mode, hidden, ink, background):
    shape = GREY[0] > 127
    if mode == "P":
        icon, options = Image.fromarray(shape.astype(np.uint8)), {"transparency": 0}
        icon.putpalette([hidden] * 3 + [ink] * 3)
    else:
        bands = np.dstack([np.where(shape, ink, hidden), 255 * shape]).astype(np.uint8)
        icon, options = Image.fromarray(bands).convert(mode), {}
    shown = fitted(save(tmp_path / "icon.png", icon, **options))[0][0, ..., 0]
    np.testing.assert_array_equal(shown, np.where(shape, ink, background))


@pytest.mark.parametrize("shape", [(-1, 1, 1, 1), (-1, 1, 1), (1, -1)])
def test_labels_with_spare_axes(shape):
    for given in LABELS.reshape(shape), np.eye(3)[LABELS].reshape(18, 1, 1, 3):
        assert labels.find_classes(Raw(GREY, given, ""), None).of_image.tolist() == [*LABELS]
        assert labels.find_classes(Raw(GREY[:1], given.reshape(18, 1, -1)[:1], ""), None).names


@pytest.mark.parametrize(
    ("given", "is_told"),
    [
        (np.arange(18, 77), True),
        (np.array(["20", "35", "61"] * 4), True),
        (np.repeat(np.arange(40.0), np.arange(1, 41)), True),
        (np.array(["0.5", "1,25", "2"] * 4), True),
        (np.arange(200) % 100, False),
        (np.array([3, 5, 8] * 4), False),
    ],
)
def test_whole_numbers_such_as_ages_are_said_to_have_no_order(given, is_told, capsys):
    source = Source({"train": Raw(np.zeros((len(given), 2, 2), np.uint8), given, "")})
    splits.load(configs.named("pretrained_tick"), source)
    assert ("have no order" in capsys.readouterr().err) == is_told
