"""Saving and restoring a state of NumPy arrays: nothing compiles."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from bda_jax import Learner, TrainState
from launch.runtime.console import UserError
from launch.workdir import checkpoints
from launch.workdir.checkpoints import Snapshot
from tests.commands import running

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Event loop is closed")


def checkpoint(step, weights=None, best_loss=0.0):
    weights = np.random.RandomState(step).rand(1000) if weights is None else np.array(weights)
    return Snapshot(TrainState(np.int32(step), Learner(weights, {}, [np.array(best_loss)])), 1.0)


def save(folder, *steps, **values):
    with checkpoints.Saver(folder) as saver:
        for step in steps:
            saver.save(checkpoint(step, **values))


def restored_step(folder):
    found = checkpoints.restore(folder, checkpoint(0).state)
    jax.tree.map(np.testing.assert_array_equal, found, checkpoint(int(found.state.step)))
    return int(found.state.step)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("name", ["a b", "sweep[1]*?{c,d}", "50%20#é|x\\y", "logs:", "a.__lock"])
def test_any_path_keeps_the_two_newest_steps(tmp_path, name):
    (tmp_path / name).mkdir()
    save(folder := tmp_path / name / "checkpoints", 1, 2, 3)
    assert (names(folder), restored_step(folder)) == (["2", "3"], 3)


def test_damage_to_any_file_gives_the_checkpoint_intact_or_the_one_before(tmp_path):
    save(tmp_path, 1, 2)
    steps = set()
    for path in [path for path in (tmp_path / "2").rglob("*") if path.is_file()]:
        content = path.read_bytes()
        half = len(content) // 2
        flipped = content[:half] + bytes(byte ^ 1 for byte in content[half : half + 1])
        for damaged in content[:half], flipped + content[half + 1 :]:
            path.write_bytes(damaged)
            steps.add(restored_step(tmp_path))
        path.unlink()
        steps.add(restored_step(tmp_path))
        path.write_bytes(content)
    assert steps == {1, 2}


def test_a_save_that_cannot_be_read_back_is_an_error(tmp_path, monkeypatch):
    def save_and_lose(self, step, usual=ocp.CheckpointManager.save, **options):
        usual(self, step, **options)
        next((tmp_path / str(step)).rglob("classifier-params/0")).unlink()

    save(tmp_path, 1)
    monkeypatch.setattr(ocp.CheckpointManager, "save", save_and_lose)
    with pytest.raises(UserError, match="Could not save step 2"):
        save(tmp_path, 2)
    assert (names(tmp_path), restored_step(tmp_path)) == (["1"], 1)


def test_a_full_disk_keeps_the_last_checkpoint_and_leaves_no_part_of_the_next(tmp_path):
    save(tmp_path, 1)
    with pytest.raises(UserError, match=r"step 2 .*File too large"), running.files_limited_to(4000):
        save(tmp_path, 2)
    assert (names(tmp_path), restored_step(tmp_path)) == (["1"], 1)


def test_a_killed_save_is_cleared_by_the_next(tmp_path):
    (tmp_path / "7.orbax-checkpoint-tmp").mkdir()
    save(tmp_path, 5)
    assert names(tmp_path) == ["5"]


def test_a_reader_follows_a_run_that_rotates_its_checkpoints(tmp_path, monkeypatch, capsys):
    def rotate_and_read(*arguments, usual=checkpoints.read):
        monkeypatch.undo()
        save(tmp_path, 3, 4)
        return usual(*arguments)

    save(tmp_path, 1, 2)
    monkeypatch.setattr(checkpoints, "read", rotate_and_read)
    assert restored_step(tmp_path) == 4
    assert "damaged" not in capsys.readouterr().err


def test_saving_returns_before_the_write_and_lets_the_state_be_donated(tmp_path, monkeypatch):
    def write_later(*arguments, usual=checkpoints._write):
        assert donated.wait(60)
        usual(*arguments)

    donated, weights = threading.Event(), jnp.array(np.arange(1000, dtype=np.float32))
    monkeypatch.setattr(checkpoints, "_write", write_later)
    state = TrainState(np.int32(1), Learner(weights, {}, None))
    with checkpoints.Saver(tmp_path) as saver:
        saver.save(Snapshot(state, 1.0, 2.0))
        jax.jit(jnp.negative, donate_argnums=0)(weights).block_until_ready()
        assert weights.is_deleted() and names(tmp_path) == []
        donated.set()
    found = checkpoints.restore(tmp_path, state)
    np.testing.assert_array_equal(found.state.classifier.params, np.arange(1000))
    assert found[1:] == (1.0, 2.0)


@pytest.mark.parametrize(
    ("weight", "best_loss", "message"),
    [(np.nan, 0, "params holds nan"), (-np.inf, 0, "params holds -inf"), (0, np.nan, "state-0")],
)
def test_values_that_are_not_finite_are_not_saved(tmp_path, weight, best_loss, message):
    with pytest.raises(UserError, match=f"By step 2, .*{message}"):
        save(tmp_path, 2, weights=[0.0, weight], best_loss=best_loss)
    assert names(tmp_path) == []


def test_an_optimisers_best_loss_may_be_infinite(tmp_path):
    save(tmp_path, 1, best_loss=np.inf)
    found = checkpoints.restore(tmp_path, checkpoint(0).state)
    assert found.state.classifier.optimizer_state == [np.inf]


def test_a_sound_checkpoint_warns_of_nothing(tmp_path, caplog):
    save(tmp_path, 1)
    assert restored_step(tmp_path) == 1
    assert not [record.message for record in caplog.records if record.levelname == "WARNING"]
