"""Everything about processes that differs between platforms. Linux is tested; the other branches are not."""

import contextlib
import math
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

LINUX = sys.platform == "linux"
POSIX = os.name == "posix"

#: Each of these asks a driver or a worker to save and stop.
SHUTDOWN_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP") if hasattr(signal, name)
)
#: Asks a worker to write its stacks to its log.
DUMP_SIGNAL: int | None = getattr(signal, "SIGQUIT", None)
TERM_SIGNAL: int = signal.SIGTERM
KILL_SIGNAL: int = getattr(signal, "SIGKILL", 9)
SUSPEND_SIGNAL: int = getattr(signal, "SIGSTOP", -1)
CONTINUE_SIGNAL: int = getattr(signal, "SIGCONT", -2)


@dataclass(frozen=True)
class Process:
    """Enough to tell a process from a later one with the same pid."""

    host: str
    boot: str
    namespace: str
    pid: int
    started: str

    @classmethod
    def current(cls) -> "Process":
        return cls(socket.gethostname(), *_pid_space(), os.getpid(), _start_time(os.getpid()) or "")

    def is_local(self) -> bool:
        return (self.host, self.boot, self.namespace) == (socket.gethostname(), *_pid_space())

    def is_alive(self) -> bool | None:
        """None when this machine cannot know."""
        if self.is_local():
            return _start_time(self.pid) == self.started
        if self.host == socket.gethostname() and self.boot != _pid_space()[0]:
            return False  # This host has restarted since.
        return None


def _pid_space() -> tuple[str, str]:
    if not LINUX:
        return "", ""
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return boot.read().strip(), os.readlink("/proc/self/ns/pid")


def _start_time(pid: int) -> str | None:
    """None if the process has ended. Linux's figure is in ticks since boot, which no clock change can move."""
    if LINUX:
        try:
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        except (FileNotFoundError, ProcessLookupError):
            return None
        return None if fields[0] in (b"Z", b"X") else fields[19].decode()
    import psutil

    try:
        return str(psutil.Process(pid).create_time())
    except psutil.NoSuchProcess:
        return None


def is_running(pid: int) -> bool:
    return _start_time(pid) is not None


def die_with(lifeline: int) -> None:
    """Kill this process's group when the other end of a pipe closes, as it does when its holder dies."""
    if sys.platform == "linux":
        import fcntl

        # The kernel sends the signal itself, so it also ends a process that is stopped or stuck in C.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)
        closed = select.poll()
        closed.register(lifeline)
        if closed.poll(0):
            kill_group(os.getpid())
    else:

        def watch() -> None:
            os.read(lifeline, 1)
            kill_group(os.getpid())

        threading.Thread(target=watch, daemon=True).start()


def kill_group(leader: int) -> None:
    """Kill a worker, which leads a process group of its own, and whatever it started."""
    if POSIX:
        signal_group(leader, signal.SIGKILL)
    else:
        for pid in [*descendants(leader), leader]:
            send(pid, KILL_SIGNAL)


def stop(worker: int, number: int) -> None:
    """Signal a worker. One that has been suspended is continued, so that it can act."""
    if number == KILL_SIGNAL:
        send(worker, number)
        kill_group(worker)
    elif number in (SUSPEND_SIGNAL, CONTINUE_SIGNAL):
        signal_family(worker, number)
    elif number:
        send(worker, number)
        if POSIX:
            send(worker, signal.SIGCONT)


def signal_group(leader: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def signal_family(leader: int, number: int, also: Iterable[int] = ()) -> list[int]:
    """Suspend or continue a group, and the descendants that have left it, as a launcher's ranks do. Returns those."""
    if not POSIX:
        return []
    signal_group(leader, number)
    family = descendants(leader)
    for pid in {*family, *also}:
        send(pid, number)
    return family


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was ended by {next((known.name for known in signal.Signals if known == -status), f'signal {-status}')}"


def send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def descendants(pid: int) -> list[int]:
    import psutil

    try:
        return [child.pid for child in psutil.Process(pid).children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def children() -> list[int]:
    """This process's own children, from its main thread. Linux only."""
    try:
        return [int(pid) for pid in Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()]
    except FileNotFoundError:  # A kernel built without that file.
        import psutil

        return [child.pid for child in psutil.Process().children()]


def adopt_orphans() -> None:
    """Become the parent of descendants whose own parent dies, so that leaving the group does not hide them."""
    if LINUX:
        import ctypes

        set_child_subreaper = 36
        ctypes.CDLL(None).prctl(set_child_subreaper, 1, 0, 0, 0)


def block_shutdown_signals(blocked: bool) -> None:
    if POSIX:
        signal.pthread_sigmask(signal.SIG_BLOCK if blocked else signal.SIG_UNBLOCK, SHUTDOWN_SIGNALS)


@contextlib.contextmanager
def shutdown_signals_blocked() -> Iterator[None]:
    """A process that is started meanwhile inherits the block. Its own would come too late, after Python's start-up."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SHUTDOWN_SIGNALS) if POSIX else None
    try:
        yield
    finally:
        if before is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def exit_only_for_parent() -> None:
    """Ignore the shutdown signals, unless it is this process's parent that tells it to end."""
    if sys.platform == "linux":

        def watch() -> None:
            while signal.sigwaitinfo(SHUTDOWN_SIGNALS).si_pid != os.getppid():
                pass
            os._exit(0)

        block_shutdown_signals(True)
        threading.Thread(target=watch, daemon=True).start()
    else:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def signal_main_thread(number: int) -> None:
    """So that it also wakes from a blocking call."""
    if POSIX:
        signal.pthread_kill(threading.main_thread().ident or 0, number)
    else:
        signal.raise_signal(number)


def handled_signals() -> list[int]:
    """The shutdown signals that this process should handle: all but a hang-up under `nohup`."""
    hangup = getattr(signal, "SIGHUP", None)
    return [n for n in SHUTDOWN_SIGNALS if n != hangup or signal.getsignal(n) != signal.SIG_IGN]


@contextlib.contextmanager
def variables_set(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def lower_priority() -> None:
    if POSIX:
        os.nice(10)


def thread_count() -> int:
    """Native threads included. Linux only."""
    return len(os.listdir("/proc/self/task"))


def usable_cores() -> int:
    """The cores that this process may really use, after its affinity and its control groups' quotas."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [quota for group in _control_groups("cpu") if (quota := cpu_quota(group)) is not None]
    return max(1, min([cores, *map(math.floor, quotas)]))


def cpu_quota(group: Path) -> float | None:
    """A control group's limit in cores, under either version of the interface."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError):
            quota, period = " ".join((group / name).read_text() for name in names).split()
            return None if quota in ("max", "-1") else int(quota) / int(period)
    return None


def memory_kills() -> int:
    """How many processes the kernel has killed for memory, in the nearest control group that counts them."""
    files = [group / name for group in _control_groups("memory") for name in ("memory.events", "memory.oom_control")]
    for file in [*files, Path("/proc/vmstat")]:
        with contextlib.suppress(OSError):
            for line in file.read_text().splitlines():
                if line.startswith("oom_kill "):
                    return int(line.split()[1])
    return 0


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it, nearest first."""
    if not LINUX or not os.path.exists("/proc/self/cgroup"):
        return
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(group.lstrip("/"))
            yield from (Path("/sys/fs/cgroup", controllers, level) for level in (relative, *relative.parents))
