"""The cache of tokens, and closed-form runs that are fitted again in place."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from launch import predictor
from launch import train as command
from launch.estimator import ImageClassifier
from launch.features import cache, encoders
from launch.runtime.console import UserError
from launch.workdir import trees
from launch.workdir.folder import Workdir
from tests.commands.running import train
from tests.pretrained.test_commands import IMAGES, LABELS, NAMES


@pytest.fixture
def computed(tmp_path, monkeypatch):
    """The number of images in each batch that goes through the backbone, from an empty cache."""
    monkeypatch.setenv("BDA_JAX_CACHE", str(tmp_path / "cache"))
    counts, usual = [], encoders.TokenEncoder.computed

    def counted(self, images, digests):
        counts.append(len(images))
        return usual(self, images, digests)

    monkeypatch.setattr(encoders.TokenEncoder, "computed", counted)
    return counts


def save(folder, rows, images=IMAGES):
    for row in rows:
        (folder / NAMES[LABELS[row]]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[row]).save(folder / NAMES[LABELS[row]] / f"{row}.png")
    return folder


def test_a_refit_computes_only_new_tokens_and_says_what_changed(
    computed, settings, tmp_path, capsys
):
    photos, workdir = save(tmp_path / "photos", range(15)), tmp_path / "run"
    train("pretrained_tick", photos, workdir, **settings)
    assert sum(computed) == 15
    save(photos, [15, 16, 17], IMAGES.repeat(3, axis=1))
    (photos / "white").mkdir()
    (photos / "blue" / "0.png").rename(photos / "white" / "0.png")
    (photos / "red" / "2.png").unlink()
    train("pretrained_tick", photos, workdir, **settings)
    told = "3 images are new; 1 images are gone; 1 labels have changed; the class 'white' is new"
    assert told in capsys.readouterr().err
    model = predictor.load(workdir)
    assert (model.image_shape, len(model.class_names)) == ((12, 20, 3), 4)
    model.uncertainty(IMAGES[3:9]), model.audit()
    ImageClassifier("pretrained_linear", settings).fit(IMAGES[:12], LABELS[:12])
    train("pretrained_tick", photos, workdir, **settings)
    assert sum(computed) == 18 and "the run's fit stands" in capsys.readouterr().err

    other = save(save(tmp_path / "other", range(6), 255 - IMAGES), [7])
    with pytest.raises(UserError, match="16 of the 17 images of its last fit are not in these"):
        train("pretrained_tick", other, workdir, **settings)
    assert predictor.load(workdir).class_names == model.class_names
    command.main([f"--workdir={workdir}", f"--config.data={other}", "--overwrite"])
    assert sum(predictor.load(workdir).record.data.class_counts) == 7


@pytest.mark.parametrize("file", ["model.npz", "config.json", "result.json"])
def test_a_kill_leaves_the_old_model_or_the_new_one(file, settings, tmp_path, monkeypatch):
    photos, workdir = save(tmp_path / "photos", [0, 1, 3, 4, 6, 7]), tmp_path / "run"
    train("pretrained_tick", photos, workdir, **settings)

    def replace(self, target, usual=Path.replace):
        if Path(target).name == file:
            raise KeyboardInterrupt
        return usual(self, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace)
        train("pretrained_tick", save(photos, [2, 5, 8]), workdir, **settings)
    model = predictor.load(workdir)
    assert model.judge(IMAGES[:2]).log_probs.shape[1] == len(model.class_names)
    assert len(model.class_names) == (2 if file == "model.npz" else 3)
    assert train("pretrained_tick", photos, workdir, **settings)["num_examples"] == 9


@pytest.mark.parametrize("gigabytes", ["", "0", "2e-5"])
def test_a_damaged_small_or_absent_cache_gives_the_same_result(
    gigabytes, computed, settings, tmp_path, monkeypatch
):
    monkeypatch.setenv("BDA_JAX_TOKEN_CACHE_GB", gigabytes)
    first = ImageClassifier(settings=settings).fit(IMAGES, LABELS).predict_proba(IMAGES)
    entries = sorted(tmp_path.glob("cache/tokens/*/*"))
    assert sum(computed) == 18
    assert sum(entry.stat().st_size for entry in entries) <= float(gigabytes or 5) * 1e9
    assert bool(entries) == (gigabytes != "0")
    for entry in entries[:1]:
        entry.write_bytes(entry.read_bytes()[:-4] + b"1234")
    second = ImageClassifier(settings=settings).fit(IMAGES, LABELS).predict_proba(IMAGES)
    np.testing.assert_array_equal(first, second)
    assert sum(computed) - 18 == min(18 - len(entries) + 1, 18)


def test_a_full_cache_gives_way_to_new_work_and_keeps_settings_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("BDA_JAX_CACHE", str(tmp_path))
    monkeypatch.setenv("BDA_JAX_TOKEN_CACHE_GB", "4e-6")
    for identity in "old", "new":
        own = cache.TokenCache(identity)
        own.claim(range(5))
        assert own.holds(range(5)) == [False] * 5
        assert [own.put(digest, np.zeros(1000, "u1")) for digest in range(5)].count(True) == 3
    assert own.holds(range(5)) == [True] * 3 + [False] * 2


@pytest.mark.parametrize("name", ["model.npz", "config.json", "classes.npy"])
def test_a_damaged_file_is_named(name, settings, tmp_path):
    ImageClassifier(settings=settings).fit(IMAGES, LABELS).save(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:60])
    with pytest.raises(UserError, match=f"{name} is damaged"):
        ImageClassifier.load(tmp_path)


def test_a_saved_tree_builds_nothing_but_parts_of_models(tmp_path):
    structure = json.dumps({"class": ["launch.workdir.folder", "Workdir"], "fields": {}})
    np.savez(tmp_path / "model.npz", structure=np.frombuffer(structure.encode(), np.uint8))
    with pytest.raises(UserError, match="Workdir is not part of a model"):
        trees.read(Workdir(tmp_path).model_file)


def test_a_moved_workdir_is_refitted_by_its_own_settings(settings, tmp_path):
    train("pretrained_tick", save(tmp_path / "photos", range(9)), tmp_path / "run", **settings)
    save(tmp_path / "photos", range(9, 12))
    command.main([f"--workdir={shutil.move(tmp_path / 'run', tmp_path / 'moved')}"])
    assert predictor.load(tmp_path / "moved").record.data.class_counts == (4, 4, 4)
