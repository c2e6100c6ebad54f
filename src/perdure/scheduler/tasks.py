"""What a driver should do next about one task, judged from its files alone."""

import abc
import time
from dataclasses import dataclass

from perdure.errors import Damaged
from perdure.scheduler.policy import Failed, retry_delay
from perdure.store.history import History
from perdure.store.inbox import Inbox, is_held
from perdure.store.layout import RunFolder
from perdure.store.records import Outcome, State
from perdure.store.status import ending
from perdure.worker.jobs import Job


@dataclass(frozen=True)
class Begin:
    number: int
    note: str | None = None


@dataclass(frozen=True)
class Held:
    """Another driver's worker has it."""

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


Next = Begin | Held | Retry | Settled | Paused


@dataclass(frozen=True)
class Rules:
    retries: int
    #: Seconds without a heartbeat after which a run may be taken from its owner.
    takeover: float = 30.0
    #: Whether that goes for runs without checkpoints too, whose attempts share a folder.
    take_over_any: bool = False
    #: Seconds that an attempt may go without progress, and that a slot idles after one.
    timeout: float | None = None
    cooldown: float = 0.0


def given_up(error: str) -> Settled:
    return Settled(Outcome(state=State.FAILED, error=error))


class Task(abc.ABC):
    """Something that is done by attempts in one folder."""

    #: What its heartbeat counts.
    unit = "step"
    #: Attempts that its folder is made with.
    inherited = 0
    mend = "--force sets the run aside and starts anew."

    def __init__(self, key: str, name: str, folder: RunFolder) -> None:
        #: Shared with the tasks that follow it, which never run beside it.
        self.key = key
        self.name = name
        self.folder = folder
        #: The attempts that had ended when this driver began. Their failures do not count against its retries.
        self.baseline = 0
        #: The failed attempt whose back-off has been served.
        self.retried = 0
        self.not_before = 0.0
        self.fruitless = 0
        self._heard: tuple[object, float] = (None, 0.0)

    @abc.abstractmethod
    def create(self) -> None:
        """Make its folder."""

    @abc.abstractmethod
    def job(self, number: int, token: str, gpus: list[str]) -> Job: ...

    @abc.abstractmethod
    def describe(self, outcome: Outcome) -> tuple[str, str]:
        """A word for how it has settled, and the details."""

    def then(self, outcome: Outcome) -> "Task | None":
        return None

    def is_finished(self, number: int, outcome: Outcome) -> bool:
        return outcome.state.finished

    def saved(self, history: History) -> int:
        """How far a next attempt would not have to go again."""
        return history.resume_step()

    def take_baseline(self) -> None:
        attempts = self.folder.attempts()
        if attempts:
            try:
                ended = attempts[-1].outcome() is not None
            except Damaged:
                ended = True
            self.baseline = attempts[-1].number - (not ended)

    def next(self, rules: Rules) -> Next:
        try:
            history = History(self.folder)
            return self._next(history, rules) if history.attempts else self._paused(history) or Begin(1)
        except Damaged as error:
            return given_up(f"{error}. {self.mend}")

    def _next(self, history: History, rules: Rules) -> Next:
        latest = history.attempts[-1]
        outcome, alive = ending(latest, history.starts[-1])
        if outcome is None and alive is not False:
            return self._while_owned(history, alive, rules)
        if outcome is not None and self.is_finished(latest.number, outcome):
            return Settled(outcome)
        if paused := self._paused(history):
            return paused
        if outcome is not None and outcome.state is State.FAILED and latest.number > max(self.baseline, self.retried):
            delay = retry_delay(self._failures(history), rules.retries)
            if delay is None:
                return Settled(outcome)
            self.retried = latest.number
            return Retry(outcome, delay)
        return Begin(latest.number + 1)

    def _paused(self, history: History) -> Paused | None:
        return Paused(history.resume_step()) if is_held(Inbox(history.run).commands(), history) else None

    def _failures(self, history: History) -> list[Failed]:
        """From the files, so that several drivers share one count."""
        saved_after = [start.resumed or 0 for start in history.starts[1:]] + [self.saved(history)]
        return [
            Failed(outcome.cause, saved)
            for attempt, saved in zip(history.attempts, saved_after, strict=True)
            if attempt.number > self.baseline and (outcome := attempt.outcome()) and outcome.state is State.FAILED
        ]

    def _while_owned(self, history: History, alive: bool | None, rules: Rules) -> Next:
        latest, owner = history.attempts[-1], history.starts[-1].owner
        who = f"process {owner.pid} on {owner.host}"
        beat, now = latest.heartbeat(), time.monotonic()
        if self._heard[0] != (signs := (latest.number, beat and beat.beat, latest.cooling())):
            self._heard = signs, now
        if now - self._heard[1] < rules.takeover:
            return Held(who)
        silence = f"{who} has been silent for {rules.takeover:g}s"
        if rules.take_over_any or (beat is not None and beat.steps is not None) or history.checkpoints():
            return Begin(latest.number + 1, f"{silence}; taking the run over")
        if alive:
            return Held(who)
        return given_up(f"{silence}, but may still be writing to the run's folder. If it is dead, pass --take-over.")
