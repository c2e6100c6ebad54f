"""Running a user's program to its end, and passing signals on to it."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable

from perdure import processes
from perdure.errors import Interrupted
from perdure.store.records import Cause
from perdure.worker.jobs import AttemptJob
from perdure.worker.signals import LeaveSignals
from perdure.worker.work import Failure

#: How long the programs under a wrapper script get to save, once the script itself has left.
STRAGGLER_SECONDS = 30
LOOK_SECONDS = 0.2


def run_child(
    arguments: list[str],
    job: AttemptJob,
    variables: dict[str, str],
    leave: LeaveSignals,
    *,
    meanwhile: Callable[[], None] | None = None,
    dumps: bool = True,
) -> None:
    """Returns only if it exited 0 by its own choice. `dumps` lets a timeout ask for its stacks."""
    usual = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    usual |= {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"} if job.deterministic else {}
    memory_kills = processes.memory_kills()
    if leave.poll():
        raise Interrupted
    try:
        child = subprocess.Popen(arguments, cwd=job.root, env=usual | os.environ | variables)
    except OSError as error:
        raise Failure(f"{arguments[0]} cannot be started: {error.strerror}", Cause.CONFIG) from None
    status = _wait_for(child, leave, meanwhile, dumps)
    # A shell gives 128 plus the signal that ended its last command.
    killed = status in (-processes.KILL_SIGNAL, 128 + processes.KILL_SIGNAL)
    if killed and processes.memory_kills() > memory_kills:
        raise Failure("killed for memory", Cause.MEMORY)
    # Many programs save and exit 0 when they are told to leave, and that does not make them done.
    if leave.poll() or -status in (processes.KILL_SIGNAL, *processes.LEAVE_SIGNALS):
        raise Interrupted
    if status:
        raise Failure(f"the command {processes.describe_exit(status)}")


def _wait_for(
    child: "subprocess.Popen[bytes]", leave: LeaveSignals, meanwhile: Callable[[], None] | None, dumps: bool
) -> int:
    family: list[int] = []
    hung = False

    def pass_on(number: int, count: int) -> None:
        if count == 1:
            family.extend(processes.descendants(child.pid))
            child.terminate()
        elif number == signal.SIGINT:
            child.kill()

    def dump(number: int, frame: object) -> None:
        # Python prints its stacks when it is aborted.
        nonlocal hung
        hung = True
        for pid in [*reversed(processes.descendants(child.pid)), child.pid]:
            processes.send(pid, signal.SIGABRT)

    leave.on_signal = pass_on
    if leave.asked:
        child.terminate()
    if processes.DUMP_SIGNAL is not None and dumps:
        signal.signal(processes.DUMP_SIGNAL, dump)
    while meanwhile is not None and child.poll() is None:
        meanwhile()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(LOOK_SECONDS)
    status = child.wait()
    # A wrapper script dies of the signal without passing it on.
    for pid in filter(processes.is_running, family):
        processes.send(pid, signal.SIGTERM)
    deadline = time.monotonic() + STRAGGLER_SECONDS
    while any(map(processes.is_running, family)) and time.monotonic() < deadline:
        time.sleep(0.05)
    if hung:
        time.sleep(0.5)  # For the stacks of programs that outlived a wrapper.
        raise Failure("it made no progress within the timeout", Cause.HUNG)
    return status
