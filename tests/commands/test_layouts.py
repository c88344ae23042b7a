"""Data sets in the layouts that they are published in, against the images that went into them."""

import io
import json

import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image

from launch.data import further, limits, sources
from launch.data.arrays import Columns
from launch.data.preparation import prepared_like
from launch.runtime.console import UserError
from tests import tiny
from tests.commands.test_data import load
from tests.commands.test_image_files import read_by_format, save

NAMES = ("ant", "bee", "sea fly")
NUMBERS = ("0", "1", "2")
IMAGES, LABELS = tiny.stripes(18)
ROWS = {"train": range(9), "val": range(9, 12), "test": range(12, 18), "all": range(18)}


def facts(split, row):
    own = next(name for name, rows in ROWS.items() if row in rows)
    return {
        "row": row,
        "n": ROWS[split].index(row),
        "name": NAMES[LABELS[row]],
        "number": LABELS[row],
        "marks": ", ".join(map(str, np.eye(3, dtype=int)[LABELS[row]])),
        "split": own,
        "trains": int(own == "train"),
        "pixels": ",".join(map(str, IMAGES[row].ravel())),
        "spaced": " ".join(map(str, IMAGES[row].ravel())),
    }


def publish(folder, layout):
    """Each entry is a split and a pattern for its images, or those and a table's header and row."""
    for split, pattern, *table in layout:
        rows = [facts(split, row) for row in ROWS[split]]
        if table:
            lines = [table[0], *(table[1].format(**row) for row in rows)]
            (folder / pattern).parent.mkdir(parents=True, exist_ok=True)
            (folder / pattern).write_text("\n".join(filter(None, lines)) + "\n")
        else:
            for row in rows:
                save(folder / pattern.format(**row), IMAGES[row["row"]], format="PNG")
    return folder


def each(*entry, splits=("train", "val", "test")):
    return [(split, *(text.replace("SPLIT", split) for text in entry)) for split in splits]


def assert_holds(source, expected, names=NAMES):
    """Exactly these splits, each with its own images under their own labels."""
    found = sources.read(str(source))
    assert list(found.splits) == [split.replace("all", "train") for split in expected]
    like = load(source, val_size=0).description
    assert sorted(like.class_names) == sorted(names)
    for split in expected:
        listed, raw = further.labelled(str(source), split.replace("all", "train"), like)
        pairs = zip(prepared_like(raw.images, like.form, raw.where), listed.labels, strict=True)
        assert sorted((x.tobytes(), like.class_names[y]) for x, y in pairs) == sorted(
            (IMAGES[row].tobytes(), names[LABELS[row]]) for row in ROWS[split]
        )


THREE, TWO = ("train", "val", "test"), ("train", "test")
PIXELS = ",".join(f"pixel{n}" for n in range(64))
CLASS_FOLDERS = ("all", "images/{name}/{row}.jpg")

