"""Suspending a command so that it is continued whatever becomes of its guard."""

import contextlib
import subprocess
import sys

from perdure import processes


class Brake:
    """A second process continues the command when its pipe closes, which a SIGKILL to the guard also does."""

    def __init__(self, leader: int) -> None:
        self._leader = leader
        #: Remembered, since they are no longer found below the leader if that is killed while they are suspended.
        self._held: list[int] = []
        with processes.shutdown_signals_blocked():
            self._watchdog = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(leader)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )

    def set(self, stopped: bool) -> None:
        number = processes.SUSPEND_SIGNAL if stopped else processes.CONTINUE_SIGNAL
        family = processes.signal_family(self._leader, number, self._held)
        self._held = [*{*family, *self._held}] if stopped else []
        assert self._watchdog.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._watchdog.stdin.write(" ".join(map(str, self._held)).encode() + b"\n")

    def close(self) -> None:
        self.set(False)
        self._watchdog.kill()
        self._watchdog.communicate()


if __name__ == "__main__":
    held: list[int] = []
    for line in sys.stdin:
        held = [int(pid) for pid in line.split()]
    processes.signal_family(int(sys.argv[1]), processes.CONTINUE_SIGNAL, held)
