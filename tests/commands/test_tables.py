"""CSVs as people save them, against the same images in class folders."""

import numpy as np
import pytest

from launch.data import further, sources
from launch.data.arrays import Columns
from launch.runtime.console import UserError
from tests.commands.test_data import load
from tests.commands.test_image_files import (
    GREY,
    LABELS,
    NAMES,
    assert_same,
    read_by_format,
    save,
    write,
)

FILES = [f"{row:02}.png" for row in range(len(LABELS))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    write(folder / "images", files=FILES)
    for twin in "a", "b":
        save(folder / twin / "twin.png", GREY[0])
    return folder


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return load(write(tmp_path_factory.mktemp("classes")))


def table(folder, top="file,label\n", row="images/{file},{label}\n", end="", encoding="utf-8"):
    rows = [
        row.format(
            file=file,
            stem=file[:2],
            label=NAMES[label],
            number=label,
            marks=",".join(map(str, np.eye(3)[label])),
            split=("Train", "valid", "TEST")[place % 3],
        )
        for place, (file, label) in enumerate(zip(FILES, LABELS, strict=True))
    ]
    (folder / "labels.csv").write_bytes("".join([top, *rows, end]).encode(encoding))
    return folder / "labels.csv"


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"top": ""},
        {"encoding": "utf-8-sig"},
        {"encoding": "cp1252"},
        {"top": "file\tlabel\r\n", "row": "{file}\t{label}\r\n", "encoding": "utf-16"},
        {"top": "sep=;\nDatei;Art\n", "row": "images\\{file};{label}\n"},
        {"top": "Insects, 2024,\n,,\nFile Name,Class,\n", "row": "{file},{label},\n,,\n"},
        {"top": '"Label", "Image"\r', "row": '" {label} ", "{file}"\r'},
        {"top": ",path,label,notes\n", "row": '{stem},./images/{file},{label},"a, b;\nc"\n'},
        {"top": "id,species\n", "row": "{stem},{label}\n"},
        {"top": "id,image,label,class_id\n", "row": "{stem},{file},{label},{number}\n"},
        {"top": "image,ant,bee wasp,émeu\n", "row": "{file},{marks}\n"},
        {"top": "file,label,tags,more\n", "row": "{file},{label},a|b|c,d|e|f\n"},
        {"end": "file,label\nimages/00.png,ant"},
    ],
)
def test_tables_as_people_save_them_give_the_same_data(folder, clean, form):
    assert_same(load(table(folder, **form)), clean)


def test_labels_in_any_script(folder):
    data = load(table(folder, row="{file},猫 €{number}\n"))
    assert data.description.class_names == ("猫 €0", "猫 €1", "猫 €2")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["ÀÉÎÕÜ", "±§©€", "Größe", "éé"])
def test_odd_labels_do_not_sway_the_encoding(folder, name, encoding):
    path = table(folder, row="{file}," + name * 5 + "{number}\n", encoding=encoding)
    # In one byte a letter, nonsense is as likely in another script. Released runs knew only one.
    assert read_by_format(2, path).splits["train"].labels[0] == name * 5 + "0"
    if encoding != "cp1252":
        assert sources.read(str(path)).splits["train"].labels[0] == name * 5 + "0"


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1251", "круг квадрат полоса"),
        ("gbk", "圆形 方形 条形"),
        ("gbk", "合格 不合格 待定"),
        ("cp932", "ねこ いぬ 良品"),
        ("cp1250", "żółw pies mysz"),
        ("cp1252", "piña limón plátano"),
        ("cp1252", "Käfer Möwe Größe"),
        ("cp1252", "sain défaut rayé"),
    ],
)
def test_a_spreadsheets_own_encoding(folder, capsys, encoding, names):
    labels = [names.split()[label] for label in LABELS]
    rows = "".join(f"{file},{label}\r\n" for file, label in zip(FILES, labels, strict=True))
    path = table(folder, row="", end=rows, encoding=encoding)
    assert sources.read(str(path)).splits["train"].labels.tolist() == labels
    assert "If its names come out wrong, save it as UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize("mixture", ["ant émeu", "ant|émeu", '"ant, émeu"'])
def test_a_row_with_several_labels(folder, mixture):
    path = table(folder, end=f"a/twin.png,{mixture}")
    with pytest.raises(UserError, match=r"line 20: .*several labels.*config\.label_column"):
        sources.read(str(path))
    for source in sources.read(str(path), Columns(label="label")), read_by_format(2, path):
        assert len({*source.splits["train"].labels}) == 4


def test_numbers_as_labels(folder, clean):
    data = load(table(folder, row="{file},{number}.0\n"))
    assert data.description.class_names == ("0", "1", "2")
    assert data.description.fingerprint == clean.description.fingerprint


@pytest.mark.parametrize("top", ["file,label,split\n", "file,label,usage\n", ""])
def test_a_split_column(folder, top):
    path = table(folder, top, "{file},{label},{split}\n")
    data = load(path)
    for first, split in enumerate(data[:3]):
        np.testing.assert_array_equal(split.images[..., 0], GREY[first::3])
    assert data.test.ids.tolist() == FILES[2::3]
    assert further.unlabelled(str(path), data.description)[0] == FILES


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"end": "99.png,ant"}, "line 20: there is no image '99.png'"),
        ({"end": "twin.png,ant"}, "line 20: 'twin.png' may be .*a/twin.png or .*b/twin.png"),
        ({"end": "a/twin.png,"}, "line 20: the label is missing"),
        ({"end": "a/twin.png,#N/A"}, "line 20: the label is missing"),
        ({"end": ",ant"}, "line 20: the file name is empty"),
        ({"end": "a/twin.png,Ant"}, "line 20: 'Ant' is 'ant' on line 2"),
        ({"row": "{file},{number}\n", "end": "a/twin.png,01"}, "'01' is '1' on line 8"),
        ({"top": 'file,label,notes\na/twin.png,ant,"big\n'}, "line 2: .*quote"),
        ({"end": "00.png,émeu"}, "line 20: line 2 gives this file another label"),
        ({"end": "a/twin.png,ant, red"}, "line 20: expected 2 cells, given 3"),
        ({"top": 'file,label\na/twin.png,"ant\n'}, "line 2: .*quote"),
        ({"top": "file,label\nlost.heic,ant\n"}, "line 2: there is no image 'lost.heic'"),
        ({"top": "lost.heic,ant\n"}, "line 1: there is no image 'lost.heic'"),
        ({"top": "file,colour,size\n", "row": "{file},{label},big\n"}, "'colour', 'size' may hold"),
        (
            {"top": "file,a,b,c\n", "row": "{file},{marks}\n", "end": "00.png,1,?,0"},
            "line 20: .*one-hot",
        ),
        ({"top": "file,a,b\n", "row": "{file},1,1\n"}, "line 2: .*not one-hot"),
        ({"top": "file,label,split\n", "row": "{file},{label},x\n"}, "line 2: the split 'x'"),
        ({"top": "file\n", "row": "{file}\n"}, "no column of labels"),
        ({"top": "a,b\n", "row": "1,2\n"}, "no column of image files"),
        ({"top": "", "row": ""}, "no column of image files"),
        ({"row": ""}, "no rows below its header"),
    ],
)
def test_unclear_tables_are_refused_with_the_line(folder, form, message):
    with pytest.raises(UserError, match=f"labels.csv.*{message}"):
        load(table(folder, **form))
