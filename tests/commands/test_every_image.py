"""All the images of a source, whatever its labels say, and the folder that names them."""

import numpy as np

from launch.data import sources, tfds
from launch.data.arrays import ImageForm
from launch.data.preparation import prepared_like
from tests.commands.test_data import idx_bytes
from tests.commands.test_layouts import IMAGES, LABELS, PIXELS, each, publish, write_parquet


def assert_finds(source, rows):
    form = ImageForm((8, 8, 1), (0, 255))
    found = [x for part in sources.every_image(str(source)) for x in prepared_like(part, form, "")]
    assert sorted(x.tobytes() for x in found) == sorted(IMAGES[row].tobytes() for row in rows)


def test_files_are_found_without_their_labels(tmp_path):
    table = "val", "labels/a.csv", "one,two,label", "x/{row}.png,x/{row}.png,"
    publish(tmp_path, [("all", "x/{row}.png"), table])
    for source in tmp_path, tmp_path / "labels/a.csv":
        assert sources.root_of(str(source)) == tmp_path
        assert_finds(source, range(18))
        (part,) = sources.every_image(str(source))
        assert part.files == [tmp_path / name for name in part.ids]


def test_a_table_may_name_files_outside_its_root_and_missing_ones(tmp_path):
    table = "all", "work/a.csv", "file,label", f"{tmp_path}/x/{{row}}.png,ant"
    publish(tmp_path, [("train", "x/{row}.png"), table])
    assert_finds(tmp_path / "work/a.csv", range(9))


def test_images_inside_tables(tmp_path):
    publish(tmp_path, each("SPLIT.csv", f"label,{PIXELS}", "?,{pixels}", splits=["train", "val"]))
    write_parquet(tmp_path / "test.parquet", range(12, 18), [-1] * 6)
    assert_finds(tmp_path, range(18))
    assert_finds(tmp_path / "val.csv", range(9, 12))
    assert_finds(tmp_path / "test.parquet", range(12, 18))


def test_arrays(tmp_path, monkeypatch):
    path, parts = tmp_path / "a.npz", {"train": IMAGES[:9], "test": IMAGES[9:]}
    np.savez(path, x_train=IMAGES[:9], y_train=LABELS[:9], x_test=IMAGES[9:], y_test=[-1] * 9)
    monkeypatch.setattr(tfds, "cached", lambda name: path)
    for split, images in parts.items():
        (tmp_path / f"{split}-images-idx3-ubyte").write_bytes(idx_bytes(images))
    for source in path, tmp_path, "some_set":
        assert_finds(source, range(18))
        assert sources.root_of(str(source)) is None
