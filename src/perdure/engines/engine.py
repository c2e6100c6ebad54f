"""What a driver needs of an engine."""

import enum
import json
from dataclasses import dataclass
from typing import Protocol

from perdure import processes
from perdure.worker.jobs import Job, Reply


class Stop(enum.IntEnum):
    """Ways to stop a worker or to let it continue, as the signals that do it."""

    SAVE = processes.TERM_SIGNAL
    DUMP = processes.DUMP_SIGNAL or 0
    KILL = processes.KILL_SIGNAL
    SUSPEND = processes.SUSPEND_SIGNAL
    CONTINUE = processes.CONTINUE_SIGNAL


@dataclass(frozen=True)
class Ended:
    key: str
    #: Negative for a signal.
    status: int
    #: None if the worker died before it could answer.
    reply: Reply | None
    #: Whether it was killed because memory ran out. None if it ran on this machine, where the driver can check.
    starved: bool | None = None

    @classmethod
    def parse(cls, key: str, status: int, reply: str | bytes) -> "Ended":
        try:
            return cls(key, status, Reply.parse(json.loads(reply)))
        except ValueError:
            return cls(key, status, None)


class Engine(Protocol):
    def start(self, key: str, job: Job) -> None: ...

    def stop(self, key: str, how: Stop) -> None: ...

    def wait(self, seconds: float) -> list[Ended]:
        """Wait up to `seconds` for an attempt to end, and return the attempts that have ended."""

    def close(self) -> None:
        """Kill whatever is left."""
