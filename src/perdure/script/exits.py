"""How a script's process ends. A script is its own main program, so Perdure can only watch that, and amend it."""

import os
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

from perdure.errors import BadInput, Interrupted
from perdure.worker.output import flush_open_files
from perdure.worker.work import Failure


class ExitWatch:
    def __init__(self) -> None:
        self._code: object = None
        self._hook, sys.excepthook = sys.excepthook, self._show
        self._exit, sys.exit = sys.exit, self._note_exit  # Python does not tell `atexit` the status.

    def _show(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        """Hide the traceback of Perdure's own errors, which are reported in one line when the process exits."""
        if not isinstance(error, Interrupted | BadInput | Failure):
            self._hook(kind, error, trace)

    def _note_exit(self, code: Any = None, /) -> NoReturn:
        self._code = code
        self._exit(code)

    @property
    def error(self) -> BaseException | None:
        """What the script has ended with, unless it has succeeded."""
        exited = None if self._code in (None, 0) else Failure(f"the script called sys.exit({self._code!r:.200})")
        return getattr(sys, "last_value", None) or exited


class _Status:
    def __init__(self, status: int) -> None:
        self._status = status

    def __del__(self, leave: Callable[[int], NoReturn] = os._exit) -> None:
        leave(self._status)


def end_with(status: int) -> None:
    """From `atexit`. It takes effect as Python clears its modules, so that other libraries' handlers still run."""
    flush_open_files()
    vars(sys)["_perdure_status"] = _Status(status)
