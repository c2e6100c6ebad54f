"""The local engine: forked workers where that is safe, and fresh interpreters elsewhere."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import IO

from perdure import processes
from perdure.config.file import CampaignFile
from perdure.engines.engine import Ended, Engine, Stop
from perdure.engines.forkserver import ForkedEngine, ServerSetup
from perdure.engines.launch import can_fork, worker_environment
from perdure.worker.jobs import Job


class FreshEngine:
    def __init__(self, threads: int) -> None:
        self._environment = worker_environment(threads)
        self._workers: dict[str, tuple[subprocess.Popen[bytes], IO[bytes]]] = {}

    def start(self, key: str, job: Job) -> None:
        reply = tempfile.TemporaryFile()  # noqa: SIM115 - closed when the worker is reaped
        command = [sys.executable, "-P", "-m", "perdure.worker"]
        # Its standard input stays open as its lifeline.
        worker = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=reply, env=self._environment, start_new_session=True
        )
        self._workers[key] = worker, reply
        assert worker.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            worker.stdin.write(json.dumps(job, default=vars).encode() + b"\n")
            worker.stdin.flush()

    def stop(self, key: str, how: Stop) -> None:
        if key in self._workers:
            processes.stop(self._workers[key][0].pid, how)

    def wait(self, seconds: float) -> list[Ended]:
        deadline = time.monotonic() + seconds
        while True:
            ended = [key for key, (worker, _) in self._workers.items() if worker.poll() is not None]
            if ended or time.monotonic() >= deadline:
                return [self._reap(key) for key in ended]
            time.sleep(0.02)

    def _reap(self, key: str) -> Ended:
        worker, reply = self._workers.pop(key)
        processes.kill_group(worker.pid)
        assert worker.stdin is not None
        with reply, contextlib.suppress(BrokenPipeError):
            reply.seek(0)
            answer = reply.read()
            worker.stdin.close()
        return Ended.parse(key, worker.wait(), answer)

    def close(self) -> None:
        for key in list(self._workers):
            self._reap(key)


def local_engine(setup: ServerSetup, threads: int, say: Callable[[str], None], check: Callable[[], None]) -> Engine:
    """`check` is called while the server starts, and may raise to give up."""
    if not can_fork():
        return FreshEngine(threads)
    engine = ForkedEngine(setup, threads)
    try:
        while engine.alive and not engine.ready:
            engine.wait(0.1)
            check()
    except BaseException:
        engine.close()
        raise
    if engine.ready and engine.unsafe is None:
        return engine
    engine.close()
    say(f"note: {engine.unsafe or 'the fork server died'}, so each run starts a fresh interpreter, which is slower")
    return FreshEngine(threads)


def server_setup(file: CampaignFile, *, trains: bool = True) -> ServerSetup:
    settings = file.settings
    return ServerSetup(
        str(file.root), next(iter(settings.functions), None), settings.preload, trains, settings.pythonpath
    )


def start_engine(
    file: CampaignFile, say: Callable[[str], None], check: Callable[[], None], *, trains: bool = True
) -> Engine:
    return local_engine(server_setup(file, trains=trains), file.settings.resources.threads, say, check)
