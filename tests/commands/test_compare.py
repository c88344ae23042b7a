import json
import re
import statistics
from pathlib import Path

import pytest

from launch import compare
from launch.configs.choice import choose
from launch.experiments import comparison, jobs, sweep
from launch.experiments.shares import Share
from launch.runtime.console import UserError
from tests.commands import running


def test_settings_reach_the_configs_that_have_them():
    listed = "small_standard:flip=True:steps=7, small_tick:depth=2:stride=2,1,small_plain,"
    standard, tick, plain = compare._entries(listed, ["--config.steps=5", "--config.l2=0"])
    assert standard.settings == {"steps": 7, "l2": 0, "flip": True}
    assert tick.settings == {"steps": 5, "depth": 2, "stride": (2, 1)}
    folders = [str(entry.run_at(1, Path())[1].path) for entry in (tick, plain)]
    assert folders == ["small_tick+depth=2+stride=2,1/seed-1", "small_plain/seed-1"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--configs=small_plain,small_plan", "Did you mean small_plain"),
        ("--configs=small_plain,small_plain", "small_plain twice"),
        ("--configs=small_plain,small_pmda --config.stpes=3", "Did you mean --config.steps"),
        ("--configs=small_plain:flip=true", "Unknown flag --config.flip"),
        ("--configs=small_plain,small_pmda:steps=0", "at least 1"),
        ("--configs=small_plain --seeds=0", "seeds"),
        ("--configs=small_plain --jobs=0", "jobs"),
    ],
)
def test_a_mistake_is_named_before_any_run(arguments, message, tmp_path):
    with pytest.raises(UserError, match=message):
        compare.main([*arguments.split(), f"--workdir={tmp_path}"])
    assert not list(tmp_path.iterdir())


def test_the_table_has_means_and_standard_errors():
    runs = [{"error": e, "nlpd": 1.0, "val_error": None, "train_seconds": 9} for e in (0.1, 0.14)]
    lines = comparison.table({"a": runs, "b|c": runs[:1]}).splitlines()
    assert [" ".join(line.split()) for line in (lines[0], *lines[2:])] == [
        "| Config | Seeds | Test error % | NLPD | Training seconds |",
        "| `a` | 2 | 12.00 ± 2.00 | 1.000 ± 0.000 | 9 ± 0 |",
        r"| `b\|c` | 1 | 10.00 | 1.000 | 9 |",
    ]


def test_the_table_says_which_scores_are_not_from_test_images():
    text = comparison.table({"a": [{"error": 0.1, "scored_by": "leave-one-out"}]})
    assert "`a` has no test images: its scores are by leave-one-out" in text


def test_the_table_gives_both_scores_when_test_images_copy_training_images():
    clean = {"error": 0.3, "nlpd": 1.0}
    copied = clean | {"error_with_copies": 0.2, "nlpd_with_copies": 0.5}
    text = comparison.table({"a": [copied, clean], "b": [clean]})
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[3:-1]] for line in text.splitlines()[:4]
    )
    assert header == [
        "Test error % without copies",
        "Test error % with copies",
        "NLPD without copies",
        "NLPD with copies",
    ]
    assert rows == [
        ["30.00 ± 0.00", "25.00 ± 5.00", "1.000 ± 0.000", "0.750 ± 0.250"],
        ["30.00", "30.00", "1.000", "1.000"],
    ]
    assert "score every test image" in text
    assert comparison.plot({"a": [copied]}).axes[0].get_xlabel() == header[0]


