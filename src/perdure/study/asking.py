"""Having another process import the user's code, which a driver never does."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable

from perdure import processes
from perdure.engines.engine import Engine
from perdure.engines.launch import worker_environment
from perdure.errors import Damaged
from perdure.worker.jobs import Reply, ResolveJob

Ask = Callable[[ResolveJob], Reply]

TRIES = 5


def ask_worker(job: ResolveJob, engine: Engine, check: Callable[[], None]) -> Reply:
    engine.start("resolve", job)
    while not (ended := engine.wait(0.1)):
        check()
    if ended[0].reply is None:
        check()
        raise Damaged(
            f"The process that imported {job.function or job.evaluator} {processes.describe_exit(ended[0].status)}."
        )
    return ended[0].reply


class Resolver:
    """A long-lived process for one function, so a search imports the code once and later edits change no id."""

    def __init__(self, first: ResolveJob, threads: int) -> None:
        """It begins to import at once, and `first` has no values."""
        self._first = first
        self._environment = worker_environment(threads)
        self._launch()

    def _launch(self) -> None:
        theirs, self._lifeline = os.pipe()
        with processes.shutdown_signals_blocked():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "perdure.worker.resolve", str(theirs)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=(theirs,),
                cwd=self._first.root,
                env=self._environment,
                start_new_session=True,
            )
        os.close(theirs)
        self._send(self._first)
        self._owes_first = True

    def _send(self, job: ResolveJob) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(job, default=vars).encode() + b"\n")
            self._process.stdin.flush()

    def _receive(self) -> Reply | None:
        """None if the process has died."""
        assert self._process.stdout is not None
        line = self._process.stdout.readline()
        return Reply.parse(json.loads(line)) if line.endswith(b"\n") else None

    def ask(self, job: ResolveJob) -> Reply:
        for _ in range(TRIES):
            if self._owes_first:
                self._owes_first = False
                if (first := self._receive()) is not None and first.error is not None:
                    return first
            self._send(job)
            if (reply := self._receive()) is not None:
                return reply
            status = self.close()
            self._launch()
        raise Damaged(f"The process that imported {job.function} {processes.describe_exit(status)}.")

    def close(self) -> int:
        os.close(self._lifeline)
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()
        return self._process.wait()
