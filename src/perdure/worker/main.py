"""A worker's life, from its job to its reply and its exit, however the process was started."""

import atexit
import contextlib
import dataclasses
import json
import os
import sys
import threading
import traceback
from typing import NoReturn

from perdure import processes
from perdure.config.fingerprints import PARSED
from perdure.store import files
from perdure.worker.attempt import run_attempt
from perdure.worker.jobs import Job, Reply, ResolveJob

#: How long a worker's exit handlers and stray threads may take once its outcome is recorded.
EXIT_SECONDS = 60


def do_job(job: Job, *, inline: bool = False) -> Reply:
    if not isinstance(job, ResolveJob):
        return run_attempt(job, inline=inline)
    from perdure.worker.resolve import resolve  # A command's worker has no need of torch.

    return resolve(job)


def serve_and_exit(job: Job, lifeline: int, reply_to: int) -> NoReturn:
    """Be a worker, in a new process that leads its own group and has the shutdown signals blocked."""
    status = 1
    try:
        processes.die_with(lifeline)
        processes.adopt_orphans()
        reply = dataclasses.replace(do_job(job), parsed=PARSED)
        files.write_all(reply_to, json.dumps(vars(reply)).encode())
        status = 0
        shut_down()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def shut_down() -> None:
    """The parts of Python's own exit that users' libraries rely on, without the slow teardown of every module."""
    processes.block_shutdown_signals(True)
    watchdog = threading.Timer(EXIT_SECONDS, os._exit, [0])
    watchdog.daemon = True
    watchdog.start()
    threading._shutdown()  # type: ignore[attr-defined]  # noqa: SLF001
    atexit._run_exitfuncs()  # noqa: SLF001
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
