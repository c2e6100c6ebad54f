"""The other processes of a run, as rank 0 starts them, watches them and ends them."""

import contextlib
import itertools
import os
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator

import torch

from perdure import processes
from perdure.errors import Diverged, Interrupted
from perdure.formatting import counted
from perdure.store.records import Cause
from perdure.training.distributed import Link, RankLost
from perdure.worker import network
from perdure.worker.jobs import TrainJob
from perdure.worker.local_ranks import LocalRanks, RankStatus, variables
from perdure.worker.node import Channels, RemoteRanks
from perdure.worker.output import note
from perdure.worker.process_group import destroy_group, is_echo, join_group
from perdure.worker.rendezvous import Rendezvous
from perdure.worker.work import Failure

#: How long the ranks get to start and to meet.
FORM_SECONDS = 300.0
#: How long rank 0 gets to notice by itself that another has ended, and the others to stop or to exit when it has.
GRACE_SECONDS = 5.0


def cause_of(status: RankStatus, *, echoes: bool) -> BaseException | None:
    """What has ended a rank, as if it had happened to this one. An echo of another's end counts only on request."""
    if status.lost_with is not None:
        return Interrupted(f"the node {status.lost_with} was lost, with rank {status.number}")
    if not status.exit:
        return None
    what = f"rank {status.number} {processes.describe_exit(status.exit)}"
    if status.starved:
        return Failure(f"rank {status.number} was killed because memory ran out", Cause.MEMORY)
    if -status.exit in (processes.KILL_SIGNAL, *processes.SHUTDOWN_SIGNALS):
        return Interrupted(what)
    if status.error is None:
        return Failure(what)
    kind, message = status.error[0], f"rank {status.number}: {status.error[1]}"
    if kind == "echo":
        return Failure(message) if echoes else None
    return Diverged(message) if kind == "diverged" else Failure(message, Cause(kind))


def by_rank(values: list[str]) -> str:
    """The value that all ranks have, or else each with its ranks."""
    runs = [list(run) for _, run in itertools.groupby(enumerate(values), key=lambda pair: pair[1])]
    if len(runs) == 1:
        return values[0]
    spans = (f"rank {run[0][0]}" if len(run) == 1 else f"ranks {run[0][0]}-{run[-1][0]}" for run in runs)
    return " and ".join(f"{run[0][1]} on {span}" for run, span in zip(runs, spans, strict=True))


