"""What a driver does next about one task: start it, retry it, wait for it or give up. Only the files decide."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from perdure.config.settings import Settings
from perdure.errors import Damaged
from perdure.scheduler.tasks import Task
from perdure.store.history import History
from perdure.store.inbox import Inbox, is_held
from perdure.store.records import Cause, Outcome, State
from perdure.store.status import ending

#: Attempts in a row that may be interrupted without saving anything new, before the run counts as failed.
MAX_STALLS = 20
MAX_BACKOFF_SECONDS = 300.0


@dataclass(frozen=True)
class Failed:
    cause: Cause | None
    #: The step that the run could be resumed from afterwards.
    saved: int


def backoff(count: int) -> float:
    return min(2.0 ** min(count - 1, 16), MAX_BACKOFF_SECONDS)


@dataclass(frozen=True)
class Begin:
    number: int
    note: str | None = None


@dataclass(frozen=True)
class Taken:
    """Another driver's worker is running the task."""

    by: str


@dataclass(frozen=True)
class Retry:
    outcome: Outcome
    delay: float


@dataclass(frozen=True)
class Settled:
    outcome: Outcome


@dataclass(frozen=True)
class Paused:
    step: int


@dataclass(frozen=True)
class Waiting:
    """It needs the results of other runs first."""


Next = Begin | Taken | Retry | Settled | Paused | Waiting


def given_up(error: str) -> Settled:
    return Settled(Outcome(state=State.FAILED, error=error))


@dataclass(frozen=True)
class RetryPolicy:
    retries: int
    #: Seconds without a heartbeat after which a run may be taken from its owner.
    takeover: float = 30.0
    #: Whether that applies to runs without checkpoints too, whose attempts share a folder.
    take_over_any: bool = False
    #: Seconds that an attempt may go without progress, and that a slot idles after one.
    timeout: float | None = None
    cooldown: float = 0.0

    @classmethod
    def of(cls, settings: Settings, *, take_over: bool) -> Self:
        return cls(settings.retries, settings.takeover, take_over, settings.timeout, settings.cooldown)

    def retry_delay(self, failures: Sequence[Failed]) -> float | None:
        """Seconds to wait after the last of `failures`, or None to give up. A newer checkpoint restarts the count."""
        last = failures[-1]
        if last.cause in (Cause.CONFIG, Cause.DAMAGE, Cause.RUNG):
            return None
        count = sum(failure.saved >= last.saved for failure in failures)
        return backoff(count) if count <= self.retries else None

    @staticmethod
    def may_resume(stalls: int) -> bool:
        """An interruption costs no retry, unless the run never gets anywhere."""
        return stalls < MAX_STALLS

    def may_resubmit(self, stalls: int) -> bool:
        """A Slurm job that died is always replaced if it got further. Otherwise that costs a retry."""
        return stalls < max(1, self.retries)

    def next_action(self, task: Task, now: float) -> Next:
        try:
            history = task.read_history()
            action = self._after_attempts(task, history, now) if history.attempts else _paused(history) or Begin(1)
            if isinstance(action, Begin) and task.must_wait(history):
                return Waiting()
        except Damaged as error:
            return given_up(f"{error}. {task.hint}")
        if isinstance(action, Begin | Retry) and not task.has_work():
            return Settled(action.outcome if isinstance(action, Retry) else Outcome(state=State.DONE))
        return action

    def _after_attempts(self, task: Task, history: History, now: float) -> Next:
        latest = history.attempts[-1]
        outcome, alive = ending(latest, history.starts[-1])
        if outcome is None and alive is not False:
            return self._while_owned(task, history, alive, now)
        if outcome is not None and task.is_finished(latest.number, outcome):
            return Settled(outcome)
        if paused := _paused(history):
            return paused
        if outcome is not None and outcome.state is State.FAILED and latest.number > max(task.baseline, task.retried):
            delay = self.retry_delay(_failures(task, history))
            if delay is None:
                return Settled(outcome)
            task.retried = latest.number
            return Retry(outcome, delay)
        return Begin(latest.number + 1)

    def _while_owned(self, task: Task, history: History, alive: bool | None, now: float) -> Next:
        latest, owner = history.attempts[-1], history.starts[-1].owner
        who, beat = f"process {owner.pid} on {owner.host}", latest.heartbeat()
        if task.heard[0] != (signs := (latest.number, beat and beat.beat, latest.cooling())):
            task.heard = signs, now
        if now - task.heard[1] < self.takeover:
            return Taken(who)
        silence = f"{who} has been silent for {self.takeover:g}s"
        if self.take_over_any or (beat is not None and beat.steps is not None) or history.checkpoints():
            return Begin(latest.number + 1, f"{silence}; taking the run over")
        if alive:
            return Taken(who)
        return given_up(f"{silence}, but may still be writing to the run's folder. If it is dead, pass --take-over.")


def _paused(history: History) -> Paused | None:
    return Paused(history.resume_step()) if is_held(Inbox(history.run).commands(), history) else None


def _failures(task: Task, history: History) -> list[Failed]:
    """From the files, so that several drivers share one count."""
    saved_after = [start.resumed or 0 for start in history.starts[1:]] + [task.saved(history)]
    return [
        Failed(outcome.cause, saved)
        for attempt, saved in zip(history.attempts, saved_after, strict=True)
        if attempt.number > task.baseline and (outcome := attempt.outcome()) and outcome.state is State.FAILED
    ]
