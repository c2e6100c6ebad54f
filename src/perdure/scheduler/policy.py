"""When a run that has failed is tried again."""

from collections.abc import Sequence
from dataclasses import dataclass

from perdure.config.settings import Settings
from perdure.store.records import Cause, Outcome, State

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


def retry_delay(failures: Sequence[Failed], retries: int) -> float | None:
    """Seconds to wait after the last of `failures`, or None to give up. A newer checkpoint starts the count again."""
    last = failures[-1]
    if last.cause in (Cause.CONFIG, Cause.DAMAGE):
        return None
    count = sum(failure.saved >= last.saved for failure in failures)
    return backoff(count) if count <= retries else None


@dataclass(frozen=True)
class Begin:
    number: int
    note: str | None = None


@dataclass(frozen=True)
class Taken:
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


Next = Begin | Taken | Retry | Settled | Paused


@dataclass(frozen=True)
class RetryPolicy:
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


def rules_of(settings: Settings, *, take_over: bool) -> RetryPolicy:
    return RetryPolicy(settings.retries, settings.takeover, take_over, settings.timeout, settings.cooldown)
