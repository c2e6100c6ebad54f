"""The driver's side of the fork server."""

import contextlib
import json
import os
import select
import subprocess
import sys
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

from perdure import processes
from perdure.engines.engine import Ended, Stop, worker_environment
from perdure.worker.jobs import Job


@dataclass(frozen=True)
class ServerSetup:
    root: str
    #: None for a command, whose server has no need of torch.
    function: str | None
    preload: list[str]
    #: False if it will only plan.
    trains: bool = True
    pythonpath: Sequence[str] = ()


def can_fork() -> bool:
    return processes.LINUX and os.environ.get("PERDURE_FORK") != "0"


class _Server:
    """Its process. If it is `with_torch`, it imports that before it reads its setup."""

    def __init__(self, environment: dict[str, str], *, with_torch: bool) -> None:
        self.started_as = environment, with_torch
        self.connection, theirs = Pipe()
        lifeline, self._lifeline = os.pipe()
        arguments = [str(theirs.fileno()), str(lifeline), *["torch"] * with_torch]
        # In a session of its own, so that it outlives a kill of the driver's group for long enough to clean up.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "perdure.engines.server", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=2,
            pass_fds=(theirs.fileno(), lifeline),
            env=environment,
            start_new_session=True,
        )
        theirs.close()
        os.close(lifeline)

    def close(self) -> None:
        self.connection.close()
        os.close(self._lifeline)
        self._process.wait()


_early: list[_Server] = []


@contextlib.contextmanager
def early_start(campaign_file: Path) -> Iterator[None]:
    """Have a server import torch while the driver still imports its own modules and checks the file.

    This only guesses what the file asks for. An engine that needs another kind of server starts its own.
    """
    with contextlib.suppress(AttributeError, OSError, RecursionError, ValueError):
        is_small = campaign_file.is_file() and campaign_file.stat().st_size < 100_000
        keys = tomllib.loads(campaign_file.read_text()) if is_small else {}
        threads = keys.get("resources", {}).get("threads", 1)
        if can_fork() and "train" in keys and type(threads) is int and threads > 0:
            _early.append(_Server(worker_environment(threads), with_torch=True))
    try:
        yield
    finally:
        while _early:
            _early.pop().close()


class ForkedEngine:
    """If the server is killed, its workers die with it, and the next attempt starts another."""

    def __init__(self, setup: ServerSetup, threads: int) -> None:
        self._setup = setup
        self._environment = worker_environment(threads)
        self._running: set[str] = set()
        self._server: _Server | None = None
        self.ready = False
        #: Why the server gave up, if what it imported made forking unsafe.
        self.unsafe: str | None = None
        self._launch()

    def _launch(self) -> None:
        with_torch = self._setup.function is not None
        if _early and _early[0].started_as != (self._environment, with_torch):
            _early.pop().close()
        self._server = _early.pop() if _early else _Server(self._environment, with_torch=with_torch)
        self._connection = self._server.connection
        self._send(vars(self._setup))

    @property
    def alive(self) -> bool:
        return self._server is not None

    def start(self, key: str, job: Job) -> None:
        if self._server is None:
            self._launch()
        self._running.add(key)
        self._send({"key": key, "job": job})

    def stop(self, key: str, how: Stop) -> None:
        if key in self._running:
            self._send({"key": key, "signal": how})

    def _send(self, message: dict[str, Any]) -> None:
        with contextlib.suppress(ConnectionError):  # The server has gone, which `wait` will find.
            self._connection.send_bytes(json.dumps(message, default=vars).encode())

    def wait(self, seconds: float) -> list[Ended]:
        if not select.select([self._connection] if self._server else [], [], [], seconds)[0]:
            return []
        try:
            message = json.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            lost = [Ended(key, -processes.KILL_SIGNAL, None) for key in self._running]
            self.close()
            return lost
        if "key" not in message:
            self.ready, self.unsafe = True, message["unsafe"]
            return []
        self._running.discard(message["key"])
        return [Ended.parse(message["key"], message["status"], message["reply"])]

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
            self._server = None
            self._running.clear()
