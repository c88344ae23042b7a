"""Sets that lie on disk, and their work divided among processes. Here any set counts as large."""

import json
import os
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from launch import evaluate, predictor, suggest
from launch.configs import named
from launch.data import feed, limits, preparation, sources, splits, store, whole_sets
from launch.data.arrays import ImageForm, Split
from launch.data.batch_rows import Plan
from launch.data.pixels import LazyImages
from launch.data.remarks import Remarks
from launch.data.slices import Slices
from launch.features import encoders
from launch.inference.pool import Pool
from launch.runs import run
from launch.runtime import devices
from launch.runtime.console import UserError
from tests.commands import counting, running
from tests.commands.counting import counted
from tests.pretrained.test_commands import IMAGES, LABELS
from tests.pretrained.test_refits import save

FORM = ImageForm((12, 20, 3), (0, 255))
IN_ORDER = IMAGES[sorted(range(18), key=lambda row: (LABELS[row], str(row)))]


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.setenv("BDA_JAX_CACHE", str(tmp_path / "cache"))
    return save(tmp_path / "photos", range(18))


def count_as_large(monkeypatch):
    """A segment then holds 5 images, and to load a set whole is an error."""
    monkeypatch.setattr(limits, "is_large", lambda size: size > 0)
    monkeypatch.setattr(store, "_SMALLEST_SEGMENT_BYTES", 5000)
    monkeypatch.setattr(whole_sets, "_CLOCK_TICK_SECONDS", 0.02)
    monkeypatch.setattr(LazyImages, "__array__", lambda *_, **__: pytest.fail("loaded whole"))


@pytest.fixture
def large(monkeypatch):
    count_as_large(monkeypatch)


def stored(source, form=FORM):
    return whole_sets.prepared(sources.read_unlabelled(str(source)), form, "Images")


def segments(least=1000):
    return [path for path in store.root().glob("*/*.segment") if path.stat().st_size > least * 2]