class RankGroup:
    """Its life is `form`, `stop` before the attempt's outcome is written, and `close` after that."""

    def __init__(self, job: TrainJob, device: torch.device, *, inline: bool) -> None:
        self._job = job
        self._device = device
        self._inline = inline
        self._nodes: list[LocalRanks | RemoteRanks] = []
        self._links: list[Link] = []
        self._has_formed = False
        self._lock = threading.Lock()
        self._stack = contextlib.ExitStack()

    def form(self, leaving: Callable[[], bool]) -> list[Link]:
        """Raises `Failure`, or `Interrupted` if a node or a rank is lost meanwhile."""
        job, deadline = self._job, time.monotonic() + FORM_SECONDS

        def is_over() -> bool:
            return leaving() or time.monotonic() > deadline

        try:
            if job.rendezvous is not None:
                store, interface = job.rendezvous.store, self._admit_nodes(job.rendezvous, is_over)
            elif job.nodes > 1:
                raise Failure('a run with several "nodes" needs --engine slurm or --engine ray')
            else:
                scratch = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="perdure-ranks-"))
                store, interface = os.path.join(scratch, "store"), None
            self._start_own_ranks(store, interface)
        except OSError as error:
            raise Failure(f"a process cannot be started: {error}") from None
        self._stack.enter_context(processes.variables_set(variables(job, 0, interface)))
        self._join(store, is_over)
        self._has_formed = True
        return list(self._links)

    def _admit_nodes(self, rendezvous: Rendezvous, is_over: Callable[[], bool]) -> str:
        """Returns the network interface through which they have come."""
        nodes = [Channels.of(self._job, node) for node in range(1, self._job.nodes)]
        wanted = [channel for node in nodes for channel in node.all]
        with contextlib.closing(network.Listener(rendezvous.secret, wanted)) as listener:
            rendezvous.announce(network.own_addresses(), listener.port)
            while missing := set(listener.missing()):
                if (failure := rendezvous.failure()) is not None:
                    raise failure
                if is_over():
                    late = sum(not missing.isdisjoint(node.all) for node in nodes)
                    raise Failure(f"{counted(late, 'node')} did not connect to {socket.gethostname()} in time")
                listener.serve(0.1)
            controls = [listener.take(node.control) for node in nodes]
            for node, control in zip(nodes, controls, strict=True):
                network.break_after_silence(control, self._job.takeover)
                descriptors = [listener.take(rank).detach() for rank in node.ranks]
                self._links += map(Link, descriptors)
                self._nodes.append(RemoteRanks(node, control, listener.take(node.output), descriptors))
        return network.interface_of(controls[0])

    def _start_own_ranks(self, store: str, interface: str | None) -> None:
        self._nodes.insert(0, ranks := LocalRanks(self._job, store, interface))
        for number in range(1, self._job.processes_per_node):
            ours, theirs = socket.socketpair()
            self._links.insert(number - 1, Link(ours.detach()))
            ranks.start(number, theirs)

    def _join(self, store: str, is_over: Callable[[], bool]) -> None:
        errors: list[Exception] = []

        def join() -> None:
            try:
                join_group(store, 0, self._job.processes, self._device)
            except (RuntimeError, ValueError) as error:
                errors.append(error)

        def has_formed() -> bool:
            return not (joining.is_alive() or errors) and all(status.environment for status in self._statuses())

        # On a thread, since it would wait half an hour for a rank that has died.
        (joining := threading.Thread(target=join, daemon=True)).start()
        self._wait(lambda: has_formed() or bool(errors) or self._has_ended() or is_over(), FORM_SECONDS)
        if has_formed():
            return
        if errors and not is_echo(errors[0]):
            why: object = errors[0]
        else:
            self._wait(lambda: not errors or self._has_ended(), GRACE_SECONDS)
            why = (
                self._cause() or next(iter(errors), None) or self._cause(echoes=True) or "they did not connect in time"
            )
        raise why if isinstance(why, Interrupted) else Failure(" ".join(str(why).split()))

    def environment(self, own: dict[str, str]) -> dict[str, str]:
        """What the exactness of all ranks depends on, given rank 0's. NCCL orders its sums by where they are."""
        ranks = [own, *(status.environment or own for status in self._statuses())]
        merged = {name: by_rank([each.get(name, "") for each in ranks]) for name in own}
        return merged | ({"nodes": str(self._job.nodes)} if self._device.type == "cuda" else {})

    def _statuses(self) -> list[RankStatus]:
        with self._lock:
            return [status for node in self._nodes for status in node.statuses()]

    def _has_ended(self) -> bool:
        return self._cause(echoes=True) is not None

    def _cause(self, *, echoes: bool = False) -> BaseException | None:
        return next(filter(None, (cause_of(status, echoes=echoes) for status in self._statuses())), None)

    @staticmethod
    def _wait(until: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not until() and time.monotonic() < deadline:
            time.sleep(0.02)

    @contextlib.contextmanager
    def watched(self, abort: Callable[[BaseException], None] | None) -> Iterator[None]:
        """An error that only echoes another rank's end is replaced by its cause. If none comes, `abort` gets it."""
        over = threading.Event()

        def watch(abort: Callable[[BaseException], None]) -> None:
            # NCCL waits for a dead rank without an error, in code that nothing can interrupt.
            while not over.wait(0.2):
                if self._has_ended() and not over.wait(GRACE_SECONDS):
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
            if not is_echo(error):
                raise
            # A node that has been cut off may show as an error of the network before it counts as lost.
            silence = self._job.takeover if self._job.nodes > 1 else 0
            self._wait(lambda: self._cause() is not None, GRACE_SECONDS + silence)
            if (cause := self._cause()) is not None:
                note(f"perdure: {cause}")
                raise cause from None
            if (cause := self._cause(echoes=True)) is not None:
                raise cause from error
            raise
        finally:
            over.set()

    def stop(self) -> None:
        """Ranks that wait at a boundary unwind their functions, and stay for `close`. If one does not, all end."""
        for link in self._links:
            with contextlib.suppress(RankLost):
                link.send("stop")
        self._wait(lambda: all(status.has_stopped or status.is_gone for status in self._statuses()), GRACE_SECONDS)
        if not self._is_whole():
            self._release(together=False)
            self._end_ranks()

    def close(self) -> None:
        """A broken group is destroyed only in the user's own process, which may form another. A worker just exits."""
        together = self._is_whole()
        if together:
            self._release(together=True)
        else:
            self._end_ranks()
        if self._has_formed and (together or self._inline):
            destroy_group(self._device, may_exit=not self._inline)
        self._has_formed = False
        self._end_ranks()
        self._stack.close()

    def _is_whole(self) -> bool:
        statuses = self._statuses()
        return bool(statuses) and all(status.has_stopped and not status.is_gone for status in statuses)

    def _release(self, *, together: bool) -> None:
        for node in self._nodes:
            node.release(together=together)

    def _end_ranks(self) -> None:
        """Those that have stopped get some time for their exit handlers. The rest are killed."""
        self._wait(lambda: all(status.is_gone or not status.has_stopped for status in self._statuses()), GRACE_SECONDS)
        with self._lock:
            nodes, self._nodes = self._nodes, []
        for node in nodes:
            node.close()
        while self._links:
            self._links.pop().connection.close()
