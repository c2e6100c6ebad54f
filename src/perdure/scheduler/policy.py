"""When a run that has failed is tried again."""

from collections.abc import Sequence
from dataclasses import dataclass

from perdure.store.records import Cause

#: Attempts in a row that may be interrupted without saving anything new, before the run counts as failed.
MAX_FRUITLESS = 20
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
