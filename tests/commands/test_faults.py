"""Full disks, signals, torn files and divergence, on a run that compiles in a moment."""

import json
import shutil
import signal

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache as jax_cache

from launch.data.examples import Dataset
from launch.runs import run
from launch.runtime import devices, storage
from launch.runtime.console import UserError
from launch.training import loop
from launch.training.compiled import Compiled
from launch.workdir import logbook
from launch.workdir.folder import Workdir
from tests.commands import running


@pytest.fixture(scope="module")
def finished(stripes, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("runs") / "tiny"
    running.train(running.TINY, stripes, workdir)
    return workdir


@pytest.fixture
def copy(finished, tmp_path):
    return Workdir(shutil.copytree(finished, tmp_path / "copy"))


@pytest.mark.parametrize(("name", "figures"), [("metrics.jsonl", 5), ("tensorboard", 0)])
def test_a_full_disk_ends_the_log_with_a_whole_line(tmp_path, name, figures):
    log = logbook.Logbook(Workdir(tmp_path), 0)
    log.write(1, {})
    with pytest.raises(OSError, match=f"too large.*{name}"), running.files_limited_to(1000):
        for step in range(2, 100):
            log.write(step, {f"loss_{k}": 1 / 3 for k in range(figures)})
    log.close()
    steps = [line["step"] for line in running.logged(tmp_path)]
    assert steps == list(range(1, step + (name == "tensorboard")))


def test_a_full_disk_leaves_a_replaced_file_as_it_was(tmp_path):
    (path := tmp_path / "result.json").write_text("old")
    with (
        pytest.raises(OSError, match=r"result\.json"),
        running.files_limited_to(10),
        storage.replacing(path) as file,
    ):
        file.write(bytes(100))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.slow
def test_an_extension_removes_the_old_final_files_and_a_killed_one_its_traces(
    stripes, finished, copy, monkeypatch, capsys
):
    def die(stepper, start, last_step, monitor):
        assert not any(path.exists() for path in copy.final_files)
        logbook.append(copy, 8, {})
        for name in "samples/step_000009.png", ".result.json.0.partial":
            (copy.path / name).touch()
        raise InterruptedError

    assert {path.name for path in copy.final_files} >= {"report.html", "learned_ranges.json"}
    for path in copy.final_files:
        path.touch()
    monkeypatch.setattr(loop, "train", die)
    with pytest.raises(InterruptedError):
        running.train(running.TINY, stripes, copy.path, steps=9)
    result = running.train(running.TINY, stripes, copy.path)
    assert result == json.loads((finished / "result.json").read_text())
    assert "reached step 8" in capsys.readouterr().err
    assert running.logged(copy.path) == running.logged(finished)
    assert not [*copy.path.glob(".*.partial"), *copy.samples.glob("*9.png")]


def test_a_kill_before_the_config_file_is_copied_blocks_nothing(finished, tmp_path):
    began = Workdir(finished).read()
    shutil.copy(finished / "config.json", tmp_path)
    assert Workdir(tmp_path).admit(began.choice) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"class_names": ("top", "middle", "low")}, "'bottom' is gone"),
        ({"class_counts": (18, 18, 5)}, "'bottom' had 18 training images, and now has 5"),
        ({"image_shape": (4, 4, 3)}, r"was \(4, 4, 1\), and is now \(4, 4, 3\)"),
    ],
)
def test_a_change_of_data_is_named(finished, change, message):
    began = Workdir(finished).read()
    data = Dataset(None, None, None, began.data._replace(**change))
    with pytest.raises(UserError, match=message):
        run.admitted(began.choice, data, Workdir(finished))


@pytest.mark.parametrize(("number", "steps"), [(signal.SIGINT, 9), (signal.SIGTERM, 7)])
def test_a_signal_saves_and_ends_the_run_even_in_its_last_step(stripes, copy, number, steps):
    def send(steps):
        # A wrapper such as timeout sends SIGTERM twice.
        for _ in range(2 if number == signal.SIGTERM else 1):
            signal.raise_signal(number)

    usual = signal.getsignal(number)
    with pytest.raises(SystemExit, match=str(128 + number)), running.before_each_dispatch(send):
        running.train(running.TINY, stripes, copy.path, steps=steps)
    assert running.saved_state(copy.path).step == 7
    assert signal.getsignal(number) is usual


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize(("per_dispatch", "when"), [(1, "At step 7"), (2, "By step 8")])
def test_a_loss_that_is_infinite_in_one_unlogged_step_stops_the_run(
    stripes, copy, monkeypatch, per_dispatch, when, in_flight
):
    def spiking(self, *arguments, build=Compiled.__init__):
        build(self, *arguments)
        self.algorithm = self.algorithm._replace(
            step=lambda key, state, batch: (
                state._replace(step=state.step + 1),
                {"loss": 1 / (state.step - 6)},
            )
        )

    monkeypatch.setattr(Compiled, "__init__", spiking)
    monkeypatch.setattr(devices, "steps_per_dispatch", lambda: per_dispatch)
    monkeypatch.setattr(devices, "dispatches_in_flight", lambda: in_flight)
    with pytest.raises(UserError, match=f"{when}, loss is inf"):
        running.train(running.TINY, stripes, copy.path, steps=9)
    assert running.saved_state(copy.path).step == 6


@pytest.mark.parametrize("room", [0, 200])
def test_a_torn_entry_of_the_compilation_cache_costs_only_a_compilation(tmp_path, room):
    def compile_and_run():
        assert jax.jit(lambda x: 3 * x + room)(np.float32(2)) == 6 + room

    usual = jax.config.jax_compilation_cache_dir
    try:
        jax_cache.reset_cache()
        jax_cache.set_cache_dir(str(tmp_path))
        with pytest.warns(UserWarning, match="writing"), running.files_limited_to(room):
            compile_and_run()
        (entry,) = tmp_path.glob("*lambda*")
        assert entry.stat().st_size == room
        with pytest.warns(UserWarning, match="reading"):
            compile_and_run()
    finally:
        jax_cache.reset_cache()
        jax_cache.set_cache_dir(usual)
