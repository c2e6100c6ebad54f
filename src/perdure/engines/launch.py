"""Starting a fork server's process. `perdure run` does it before anything else, so this module imports little."""

import contextlib
import os
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from multiprocessing.connection import Pipe
from pathlib import Path

from perdure import processes


def worker_environment(threads: int) -> dict[str, str]:
    """Libraries read their thread counts at import, and the order of a set of strings depends on the hash seed."""
    counts = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS", "NUMBA_NUM_THREADS")
    # pyarrow, which pandas and transformers import, would start a thread, and the server could then not fork.
    defaults = {"PYTHONHASHSEED": "0", "JE_ARROW_MALLOC_CONF": "background_thread:false"}
    return defaults | os.environ | dict.fromkeys(counts, str(threads))


def can_fork() -> bool:
    return processes.LINUX and os.environ.get("PERDURE_FORK") != "0"


class ServerProcess:
    """If it is `with_torch`, it imports torch before it reads its setup."""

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


_early: list[ServerProcess] = []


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
            _early.append(ServerProcess(worker_environment(threads), with_torch=True))
    try:
        yield
    finally:
        while _early:
            _early.pop().close()


def start_server(environment: dict[str, str], *, with_torch: bool) -> ServerProcess:
    """The server that was started early, if it is of the right kind, and otherwise a new one."""
    if _early and _early[0].started_as != (environment, with_torch):
        _early.pop().close()
    return _early.pop() if _early else ServerProcess(environment, with_torch=with_torch)
