"""`predict` and `evaluate` by batches: their results, and what outlives a stop."""

import contextlib
import csv
import json
import os
import shutil
import signal
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from bda_jax.metrics import copies
from launch import evaluate, predict, predictor
from launch.inference import streaming
from launch.inference.predictor import Predictor
from launch.runtime.console import UserError
from launch.workdir import saved_batches
from tests.commands import running

COUNT, BATCH = 200, 64
"""Three batches, of which the last takes the 8 further images."""
RANDOM = np.random.default_rng(0)
LABELS = np.arange(COUNT + 30) % 2
IMAGES = RANDOM.integers(0, 160, (len(LABELS), 16, 16, 3), np.uint8)
IMAGES[..., 0] += np.uint8(40 * LABELS)[:, None, None]
TRAIN = range(COUNT, len(LABELS))

KILLED = """
import os, signal, sys
from launch import predict
from launch.inference import streaming
from launch.workdir.saved_batches import SavedBatches

def fsync(descriptor):
    if len([*SavedBatches.last.glob("*.json")]) == 2:
        os.ftruncate(descriptor, 1000)
        os.kill(os.getpid(), signal.SIGKILL)

def start(self, folder):
    self.folder = SavedBatches.last = folder
    os.fsync = fsync

streaming._CPU_ROWS, SavedBatches.__init__ = 64, start
predict.main(sys.argv[1:])
"""


