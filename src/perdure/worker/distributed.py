"""The other processes of a run, as rank 0 starts them, watches them and ends them."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from perdure import processes
from perdure.errors import Diverged, Interrupted
from perdure.store.records import Cause
from perdure.training.distributed import Link, RankLost
from perdure.worker.jobs import TrainJob
from perdure.worker.output import note
from perdure.worker.work import Failure

#: How long the ranks get to start and to meet.
FORM_SECONDS = 300.0
#: How long rank 0 gets to notice by itself that another has ended, and the others to stop when it has.
GRACE_SECONDS = 5.0


def join_group(scratch: Path, rank: int, size: int, device: torch.device) -> None:
    store = dist.FileStore(str(scratch / "store"), size)  # type: ignore[attr-defined]
    if not dist.is_initialized():
        # Ranks meet under this count, which torch leaves raised in a process where a group has failed to form.
        dist.distributed_c10d._world.group_count = 0  # noqa: SLF001
    gpu = device if device.type == "cuda" else None
    dist.init_process_group("nccl" if gpu else "gloo", store=store, rank=rank, world_size=size, device_id=gpu)
    dist.all_reduce(torch.zeros(1, device=device))


def variables(rank: int, size: int) -> dict[str, str]:
    """Those that libraries read. All ranks are on one machine, so none listens beyond it."""
    interfaces = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if processes.LINUX else ()
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    return {name: os.environ.get(name, "lo") for name in interfaces} | {name: str(n) for name, n in places.items()}


def is_echo(error: BaseException) -> bool:
    """Whether it only says that another rank has gone. Gloo's errors have no class of their own."""
    lost = isinstance(error, RuntimeError) and re.search(r"gloo|NCCL|Connection (closed|reset)", str(error))
    return isinstance(error, RankLost) or bool(lost)


@dataclass(frozen=True)
class Rank:
    number: int
    process: "subprocess.Popen[bytes]"
    link: Link


class RankGroup:
    def __init__(self, job: TrainJob, device: torch.device) -> None:
        self._job = job
        self._device = device
        self._ranks: list[Rank] = []
        self._memory_kills = processes.memory_kills()
        self._stack = contextlib.ExitStack()
        self._scratch = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="perdure-ranks-")))

    def form(self, leaving: Callable[[], bool]) -> list[Link]:
        """Raises `Failure`."""
        size = self._job.processes
        self._stack.enter_context(processes.variables_set(variables(0, size)))
        errors: list[Exception] = []

        def join() -> None:
            try:
                for rank in self._ranks:
                    rank.link.send("join", job=self._job, rank=rank.number, scratch=str(self._scratch))
                join_group(self._scratch, 0, size, self._device)
            except (RuntimeError, ValueError, RankLost) as error:
                errors.append(error)

        try:
            self._ranks.extend(self._start(number) for number in range(1, size))
        except OSError as error:
            raise Failure(f"a process cannot be started: {error}") from None
        # On a thread, since it would wait half an hour for a rank that has died.
        joining, deadline = threading.Thread(target=join, daemon=True), time.monotonic() + FORM_SECONDS
        joining.start()
        while joining.is_alive() and not (leaving() or self._ended() or time.monotonic() > deadline):
            joining.join(0.05)
        if joining.is_alive() or errors:
            why = errors[0] if errors and not is_echo(errors[0]) else self._cause()
            raise Failure(" ".join(str(why or next(iter(errors), "they did not meet in time")).split()))
        self._stack.callback(lambda: dist.is_initialized() and dist.destroy_process_group())
        return [rank.link for rank in self._ranks]

    def _start(self, number: int) -> Rank:
        ours, theirs = socket.socketpair()
        with processes.shutdown_signals_blocked(), theirs:  # Until it can take them.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "perdure.worker.rank", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | variables(number, self._job.processes),
            )
        return Rank(number, process, Link(ours.detach()))

    def _ended(self) -> list[Rank]:
        return [rank for rank in self._ranks if rank.process.poll()]

    def _cause(self, *, echoes: bool = False) -> BaseException | None:
        """What ended the first rank to end, as if it had happened to this one. An echo counts only as a last resort."""
        for rank in self._ended():
            status, report = rank.process.returncode, self._scratch / f"{rank.number}.json"
            what = f"rank {rank.number} {processes.describe_exit(status)}"
            if status == -processes.KILL_SIGNAL and processes.memory_kills() > self._memory_kills:
                return Failure(f"rank {rank.number} was killed for memory", Cause.MEMORY)
            if -status in (processes.KILL_SIGNAL, *processes.SHUTDOWN_SIGNALS):
                return Interrupted(what)
            if not report.exists():
                return Failure(what)
            cause, message = json.loads(report.read_bytes())
            message = f"rank {rank.number}: {message}"
            if cause == "echo" and echoes:
                return Failure(message)
            if cause != "echo":
                return Diverged(message) if cause == "diverged" else Failure(message, Cause(cause))
        return None

    @contextlib.contextmanager
    def watched(self, abort: Callable[[BaseException], None] | None) -> Iterator[None]:
        """An error that only echoes another rank's end is replaced by its cause. If none comes, `abort` gets it."""
        over = threading.Event()

        def watch(abort: Callable[[BaseException], None]) -> None:
            # NCCL waits for a dead rank without an error, in code that nothing can interrupt.
            while not over.wait(0.2):
                if self._ended() and not over.wait(GRACE_SECONDS):
                    cause = self._cause() or self._cause(echoes=True)
                    assert cause is not None
                    note(f"perdure: {cause}")
                    abort(cause)

        if abort is not None:
            threading.Thread(target=watch, args=[abort], name="perdure-ranks", daemon=True).start()
        try:
            yield
        except (RankLost, RuntimeError) as error:
            over.set()
            deadline = time.monotonic() + GRACE_SECONDS
            while is_echo(error) and time.monotonic() < deadline:
                if (cause := self._cause()) is not None:
                    note(f"perdure: {cause}")
                    raise cause from None
                time.sleep(0.02)
            if is_echo(error) and (cause := self._cause(echoes=True)) is not None:
                raise cause from error
            raise
        finally:
            over.set()

    def close(self, patience: float = 0.0) -> None:
        """Those that wait at a boundary unwind their functions. The rest are killed after `patience` seconds."""
        deadline = time.monotonic() + patience
        for rank in self._ranks:
            with contextlib.suppress(RankLost):
                rank.link.send("stop")
        for rank in self._ranks:
            with contextlib.suppress(subprocess.TimeoutExpired):
                rank.process.wait(max(0, deadline - time.monotonic()))
            with rank.process, rank.link.connection:
                rank.process.kill()
        self._ranks = []
        self._stack.close()
