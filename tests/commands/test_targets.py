"""Numbers to predict, as tables and arrays give them."""

import json

import numpy as np
import pytest
from PIL import Image

from launch import configs
from launch.data import numerals, splits, targets
from launch.data.arrays import Columns, Raw, Source
from launch.runtime.console import UserError

IMAGES = np.random.default_rng(0).integers(0, 255, (3, 6, 6), np.uint8)


@pytest.fixture
def folder(tmp_path):
    for name, image in zip("abc", IMAGES, strict=True):
        Image.fromarray(image).save(tmp_path / f"{name}.png")
    return tmp_path


def read(source, **columns):
    return targets.read(str(source), Columns(**columns)).splits["train"].targets.tolist()


@pytest.mark.parametrize(
    ("texts", "values"),
    [
        ("1|-1|+2.50|.5|3.|1e3|2.5E-1|\u22124|007", [1, -1, 2.5, 0.5, 3, 1000, 0.25, -4, 7]),
        ("1,5|-0,125|1234,567|1,5E+02", [1.5, -0.125, 1234.567, 150]),
        ("1,234|2,5", [1.234, 2.5]),
        ("1,234|2.5", [1234, 2.5]),
        ("1,234|1,234,567", [1234, 1234567]),
        ("1.234|98", [1.234, 98]),
        ("1.234|1.234,5", [1234, 1234.5]),
        ("1\u202f234,5|12 345|1'234.5|\uff11\uff12", [1234.5, 12345, 1234.5, 12]),
    ],
)
def test_numbers_are_read_as_people_write_them(texts, values):
    assert numerals.parsed(texts.split("|"), str) == values


@pytest.mark.parametrize(
    "text",
    [
        "nan",
        "inf",
        "1e999",
        "NA",
        "-",
        ".",
        "5 kg",
        "5%",
        ">5",
        "3-5",
        "1,2,3",
        "1 2",
        "1_0",
        "10\u2075",
    ],
)
def test_other_text_is_no_number(text):
    with pytest.raises(UserError, match=r"^1: .* is not a number"):
        numerals.parsed(["1", text], str)


@pytest.mark.parametrize("texts", [["1,234", "987"], ["1,234", "1,5", "2.5"]])
def test_a_mark_that_may_mean_either_is_refused(texts):
    with pytest.raises(UserError, match=r"0: '1,234' may be 1\.234 or 1234"):
        numerals.parsed(texts, str)


@pytest.mark.parametrize(
    "text",
    [
        "file,area\na.png,1.125\nb.png,-1\nc.png,20.0",
        "file;area\na.png;1,125\nb.png;-1\nc.png;20",
        'file,area\na.png,"1,125"\nb.png,-1\nc.png,"20,00"',
        "a.png\t1.125\nb.png\t-1\nc.png\t20",
        "file,class,area,patient\na.png,x,1.125,1\nb.png,y,-1,1\nc.png,x,20,2",
        "file,label,area\na.png,x,1.125\nb.png,y,-1\nc.png,x,20",
        "file,width,value\na.png,6,1.125\nb.png,6,-1\nc.png,6,20",
        "file,area\na.png,1.125\nb.png,-1\nc.png,20\nc.png,2e1",
    ],
)
def test_a_tables_column_of_numbers_is_found(folder, text):
    (folder / "sizes.csv").write_text(text)
    assert read(folder) == read(folder / "sizes.csv") == [1.125, -1, 20]


def test_json_gives_targets(folder):
    (folder / "sizes.json").write_text(json.dumps({"a.png": 1.125, "b.png": 0, "c.png": 1}))
    assert read(folder) == [1.125, 0, 1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,area\na.png,1\nb.png,many\nc.png,2", "line 3: 'many' is not a number"),
        ("file,area,note\na.png,1,x\nb.png,2,y\nc.png,,z", "line 4: the number is missing"),
        ("file,label\na.png,cat\nb.png,dog\nc.png,cat", "line 2: 'cat' is not a number"),
        ("file,a,b\na.png,1,0\nb.png,0,1\nc.png,1,0", "'a', 'b' may hold the targets"),
        ("file,area\na.png,1\nb.png,2\na.png,3", "line 4: line 2 gives this file another"),
        ("file;area\na.png;987\nb.png;1.234\nc.png;5", "line 3: '1.234' may be 1.234 or 1234"),
        ("file,area\na.png,987\nb.png,1.234\nc.png,5", "line 3: '1.234' may be 1.234 or 1234"),
        ("file;area\na.png;987\nb.png;1,234\nc.png;5", "line 3: '1,234' may be 1.234 or 1234"),
        ("file,plate,count\na.png,1,7\nb.png,2,\nc.png,3,", "line 3: the number is missing"),
        ("file,area\na.png,1,5\nb.png,2,5\nc.png,3,5", "line 2: expected 2 cells"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(folder, text, cause):
    (folder / "sizes.csv").write_text(text)
    for source in folder, folder / "sizes.csv":
        with pytest.raises(UserError, match=cause):
            read(source)


def test_numbered_folders_are_no_targets(folder):
    for number, name in enumerate("abc"):
        (folder / str(number)).mkdir()
        (folder / f"{name}.png").rename(folder / str(number) / f"{name}.png")
    with pytest.raises(UserError, match="no table that gives each image a number"):
        read(folder)
    (folder / "ages.csv").write_text("file,age,weight\n0/a.png,30,1\n1/b.png,41,2\n2/c.png,52,3")
    assert read(folder, label="age") == [30, 41, 52]


@pytest.mark.parametrize("given", [[1.5, -1, 2], [[1.5], [-1], [2]], ["1,5", "-1", "2"]])
def test_an_array_gives_targets(tmp_path, given):
    np.savez(tmp_path / "a.npz", x=IMAGES, y=given)
    assert read(tmp_path / "a.npz") == [1.5, -1, 2]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"y": [1, np.nan, 2]}, "the target of image 1 is nan"),
        ({"y": [1, 2, 1e40]}, "the target of image 2 is 1e"),
        ({"y": np.eye(3)}, "a number for each of 3 images"),
        ({"y": [0, 1, 1], "class_names": ["a", "b"]}, "has classes"),
        ({"y": [4, 4, 4]}, "every training image has the target 4"),
    ],
)
def test_a_bad_array_is_refused(tmp_path, arrays, cause):
    np.savez(path := tmp_path / "a.npz", x=IMAGES, **arrays)
    config = configs.named("pretrained_regression", data=str(path))
    with pytest.raises(UserError, match=cause):
        targets.load(config, targets.read(str(path)), None)


def test_a_classifier_names_the_config_for_fractions():
    source = Source({"train": Raw(IMAGES, np.array([1, 2.5, 3]), "")})
    with pytest.raises(UserError, match=r"2\.5, is not a class.*pretrained_regression"):
        splits.load(configs.named("pretrained_tick"), source)