@pytest.mark.parametrize("config", [running.TINY, "pretrained_tick"], ids=["network", "tick"])
def test_the_store_gives_the_memorys_result_and_decodes_once(
    config, photos, settings, tmp_path, monkeypatch, capsys
):
    images = IMAGES if config == "pretrained_tick" else IMAGES[..., :1].repeat(3, axis=3)
    save(photos, range(18), images)  # The tiny network takes grey, which these files look.
    pool = save(tmp_path / "pool", range(6), images[:, ::-1] // 2)
    own = (settings if config == "pretrained_tick" else {}) | {"unlabelled": pool}

    def outcome(name):
        result = running.train(config, photos, workdir := tmp_path / name, **own)
        capsys.readouterr()
        evaluate.main([f"--workdir={workdir}", "--split=train"])
        scores = json.loads(capsys.readouterr().out)
        suggest.main([f"--workdir={workdir}", f"--data={pool}", f"--output={workdir}.csv"])
        files = workdir / "examples.csv", workdir.with_suffix(".csv")
        return *map(running.without_times, (result, scores)), *(x.read_text() for x in files)

    # A step that picks its own batch is another program, and rounds otherwise.
    monkeypatch.setattr(devices, "resident_bytes", lambda: 0)
    expected = outcome("memory")
    assert not segments()
    count_as_large(monkeypatch)
    with counted() as work:
        assert outcome("disk") == expected
    assert len(work["decoded"]) == len(work["opened"]) == 24
    assert isinstance(predictor.load(tmp_path / "disk").own_data().train.images, LazyImages)


def test_suggestions_without_a_model_are_the_same_from_the_store(
    photos, settings, tmp_path, monkeypatch
):
    (photos / "red" / "11.png").write_bytes((photos / "red" / "11.png").read_bytes()[:-99])
    flags = [f"--config.{name}={value}" for name, value in settings.items()]
    flags += [f"--data={photos}", "--noexisting_labels", "--count=5"]
    suggest.main([*flags, f"--output={tmp_path}/memory.csv"])
    count_as_large(monkeypatch)
    for name in "first", "second":
        with counted() as work:
            suggest.main([*flags, f"--output={tmp_path}/{name}.csv"])
        assert (tmp_path / f"{name}.csv").read_text() == (tmp_path / "memory.csv").read_text()
    assert work == {"opened": [], "decoded": ["11.png"], "encoded": []}


def test_only_changed_files_are_decoded_again_and_privately(photos, large):
    for image in IMAGES[:2]:
        Image.fromarray(image).save(file := photos / "a.bmp")
        os.utime(file, (1e9, 1e9))  # Its size and its date stay as they were.
        with counted() as work:
            np.testing.assert_array_equal(stored(photos)[:], [image, *IN_ORDER])
    assert work["decoded"] == work["opened"] == ["a.bmp"]
    assert store.root().stat().st_mode & 0o777 == 0o700


def test_a_killed_decode_or_a_cut_segment_costs_only_that_segment(photos, large, monkeypatch):
    def dying(image, size):
        if np.array_equal(image, IN_ORDER[12]):
            raise KeyboardInterrupt
        return image

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(preparation, "_resized", dying)
        stored(photos)
    cut, _ = segments()
    os.truncate(cut, cut.stat().st_size - 1)
    with counted() as work:
        np.testing.assert_array_equal(stored(photos)[:], IN_ORDER)
    assert len(work["decoded"]) == 13


def test_a_segment_that_another_job_removes_during_the_decoding_is_still_read(
    photos, large, monkeypatch
):
    def evicting(image, size):
        for path in segments():
            path.unlink()
        return image

    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    monkeypatch.setattr(preparation, "_resized", evicting)
    np.testing.assert_array_equal(stored(photos)[:], IN_ORDER)


def test_files_that_come_back_late_keep_their_own_pixels(photos, large, monkeypatch):
    usual = whole_sets._file_keys

    def while_away(files):
        away = photos.rename(photos.with_name("away"))
        keys = usual(files)
        away.rename(photos)
        return keys

    monkeypatch.setattr(whole_sets, "_file_keys", while_away)
    np.testing.assert_array_equal(stored(photos)[:], IN_ORDER)


def test_a_pool_does_not_copy_a_mapped_array(photos, settings, large):
    np.save(path := photos / "a.npy", IMAGES)
    pool = Pool(sources.read_unlabelled(str(path)), run.choose("pretrained_tick", settings))
    (part,) = pool._parts()
    np.load(path, mmap_mode="r+")[:] = IMAGES[::-1]
    np.testing.assert_array_equal(part[:], IMAGES[::-1])


def test_a_few_images_of_a_large_source_stay_on_the_devices():
    """A resumed run reads them into memory, and must take the same steps."""
    fed = feed.choose(Split(LazyImages([IMAGES], IMAGES.shape[1:]), LABELS), Plan(6, 0))
    np.testing.assert_array_equal(fed.shared.images, IMAGES)


def test_lazy_images_refuse_an_index_of_another_axis():
    with pytest.raises(IndexError, match="rows alone"):
        LazyImages([IMAGES], IMAGES.shape[1:])[..., 0]


def test_of_two_jobs_at_once_only_one_decodes(photos, large):
    with counted() as work, ThreadPoolExecutor() as pool:
        for images in pool.map(stored, [photos] * 2):
            np.testing.assert_array_equal(images[:], IN_ORDER)
    assert len(work["decoded"]) == 18


def test_old_sets_make_room_and_a_small_disk_is_refused(photos, large, monkeypatch):
    def usage(path):
        held = sum(path.stat().st_size for path in store.root().glob("*/*"))
        return shutil._ntuple_diskusage(0, 0, store._SPARE_BYTES + 25_000 - held)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    monkeypatch.setattr(limits, "most_in_memory", lambda: 0)
    stored(photos)
    old = {*segments()}
    turned = stored(photos, FORM._replace(shape=(20, 12, 3)))
    assert old - {*segments()}
    for path in (in_use := {*segments()} - old) | (old & {*segments()}):
        os.utime(path, (time.time() - 31 * 86400,) * 2)
    stored(photos, FORM._replace(shape=(1, 1, 3)))
    assert {*segments()} == in_use and turned[:].any()
    with counted() as work, pytest.raises(OSError, match=r"need 0\.1 GB in .*BDA_JAX_CACHE"):
        stored(photos, FORM._replace(shape=(1024, 1024, 3)))
    assert not work["decoded"]


@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, lambda x: x / 255])
def test_large_arrays_are_mapped_and_only_converted_ones_stored(photos, monkeypatch, convert):
    np.savez(path := photos / "a.npz", x_train=(images := convert(IMAGES)), y_train=LABELS)
    np.save(photos / "a.npy", images)
    expected = splits.load(config := named("small_plain", data=str(path)))
    count_as_large(monkeypatch)
    monkeypatch.setenv("BDA_JAX_MEMORY_GB", "1e-5")
    assert splits.load(config).description == expected.description
    np.testing.assert_array_equal(stored(photos / "a.npy")[:], IMAGES)
    assert bool(segments()) == (images.dtype != np.uint8)


