"""The fork server: it imports torch once, forks a worker for each job, and leaves no process behind. Linux only.

It must compute nothing and start no thread, since neither survives a fork.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import signal
import sys
import time
import weakref
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from perdure import processes
from perdure.errors import BadInput
from perdure.worker import shared_work
from perdure.worker.jobs import parse_job
from perdure.worker.main import serve_and_exit


@dataclass(frozen=True)
class Worker:
    key: str
    #: The kernel kills the worker's group when this closes, even if the server is killed.
    lifeline: int
    reply: int


class ForkServer:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._workers: dict[int, Worker] = {}
        self._woken, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        processes.adopt_orphans()

    def serve(self) -> None:
        while True:
            readable = select.select([self._connection.fileno(), self._woken], [], [])[0]
            if self._woken in readable:
                os.read(self._woken, 4096)
                self._reap()
            if self._connection.fileno() in readable:
                try:
                    message = json.loads(self._connection.recv_bytes())
                except (EOFError, OSError):
                    self._workers.clear()
                    self._kill_strays()
                    return
                if "job" in message:
                    self._fork(**message)
                else:
                    self._stop(**message)

    def _fork(self, key: str, job: dict[str, Any]) -> None:
        parsed, (lifeline, held), reply = parse_job(job), os.pipe(), os.memfd_create("reply")
        shared_work.before_fork(parsed)
        pid = os.fork()
        if pid == 0:
            os.setsid()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._connection.close()
            others = [descriptor for worker in self._workers.values() for descriptor in (worker.lifeline, worker.reply)]
            for descriptor in (held, self._woken, self._wake, *others):
                os.close(descriptor)
            serve_and_exit(parsed, lifeline, reply)
        os.close(lifeline)
        self._workers[pid] = Worker(key, held, reply)

    def _stop(self, key: str, signal: int) -> None:
        for pid, worker in self._workers.items():
            if worker.key == key:
                processes.stop(pid, signal)

    def _reap(self) -> None:
        for pid, worker in list(self._workers.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                del self._workers[pid]
                os.close(worker.lifeline)
                # First, so that nothing of one attempt still writes to the run's folder when the next begins.
                self._kill_strays()
                with open(worker.reply, "rb") as reply:
                    reply.seek(0)
                    answer = reply.read().decode()
                _send(self._connection, key=worker.key, status=os.waitstatus_to_exitcode(status), reply=answer)
                shared_work.after_reply(answer)

    def _kill_strays(self) -> None:
        """A dead worker's descendants become the server's children, a generation at a time."""
        deadline = time.monotonic() + 5
        while (strays := set(processes.children()) - set(self._workers)) and time.monotonic() < deadline:
            for pid in strays:
                processes.send(pid, processes.KILL_SIGNAL)
                os.waitpid(pid, os.WNOHANG)
            time.sleep(0.001)


def _send(connection: Connection, **message: Any) -> None:
    with contextlib.suppress(ConnectionError):  # The driver has gone, which the next read will find.
        connection.send_bytes(json.dumps(message).encode())


def warm_up(
    stack: contextlib.ExitStack,
    root: str,
    function: str | None,
    preload: list[str],
    trains: bool,
    pythonpath: list[str],
) -> str | None:
    """Import what all workers need. Returns the reason, if that has made forking unsafe."""
    if function is None:
        return None
    code = stack.enter_context(shared_work.torch_loaded(root, function, pythonpath, trains=trains))
    for name in preload:
        try:
            code.preload([name])
        except BadInput:
            return None  # The first job meets the same error, and reports it.
        if _has_touched_cuda():
            return f'preloading "{name}" has initialised CUDA'
        if _has_lasting_threads():
            return f'preloading "{name}" has started threads'
    shared_work.after_preloading()
    return None


def _has_touched_cuda() -> bool:
    """Even `is_available` makes torch refuse CUDA to a forked process, and only such a process can tell."""
    cuda = sys.modules["torch"].cuda
    if (pid := os.fork()) == 0:
        try:
            os._exit(int(cuda._is_in_bad_fork() and cuda.device_count() > 0))  # noqa: SLF001
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] != 0 or bool(cuda.is_initialized())


def _has_lasting_threads() -> bool:
    """OpenBLAS ends its own threads at a fork. Any others would be missing in a worker, with their locks held."""
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    return processes.thread_count() > 1


def main(descriptor: str, lifeline: str, *libraries: str) -> None:
    # A scheduler signals every process of a job, and the workers need their server until they have saved.
    processes.block_shutdown_signals(True)
    processes.die_with(int(lifeline))
    connection = Connection(int(descriptor))
    gc.disable()
    for name in libraries:
        importlib.import_module(name)
    with contextlib.ExitStack() as stack:
        unsafe = warm_up(stack, **json.loads(connection.recv_bytes()))
        sys.stdout.flush()
        # These are the server's. A worker that ran them at its exit would delete a preloaded module's temporary files
        # under the others, and spend a fifth of a short run on unregistering torch's operators.
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]  # noqa: SLF001
            finalizer.atexit = False
        # So that a worker's collections neither visit nor copy the server's objects.
        gc.freeze()
        gc.enable()
        os.close(int(lifeline))  # From here on, the connection says when the driver has gone.
        _send(connection, unsafe=unsafe)
        if unsafe is None:
            ForkServer(connection).serve()
        os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
