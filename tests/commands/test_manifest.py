"""examples.csv, and runs whose folders are moved, copied or changed."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from launch import evaluate, export, predict, predictor, sample, train
from launch.data import sources
from launch.runtime.console import UserError
from launch.workdir import trees
from tests import tiny
from tests.commands import running

IMAGES, LABELS = tiny.stripes(30, side=4)
OWN_GENERATOR = """
import dataclasses
import jax.numpy as jnp
import numpy as np
from bda_jax import Generator
from launch import configs
from tests import tiny

@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading(configs.GmcemConfig):
    def make_classifier(self, task, num_outputs):
        return tiny.classifier()

    def make_generator(self, task):
        offset = np.load({path!r})
        def apply(scale, state, keys, labels, real):
            return scale * real.images + offset, jnp.eye(3)[real.labels], jnp.zeros(()), state
        return Generator(lambda key, real: (np.float32(1), {{}}), apply)

def get_config():
    return Reading(authenticator="small", image_size=4)
"""


def write_photos(folder, images=IMAGES):
    for row, image in enumerate(images):
        (folder / "abc"[LABELS[row]]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / "abc"[LABELS[row]] / f"{row:02}.bmp")
    return folder


def listed(workdir):
    with (workdir / "examples.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def evaluated(workdir, capsys):
    capsys.readouterr()
    evaluate.main([f"--workdir={workdir}"])
    printed = capsys.readouterr()
    return json.loads(printed.out)["nlpd"], printed.err


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    running.train(running.TINY, write_photos(project / "photos"), project / "run")
    return project


@pytest.fixture
def project(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def test_it_lists_what_the_run_read(original):
    rows = listed(original / "run")
    assert list(rows[0]) == ["id", "label", "split", "group", "selection", "digest"]
    assert sorted(x["id"] for x in rows) == sorted(
        f"{'abc'[k]}/{n:02}.bmp" for n, k in enumerate(LABELS)
    )
    assert all(row["label"] == row["id"][0] and row["group"].isdecimal() for row in rows)
    assert [[x["split"] for x in rows].count(name) for name in ("train", "val", "test")] == [
        22,
        2,
        6,
    ]


def test_a_copied_project_reads_its_own_images_under_any_names(project, capsys):
    nlpd = json.loads((project / "run" / "result.json").read_text())["nlpd"]
    first, second = sorted((project / "photos" / "a").iterdir())[:2]
    first.rename(first.with_name("zz.bmp"))
    second.rename(first)
    found, messages = evaluated(project / "run", capsys)
    assert (
        found == pytest.approx(nlpd) and "2 of the run's images were found under other" in messages
    )
    train.main([f"--workdir={project}/run", "--config.steps=8"])
    assert {"a/zz.bmp", f"a/{first.name}"} <= {row["id"] for row in listed(project / "run")}
    first.unlink()
    with pytest.raises(
        UserError, match=f"1 of its 30 images are gone or differ, such as 'a/{first.name}'"
    ):
        evaluate.main([f"--workdir={project}/run"])


def test_a_workdir_that_moves_alone_finds_its_images(original, tmp_path, capsys):
    alone = shutil.copytree(original / "run", tmp_path / "archive" / "run")
    assert evaluated(alone, capsys)[0] == evaluated(original / "run", capsys)[0]


@pytest.mark.parametrize("change", ["a new image", "a mended label", "a table"])
def test_a_changed_source_is_scored_as_it_was_read_and_is_not_trained_on(change, project, capsys):
    photos, nlpd = project / "photos", evaluated(project / "run", capsys)[0]
    if change == "a new image":
        Image.fromarray(255 - IMAGES[0]).save(photos / "a" / "new.bmp")
    elif change == "a mended label":
        shutil.move(min((photos / "a").iterdir()), photos / "b")
    else:
        rows = [f"{x['id']},{'xy'[n % 2]}" for n, x in enumerate(listed(project / "run"))]
        (photos / "labels.csv").write_text("\n".join(["file,label", *rows]))
    found, messages = evaluated(project / "run", capsys)
    assert found == nlpd and "is not quite as it was" in messages
    with pytest.raises(UserError, match="the images or labels differ"):
        train.main([f"--workdir={project}/run", "--config.steps=8"])


def test_an_edited_list_is_refused_and_a_deleted_one_is_made_again(project, capsys):
    path = project / "run" / "examples.csv"
    written = path.read_bytes()
    path.write_bytes(written.replace(b",a,test,", b",b,test,"))
    with pytest.raises(UserError, match="Delete it"):
        evaluate.main([f"--workdir={project}/run"])
    path.write_text("someone's,own\n")
    with pytest.raises(UserError, match="Move it away"):
        train.main([f"--workdir={project}/run"])
    path.unlink()
    evaluated(project / "run", capsys)
    assert path.read_bytes() == written


def test_a_tables_names_and_patients(project, tmp_path, capsys):
    files = sorted(project.glob("photos/*/*"))
    rows = [f"{x.stem},{x.parent.name},Jo {n // 2}" for n, x in enumerate(files)]
    (table := project / "photos" / "t.csv").write_text("\n".join(["id,label,patient", *rows]))
    running.train(running.TINY, table, tmp_path / "run")
    row = listed(tmp_path / "run")[0]
    assert row["file"] == f"{row['label']}/{row['id']}.bmp"
    assert "Jo" not in (tmp_path / "run" / "examples.csv").read_text()
    assert evaluated(tmp_path / "run", capsys)[0] > 0


def test_an_output_is_replaced_after_a_move_only_if_it_is_unchanged(project, tmp_path):
    def predicted(folder, name):
        data = f"--data={folder}/photos"
        predict.main([f"--workdir={folder}/run", data, f"--output={folder}/{name}"])

    for name in "found.csv", "plain.csv":
        predicted(project, name)
    lines = (project / "found.csv").read_bytes().splitlines()
    (project / "found.csv").write_bytes(checked := b",checked\r\n".join([*lines, b""]))
    renamed = project.rename(tmp_path / "renamed")
    predicted(renamed, "plain.csv")
    with pytest.raises(UserError, match="may hold someone's work"):
        predicted(renamed, "found.csv")
    assert (renamed / "found.csv").read_bytes() == checked


def test_no_picture_is_written_among_the_data(project, tmp_path):
    new, workdir = write_photos(tmp_path / "new"), f"--workdir={project}/run"
    for maps in project / "photos" / "maps", project / "photos" / "a" / "maps", new / "maps":
        with pytest.raises(UserError, match="would be taken for data"):
            predict.main([workdir, f"--data={new}", f"--output={tmp_path}/p.csv", f"--maps={maps}"])
        assert not maps.exists()
    with pytest.raises(UserError, match="would be taken for data"):
        sample.main([workdir, f"--output={project}/photos/a/samples.png"])


def test_the_next_export_removes_what_a_killed_one_left(original, tmp_path):
    (left := tmp_path / f".model[1].jax.{'0' * 32}.partial").write_bytes(b"half")
    export.main([f"--workdir={original}/run", f"--output={tmp_path}/model[1].jax"])
    assert not left.exists() and (tmp_path / "model[1].jax").exists()


def test_a_prediction_needs_only_the_classifier(original, tmp_path):
    np.save(offset := tmp_path / "offset.npy", np.float32(0.1))
    (code := tmp_path / "reading.py").write_text(OWN_GENERATOR.format(path=str(offset)))
    running.train(code, original / "photos", tmp_path / "run", steps=2)
    before = predictor.load(tmp_path / "run").uncertainty(IMAGES[..., None]).log_probs
    offset.unlink()
    after = predictor.load(tmp_path / "run").uncertainty(IMAGES[..., None]).log_probs
    np.testing.assert_array_equal(after, before)
    with pytest.raises(FileNotFoundError):
        sample.main([f"--workdir={tmp_path}/run", f"--output={tmp_path}/samples.npz"])


def test_stored_classes_keep_their_tags():
    """A name may be added. Taking one away needs a migration."""
    tags = list(trees.tags().values())
    assert len(tags) == len(set(tags))
    assert set(Path(__file__).with_name("tags.txt").read_text().split()) <= set(tags)


def test_a_workdir_among_its_data_is_no_data(project):
    before = sources.read(str(project / "photos")).splits["train"]
    shutil.move(project / "run", project / "photos")
    after = sources.read(str(project / "photos")).splits["train"]
    assert (after.images.ids, after.groups) == (before.images.ids, None)
