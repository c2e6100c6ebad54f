"""One attempt as its driver sees it while it runs, and the outcome of one that dies without recording any."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

from perdure import processes
from perdure.engines.engine import Ended, Stop
from perdure.errors import NO_ROOM
from perdure.scheduler.tasks import Task
from perdure.store import claims, files, layout
from perdure.store.layout import AttemptFolder
from perdure.store.records import Cause, Heartbeat, Outcome, Start, State

#: How long a hung worker gets to write its stacks.
DUMP_SECONDS = 1.5


@dataclass
class WorkerSlot:
    gpus: list[str]
    free_at: float = 0.0


@dataclass
class RunningAttempt:
    task: Task
    attempt: AttemptFolder
    token: str
    slot: WorkerSlot
    clock: Callable[[], float]
    #: Set once the worker has won its claim.
    start: Start | None = None
    beat: Heartbeat = field(default_factory=Heartbeat)
    progressed_at: float = 0.0
    dumped_at: float | None = None
    #: While it is suspended for heat: when that was last noted.
    cooling_at: float | None = None
    memory_kills: int = field(default_factory=processes.memory_kills)

    def refresh(self) -> bool:
        """Read the heartbeat. True at the first sight of the claim."""
        claimed = self.start is None and claims.owns(self.attempt, self.token)
        if claimed:
            self.start, self.progressed_at = self.attempt.start(), self.clock()
        if self.start is not None and (beat := self.attempt.heartbeat()) is not None:
            if beat.progress != self.beat.progress:
                self.progressed_at = self.clock()
            self.beat = beat
        return claimed

    def cool(self, hot: bool) -> Stop | None:
        """SUSPEND or CONTINUE, if the attempt needs either now. Time spent suspended does not count towards timeout."""
        now, before = self.clock(), self.cooling_at
        self.cooling_at = now if hot and self.start is not None and self.dumped_at is None else None
        if before is not None:
            self.progressed_at = min(now, self.progressed_at + now - before)
        if self.cooling_at is not None and (before is None or int(2 * now) != int(2 * before)):
            with contextlib.suppress(OSError):  # Other drivers would take the silence for a death.
                files.write_json(self.attempt / layout.COOLING, now, durable=False)
        if (before is None) == (self.cooling_at is None):
            return None
        return Stop.SUSPEND if before is None else Stop.CONTINUE

    def overdue(self, timeout: float | None) -> Stop | None:
        """DUMP and later KILL, if the attempt has made no progress for too long."""
        now = self.clock()
        if self.dumped_at is not None:
            return Stop.KILL if now - self.dumped_at >= DUMP_SECONDS else None
        if timeout is None or self.start is None or self.cooling_at or now - self.progressed_at < timeout:
            return None
        self.dumped_at = now
        return Stop.DUMP

    def diagnose(self, ended: Ended, timeout: float | None) -> Outcome:
        status = ended.status
        starved = processes.memory_kills() > self.memory_kills if ended.starved is None else ended.starved
        state, cause, error = State.FAILED, Cause.ERROR, f"its process {processes.describe_exit(status)}"
        if self.dumped_at is not None:
            cause, error = Cause.HUNG, f"it made no progress for {timeout:g}s; its log has the stack traces"
        elif -status == processes.KILL_SIGNAL and starved:
            cause, error = Cause.MEMORY, "killed because memory ran out; use fewer slots or a smaller batch size"
        elif -status in (processes.KILL_SIGNAL, *processes.SHUTDOWN_SIGNALS):
            state, cause = State.INTERRUPTED, Cause.SIGNAL
        elif not files.has_room(self.task.folder.path):  # A worker that died before its claim left no attempt folder.
            state, cause, error = State.INTERRUPTED, Cause.DISK, NO_ROOM
        return Outcome.after(self.attempt.heartbeat() or self.beat, state, cause, error)

    def record(self, outcome: Outcome) -> None:
        """The worker is dead, so the attempt still has one writer at a time."""
        files.write_json(self.attempt / layout.OUTCOME, outcome)
