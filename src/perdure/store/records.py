"""The JSON records of a run and of its attempts. Readers ignore keys that they do not know."""

import enum
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import msgspec

from perdure.config.goal import Goal, mean_loss
from perdure.config.identity import Identity
from perdure.errors import BadInput, Damaged, Interrupted
from perdure.processes import Process
from perdure.store.files import read_json

FORMAT = 2
#: The part of a run's name that marks a confirmation run, as in "trial=7,confirm,seed=101".
CONFIRMATION = "confirm"


def check_format(found: object, path: Path | str) -> None:
    if not isinstance(found, int):
        raise Damaged(f"{path} is damaged: it has no format version")
    if found > FORMAT:
        raise BadInput(
            f"{path} has format {found}, from a newer Perdure; this one reads formats up to {FORMAT}. "
            "Upgrade Perdure. Nothing was changed."
        )


class State(enum.StrEnum):
    PENDING = "pending"
    QUEUED = "queued"
    RUNNING = "running"
    PAUSED = "paused"
    INTERRUPTED = "interrupted"
    DONE = "done"
    DIVERGED = "diverged"
    FAILED = "failed"
    #: A search has stopped it at a rung. The plan says so, and no attempt does: another search may continue with it.
    PRUNED = "pruned"

    @property
    def finished(self) -> bool:
        return self in (State.DONE, State.DIVERGED, State.PRUNED)


class Cause(enum.StrEnum):
    """Why an attempt was interrupted or failed."""

    SIGNAL = "signal"
    PAUSE = "pause"
    #: A fork has come to the end of what one ancestor trained.
    FORK = "fork"
    #: A trial has saved at a rung. If it has failed instead, it does not fit the search's rungs.
    RUNG = "rung"
    DISK = "disk"
    ERROR = "error"
    MEMORY = "memory"
    HUNG = "hung"
    CONFIG = "config"
    DAMAGE = "damage"


class Handover(Interrupted):
    """Ends an attempt by design. Another will continue from its checkpoint."""

    def __init__(self, cause: Cause) -> None:
        self.cause = cause


class Record:
    @classmethod
    def read(cls, path: Path | str) -> Self | None:
        """None if there is no such file."""
        data = read_json(path)
        try:
            if data is not None and "format" in cls.__annotations__:
                check_format(data.get("format"), path)
            return None if data is None else cls.parse(data)
        except BadInput:
            raise
        except (AttributeError, ValueError) as error:
            raise Damaged(f"{path} is damaged: {error}") from None

    @classmethod
    def parse(cls, data: Any) -> Self:
        """Raises `ValueError`."""
        return msgspec.convert(data, cls, strict=False)


@dataclass(frozen=True, kw_only=True)
class Spec(Record):
    """What a run is. It never changes."""

    format: int = FORMAT
    id: str
    name: str
    experiment: str
    identity: Identity
    #: The goal when the run was made. It chooses the best weights to the run's end.
    goal: str | None
    #: For a fork: its parent's `id` and `step`, and once it is made, a hash of the parent's `rows` up to `rows_until`.
    parent: dict[str, Any] | None = None

    @property
    def is_own_fork(self) -> bool:
        """Whether `perdure fork` has made it, and no experiment."""
        return self.parent is not None and self.identity.last_step is None

    @property
    def is_confirmation(self) -> bool:
        """Only the name shows this, once a run has left the plan."""
        return CONFIRMATION in self.name.split(",")

    @property
    def seeds_late_imports(self) -> bool:
        """In format 1 a module that the loop imports draws from the run's streams, and its digests depend on that."""
        return self.format >= 2


@dataclass(frozen=True, kw_only=True)
class Start(Record):
    token: str
    owner: Process
    time: float
    #: The step of the checkpoint that it continues from; 0 from the beginning; None if it could not begin.
    resumed: int | None
    #: What exactness depends on, besides the user's code.
    environment: dict[str, str]
    warnings: list[str]
    #: How many entries its journal began with, and its checkpoint's `last_rows`. Format 1 has neither.
    journal: int | None = None
    last_rows: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Heartbeat(Record):
    beat: int = 0
    #: Changes whenever the run does something. A timeout watches it.
    progress: int = 0
    step: int = 0
    #: The length of its loop over `run.steps`, once that has begun.
    steps: int | None = None
    #: The step of its newest checkpoint.
    saved: int = 0
    warnings: list[str] = field(default_factory=list)
    seconds: float = 0.0
    #: How long a step has taken in this attempt.
    step_seconds: float | None = None
    #: How many entries its journal has.
    journal: int | None = None
    #: By the name of each file of rows, the step of its last row as of the newest checkpoint.
    last_rows: dict[str, int] = field(default_factory=dict)
    #: How many findings about exactness it has written.
    findings: int = 0


@dataclass(frozen=True, kw_only=True)
class Outcome(Record):
    state: State
    cause: Cause | None = None
    error: str | None = None
    step: int = 0
    steps: int | None = None
    seconds: float = 0.0
    digest: str | None = None
    results: dict[str, Any] | None = None
    #: The last logged value of each metric. As `float`, an integer would not stay one.
    last: dict[str, Any] = field(default_factory=dict)
    #: The best step's `score`, `step` and `snapshot`.
    best: dict[str, Any] | None = None
    pins: dict[str, str] = field(default_factory=dict)
    #: The bytes that a checkpoint needs, after a full disk.
    room: int = 0
    #: Likely mistakes that showed while it ran.
    warnings: list[str] = field(default_factory=list)
    #: As in its last heartbeat.
    step_seconds: float | None = None
    journal: int | None = None
    last_rows: dict[str, int] = field(default_factory=dict)
    findings: int = 0
    #: The files of `require` that were there when it ended.
    required: list[str] = field(default_factory=list)

    @classmethod
    def after(cls, beat: Heartbeat, state: State, cause: Cause | None = None, error: str | None = None) -> Self:
        """Of an attempt that could not write its own, from its last heartbeat."""
        kept = {name: getattr(beat, name) for name in ("step", "steps", "seconds", "last_rows", "findings")}
        return cls(state=state, cause=cause, error=error, **kept)

    def value(self, metric: str) -> float | None:
        """The result of that name, else the last logged value."""
        value = (self.results or {}).get(metric, self.last.get(metric))
        return float(value) if isinstance(value, int | float) else None


@dataclass(frozen=True, kw_only=True)
class Program(Record):
    """What a `command` that uses `perdure.loop` tells its worker, which alone writes the attempt's outcome."""

    environment: dict[str, str]
    outcome: Outcome | None = None
    #: The files that it has read.
    sources: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Rung(Record):
    """What a trial's worker needs to know to continue past a rung without asking."""

    step: int
    goal: str
    #: The mean loss below which the trial is sure to continue. None if no loss is sure to be enough yet.
    bar: float | None
    #: The losses of the trial's other runs at this step.
    others: list[float]

    def passes(self, value: float) -> bool:
        return self.bar is not None and mean_loss([*self.others, Goal.parse(self.goal).loss(value)]) < self.bar
