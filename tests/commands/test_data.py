import gzip
import struct

import numpy as np
import pytest

from launch import configs
from launch.data import further, limits, splits
from launch.data.batch_rows import rows_of
from launch.runtime.console import UserError
from tests import tiny

CLEAN = tiny.arrays()


def load(source, **settings):
    return splits.load(configs.named("small_plain", data=str(source), **settings))


@pytest.fixture
def saved(tmp_path):
    def save(**changes):
        arrays = {name: value for name, value in (CLEAN | changes).items() if value is not None}
        np.savez(tmp_path / "data.npz", **arrays)
        return tmp_path / "data.npz"

    return save


def both(part, change):
    return {f"{part}_{split}": change(CLEAN[f"{part}_{split}"]) for split in ("train", "test")}


@pytest.mark.parametrize(
    "changes",
    [
        both("x", lambda x: x[..., None]),
        both("x", lambda x: x / 255),
        both("x", lambda x: (x / 255).astype(np.float16)),
        both("x", lambda x: x.astype(np.float32)),
        both("x", lambda x: x / 127.5 - 1),
        both("x", lambda x: x.astype(np.int64)),
        both("x", lambda x: x.astype(np.uint16) * 257),
        both("x", np.asfortranarray),
        {"x_test": CLEAN["x_test"] / 255},
        both("y", lambda y: y[:, None]),
        both("y", lambda y: np.eye(3)[y]),
        both("y", lambda y: y.astype(np.float32)),
        both("y", lambda y: np.array([-1, 2, 10])[y]),
        both("y", lambda y: np.array(["ant", "bee", "émeu"])[y]),
        both("y", lambda y: np.array([b"ant", b"bee", b"cat"])[y]),
        {"X_train": CLEAN["x_train"], "x_train": None, "notes": np.array([{}], object)},
        {"test_images": CLEAN["x_test"], "x_test": None},
    ],
)
def test_arrays_as_people_save_them_give_the_same_data(saved, changes):
    expected = load(saved()).description.fingerprint
    assert load(saved(**changes)).description.fingerprint == expected


@pytest.mark.parametrize(
    "change", [lambda x: (x / 255 - 0.3) / 0.35, lambda x: x * 257.0, lambda x: x / 60]
)
def test_another_pixel_range_is_fitted_and_keeps_every_level(saved, change):
    data = load(saved(**both("x", change)))
    white = CLEAN["x_train"].max()
    assert data.description.pixel_range == (change(0), change(float(white)))
    assert np.abs(data.test.images[..., 0] - CLEAN["x_test"] * (255 / white)).max() < 0.51


@pytest.mark.parametrize("level", [0, 9, 255])
@pytest.mark.parametrize("change", [lambda x: x / 255, lambda x: x.astype(np.float32)])
def test_floats_with_a_constant_channel_give_the_same_data(saved, change, level):
    colour = both("x", lambda x: np.stack([x, x, np.full_like(x, level)], axis=-1))
    expected = load(saved(**colour))
    assert (expected.train.images[..., 2] == level).all()
    data = load(saved(**{name: change(images) for name, images in colour.items()}))
    assert data.description.fingerprint == expected.description.fingerprint


def test_a_stray_test_pixel_is_clipped(saved):
    arrays = both("x", lambda x: x / 127.5 - 1)
    arrays["x_test"][0, 0, 0] = 1.3
    images = load(saved(**arrays)).test.images[..., 0]
    assert images[0, 0, 0] == 255
    np.testing.assert_array_equal(images[1:], CLEAN["x_test"][1:])


def test_other_data_keeps_the_meaning_of_its_labels(saved):
    names = ["cat", "dog", "fox", "owl"]
    like = load(saved(**both("y", lambda y: np.array([0, 2, 3])[y]), class_names=names)).description
    for labels, extra in (2, {}), ("fox", {}), (0, {"class_names": ["fox"]}):
        other, _ = further.labelled(str(saved(y_test=np.full(21, labels), **extra)), "test", like)
        assert {like.class_names[label] for label in other.labels} == {"fox"}


def test_a_folder_does_not_hide_a_built_in_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_idx(tmp_path / "fashion_sample", CLEAN)
    assert [len(load(name).test.labels) for name in ("fashion_sample", "./fashion_sample")] == [
        1000,
        21,
    ]


