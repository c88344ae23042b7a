"""Processes that run side by side, each on its share of the machine.

A job stops when its standard input closes, so none outlives the command, even a killed one. It
writes why it failed to its standard output, and all else to its standard error.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from launch.data import limits
from launch.experiments.shares import Share
from launch.runtime import stops
from launch.runtime.console import UserError, notice

_POLL_SECONDS = 0.05
_LONGEST_REASON = 500
_DEFAULTS = {"OPENBLAS_NUM_THREADS": "1"}
"""Its rounding follows its threads, and with more than it has cores it is 100 times slower."""


class Job(NamedTuple):
    """A process to run.

    Attributes:
        arguments: Python's.
        after: The name of an earlier job that must succeed first.
        behind: The name of one that must end first, in any way.
    """

    name: str
    arguments: Sequence[str]
    after: str | None = None
    behind: str | None = None


@contextlib.contextmanager
def serving() -> Iterator[None]:
    """Do a job's work in this block."""

    def stop_with_the_command() -> None:
        os.read(0, 1)
        signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=stop_with_the_command, daemon=True).start()
    reasons = os.dup(1)
    os.dup2(2, 1)  # A user's config may print.
    try:
        yield
    except Exception as error:
        is_plain = isinstance(error, UserError | OSError)
        reason = str(error) if is_plain else traceback.format_exception_only(error)[0]
        os.write(reasons, " ".join(reason.split())[:_LONGEST_REASON].encode(errors="replace"))
        raise


class _Process:
    """A job that has started, with at most `count - 1` others beside it."""

    def __init__(self, job: Job, share: Share, count: int) -> None:
        self.job, self.share = job, share
        own = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            limits.MEMORY_VARIABLE: str(limits.host_memory() / count / 1e9),
        }
        self.popen = subprocess.Popen(
            [sys.executable, "-P", *job.arguments],
            env=_DEFAULTS | dict(os.environ) | own | share.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if count > 1 else None,
            text=True,
            errors="replace",
        )
        self._relay = threading.Thread(target=self._repeat_messages, daemon=True)
        self._relay.start()

    def _repeat_messages(self) -> None:
        """Each state of a progress bar becomes a line, since several bars cannot share one."""
        with self.popen.stderr or contextlib.nullcontext(()) as lines:
            for line in filter(None, map(str.strip, lines)):
                notice(f"[{self.job.name}] {line}")

    def stop(self) -> None:
        assert self.popen.stdin is not None
        self.popen.stdin.close()

    def failure(self) -> str | None:
        """Wait for the job to end, and return why it failed, if it did."""
        assert self.popen.stdout is not None
        status = self.popen.wait()
        self.stop()
        self._relay.join(timeout=5)  # A process that the job started may still hold the pipe.
        with self.popen.stdout as reasons:
            reason = reasons.read()
        if status == -9:
            return "It was killed, as happens when the memory runs out."
        return (reason or f"It ended with the status {status}.") if status else None


def _run_once(jobs: Sequence[Job], shares: Sequence[Share]) -> dict[str, str]:
    waiting, free, count = list(jobs), list(shares), len(shares)
    running: list[_Process] = []
    ended: dict[str, str | None] = {}
    names = {job.name for job in jobs}

    def end(job: Job, failure: str | None) -> None:
        ended[job.name] = failure
        state = "failed" if failure else "finished"
        notice(f"{job.name} has {state} ({len(ended)} of {len(jobs)}). {failure or ''}".strip())

    try:
        while not (status := stops.status()) and (waiting or running):
            unfinished = names - ended.keys()
            for job in [job for job in waiting if not {job.after, job.behind} & unfinished]:
                if failure := ended.get(job.after or ""):
                    waiting.remove(job)
                    end(job, f"It starts from {job.after}, which failed. {failure}")
                elif free:
                    waiting.remove(job)
                    notice(f"{job.name} starts on {free[0].name}.")
                    running.append(_Process(job, free.pop(0), count))
            for process in [process for process in running if process.popen.poll() is not None]:
                running.remove(process)
                free.append(process.share)
                end(process.job, process.failure())
            time.sleep(_POLL_SECONDS)
        for process in running:
            process.stop()
        while running:
            running[0].failure()
            del running[0]
    finally:  # After a second Ctrl-C, or an error of our own.
        for process in running:
            process.popen.kill()
            process.failure()
    if status:
        notice("Stopped. The same command resumes.")
        raise SystemExit(status)
    return {name: failure for name, failure in ended.items() if failure}


def run(jobs: Sequence[Job], shares: Sequence[Share]) -> dict[str, str]:
    """Run the jobs in their order, one on each share, and return why any failed, by their names.

    They divide the memory evenly. Those that find too little run again, with half as many at once.
    On Ctrl-C or SIGTERM it lets the running jobs save, and exits.
    """
    shares = shares[: len(jobs)]
    with stops.deferred():
        failures = _run_once(jobs, shares)
    short = [job for job in jobs if "memory" in failures.get(job.name, "").lower()]
    if not short or len(shares) == 1:
        return failures
    notice(f"{len(short)} job(s) lacked memory, and run again, {len(shares) // 2} at a time.")
    for job in short:
        del failures[job.name]
    return failures | run(short, shares[: len(shares) // 2])
