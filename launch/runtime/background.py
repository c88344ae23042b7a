"""Work on the host that the devices need not wait for."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from launch.runtime.console import notice


class Background:
    """Runs tasks in a thread, in their order. Leaving its block waits for the last one.

    Once a task has failed, the later ones are skipped, and `wait` raises its error.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "background")
        self._last: Future[None] | None = None
        self._error: BaseException | None = None

    def submit(self, task: Callable[..., None], *arguments: Any) -> None:
        def unless_failed() -> None:
            try:
                if self._error is None:
                    task(*arguments)
            except BaseException as error:
                self._error = error

        self._last = self._thread.submit(unless_failed)

    def wait(self) -> None:
        if self._last:
            self._last.result()
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        self._thread.shutdown()
        if error is None:
            self.raise_if_failed()
        elif self._error not in (None, error):
            notice(f"Warning: {self._error}")