LAYOUTS = {
    "Roboflow": (
        THREE,
        *each("SPLIT/{n}_jpg.rf.0a.jpg"),
        *each("SPLIT/_classes.csv", "filename, ant, bee, sea fly", "{n}_jpg.rf.0a.jpg, {marks}"),
    ),
    "Kaggle, with names that repeat": (
        THREE,
        *each("SPLIT_images/{n}.png"),
        *each("SPLIT.csv", "id_code,diagnosis", "{n},{name}"),
        ("test", "sample_submission.csv", "id_code,diagnosis", "{n},ant"),
    ),
    "Kaggle, with an unlabelled test table": (
        ["train"],
        *each("SPLIT/SPLIT/{n}.jpg", splits=TWO),
        ("train", "Training_set.csv", "filename,kind", "{n}.jpg,{name}"),
        ("test", "Testing_set.csv", "filename,site", "{n}.jpg,ant"),
    ),
    "Kaggle, with one table": (
        ["train"],
        *each("SPLIT/{n}.png", splits=TWO),
        ("train", "labels.csv", "id,breed", "{n},{name}"),
    ),
    "one-hot columns of many classes": (
        ["all"],
        ("all", "images/{row}.jpg"),
        (
            "all",
            "truth.csv",
            "image,ant,bee,sea fly," + ",".join("bcdefghijklmnopq"),
            "{row},{marks}" + ",0" * 16,
        ),
    ),
    "images in parts": (
        ["all"],
        ("all", "part_{trains}/ISIC_{row}.jpg"),
        ("all", "HAM_metadata.csv", "lesion_id,image_id,label,age", "L{n},ISIC_{row},{name},4"),
    ),
    "GTSRB": (
        TWO,
        ("train", "Train/{name}/{n}.png"),
        ("test", "Test/{n}.png"),
        ("val", "Meta/{number}.png"),
        ("val", "Meta.csv", "Path,ClassId,ShapeId", "Meta/{number}.png,{name},1"),
        ("train", "Train.csv", "Width,ClassId,Path", "8,{name},Train/{name}/{n}.png"),
        ("test", "Test.csv", "Width,ClassId,Path", "8,{name},Test/{n}.png"),
    ),
    "EuroSAT": (
        THREE,
        ("all", "EuroSAT/{name}/{row}.jpg"),
        *each("EuroSAT/SPLIT.csv", ",Filename,Label", "{row},{name}/{row}.jpg,{number}"),
    ),
    "Tiny ImageNet": (
        ["train", "val"],
        ("train", "tiny/train/{name}/images/{name}_{n}.JPEG"),
        ("train", "tiny/train/ant/ant_boxes.txt", "", "ant_{n}.JPEG\t{n}\t1\t5\t6"),
        ("train", "tiny/train/bee/bee_boxes.txt", "", "bee_{n}.JPEG\t{n}\t1\t5\t6"),
        *each("tiny/SPLIT/images/SPLIT_{n}.JPEG", splits=("val", "test")),
        ("val", "tiny/val/val_annotations.txt", "", "val_{n}.JPEG\t{name}\t0\t32\t44\t62"),
        ("val", "tiny/wnids.txt", "", "{name}"),
    ),
    "Food-101": (THREE, CLASS_FOLDERS, *each("meta/SPLIT.txt", "", "{name}/{row}")),
    "plain lists": (
        THREE,
        ("all", "images/my photo {row}.jpg"),
        *each("lists/SPLIT_list.txt", "", "images/my photo {row}.jpg {name}"),
    ),
    "a plain list with splits": (
        THREE,
        ("all", "{row}.jpg"),
        ("all", "all.txt", "# Insects", "{row}.jpg {name} {split}"),
    ),
    "lists of ids beside one table": (
        THREE,
        ("all", "images/x{row}.jpg"),
        ("all", "labels.csv", "id,label", "x{row},{name}"),
        *each("SPLIT.txt", "", "x{row}"),
    ),
    "one folder deeper": (THREE, *each("SPLIT/images/{name}/{n}.jpg")),
    "names in camel case": (THREE, *each("My/SPLITData/{name}/{n}.jpg")),
    "masks beside images": (
        ["all"],
        ("all", "{name}/images/{n}.png"),
        ("val", "ant/masks/{n}.png"),
    ),
    "Hugging Face folders": (
        THREE,
        *each("data/SPLIT/{n}.png"),
        *each("data/SPLIT/metadata.csv", "file_name,text,label", "{n}.png,No. {row},{name}"),
    ),
    "Hugging Face records": (
        THREE,
        ("all", "{split}/{row}.png"),
        ("all", "metadata.jsonl", "", '{{"file_name": "{split}/{row}.png", "label": "{name}"}}'),
    ),
    "Label Studio": (
        ["all"],
        ("all", "photos/my {row}.jpg"),
        (
            "all",
            "project-1-at-2024.csv",
            "annotation_id,annotator,choice,id,image,lead_time",
            "{row},1,{name},{row},/data/upload/1/8a2f3c1d-my%20{row}.jpg,2.5",
        ),
    ),
    "a cloud's list": (
        THREE,
        ("all", "flies/{row}.jpg"),
        ("all", "all_data.csv", "", "{split},gs://bucket/v1/flies/{row}.jpg,{name}"),
    ),
    "class folders beside other tables": (
        ["all"],
        CLASS_FOLDERS,
        ("all", "metadata.csv", "file_name,photographer", "images/{name}/{row}.jpg,P{trains}"),
        ("all", "out.csv", "id,label", "images/{name}/{row}.jpg,ant"),
    ),
    "Label Studio's JSON": (
        ["all"],
        ("all", "photos/{row}.jpg"),
        (
            "all",
            "export.jsonl",
            "",
            '{{"data": {{"image": "/data/upload/1/8a2f3c1d-{row}.jpg"}}, '
            '"annotations": [{{"result": [{{"value": {{"choices": ["{name}"]}}}}]}}]}}',
        ),
    ),
    "class folders, and answers to the test": (
        TWO,
        ("train", "train/{name}/{row}.jpg"),
        ("test", "test/{row}.jpg"),
        ("test", "solution.csv", "id,label", "{row},{name}"),
    ),
    "pixels": (THREE, *each("mnist_SPLIT.csv", f"label,{PIXELS}", "{name},{pixels}")),
    "pixels, with an unlabelled test table": (
        ["train"],
        *each("SPLIT.csv", f"label,{PIXELS}", "{name},{pixels}", splits=["train"]),
        *each("train/SPLIT.csv", f"label,{PIXELS}", "{name},{pixels}", splits=["train"]),
        ("test", "test.csv", PIXELS, "{pixels}"),
    ),
    "FER2013": (THREE, ("all", "fer.csv", "emotion,pixels,Usage", "{name},{spaced},{split}")),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_published_layout(tmp_path, name):
    expected, *layout = LAYOUTS[name]
    assert_holds(publish(tmp_path, layout), expected)


def test_a_table_that_agrees_with_class_folders_changes_nothing(tmp_path):
    expected = load(publish(tmp_path, [CLASS_FOLDERS])).description
    publish(tmp_path, [("all", "metadata.csv", "file_name,label", "{row}.jpg,{number}")])
    assert load(tmp_path).description == expected


def test_cub(tmp_path):
    rows = [*ROWS["train"], *ROWS["test"]]
    publish(tmp_path / "CUB", each("images/{name}/{row}.jpg", splits=TWO))
    for name, line in ("images", "{row} {name}/{row}.jpg"), ("train_test_split", "{row} {trains}"):
        text = "".join(line.format(**facts("all", row)) + "\n" for row in rows)
        (tmp_path / "CUB" / f"{name}.txt").write_text(text)
    assert_holds(tmp_path, TWO)


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("train.txt", "", "images/{row}.png {number}"),
        ("list.txt", "", "{number}  images/{row}.png"),
        ("list.txt", "path label", '"images/{row}.png" {number}'),
        ("annotations/list.txt", "", "{row} {number}"),
        ("test.csv", "", "{row},{number}"),
        ("labels.csv", "image,label", "/data/local-files/?d=images/{row}.png,{number}"),
        ("labels.csv", "image,label", "C:\\Users\\me\\images\\{row}.png,{number}"),
        ("labels.csv", "id," + ",".join(map(str, range(25))), "{row},{marks}" + ",0" * 22),
        ("pixels.csv", f",{PIXELS},class", "{row},{pixels},{number}"),
        (
            "pixels.csv",
            "label," + ",".join(f"{n // 8}x{n % 8}" for n in range(64)),
            "{number},{pixels}",
        ),
        ("pixels.csv", ",".join(map(str, range(64))) + ",label", "{pixels},{number}"),
        ("pixels.csv", ",".join(map(str, range(65))), "{number},{pixels}"),
        ("pixels.csv", "", "{number},{pixels}"),
        ("pixels.csv", "Digits", "{pixels},{number}"),
    ],
)
def test_a_table_by_itself(tmp_path, name, header, row):
    publish(tmp_path, [("all", "images/{row}.png"), ("all", name, header, row)])
    assert_holds(tmp_path / name, ["all"], NUMBERS)


