"""What a driver should do next about one run, judged from its files alone."""

import time
from dataclasses import dataclass, field

from perdure.campaign.retries import Failed, retry_delay
from perdure.errors import Damaged
from perdure.store.commands import Inbox, is_held
from perdure.store.history import History
from perdure.store.layout import RunFolder
from perdure.store.records import Outcome, Spec, State
from perdure.store.status import ending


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
    takeover: float
    #: Whether that goes for runs without checkpoints too, whose attempts share a folder.
    take_over_any: bool


def given_up(error: str) -> Settled:
    return Settled(Outcome(state=State.FAILED, error=error))


@dataclass
class Task:
    spec: Spec
    folder: RunFolder | None
    #: The attempts that had ended when this driver began. Their failures do not count against its retries.
    baseline: int = 0
    #: The failed attempt whose back-off has been served.
    retried: int = 0
    not_before: float = 0.0
    fruitless: int = 0
    _heard: tuple[object, float] = field(default=(None, 0.0))

    def take_baseline(self) -> None:
        attempts = self.folder.attempts() if self.folder else []
        if attempts:
            try:
                ended = attempts[-1].outcome() is not None
            except Damaged:
                ended = True
            self.baseline = attempts[-1].number - (not ended)

    def next(self, rules: Rules) -> Next:
        try:
            if self.folder is None:
                return Begin(1)
            history = History(self.folder)
            return self._next(history, rules) if history.attempts else self._paused(history) or Begin(1)
        except Damaged as error:
            return given_up(f"{error}. --force sets the run aside and starts anew.")

    def _next(self, history: History, rules: Rules) -> Next:
        latest = history.attempts[-1]
        outcome, alive = ending(latest, history.starts[-1])
        if outcome is None and alive is not False:
            return self._while_owned(history, alive, rules)
        if outcome is not None and outcome.state.finished:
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
        saved_after = [start.resumed or 0 for start in history.starts[1:]] + [history.resume_step()]
        return [
            Failed(outcome.cause, saved)
            for attempt, saved in zip(history.attempts, saved_after, strict=True)
            if attempt.number > self.baseline and (outcome := attempt.outcome()) and outcome.state is State.FAILED
        ]

    def _while_owned(self, history: History, alive: bool | None, rules: Rules) -> Next:
        latest, owner = history.attempts[-1], history.starts[-1].owner
        who = f"process {owner.pid} on {owner.host}"
        beat, now = latest.heartbeat(), time.monotonic()
        if self._heard[0] != (latest.number, beat and beat.beat):
            self._heard = (latest.number, beat and beat.beat), now
        if now - self._heard[1] < rules.takeover:
            return Held(who)
        silence = f"{who} has been silent for {rules.takeover:g}s"
        if rules.take_over_any or (beat is not None and beat.steps is not None) or history.checkpoints():
            return Begin(latest.number + 1, f"{silence}; taking the run over")
        if alive:
            return Held(who)
        return given_up(f"{silence}, but may still be writing to the run's folder. If it is dead, pass --take-over.")
