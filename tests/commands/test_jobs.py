"""Jobs side by side: their shares of the machine, their failures, and how they stop."""

import signal
import time

import jax
import numpy as np
import pytest

from launch.experiments import jobs, shares
from launch.experiments.jobs import Job
from launch.experiments.shares import Machine, Share
from launch.runtime import devices
from launch.runtime.console import UserError
from launch.workdir.folder import Workdir
from tests.commands import running

TWO = [Share("one", {}), Share("other", {})]


@pytest.fixture
def divide(monkeypatch):
    def on(platform, devices, jobs=None, **options):
        monkeypatch.setattr(shares, "machine", lambda: Machine(platform, [*range(devices)]))
        return shares.divide(jobs, **options)

    return on


def test_gpus_are_dealt_from_those_that_are_visible(divide, monkeypatch):
    def visible(*arguments):
        return [share.environment["CUDA_VISIBLE_DEVICES"] for share in divide("gpu", *arguments)]

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert visible(8) == list("01234567")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,2,GPU-ab,7")
    assert visible(4) == ["6", "2", "GPU-ab", "7"]
    assert visible(4, 2) == ["6,2", "GPU-ab,7"]
    assert visible(4, 1) == ["6,2,GPU-ab,7"]
    assert visible(2, 3) == ["6", "2", "6"]
    for count, setting in (2, None), (3, "false"):
        assert (
            divide("gpu", 2, count)[0].environment.get("XLA_PYTHON_CLIENT_PREALLOCATE") == setting
        )


@pytest.mark.parametrize(
    ("given", "is_timed", "gigabytes", "count"),
    [
        (None, False, 64, 4),
        (None, False, 9, 2),
        (None, False, 1, 1),
        (None, True, 64, 1),
        (3, True, 1, 3),
    ],
)
def test_a_cpu_has_a_job_for_each_core_as_far_as_they_fit(
    divide, monkeypatch, given, is_timed, gigabytes, count
):
    monkeypatch.setattr(devices, "cores", lambda: [2, 3, 6, 7])
    monkeypatch.setattr(shares.limits, "host_memory", lambda: gigabytes * 10**9)
    assert len(divide("cpu", 1, given, is_timed=is_timed)) == count


def test_a_tpu_has_one_job(divide):
    assert len(divide("tpu", 4)) == 1
    with pytest.raises(UserError, match="--jobs must be 1 on a TPU"):
        divide("tpu", 4, 2)


def test_eight_jobs_each_get_one_of_eight_simulated_devices(tmp_path, capsys):
    """None ends until all have begun."""
    code = """
import os, pathlib, sys, time
path = pathlib.Path(sys.argv[1])
path.write_text(os.environ["JAX_NUM_CPU_DEVICES"])
deadline = time.time() + 300
while len(list(path.parent.iterdir())) < 8 and time.time() < deadline:
    time.sleep(0.05)
sys.exit(time.time() > deadline)
"""
    eight = [Job(f"job {n}", ["-c", code, str(tmp_path / str(n))]) for n in range(8)]
    assert jobs.run(eight, shares.divide(None)) == {}
    assert [path.read_text() for path in tmp_path.iterdir()] == ["1"] * 8
    said = capsys.readouterr().err
    assert all(f"job {n} starts on device {n}." in said for n in range(8))


def test_a_failure_stops_only_the_jobs_that_start_from_it(tmp_path):
    made = tmp_path / "made"
    failures = jobs.run(
        [
            Job("fails", ["-c", "print('No.', end=''); exit(1)"]),
            Job("makes", ["-c", f"import time; time.sleep(0.3); open({str(made)!r}, 'w')"]),
            Job("orphan", ["-c", ""], after="fails"),
            Job("reads", ["-c", f"open({str(made)!r})"], after="makes"),
            Job("crashes", ["-c", "exit(3)"], after="finished earlier"),
        ],
        TWO,
    )
    assert failures == {
        "fails": "No.",
        "orphan": "It starts from fails, which failed. No.",
        "crashes": "It ended with the status 3.",
    }


def test_a_job_behind_another_waits_for_it_even_to_fail(tmp_path):
    made = str(tmp_path / "made")
    first = Job("first", ["-c", f"import time; time.sleep(0.3); open({made!r}, 'w'); exit(1)"])
    second = Job("second", ["-c", f"open({made!r})"], behind="first")
    assert [*jobs.run([first, second], TWO)] == ["first"]


def test_jobs_that_lack_memory_run_again_with_fewer_beside_them(monkeypatch):
    monkeypatch.setattr(jobs.limits, "host_memory", lambda: 8 * 10**9)
    code = "import os; float(os.environ['BDA_JAX_MEMORY_GB']) < {} and os.kill(os.getpid(), 9)"
    needs = [Job(str(size), ["-c", code.format(size)]) for size in (1, 3, 7, 9)]
    assert jobs.run(needs, 2 * TWO) == {"9": "It was killed, as happens when the memory runs out."}


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_jobs_save_and_end_with_their_command(stripes, tmp_path, number, status):
    rare = dict.fromkeys(["steps", "eval_every", "checkpoint_every"], 10**7)
    config, *rest = running.flags(running.TINY, stripes, tmp_path, log_every=50, **rare)
    arguments = [config.replace("config=", "configs=", 1), "--seeds=3", "--jobs=2", *rest]
    process = running.start("compare", arguments)
    workdirs = [Workdir(tmp_path / "tiny_config" / f"seed-{seed}") for seed in range(3)]
    try:
        for workdir in workdirs[:2]:
            running.wait_for_step(process, workdir.path, 50)
    finally:
        process.send_signal(number)
    assert running.finish(process, status)[0] == ""
    deadline = time.monotonic() + 300
    while number == signal.SIGKILL and not all(map(Workdir.begun, workdirs[:2])):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert [bool(workdir.begun()) for workdir in workdirs] == [True, True, False]


@pytest.mark.slow
def test_a_job_on_a_cpu_ends_bit_for_bit_as_it_does_alone(tmp_path):
    """The batch is large enough for XLA to split its sums among threads."""
    settings = {"steps": 3, "batch_size": 128, "train_size": 200, "val_size": 20, "test_size": 20}
    config, workdir, *rest = running.flags("small_plain", "fashion_sample", tmp_path, **settings)
    # Each compiles for itself.
    uncached = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    arguments = ["--configs=small_plain", "--seeds=1", "--jobs=2", workdir, *rest]
    running.finish(running.start("compare", arguments, **uncached))
    running.finish(running.start("train", [config, f"{workdir}/alone", *rest], **uncached))
    states = map(running.saved_state, (tmp_path / "small_plain" / "seed-0", tmp_path / "alone"))
    jax.tree.map(np.testing.assert_array_equal, *states)
