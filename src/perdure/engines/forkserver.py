"""The driver's side of the fork server."""

import contextlib
import json
import select
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from perdure import processes
from perdure.engines.engine import Ended, Stop
from perdure.engines.launch import ServerProcess, start_server, worker_environment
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


class ForkedEngine:
    """If the server is killed, its workers die with it, and the next attempt starts another."""

    def __init__(self, setup: ServerSetup, threads: int) -> None:
        self._setup = setup
        self._environment = worker_environment(threads)
        self._running: set[str] = set()
        self._server: ServerProcess | None = None
        self.ready = False
        #: Why the server gave up, if what it imported made forking unsafe.
        self.unsafe: str | None = None
        self._launch()

    def _launch(self) -> None:
        self._server = start_server(self._environment, with_torch=self._setup.function is not None)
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
