import json
import re
import socket
from unittest import mock

import jax
import numpy as np
import pytest
from absl import flags
from PIL import Image

from launch.runtime import cluster
from launch.runtime.console import UserError
from tests import tiny
from tests.commands import running

SETTINGS = {"steps": 18, "log_every": 6, "eval_every": 18, "checkpoint_every": 18}


@pytest.mark.slow
def test_two_processes_share_every_mishap_and_end_as_one_does(stripes, tmp_path):
    """The second has a workdir of its own, as on hosts that share no disk."""
    first, second, alone = (tmp_path / name for name in ("first", "second", "alone"))
    processes = running.start_together(
        *(running.flags(running.TINY, stripes, path, **SETTINGS) for path in (first, second)),
        devices=2,
        module="tests.commands.mishaps",
    )
    try:
        expected = running.train(running.TINY, stripes, alone, **SETTINGS)
        outputs, messages = zip(*map(running.finish, processes), strict=True)
    finally:
        for process in processes:
            process.kill()

    for said in messages:
        endings = dict(map(json.loads, re.findall("Mishap: (.*)", said)))
        assert "config.seed is 0 in process 0, and 1 in process 1" in endings["unequal"]
        assert "absent.npz" in endings["no data"]
        assert endings["signal"] == "143"
        assert "seed was 0, and is now 1" in endings["refused"]
        assert re.search("Could not save step 12 .*File too large", endings["full"])
        assert "Not a directory" in endings["unopened"]
    assert "Stopped and saved at step 11" in messages[0]
    assert ["Resuming from step 11" in said for said in messages] == [True, False]
    assert ['"nlpd"' in output for output in outputs] == [True, False]
    assert not second.exists()

    def figures(line):
        flat = {str(path): v for path, v in jax.tree.leaves_with_path(line)}
        return {k: v for k, v in flat.items() if "seconds" not in k}

    result = json.loads((first / "result.json").read_text())
    assert figures(result) == pytest.approx(figures(expected), rel=1e-3)
    # The stopped process logged nothing up to step 11.
    for line, expected_line in zip(running.logged(first), running.logged(alone)[1:], strict=True):
        assert figures(line) == pytest.approx(figures(expected_line), rel=1e-3)
    tiny.assert_close(running.saved_state(first), running.saved_state(alone), 1e-4)
    grids = (Image.open(path / "samples" / "step_000018.png") for path in (first, alone))
    np.testing.assert_allclose(*(np.int32(grid) for grid in grids), atol=1)
    devices = json.loads((first / "config.json").read_text())["devices"]
    assert (devices["count"], devices["processes"]) == (4, 2)


@pytest.fixture
def initialize(monkeypatch):
    """A mock, since the real function listens, and looks for a cluster over the network."""
    monkeypatch.setattr(jax.distributed, "initialize", mock.Mock())
    return jax.distributed.initialize


def join(arguments):
    values = flags.FlagValues()
    cluster.define_flags(values)
    values(["", *arguments.split()])
    cluster.join(values)


def test_nothing_is_joined_unless_a_flag_asks(initialize, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "2")
    join("")
    initialize.assert_not_called()
    join("--distributed")
    assert initialize.call_args.kwargs.keys() == {"shutdown_timeout_seconds"}
    initialize.side_effect = ValueError("coordinator_address should be defined.")
    with pytest.raises(UserError, match=r"no cluster to join.*--coordinator"):
        join("--distributed")


@pytest.mark.parametrize(
    ("address", "is_bound"),
    [("127.0.0.1:99", True), ("[::1]:99", True), ("localhost:99", True), ("a.invalid:99", False)],
)
def test_joining_by_hand_detects_nothing_and_listens_on_the_given_ip(initialize, address, is_bound):
    join(f"--coordinator={address} --num_processes=2 --process_id=1")
    given = initialize.call_args.kwargs
    assert given["cluster_detection_method"] == "deactivate"
    assert (given["coordinator_address"], given["num_processes"]) == (address, 2)
    assert given.get("coordinator_bind_address") == (address if is_bound else None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--process_id=0", "all of --coordinator"),
        ("--distributed --coordinator=127.0.0.1:99 --num_processes=2 --process_id=1", "either"),
        ("--coordinator=127.0.0.1 --num_processes=2 --process_id=1", "HOST:PORT"),
        ("--coordinator=127.0.0.1:99 --num_processes=2 --process_id=2", "below --num_processes=2"),
        ("--coordinator=127.0.0.1:{taken} --num_processes=2 --process_id=0", "cannot listen"),
    ],
)
def test_a_mistake_in_joining_is_named(initialize, arguments, message):
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(UserError, match=message):
        join(arguments.format(taken=server.getsockname()[1]))
    initialize.assert_not_called()
