"""Time limits for TFDS, which retries a refused connection for minutes and has no timeout."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import requests
from requests.adapters import HTTPAdapter, Retry

_PROBE_SECONDS = 8
_STALL_SECONDS = 120


def why_unreachable(url: str) -> str | None:
    """Ask as TFDS will: with the proxies and certificates of `requests`, and again after a 5xx."""
    outcome: list[str | None] = [f"no answer in {_PROBE_SECONDS} seconds"]
    retries = Retry(total=4, backoff_factor=0.2, status_forcelist=[500, 502, 503, 504])

    def probe() -> None:
        try:
            with requests.Session() as session:
                for scheme in "http://", "https://":
                    session.mount(scheme, HTTPAdapter(max_retries=retries))
                with session.get(url, stream=True, timeout=_PROBE_SECONDS) as response:
                    response.raise_for_status()
            outcome.append(None)
        except OSError as error:
            outcome.append(str(error))

    # A thread, because a socket's timeout does not cover looking up the host's name.
    thread = threading.Thread(target=probe, daemon=True)
    thread.start()
    thread.join(_PROBE_SECONDS)
    return outcome[-1]


@contextlib.contextmanager
def bounded() -> Iterator[None]:
    """Make downloads fail when they stall, and end with this block.

    TFDS takes no timeout, and downloads in threads that Python would wait for after Ctrl-C.
    """
    from tqdm.auto import tqdm

    plain_get, responses, ended = requests.Session.get, [], threading.Event()

    def get(session: requests.Session, url: str, **options: Any) -> requests.Response:
        responses.append(response := plain_get(session, url, **options, timeout=_STALL_SECONDS))
        if ended.is_set():
            response.close()
        return response

    plain_start = threading.Thread.start

    def start(thread: threading.Thread) -> None:
        # At exit a pool joins its workers, but never wakes one whose start Ctrl-C cut short.
        thread.daemon |= thread.name.startswith("ThreadPoolExecutor")
        plain_start(thread)

    # tqdm keeps its lock if Ctrl-C comes while it draws, and those threads would wait for it.
    never_blocks = threading.Semaphore(sys.maxsize)
    try:
        with (
            mock.patch.object(requests.Session, "get", get),
            mock.patch.object(threading.Thread, "start", start),
            mock.patch.object(tqdm, "_lock", never_blocks, create=True),
        ):
            yield
    finally:
        ended.set()
        for response in responses:
            with contextlib.suppress(OSError, RuntimeError, ValueError):  # It has ended already.
                response.raw.shutdown()