def test_implied_settings_are_printed_once_for_each_config(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(jobs, "run", lambda pending, _: {job.name: "No." for job in pending})
    entries = compare._entries("small_tick_grid:depth=2,small_plain:classifier=wide_resnet", [])
    sweep.run(entries, 2, tmp_path, [])
    assert capsys.readouterr().err == (
        "The overrides of small_tick_grid:depth=2 also set: hidden_inducing=48 hidden_maps=24\n"
    )


def test_jobs_on_one_device_let_the_first_fill_the_cache_of_tokens(tmp_path, monkeypatch):
    def waits(*devices):
        return sweep.run(entries, 2, tmp_path, [Share(name, {}) for name in devices]).failures

    monkeypatch.setattr(sweep.training, "choose", lambda name, given: choose(name, **given))
    monkeypatch.setattr(jobs, "run", lambda pending, _: {job.name: job.behind for job in pending})
    entries = compare._entries("pretrained_tick,small_tick_grid,pretrained_linear", [])
    assert not any(waits("GPU 0", "GPU 1").values())
    assert {name: first for name, first in waits("the CPU", "the CPU").items() if first} == {
        "pretrained_linear, seed 0": "pretrained_tick, seed 0",
        "pretrained_tick, seed 1": "pretrained_tick, seed 0",
        "pretrained_linear, seed 1": "pretrained_linear, seed 0",
    }


def test_equal_time_lengthens_the_quicker_configs_that_take_steps():
    entries = compare._entries("small_plain,small_gmcem_warp,small_tick_grid", [])
    times = {"small_plain": (40, 50), "small_gmcem_warp": (70, 80), "small_tick_grid": (9, 9)}
    results = {name: [{"step": 1500, "train_seconds": s} for s in times[name]] for name in times}
    (longer,) = compare._at_equal_time(entries, results)
    assert (longer.label, longer.settings) == ("small_plain:steps=2500", {"steps": 2500})


def test_a_comparison_of_which_every_run_fails_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(jobs, "run", lambda pending, _: {job.name: "No." for job in pending})
    with pytest.raises(UserError, match="2 of 2 runs failed"):
        compare.main(
            ["--configs=small_plain", "--seeds=2", "--equal_time", f"--workdir={tmp_path}"]
        )
    assert "`small_plain, seed 1` failed, and is left out. No." in capsys.readouterr().out


UNRELIABLE = """
import pathlib
from tests.commands.tiny_config import TinyConfig

class Unreliable(TinyConfig):
    def make_algorithm(self, task):
        print("Building.")
        if self.seed == 0 and pathlib.Path(__file__).with_name("broken").exists():
            raise RuntimeError("It is broken.")
        return super().make_algorithm(task)

def get_config():
    return Unreliable(image_size=4)
"""


@pytest.mark.slow
def test_a_comparison_survives_a_failure_and_resumes(stripes, tmp_path, monkeypatch, capfd):
    def run(**settings):
        config, *rest = running.flags(file, stripes, tmp_path, **settings)
        compare.main([config.replace("config=", "configs=", 1), "--seeds=2", *rest])

    def record(pending, shares, usual=jobs.run):
        started.append([job.name[-1] for job in pending])
        return usual(pending, shares)

    started, file = [], tmp_path / "mine.py"
    monkeypatch.setattr(jobs, "run", record)
    file.write_text(UNRELIABLE)
    (tmp_path / "broken").touch()
    with pytest.raises(UserError, match="1 of 2 runs failed"):
        run()
    printed, said = capfd.readouterr()
    assert printed == (tmp_path / "table.md").read_text()
    assert re.search(r"`mine` +\| 1 ", printed)
    assert "`mine, seed 0` failed, and is left out. RuntimeError: It is broken." in printed
    assert "[mine, seed 1] Building." in said

    # A result of format 1 is scored again.
    (tmp_path / "broken").unlink()
    second = tmp_path / "mine" / "seed-1" / "result.json"
    result = json.loads(second.read_text())
    second.write_text(json.dumps({"step": result["step"], "nlpd": -1}))
    run()
    run()
    assert (started, json.loads(second.read_text())) == ([["0", "1"], ["0", "1"], []], result)
    paths = sorted(tmp_path.glob("mine/seed-*/result.json"))
    nlpd = statistics.mean(json.loads(path.read_text())["nlpd"] for path in paths)
    table = (tmp_path / "table.md").read_text()
    assert f"{nlpd:.3f} ±" in table and "failed" not in table
    assert capfd.readouterr().out == 2 * table
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(UserError, match="batch_size was 10, and is now 5"):
        run(batch_size=5)
    with pytest.raises(UserError, match="steps was 6, and is now 60"):
        run(steps=60)
