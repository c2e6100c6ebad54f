"""File-system calls that the loop needs between steps, and that must not stop it while a file server stalls."""

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable

#: The loop waits for the calls this long at a time, and for this share of its time in all.
MAX_WAIT_SECONDS = 1.0
SHARE = 0.01


class BackgroundIO:
    """Runs calls in order on a thread. The loop waits briefly for each, so on a healthy disk they act as direct calls.

    Once one has failed, no later one is run, and `run` and `wait` raise its error.
    """

    def __init__(self, name: str) -> None:
        self._thread = concurrent.futures.ThreadPoolExecutor(1, f"perdure-{name}")
        self._last: concurrent.futures.Future[None] | None = None
        self._failure: BaseException | None = None
        self._may_wait, self._counted_at = MAX_WAIT_SECONDS, time.monotonic()

    @property
    def busy(self) -> bool:
        return self._last is not None and not self._last.done()

    def run(self, call: Callable[[], None]) -> None:
        """It may return before the call is done."""
        if threading.main_thread().is_alive():
            is_behind = self.busy
            self._last = self._thread.submit(self._guarded, call)
            if not is_behind:
                self._wait_a_little(self._last)
        else:  # A script's run ends as Python exits, when the thread has done its work and takes no more.
            self._guarded(call)
        self._check()

    def _guarded(self, call: Callable[[], None]) -> None:
        if self._failure is None:
            try:
                call()
            except BaseException as error:
                self._failure = error

    def _wait_a_little(self, call: concurrent.futures.Future[None]) -> None:
        began = time.monotonic()
        seconds = min(MAX_WAIT_SECONDS, self._may_wait + SHARE * (began - self._counted_at))
        with contextlib.suppress(TimeoutError):
            call.result(seconds)
        self._counted_at = time.monotonic()
        self._may_wait = max(0.0, seconds - (self._counted_at - began))

    def wait(self) -> None:
        """Until all that have been given so far are done. Any thread may call it."""
        if (last := self._last) is not None:
            last.result()
        self._check()

    def _check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def close(self) -> None:
        """It waits for the rest, and raises nothing."""
        self._thread.shutdown()
