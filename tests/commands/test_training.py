import csv
import json
import shutil
import struct
from unittest import mock

import jax
import numpy as np
import pytest
from PIL import Image
from tensorboardX.proto.event_pb2 import Event

from launch import configs, evaluate, predict, predictor, sample
from launch.configs.choice import Choice
from launch.data import feed, splits
from launch.data.batch_rows import Plan
from launch.runtime import devices
from launch.runtime.console import UserError
from launch.training import loop
from launch.training.compiled import Compiled
from launch.workdir import checkpoints
from launch.workdir.record import Record
from tests import tiny
from tests.commands import running
from tests.marks import slow

RESULT_KEYS = {
    "error_interval",
    "balanced_error",
    "balanced_error_interval",
    "classes",
    "step",
    "num_examples",
    "error",
    "nlpd",
    "nlpd_misclassified",
    "ece",
    "train_seconds",
    "wall_seconds",
    "val_error",
    "val_nlpd",
}
CALIBRATION_KEYS = {
    "temperature",
    "nlpd_uncalibrated",
    "nlpd_misclassified_uncalibrated",
    "ece_uncalibrated",
}
TINY_GP = {"num_inducing": 8, "patch_size": 3, "hidden_maps": 2}


@pytest.fixture(scope="module")
def gmcem_run(stripes, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("runs") / "gmcem"
    running.train("small_gmcem", stripes, workdir, steps=30, eval_every=15, checkpoint_every=15)
    return workdir


def evaluated(capsys, workdir, *arguments):
    capsys.readouterr()
    evaluate.main([f"--workdir={workdir}", *arguments])
    return json.loads(capsys.readouterr().out)


def test_a_run_learns_and_writes_the_contracts_files(gmcem_run):
    result = json.loads((gmcem_run / "result.json").read_text())
    assert result.keys() == RESULT_KEYS | CALIBRATION_KEYS
    assert (result["step"], result["num_examples"], result["error"]) == (30, 21, 0)
    saved = json.loads((gmcem_run / "config.json").read_text())
    assert saved["class_names"] == ["top", "middle", "bottom"]
    assert (saved["format_version"], saved["devices"]["count"]) == (4, 1)
    assert saved["versions"]["jax"] == jax.__version__

    lines = running.logged(gmcem_run)
    assert [line["step"] for line in lines] == sorted([*range(2, 31, 2), 15])
    assert {"step_seconds", "generator_loss", "val_error", "sample_diversity"} <= lines[-1].keys()
    assert result["train_seconds"] == lines[-1]["train_seconds"]
    assert result["train_seconds"] < result["wall_seconds"] == lines[-1]["wall_seconds"]
    assert Image.open(gmcem_run / "samples" / "step_000030.png").height == 3 * 10 - 2

    (events,) = (gmcem_run / "tensorboard").iterdir()
    content, losses = events.read_bytes(), []
    while content:
        (size,) = struct.unpack_from("<Q", content)
        values = Event.FromString(content[12 : 12 + size]).summary.value
        losses += [value.simple_value for value in values if value.tag == "classifier_loss"]
        content = content[16 + size :]
    assert losses == [line["classifier_loss"] for line in lines]


def test_evaluate_prints_the_result(gmcem_run, stripes, capsys):
    result = json.loads((gmcem_run / "result.json").read_text())
    assert evaluated(capsys, gmcem_run) == result
    assert evaluated(capsys, gmcem_run, f"--data={stripes}") == result
    val = evaluated(capsys, gmcem_run, "--split=val")
    assert val["nlpd_uncalibrated"] == result["val_nlpd"]
    assert val["nlpd"] > -np.log(7 / 8)  # Six validation images support no more confidence.
    assert result["val_nlpd"] == pytest.approx(running.logged(gmcem_run)[-1]["val_nlpd"])


def predicted(workdir, data, output):
    predict.main([f"--workdir={workdir}", f"--data={data}", f"--output={output}"])
    with output.open(newline="") as file:
        header, *rows = csv.reader(file)
    return header, rows, np.array([row[4:] for row in rows], float)


def nlpd(probs, labels):
    return -np.log(np.asarray(probs)[np.arange(len(labels)), labels]).mean()


def test_predictions_are_the_calibrated_ones_that_were_scored(gmcem_run, tmp_path):
    result, data = json.loads((gmcem_run / "result.json").read_text()), tiny.arrays()
    (tmp_path / "new").mkdir()
    for number, image in enumerate(data["x_test"]):
        Image.fromarray(image).convert("RGB").save(tmp_path / "new" / f"{number:02d}.png")
    header, rows, probs = predicted(gmcem_run, tmp_path / "new", tmp_path / "labels.csv")
    assert header == ["id", "label", "confidence", "entropy", "p_top", "p_middle", "p_bottom"]
    assert [row[:2] for row in rows[:2]] == [["00.png", "top"], ["01.png", "middle"]]
    assert nlpd(probs, data["y_test"]) == pytest.approx(result["nlpd"], rel=1e-3)
    assert result["nlpd"] != pytest.approx(result["nlpd_uncalibrated"], rel=1e-2)

    classify = predictor.load(gmcem_run)
    assert classify.class_names == ("top", "middle", "bottom")
    ids, images = classify.read(tmp_path / "new")
    assert ids == [row[0] for row in rows]
    np.testing.assert_array_equal(classify.prepare(data["x_test"] / 255), images)
    np.testing.assert_allclose(jax.jit(classify)(images), probs, atol=1e-5)
    for unprepared in images / 255, images[0]:
        with pytest.raises(ValueError, match=r"expected uint8 images \[N, 8, 8, 1\]"):
            classify(unprepared)


def test_the_temperature_is_saved_with_the_model(gmcem_run, tmp_path):
    workdir = shutil.copytree(gmcem_run, tmp_path / "run")
    temperature = json.loads((workdir / "result.json").read_text())["temperature"]
    (workdir / "result.json").unlink()
    assert predictor.load(workdir).temperature == temperature != 1


def test_a_temperature_serves_only_its_own_step(gmcem_run, tmp_path, capsys):
    workdir = shutil.copytree(gmcem_run, tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints" / "30")
    result = evaluated(capsys, workdir)
    assert result.keys() == RESULT_KEYS
    (line,) = (line for line in running.logged(workdir) if line["step"] == result["step"])
    assert result["val_nlpd"] == pytest.approx(line["val_nlpd"])

    np.savez(tmp_path / "new.npz", x_test=tiny.arrays()["x_test"])
    *_, probs = predicted(workdir, tmp_path / "new.npz", tmp_path / "labels.csv")
    assert nlpd(probs, tiny.arrays()["y_test"]) == pytest.approx(result["nlpd"], rel=1e-3)
    assert f"no temperature for step {result['step']}" in capsys.readouterr().err
    assert predictor.load(workdir).temperature is None


def test_a_run_with_a_generator_reports_it(gmcem_run):
    page = (gmcem_run / "report.html").read_text()
    assert page.count('alt="real"') == page.count('alt="generated"') == 3 * 8
    assert "generator_loss" in page
    assert not (gmcem_run / "learned_ranges.json").exists()


def test_every_test_image_counts_once(gmcem_run, tmp_path, capsys):
    """Batches hold 40, so the two wrong images are all of the last one."""
    images, labels = tiny.stripes(42, seed=9)
    labels[-2:] = (labels[-2:] + 1) % 3
    np.savez(tmp_path / "other.npz", x_test=images, y_test=labels)
    result = evaluated(capsys, gmcem_run, f"--data={tmp_path / 'other.npz'}")
    assert (result["num_examples"], result["error"]) == (42, 2 / 42)


def test_samples_are_balanced_and_distinct(gmcem_run, tmp_path):
    for name in "samples.npz", "samples.png":
        sample.main([f"--workdir={gmcem_run}", "--count=100", f"--output={tmp_path / name}"])
    with np.load(tmp_path / "samples.npz") as saved:
        assert (saved["x_train"].shape, saved["x_train"].dtype) == ((100, 8, 8, 1), np.uint8)
        assert np.bincount(saved["y_train"]).tolist() == [34, 33, 33]
        assert len(np.unique(saved["x_train"], axis=0)) == 100
    assert Image.open(tmp_path / "samples.png").size == (34 * 10 - 2, 3 * 10 - 2)


def test_samples_do_not_overwrite_the_runs_data(gmcem_run, stripes):
    with pytest.raises(UserError, match="would overwrite the data"):
        sample.main([f"--workdir={gmcem_run}", f"--output={stripes}"])


@pytest.mark.parametrize(
    ("config", "settings", "further_keys"),
    [
        ("small_pmda", {"fresh": False, "synthetic_ratio": 4}, CALIBRATION_KEYS),
        ("small_acgan", {}, CALIBRATION_KEYS),
        ("small_cnn", {"dropout_samples": 3, "width": 8}, {"train_objective"}),
        ("small_convgp", TINY_GP, {"neg_elbo"}),
        slow("small_gmcem_tick", TINY_GP, {"neg_elbo"}),
    ],
)
def test_other_methods_learn_through_the_same_loop(
    config, settings, further_keys, stripes, tmp_path
):
    intervals = {"eval_every": 40, "checkpoint_every": 40}
    result = running.train(config, stripes, tmp_path, steps=40, **intervals, **settings)
    assert result["error"] < 0.1
    assert result.keys() - RESULT_KEYS == further_keys
    assert ("Patch weights" in (tmp_path / "report.html").read_text()) == ("neg_elbo" in result)


@pytest.mark.slow
def test_a_deep_gp_starts_warm_and_loads_in_a_new_process(stripes, tmp_path):
    settings = TINY_GP | {"stride": 1, "eval_every": 40, "checkpoint_every": 40}
    shallow = running.train("small_tick", stripes, tmp_path / "shallow", steps=40, **settings)
    settings |= {"depth": 2, "steps": 1, "warm_start": tmp_path / "shallow"}
    deep = running.train("small_tick", stripes, tmp_path / "deep", **settings)
    assert deep["error"] == shallow["error"] == 0
    line = running.logged(tmp_path / "deep")[-1]
    assert deep["neg_elbo"] > line["kl_layer_1"] + line["kl_layer_2"] > 0

    shutil.rmtree(tmp_path / "shallow")
    output, _ = running.finish(running.start("evaluate", [f"--workdir={tmp_path / 'deep'}"]))
    loaded = json.loads(output)
    assert loaded.pop("nlpd_misclassified") is deep.pop("nlpd_misclassified") is None
    assert loaded.keys() == deep.keys()
    assert jax.tree.leaves(loaded) == pytest.approx(jax.tree.leaves(deep), rel=1e-3)
    classify, data = predictor.load(tmp_path / "deep"), tiny.arrays()
    probs = classify(classify.prepare(data["x_test"]))
    assert nlpd(probs, data["y_test"]) == pytest.approx(deep["nlpd"], rel=1e-3)
    page = (tmp_path / "deep" / "report.html").read_text()
    assert page.count('alt="Inducing patches"') == 2
    kernel = running.saved_state(tmp_path / "deep").classifier.params.layers[-1].kernel
    assert f"lengthscale is <b>{kernel.location.lengthscale:.3g}</b>" in page
    with pytest.raises(UserError, match="no generator"):
        sample.main([f"--workdir={tmp_path / 'deep'}", f"--output={tmp_path / 'samples.npz'}"])


def test_a_users_config_trains_and_opens_without_its_file(stripes, tmp_path, capsys):
    file = tmp_path / "mine.py"
    example = (running.ROOT / "examples" / "own_config.py").read_text()
    imports = "from __future__ import annotations\nfrom typing import Literal\nimport dataclasses"
    field = '    mood: Literal["calm"] = "calm"\n    hidden: int = '
    file.write_text(
        example.replace("import dataclasses", imports).replace("    hidden: int = ", field)
    )
    result = running.train(file, stripes, tmp_path / "run", hidden=5)
    assert running.saved_state(tmp_path / "run").classifier.params["Dense_0"]["bias"].shape == (5,)

    file.write_text(file.read_text().replace("nn.relu", "nn.gelu"))
    with pytest.raises(UserError, match=r"the code of .*mine\.py differs"):
        running.train(file, stripes, tmp_path / "run", hidden=5)
    file.unlink()
    assert evaluated(capsys, tmp_path / "run") == result


@pytest.mark.slow
def test_a_users_patch_kernel_trains_from_a_config_file(stripes, tmp_path):
    file = running.ROOT / "examples" / "own_kernel.py"
    intervals = {"eval_every": 40, "checkpoint_every": 40}
    result = running.train(file, stripes, tmp_path, steps=40, alpha=3, **intervals, **TINY_GP)
    assert result["error"] < 0.1
    (layer,) = running.saved_state(tmp_path).classifier.params.layers
    assert 0.01 < abs(layer.kernel.base.log_alpha - np.log(3)) < 1


@pytest.mark.slow
def test_the_default_config_learns_the_shipped_sample(tmp_path):
    """Chance is 90% error. The whole run, ten times as long, reaches about 11%."""
    settings = {"steps": 150, "log_every": 150, "eval_every": 150, "checkpoint_every": 150}
    result = running.train(
        "small_gmcem_warp", "fashion_sample", tmp_path, batch_size=32, **settings
    )
    assert result["error"] < 0.3
    assert result["nlpd"] < 0.8


def test_the_step_compiles_once_donates_its_state_and_needs_no_host(
    stripes, eight_devices, monkeypatch
):
    monkeypatch.setattr(feed, "_WINDOW", 4)
    config = configs.named("small_plain", data=str(stripes), batch_size=10)
    data = splits.load(config)
    model = Compiled(config, Record.new(Choice("", config), data.description).task)
    traces, step = [], model.algorithm.step
    model.algorithm = model.algorithm._replace(step=lambda *a: traces.append(None) or step(*a))

    finals = []
    for limit, count in (10**6, 1), (10**6, 3), (0, 3):
        monkeypatch.setattr(devices, "resident_bytes", lambda limit=limit: limit)
        batches = feed.choose(data.train.split, Plan(10, 0))
        advance = model.compile_steps(batches, count)
        state = devices.replicate(model.init(data.train.split))
        donated, _ = state, _ = advance(state, batches.shared, batches.inputs(range(count)))
        with jax.transfer_guard("disallow"):
            for first in range(count, 9, count):
                own = batches.inputs(range(first, first + count))
                state, _ = jax.block_until_ready(advance(state, batches.shared, own))
        assert all(leaf.is_deleted() for leaf in jax.tree.leaves(donated))
        assert (batches.shared is None) == (limit == 0)
        finals.append(state.classifier.params)
    assert len(traces) == 3
    for final in finals[1:]:
        tiny.assert_close(final, finals[0], 1e-4)


@pytest.mark.slow
def test_several_steps_in_a_dispatch_keep_the_intervals(stripes, tmp_path, monkeypatch):
    settings = {"steps": 8, "log_every": 4, "eval_every": 8, "checkpoint_every": 8}
    running.train("small_plain", stripes, tmp_path / "single", **settings)
    monkeypatch.setattr(devices, "steps_per_dispatch", lambda: 3)
    running.train("small_plain", stripes, tmp_path / "several", **settings)
    single, several = (
        {line["step"]: line["classifier_loss"] for line in running.logged(tmp_path / name)}
        for name in ("single", "several")
    )
    assert list(several) == [4, 8]
    assert several == pytest.approx(single, rel=1e-3)


def test_a_cpu_step_is_read_before_the_next_is_dispatched(stripes, tmp_path, monkeypatch):
    """Otherwise both hold their scratch memory at once."""
    monkeypatch.setattr(loop, "finite", read := mock.Mock(wraps=loop.finite))
    reads = []
    with running.before_each_dispatch(lambda *_: reads.append(read.call_count)):
        running.train("small_plain", stripes, tmp_path, steps=3, log_every=3)
    assert reads == [0, 1, 2]


def test_a_cpu_run_finishes_a_save_before_its_next_step(stripes, tmp_path):
    """Otherwise the state's copy and the step's scratch memory add up."""
    saved = []
    with running.before_each_dispatch(
        lambda _: saved.append(checkpoints.saved_steps(tmp_path / "checkpoints"))
    ):
        running.train("small_plain", stripes, tmp_path, steps=3, checkpoint_every=1)
    assert saved == [[], [1], [2, 1]]


def test_a_run_of_warps_leaves_its_ranges_and_gives_samples(stripes, tmp_path):
    running.train("small_gmcem_warp", stripes, tmp_path)
    ranges = json.loads((tmp_path / "learned_ranges.json").read_bytes())
    assert list(ranges) == ["top", "middle", "bottom"]
    assert 0 < ranges["top"]["flip_percent"] < 100
    assert ranges["top"]["shift_down_percent"] != ranges["bottom"]["shift_down_percent"]
    assert ranges["top"]["rotation_degrees"] > 0
    assert "saturation_percent" not in ranges["top"]
    sample.main([f"--workdir={tmp_path}", "--count=30", f"--output={tmp_path / 'samples.npz'}"])
    with np.load(tmp_path / "samples.npz") as samples:
        brightest_rows = samples["x_train"].mean(axis=(2, 3)).argmax(axis=1)
        assert (brightest_rows * 3 // 8 == samples["y_train"]).mean() > 0.7


def test_eight_devices_give_one_devices_run(stripes, tmp_path, request):
    """Neither the batch of 10 nor the 21 test images divide among them."""
    one = running.train(running.TINY, stripes, tmp_path / "one")
    request.getfixturevalue("eight_devices")
    eight = running.train(running.TINY, stripes, tmp_path / "eight")
    assert json.loads((tmp_path / "eight" / "config.json").read_text())["devices"]["count"] == 8
    figures = [jax.tree.leaves(running.without_times(result)) for result in (eight, one)]
    assert figures[0] == pytest.approx(figures[1], rel=1e-3)
