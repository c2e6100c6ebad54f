"""The signals that ask a driver to stop."""

import signal
import threading
from typing import Any, Self

from perdure import processes


class DriverSignals:
    """The handler only takes note. Off the main thread, where Python delivers no signals, it does nothing."""

    def __init__(self) -> None:
        self.number: int | None = None
        self.seen: list[int] = []
        #: A Ctrl-C after the first signal. Schedulers repeat their own signals, so those never mean "at once".
        self.at_once = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in processes.handled_signals()}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: object) -> None:
        self.at_once |= self.number is not None and number == signal.SIGINT
        self.number = self.number or number
        self.seen.append(number)

    def check(self) -> None:
        """Exit as the signal would have made this process exit."""
        if self.number is not None:
            raise KeyboardInterrupt() if self.number == signal.SIGINT else SystemExit(128 + self.number)