def with_nan():
    images = CLEAN["x_train"] / 255
    images[17, 2, 3] = np.nan
    return images


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x_train": with_nan()}, "train split: image 17 has a NaN"),
        ({"x_train": np.zeros((60, 3, 8, 8), np.uint8)}, "channels-first"),
        ({"x_train": np.zeros((60, 64), np.uint8)}, r"given \(60, 64\)"),
        ({"x_test": np.zeros((21, 8, 8, 2), np.uint8)}, "1 channels.*given 2"),
        ({"x_test": CLEAN["x_test"] * 100.0}, "unlike the training images"),
        ({"x_train": CLEAN["x_train"] * 257.0}, "unlike the training images"),
        ({"y_train": np.array(["a", "b", "c"])[CLEAN["y_train"]]}, "class '0', which has no"),
        ({"y_train": np.zeros(60)}, "single class"),
        ({"y_train": np.zeros(59)}, "each of 60 images"),
        ({"y_train": np.linspace(0, 1, 60)}, "label of image 1"),
        ({"y_train": np.ones((60, 3))}, "not one-hot"),
        ({"y_train": CLEAN["y_train"].astype(object)}, "plain arrays"),
        ({"y_test": np.full(21, 7)}, "class '7', which has no training image"),
        ({"X_test": CLEAN["x_test"]}, "both x_test and X_test"),
        ({"y_test": None}, "both x_test and y_test"),
        ({"class_names": ["a", "b"]}, "2 class_names"),
        ({"class_names": ["a", "b", "a"]}, "both called 'a'"),
        (dict.fromkeys(CLEAN) | {"arr_0": np.zeros(1)}, "found arr_0"),
    ],
)
def test_broken_arrays_are_refused_with_the_cause(saved, changes, message):
    with pytest.raises(UserError, match=f"data.npz.*{message}"):
        load(saved(**changes))


def test_a_cut_file_is_refused(saved):
    path = saved()
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(UserError, match="not a readable"):
        load(path)


def idx_bytes(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def write_idx(folder, arrays, pattern="{}-{}-idx{}-ubyte.gz"):
    for name, array in arrays.items():
        split, part = "train" if "train" in name else "t10k", "images" if "x" in name else "labels"
        path = folder / pattern.format(split, part, array.ndim)
        path.parent.mkdir(parents=True, exist_ok=True)
        content = idx_bytes(array)
        path.write_bytes(gzip.compress(content) if pattern.endswith(".gz") else content)
    return folder


@pytest.mark.parametrize(
    "pattern", ["{}-{}-idx{}-ubyte.gz", "{}-{}.idx{}-ubyte", "raw/emnist-{}-{}-idx{}-ubyte"]
)
def test_idx_folders_give_the_same_data(tmp_path, saved, pattern):
    folder = write_idx(tmp_path / "idx", CLEAN, pattern)
    (folder / "._train-images-idx3-ubyte.gz").write_bytes(b"resource fork")
    assert load(folder).description == load(saved()).description


def test_broken_idx_folders_are_refused(tmp_path):
    with pytest.raises(UserError, match="no IDX files"):
        load(tmp_path)
    labels = write_idx(tmp_path, CLEAN, "{}-{}-idx{}-ubyte") / "t10k-labels-idx1-ubyte"
    labels.write_bytes(labels.read_bytes()[:-1])
    with pytest.raises(UserError, match="t10k-labels-idx1-ubyte is damaged"):
        load(tmp_path)
    labels.unlink()
    with pytest.raises(UserError, match="lacks the IDX file of the test labels"):
        load(tmp_path)


def identities(split):
    return {image.tobytes() for image in split.images}


def test_subsets_are_stratified_disjoint_and_the_same_for_every_seed(saved):
    path = saved(y_train=np.repeat([0, 1, 2], [36, 18, 6]))
    data = load(path, train_size=30, val_size=10, test_size=6)
    counts = [np.bincount(split.labels).tolist() for split in data[:3]]
    assert counts == [[18, 9, 3], [6, 3, 1], [2, 2, 2]]
    assert not identities(data.train) & identities(data.val)
    other = load(path, train_size=30, val_size=10, test_size=6, seed=5)
    assert other.description == data.description
    assert identities(load(path, train_size=9, val_size=10).train) < identities(data.train)


def test_a_rare_class_stays_in_training(saved):
    data = load(saved(y_train=np.repeat([0, 1, 2], [58, 1, 1])), train_size=5, val_size=50)
    assert data.description.class_counts == (3, 1, 1)


@pytest.mark.parametrize(
    "sizes", [{"train_size": 61}, {"train_size": 2}, {"val_size": 58}, {"test_size": 22}]
)
def test_impossible_sizes_are_refused(saved, sizes):
    with pytest.raises(UserError, match=f"config.{next(iter(sizes))}"):
        load(saved(), **sizes)


def test_a_missing_test_split_is_held_out(saved, capsys):
    data = load(saved(x_test=None, y_test=None))
    assert [len(split.labels) for split in data[:3]] == [44, 4, 12]
    assert len(set.union(*map(identities, data[:3]))) == 60
    assert "12 training images are held out" in capsys.readouterr().err
    rows = [int(row) for row in data.test.ids.tolist()]
    np.testing.assert_array_equal(data.test.images[..., 0], CLEAN["x_train"][rows])


def test_the_held_out_test_split_does_not_shrink_for_train_size(saved):
    path = saved(x_test=None, y_test=None)
    assert load(path, train_size=48).test.ids.tolist() == load(path, train_size=9).test.ids.tolist()
    with pytest.raises(UserError, match="train_size is 55, but there are only 48"):
        load(path, train_size=55)


def test_data_sorted_by_class_is_mixed_in_every_split_and_batch(saved):
    data = load(saved(y_train=np.repeat([0, 1, 2], 20), x_test=None, y_test=None), val_size=6)
    counts = [np.bincount(split.labels).tolist() for split in data[:3]]
    assert counts == [[14] * 3, [2] * 3, [4] * 3]
    batches = data.train.labels[rows_of(range(6), 14, 42, seed=0)]
    assert all(len(set(batch)) == 3 for batch in batches)
    assert not np.array_equal(batches[:3], batches[3:])


def test_large_images_are_scaled_down_and_others_brought_to_their_size(saved, capsys):
    path = saved(x_train=np.full((60, 128, 64), 7, np.uint8), x_test=np.full((21, 9, 9), 7.0))
    data = load(path)
    assert data.train.images.shape[1:] == data.test.images.shape[1:] == (32, 16, 1)
    assert (data.test.images == 7).all()
    assert "images of 128x64 are resized to 32x16" in capsys.readouterr().err


def test_arrays_larger_than_the_memory_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "host_memory", lambda: 5000)
    np.savez_compressed(packed := tmp_path / "packed.npz", **CLEAN)
    for source in packed, write_idx(tmp_path / "idx", CLEAN):
        with pytest.raises(UserError, match="the limit is half of the memory"):
            load(source)