def save(folder, rows, by_class=False):
    for row in rows:
        (inner := folder / ("ab"[LABELS[row]] * by_class)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(IMAGES[row]).save(inner / f"{row:03}.bmp")
    return folder


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(streaming, "_CPU_ROWS", BATCH)


@pytest.fixture(scope="module")
def workdir(tmp_path_factory, settings):
    photos = save(tmp_path_factory.mktemp("photos"), TRAIN, by_class=True)
    running.train("pretrained_tick", photos, run := tmp_path_factory.mktemp("run"), **settings)
    return run


@pytest.fixture
def new(tmp_path):
    return save(tmp_path / "new", range(COUNT))


def arguments(workdir, source, output, *flags):
    return [f"--workdir={workdir}", f"--data={source}", f"--output={output}", *flags]


@contextlib.contextmanager
def scoring(stop_after=None):
    """Give the sizes of the batches that are scored. Ctrl-C comes after `stop_after` of them."""
    sizes, usual = [], Predictor.table

    def table(self, images, request):
        if len(sizes) == stop_after:
            raise KeyboardInterrupt
        sizes.append(len(images))
        return usual(self, images, request)

    stopped = contextlib.nullcontext() if stop_after is None else pytest.raises(KeyboardInterrupt)
    with mock.patch.object(Predictor, "table", table), stopped:
        yield sizes


def unbroken(workdir, source, folder, *flags):
    """The file of a command that takes the source as one batch."""
    with mock.patch.object(streaming, "_CPU_ROWS", 10 * COUNT):
        predict.main(arguments(workdir, source, folder / "unbroken.csv", *flags))
    return (folder / "unbroken.csv").read_bytes()


def contents(folder):
    return {x.relative_to(folder): x.is_file() and x.read_bytes() for x in folder.rglob("*")}


@pytest.mark.parametrize("kind", ["tick", "anomaly", "regression"])
def test_batches_change_no_row_and_no_message(kind, workdir, settings, new, tmp_path, capsys):
    flags = {"tick": ["--uncertainty", "--max_error=0.01"], "regression": ["--uncertainty"]}
    flags = flags.get(kind, [])
    if kind != "tick":
        targets = LABELS[TRAIN] * (kind == "regression") * IMAGES[TRAIN].mean((1, 2, 3))
        np.savez(tmp_path / "d.npz", x_train=IMAGES[TRAIN], y_train=targets)
        workdir = tmp_path / "run"
        running.train(f"pretrained_{kind}", tmp_path / "d.npz", workdir, **settings)
    # Only the last batch has an image of another size, or a name that needs a byte order mark.
    Image.fromarray(IMAGES[0]).resize((20, 20)).save(new / "é.png")
    capsys.readouterr()
    expected, said = unbroken(workdir, new, tmp_path, *flags), capsys.readouterr().err
    predict.main(arguments(workdir, new, tmp_path / "p.csv", *flags))
    assert (tmp_path / "p.csv").read_bytes() == expected
    assert expected.startswith(b"\xef\xbb\xbfid,") and expected.count(b"\n") == COUNT + 2
    assert capsys.readouterr().err == said.replace("unbroken.csv", "p.csv")


def test_an_images_row_does_not_depend_on_its_neighbours(workdir, new, tmp_path):
    def rows(source):
        predict.main(arguments(workdir, source, tmp_path / "p.csv"))
        lines = [*csv.reader((tmp_path / "p.csv").read_text().splitlines())][1:]
        return {name: np.array(numbers, float) for name, _, *numbers in lines}

    grey = IMAGES[0, ..., 0]
    Image.fromarray(grey.astype(np.uint16) * 16).save(new / "100_deep.png")
    Image.fromarray(grey // 8).save(new / "100_dark.png")
    among = rows(new)
    for name in "100_deep.png", "100_dark.png", "150.bmp":
        np.testing.assert_allclose(rows(new / name)[name], among[name], atol=1e-5)
    for row in range(7):
        (new / f"{row:03}.bmp").unlink()
    for name, row in rows(new).items():
        np.testing.assert_allclose(row, among[name], atol=1e-6)


def test_a_kill_in_the_middle_of_a_line_loses_only_that_batch(workdir, new, tmp_path):
    given = arguments(workdir, new, output := tmp_path / "out" / "p.csv", "--uncertainty")
    killed = subprocess.run(
        [sys.executable, "-c", KILLED, *given],
        cwd=running.ROOT,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"},
    )
    assert killed.returncode == -signal.SIGKILL and not output.exists()
    with scoring() as sizes:
        predict.main(given)
    assert sizes == [COUNT - 2 * BATCH] and [*output.parent.iterdir()] == [output]
    assert output.read_bytes() == unbroken(workdir, new, tmp_path, "--uncertainty")


@pytest.mark.parametrize(
    ("change", "again"),
    [("flags", 3), ("model", 3), ("pixels", 2), ("name", 2), ("array", 2), ("saved rows", 3)],
)
def test_rows_from_before_a_change_are_not_used(change, again, workdir, new, tmp_path):
    source, flags = new, []
    if change == "array":
        np.save(source := tmp_path / "new.npy", IMAGES[:COUNT])
    workdir, output = shutil.copytree(workdir, tmp_path / "run"), tmp_path / "p.csv"
    with scoring(stop_after=2):
        predict.main(arguments(workdir, source, output))
    if change == "flags":
        flags = ["--uncertainty"]
    elif change == "model":
        trained = predictor.load(workdir)
        fit = trained.model.fit
        fit = fit.replace(link=fit.link.replace(log_scale=fit.link.log_scale + 1))
        trained.model.fitted = trained.model.fitted._replace(fit=fit)
        trained.model.save(trained.workdir, trained.reference)
    elif change == "pixels":  # Its size and its time stay.
        before = (new / "005.bmp").stat()
        Image.fromarray(IMAGES[6]).save(new / "005.bmp")
        os.utime(new / "005.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    elif change == "name":
        (new / "005.bmp").rename(new / "005b.bmp")
    elif change == "array":
        np.save(source, IMAGES[[6, *range(1, COUNT)]])
    else:
        for file in tmp_path.glob(".p.csv.unfinished/*.json"):
            os.truncate(file, 1000)
    with scoring() as sizes:
        predict.main(arguments(workdir, source, output, *flags))
    assert len(sizes) == again
    assert output.read_bytes() == unbroken(workdir, source, tmp_path, *flags)


def test_a_damaged_image_loses_no_batch_before_it(workdir, new, tmp_path):
    given = arguments(workdir, new, tmp_path / "p.csv")
    for name in "070.bmp", "190.bmp":
        os.truncate(new / name, 100)
    with pytest.raises(UserError, match=r"(?s)2 images cannot be used.*070\.bmp.*190\.bmp"):
        predict.main(given)
    assert not (tmp_path / "p.csv").exists()
    (new / "070.bmp").unlink()
    save(new, [190])
    with scoring() as sizes:
        predict.main(given)
    assert sum(sizes) == COUNT - 1 - BATCH
    assert (tmp_path / "p.csv").read_bytes() == unbroken(workdir, new, tmp_path)


def test_overlays_go_on_too_and_none_is_of_an_image_that_has_gone(workdir, new, tmp_path):
    given = arguments(workdir, new, tmp_path / "maps" / "p.csv", f"--maps={tmp_path}/maps")
    with scoring(stop_after=2):
        predict.main(given)
    assert not [*tmp_path.glob("maps/**/*.png")]
    renames = [os.renames] * 100 + [mock.Mock(side_effect=KeyboardInterrupt)]
    with (
        mock.patch.object(os, "renames", lambda *paths: renames.pop(0)(*paths)),
        pytest.raises(KeyboardInterrupt),
    ):
        predict.main(given)
    (new / "070.bmp").rename(new / "070b.bmp")
    with scoring() as sizes:
        predict.main(given)
    assert sizes == [BATCH]
    expected = unbroken(workdir, new, tmp_path, f"--maps={tmp_path}/expected")
    (tmp_path / "expected" / "p.csv").write_bytes(expected)
    assert contents(tmp_path / "maps") == contents(tmp_path / "expected")
    assert len(contents(tmp_path / "maps")) == COUNT + 1


def test_an_output_has_one_writer_and_keeps_work_done_meanwhile(workdir, new, tmp_path):
    given, usual = arguments(workdir, new, output := tmp_path / "p.csv"), Predictor.table
    with saved_batches.beside(output), pytest.raises(UserError, match="Another process"):
        predict.main(given)

    def table(*given):
        output.write_text("notes")
        return usual(*given)

    with mock.patch.object(Predictor, "table", table), pytest.raises(UserError, match="someone's"):
        predict.main(given)
    assert output.read_text() == "notes"
    with scoring() as sizes:
        predict.main([*given, "--overwrite"])
    assert sizes == [] and output.read_bytes() == unbroken(workdir, new, tmp_path)


def test_overlays_replace_no_file_that_came_meanwhile(workdir, tmp_path):
    new, theirs = save(tmp_path / "new", range(2)), tmp_path / "maps" / "000.bmp.png"
    given, usual = arguments(workdir, new, tmp_path / "p.csv"), Predictor.table

    def table(*given):
        theirs.parent.mkdir()
        theirs.write_text("notes")
        return usual(*given)

    with mock.patch.object(Predictor, "table", table), pytest.raises(UserError, match="empty"):
        predict.main([*given, f"--maps={theirs.parent}"])
    assert theirs.read_text() == "notes"


def test_a_large_source_adds_no_tokens_to_the_cache(workdir, new, tmp_path, monkeypatch):
    monkeypatch.setenv("BDA_JAX_CACHE", str(tmp_path / "cache"))
    for most, cached in (COUNT - 1, 0), (COUNT, COUNT):
        monkeypatch.setattr(streaming, "_MOST_CACHED", most)
        predict.main(arguments(workdir, new, tmp_path / "p.csv"))
        assert len([*tmp_path.glob("cache/tokens/*/*")]) == cached


def test_evaluate_leaves_out_copies_in_any_batch(workdir, tmp_path, capsys):
    def result():
        capsys.readouterr()
        evaluate.main([f"--workdir={workdir}", f"--data={tmp_path}/new"])
        return json.loads(capsys.readouterr().out)

    new = save(tmp_path / "new", [*range(COUNT), COUNT], by_class=True)
    near = IMAGES[COUNT + 1, :, ::-1] + 3
    assert len({*copies.exact_copies(np.stack([near, *IMAGES]))}) == len(IMAGES) + 1
    Image.fromarray(near).save(new / "b" / "mirrored.png")
    found = result()
    assert (found["num_examples"], found["num_copies"]) == (COUNT, 2)
    log_probs = predictor.load(workdir).judge(IMAGES[:COUNT]).log_probs
    assert found["nlpd"] == pytest.approx(-log_probs[range(COUNT), LABELS[:COUNT]].mean(), 1e-5)
    with mock.patch.object(streaming, "_CPU_ROWS", 10 * COUNT):
        assert result() == found
