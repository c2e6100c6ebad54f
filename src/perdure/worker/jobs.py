"""What a driver asks of a worker, and what it hears back. Both travel as JSON."""

from dataclasses import dataclass, field
from typing import Any

from perdure.spec.values import Values
from perdure.store.records import Record


@dataclass(frozen=True, kw_only=True)
class ResolveJob(Record):
    """Import the training function, and validate each of `values` against its config."""

    root: str
    function: str
    preload: list[str]
    values: list[Values]


@dataclass(frozen=True, kw_only=True)
class AttemptJob(Record):
    root: str
    run: str
    #: The attempt to claim. The claim fails if the run has moved on since the driver looked.
    number: int
    token: str
    preload: list[str]
    every: int | float
    keep: int
    threads: int
    #: The UUIDs of its cards.
    gpus: list[str]
    deterministic: bool
    require: list[str]
    pause_after: int | None = None
    #: Set by `perdure verify`: the arguments of a `Probe`.
    probe: dict[str, Any] | None = None


Job = ResolveJob | AttemptJob


@dataclass(frozen=True, kw_only=True)
class Reply(Record):
    """All that matters about an attempt is in the store. This is for what could not be written there."""

    error: str | None = None
    out_of_room: bool = False
    #: The leave signal that the worker saw.
    signal: int | None = None
    #: A `ResolveJob`'s answer.
    resolved: dict[str, Any] = field(default_factory=dict)


def parse_job(data: dict[str, Any]) -> Job:
    return AttemptJob.parse(data) if "run" in data else ResolveJob.parse(data)
