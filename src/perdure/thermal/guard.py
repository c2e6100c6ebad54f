"""`perdure guard`: any command, suspended while a GPU is too hot."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from perdure import processes
from perdure.config.settings import Thermal
from perdure.errors import BadInput
from perdure.formatting import printable
from perdure.store import files
from perdure.thermal.brake import Brake
from perdure.thermal.watcher import Watcher, check_sensor

TICK_SECONDS = 0.02
#: How long a command that has been sent a signal may run in spite of the heat, so that it can save.
GRACE_SECONDS = 30.0


def guard(command: list[str], gpu: str, limits: Thermal, status_file: Path | None) -> int:
    """The command's exit status, as a shell would give it."""
    if not processes.POSIX:
        raise BadInput("perdure guard needs a system that can suspend a process group.")
    check_sensor(limits)
    status = StatusFile(status_file)
    with _noting_signals() as signals, Watcher(gpu, limits) as watcher:
        try:
            child = subprocess.Popen(command, start_new_session=True)
        except OSError as error:
            raise BadInput(f'"{command[0]}" cannot be started: {error.strerror}.') from None
        with contextlib.closing(Brake(child.pid)) as brake:
            _supervise(child, brake, watcher, signals, status)
        code = child.returncode if child.returncode >= 0 else 128 - child.returncode
        status.write(watcher.status() | {"state": "finished", "paused": False, "pid": child.pid, "exit_status": code})
        return code


def _supervise(
    child: "subprocess.Popen[bytes]", brake: Brake, watcher: Watcher, signals: deque[int], status: "StatusFile"
) -> None:
    stopped, signalled_at = False, -math.inf
    while child.poll() is None:
        while signals:
            if (number := signals.popleft()) == signal.SIGTSTP:  # Ctrl-Z, which cannot reach another session.
                brake.set(True)
                os.kill(os.getpid(), signal.SIGSTOP)
                brake.set(stopped)
            else:
                processes.signal_group(child.pid, number)
                signalled_at = time.monotonic()
        heat = watcher.heat
        if stopped != (heat.paused and time.monotonic() - signalled_at >= GRACE_SECONDS):
            brake.set(stopped := not stopped)
            why = "to handle a signal" if heat.paused and not stopped else f"GPU {watcher.gpu}: {heat}"
            _say(f"perdure guard: {'paused' if stopped else 'continued'} ({why})")
        state = {"state": "paused" if stopped else "running", "paused": stopped, "pid": child.pid, "exit_status": None}
        status.write(watcher.status() | state)
        time.sleep(TICK_SECONDS)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(printable(text), file=sys.stderr, flush=True)


class StatusFile:
    """A failure to write is an error only at the start. After that, a full disk must not stop the guard."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._written: dict[str, Any] = {}
        if path is not None:
            try:
                files.make_folder(path.absolute().parent)
                files.write_json(path, {"state": "starting"}, durable=False)
            except OSError as error:
                raise BadInput(f"--status-file {path} cannot be written: {error.strerror}.") from None

    def write(self, status: dict[str, Any]) -> None:
        if self._path is not None and status != self._written:
            with contextlib.suppress(OSError):
                files.write_json(self._path, status | {"time": time.time()}, durable=False)
                self._written = status


@contextlib.contextmanager
def _noting_signals() -> Iterator[deque[int]]:
    noted: deque[int] = deque()
    numbers = [*processes.handled_signals(), signal.SIGQUIT, signal.SIGTSTP]
    previous = {number: signal.signal(number, lambda number, frame: noted.append(number)) for number in numbers}
    try:
        yield noted
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