@pytest.mark.parametrize(
    ("line", "folder", "name", "unlimited"),
    [
        ("0::/slurm/job_7/task_0", ".", "memory.max", "max"),
        ("4:memory:/slurm/job_7/task_0", "memory", "memory.limit_in_bytes", str(2**63)),
    ],
)
def test_a_jobs_memory_limit_is_found(tmp_path, monkeypatch, line, folder, name, unlimited):
    stated = {"slurm": "9000", "slurm/job_7": "5000", "slurm/job_7/task_0": unlimited, "cpu": "1"}
    for group, limit in stated.items():
        (tmp_path / folder / group).mkdir(parents=True)
        (tmp_path / folder / group / name).write_text(f"{limit}\n")
    (tmp_path / "own").write_text(f"3:cpu:/cpu\n{line}\n")
    monkeypatch.setattr(limits, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(limits, "_CGROUP_ROOT", tmp_path)
    assert limits.host_memory() == 5000


def test_resizing_keeps_a_constant_channel(saved):
    colour = both("x", lambda x: np.stack([x, x, np.full_like(x, 9)], axis=-1))
    images = load(saved(**colour), image_size=5).train.images
    assert images.shape[1:] == (5, 5, 3)
    assert (images[..., 2] == 9).all()


def test_the_shipped_sample():
    data = load("fashion_sample")
    assert [len(split.labels) for split in data[:3]] == [1800, 200, 1000]
    assert data.description.class_names[9] == "Ankle boot"


@pytest.mark.parametrize(("count", "batch_size"), [(30, 7), (3, 7)])
def test_every_epoch_is_a_fresh_shuffle_of_all_images(count, batch_size):
    rows = rows_of(range(count), batch_size, count, seed=0)
    epochs = rows.reshape(batch_size, count)
    assert (np.sort(epochs) == np.arange(count)).all()
    assert len(np.unique(epochs, axis=0)) > 3
    np.testing.assert_array_equal(rows_of(range(1, 3), batch_size, count, seed=0), rows[1:3])