def test_pixel_columns_go_by_their_numbers(tmp_path):
    order = sorted(range(64), key=str)
    rows = np.c_[IMAGES.reshape(18, 64)[:, order], LABELS]
    header = ",".join([*(f"pixel{n}" for n in order), "label"])
    np.savetxt(tmp_path / "sorted.csv", rows, delimiter=",", header=header, comments="")
    assert_holds(tmp_path / "sorted.csv", ["all"], NUMBERS)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_colour_pixels_in_either_order(tmp_path, axes):
    ramp = np.add.outer(np.arange(8), np.arange(8))[..., None] * [1, 2, 3] + [0, 90, 180]
    images = ramp + np.arange(18)[:, None, None, None]
    rows = np.c_[LABELS, images.transpose(axes).reshape(18, -1)]
    np.savetxt(tmp_path / "colour.csv", rows, "%d", ",")
    found = sources.read(str(tmp_path / "colour.csv")).splits["train"]
    np.testing.assert_array_equal(found.images, images)


BACKWARDS = {"names": NAMES[::-1], "_type": "ClassLabel"}


def write_parquet(path, rows, labels=None, kind=BACKWARDS):
    def encoded(row):
        Image.fromarray(IMAGES[row]).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": f"{row}.png"}

    # The classes are numbered backwards, so that only their names can be right.
    features = {"img": {"_type": "Image"}, "label": kind}
    table = pyarrow.table(
        {"img": [*map(encoded, rows)], "label": labels or [2 - LABELS[row] for row in rows]},
        metadata={"huggingface": json.dumps({"info": {"features": features}})} if kind else None,
    )
    path.parent.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(table, path)