def test_damaged_files_are_all_named_or_passed_over(photos, large):
    (photos / "blue" / "0.png").write_bytes(b"")
    (photos / "red" / "8.png").write_bytes((photos / "red" / "8.png").read_bytes()[:-99])
    images = sources.read_unlabelled(str(photos))
    for attempt in lambda: stored(photos), lambda: Slices(images, FORM, "").prepare(range(2)):
        with pytest.raises(UserError, match=r"2 images cannot be used:\n.*0\.png.*\n.*8\.png"):
            attempt()
    found = whole_sets.readable(images, FORM, "", Remarks())
    assert [*found.faults] == [0, 17]
    np.testing.assert_array_equal(found.result[:], IN_ORDER[1:-1])


def test_slices_give_the_whole_sets_pixels_and_notices(photos, capsys):
    for name in "a.png", "z.png":
        Image.new("RGBA", (7, 9), (200, 0, 0, 100)).save(photos / name)
    images, grey = sources.read_unlabelled(str(photos)), FORM._replace(shape=(12, 20, 1))
    expected, notices = preparation.prepared_like(images, grey, "Images"), capsys.readouterr().err
    slices = Slices(images, grey, "Images")
    parts = [slices.prepare(range(first, first + 5)) for first in range(0, 20, 5)]
    slices.announce()
    np.testing.assert_array_equal(np.concatenate(parts), expected)
    assert capsys.readouterr().err == notices and notices.count("\n") == 3


def test_an_accelerators_batch_suits_its_memory(monkeypatch, eight_devices):
    monkeypatch.setattr(devices, "has_accelerator", lambda: True)
    for gigabytes, resolution, each in (16, 224, 64), (80, 224, 128), (16, 1024, 16):
        monkeypatch.setattr(devices, "memory_limit", lambda size=gigabytes: size * 10**9)
        assert encoders.full_batch_size(16, resolution) == 8 * each


@pytest.mark.slow
def test_two_processes_each_decode_and_encode_half_and_fit_as_one(photos, settings, tmp_path):
    flags = running.flags("pretrained_tick", photos, tmp_path / "run", **settings)
    processes = running.start_together(flags, flags, devices=2, module="tests.commands.counting")
    # With as many devices, one process rounds its sums as the two do.
    grid = running.flags(counting.GRID_NAME, photos, tmp_path / "grid", **counting.GRID)
    processes.append(running.start("train", grid, devices=4))
    try:
        running.train("pretrained_tick", photos, tmp_path / "tick", **settings)
        *messages, _ = [running.finish(process)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()

    def log_probs(workdir):
        return predictor.load(tmp_path / workdir).judge(IMAGES[:, ::-1]).log_probs

    first, second = (dict(map(json.loads, re.findall("Work: (.*)", x))) for x in messages)
    for layout in "memory", "apart", "shared":
        for what, own in first[layout].items():
            assert len(own) == len(second[layout][what]) == 9
            assert len({*own, *second[layout][what]}) == 18
        np.testing.assert_allclose(log_probs(f"run/{layout}"), log_probs("tick"), atol=1e-3)
    assert first["again"] == second["again"] == {"opened": [], "decoded": [], "encoded": []}
    np.testing.assert_allclose(log_probs("run/again"), log_probs("grid"), atol=1e-3)
    for cache in "apart 0", "apart 1", "shared":
        size = sum(x.stat().st_size for x in tmp_path.glob(f"{cache}/images-*/*/*.segment"))
        assert IMAGES.size < size < 2 * IMAGES.size
