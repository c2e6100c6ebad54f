"""The process of one mirror, and the thread that starts it again when it dies."""

import contextlib
import functools
import json
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator

from perdure import processes
from perdure.config.file import CampaignFile
from perdure.scheduler.policy import backoff
from perdure.store.layout import CampaignFolder
from perdure.store.mirrors import Ledger

#: If the process lived this long, the back-off is reset.
HEALTHY_SECONDS = 300.0
#: Restarts once it has been asked to finish. One that dies at every start must not use up the whole wait.
LAST_RESTARTS = 2


class MirrorProcess:
    def __init__(self, file: CampaignFile, folder: CampaignFolder, kind: str, verb: str, *more: str) -> None:
        command = [sys.executable, "-P", "-m", "perdure.mirror", verb, kind, str(folder.path), *more]
        pipe = subprocess.PIPE
        # A shutdown signals every process, but this one still has to upload the last checkpoint.
        with processes.shutdown_signals_blocked():
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)
        self.tell(json.dumps([str(file.path), file.text]))

    def tell(self, line: str) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(line + "\n")
            self._process.stdin.flush()

    def answers(self) -> Iterator[tuple[str, str]]:
        """The kind and the text of each, until it ends."""
        with contextlib.suppress(ValueError):  # A kill may cut a line short.
            for line in self._process.stdout or ():
                kind, text = json.loads(line)
                yield kind, text

    def wait(self) -> int:
        return self._process.wait()

    def kill(self) -> None:
        """Kill the process and everything that it started."""
        if self._process.returncode is None:
            processes.kill_group(self._process.pid)

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(BrokenPipeError):
            self._process.__exit__(None, None, None)  # Closes its pipes, and waits for it.


class ServedMirror:
    def __init__(self, file: CampaignFile, folder: CampaignFolder, ledger: Ledger, say: Callable[[str], None]) -> None:
        self._start = functools.partial(MirrorProcess, file, folder, ledger.kind, "serve")
        self._name = ledger.name
        self._say = say
        #: Held while the process is told something, or replaced.
        self._lock = threading.Lock()
        self._finishing = threading.Event()
        self._is_closed = False
        self._process = self._start()
        self._thread = threading.Thread(target=self._watch, name="perdure-mirror", daemon=True)
        self._thread.start()

    @property
    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def finish(self) -> None:
        """Ask it to send what is behind, and end."""
        with self._lock:
            self._finishing.set()
            self._process.tell("finish")

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._finishing.set()
            self._process.kill()
        self._thread.join()
        self._process.close()

    def _watch(self) -> None:
        deaths, restarts_left = 0, LAST_RESTARTS
        while restarts_left >= 0:
            began = time.monotonic()
            for _, text in self._process.answers():
                self._say(text)
            if (status := self._process.wait()) == 0 or self._is_closed:
                return
            deaths = 1 if time.monotonic() - began > HEALTHY_SECONDS else deaths + 1
            restarts_left -= self._finishing.is_set()
            pause = 0 if self._finishing.is_set() else backoff(deaths)
            then = f" It starts again in {pause:.0f}s." if restarts_left >= 0 else ""
            self._say(f"warning: the mirror for {self._name} {processes.describe_exit(status)}.{then}")
            self._finishing.wait(pause)
            if restarts_left >= 0:
                self._restart()

    def _restart(self) -> None:
        # If there is no memory for a new process, the dead one is kept, and the next round tries again.
        with self._lock, contextlib.suppress(OSError):
            if not self._is_closed:
                dead, self._process = self._process, self._start()
                dead.close()
                if self._finishing.is_set():
                    self._process.tell("finish")