def test_hugging_face_parquet(tmp_path):
    write_parquet(tmp_path / "data" / "train-00000-of-00002-ab12.parquet", range(4))
    write_parquet(tmp_path / "data" / "train-00001-of-00002-cd34.parquet", range(4, 9))
    write_parquet(tmp_path / "data" / "validation-00000-of-00001.parquet", ROWS["val"])
    write_parquet(test := tmp_path / "data" / "test-00000-of-00001.parquet", ROWS["test"])
    assert_holds(tmp_path, THREE)
    write_parquet(test, ROWS["test"], [-1] * 6)
    assert_holds(tmp_path, ["train", "val"])
    for source in tmp_path, test:
        ids, images = further.unlabelled(str(source), load(tmp_path).description)
        assert ids == [*"012345"]
        np.testing.assert_array_equal(images[..., 0], IMAGES[12:])


CARD = """---
dataset_info:
  features:
  - {name: img, dtype: image}
  - name: label
    dtype: {class_label: {names: {'2': ant, '1': bee, '0': sea fly}}}
---
"""


@pytest.mark.parametrize(
    "kind", [{"names": {"2": "ant", "1": "bee", "0": "sea fly"}}, {"feature": BACKWARDS}, None]
)
def test_class_names_in_other_forms_and_a_split_called_eval(tmp_path, kind):
    write_parquet(tmp_path / "data" / "train-00000-of-00001.parquet", ROWS["train"], kind=kind)
    write_parquet(tmp_path / "data" / "eval-00000-of-00001.parquet", ROWS["test"], kind=kind)
    (tmp_path / "README.md").write_text("" if kind else CARD)
    assert_holds(tmp_path, TWO)
    assert [*read_by_format(2, tmp_path).splits] == ["train"]


def test_sparks_shards_are_one_table_under_one_limit(tmp_path, monkeypatch):
    for part, rows in enumerate([range(9), range(9, 18)]):
        write_parquet(path := tmp_path / f"part-0000{part}-9f{part}a-c000.snappy.parquet", rows)
    assert_holds(tmp_path, ["all"])
    monkeypatch.setattr(limits, "host_memory", lambda: 3 * path.stat().st_size)
    sources.read(str(path))
    with pytest.raises(UserError, match="half of the memory"):
        sources.read(str(tmp_path))


def test_parts_are_not_taken_for_classes(tmp_path):
    table = "all", "skin_metadata.csv", "image_id,dx,age", "IMG_{row},{name},{n}"
    publish(tmp_path, [("all", "skin_images_part_{trains}/IMG_{row}.jpg"), table])
    with pytest.raises(UserError, match=r"config\.label_column.*\n.*'dx', 'age'"):
        sources.read(str(tmp_path))
    summary = sources.summary(sources.read(str(tmp_path), Columns(label="dx")))
    assert summary == "train: 18 images: ant 6, bee 6, sea fly 6"
    assert len({*read_by_format(2, tmp_path).splits["train"].labels}) == 2


def test_mvtec_and_its_masks(tmp_path, capsys):
    layout = [("train", "train/good/{n}.png"), ("val", "test/good/{n}.png")]
    layout += [("val", "test/crack/{n}.png"), ("val", "ground_truth/crack/{n}_mask.png")]
    train, test = sources.read(str(publish(tmp_path, layout))).splits.values()
    assert (train.labels.tolist(), train.masks) == (["good"] * 9, None)
    assert test.labels.tolist() == ["crack"] * 3 + ["good"] * 3
    masks = [tmp_path / f"ground_truth/crack/{n}_mask.png" for n in range(3)]
    assert list(test.masks) == [*((mask,) for mask in masks), (), (), ()]
    assert capsys.readouterr().err == ""
    (tmp_path / "list.csv").write_text(
        f"image,kind,mask\ntest/good/0.png,good,\ntest/crack/1.png,crack,{masks[1]}\n"
    )
    assert list(sources.read(str(tmp_path / "list.csv")).splits["train"].masks) == [(), (masks[1],)]


@pytest.mark.parametrize("pattern", ["{n}.png", "images/{n}.png", "train/{n}.png"])
def test_a_flat_folder_is_one_class_where_none_are_needed(tmp_path, pattern):
    with pytest.raises(UserError, match="no class folders"):
        sources.read(str(publish(tmp_path, [("train", pattern)])))
    source = sources.read(str(tmp_path), needs_classes=False)
    assert sources.summary(source) == "train: 9 images: normal 9"


def test_pixels_without_labels_are_predicted(tmp_path):
    like = load(publish(tmp_path, LAYOUTS["pixels, with an unlabelled test table"][1:])).description
    for source in tmp_path, tmp_path / "test.csv":
        np.testing.assert_array_equal(further.unlabelled(str(source), like)[1][..., 0], IMAGES[12:])


def test_what_is_left_out_is_named(tmp_path, capsys):
    sources.read(str(publish(tmp_path, LAYOUTS["Kaggle, with an unlabelled test table"][1:])))
    said = capsys.readouterr().err
    assert f"that no table labels: 6 of {tmp_path}/test/test/*.jpg" in said
    assert "Testing_set.csv has no column that is headed 'label'" in said
    save(tmp_path / "train" / "train" / "new.jpg", IMAGES[0])
    sources.read(str(tmp_path / "Training_set.csv"))
    said = capsys.readouterr().err
    assert f"not in Training_set.csv: {tmp_path}/train/train/new.jpg." in said
    assert "Testing_set.csv. Give the folder" in said


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (
            [
                ("all", "train.txt", "", "{row}.png {name}"),
                ("val", "val.txt", "", "{row}.png {name}"),
            ],
            "val.txt, line 1: .*train.txt, line 10 gives this file another label or split",
        ),
        (
            [("all", f"train_{fold}.txt", "", "{row}.png {name}") for fold in "12"],
            "train_1.txt, .*train_2.txt are tables of the same split",
        ),
        ([("all", "train.csv", "id,dx,age", "{row},{name},4")], "'dx', 'age' may hold the labels"),
        (
            [("all", "train.csv", f"id,{PIXELS}".replace("pixel1", "shape1"), "{row},{pixels}")],
            "'pixel0', .* may hold the labels",
        ),
        ([("all", "train.txt", "", "{row}.png {number} 1 2")], "columns 2, 3, 4 may hold"),
        ([("all", "train.csv", "file,label", "x{row}.png,{name}")], "train.csv names no image"),
        ([("all", "a.csv", "image,choice", "{row}.png,\"['ant', 'bee']\"")], "several labels"),
        ([("all", "train.csv", f"label,{PIXELS},pixel64", "1,{pixels},{n}")], "65 numbers.*npz"),
        ([("all", "train.csv", f"label,{PIXELS}", "{n},x{pixels}")], "line 2: expected 64 numbers"),
        ([("all", "train.csv", "", "{number}," + "7," * 63 + "{trains}")], "first or the last"),
    ],
)
def test_unclear_layouts_are_refused(tmp_path, tables, message):
    with pytest.raises(UserError, match=message):
        load(publish(tmp_path, [("all", "{row}.png"), *tables]))
