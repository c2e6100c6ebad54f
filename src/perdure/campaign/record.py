"""One run as users read it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from perdure.errors import BadInput, Damaged
from perdure.spec.identity import Era
from perdure.spec.sources import CurrentCode
from perdure.spec.values import Values
from perdure.store import files
from perdure.store.commands import Command
from perdure.store.history import History
from perdure.store.layout import RunFolder
from perdure.store.metrics import Row, read_rows
from perdure.store.records import Outcome, State
from perdure.store.status import Status, read_status

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """One run, as it was when it was read."""

    id: str
    name: str
    experiment: str
    seed: int
    fold: int | None
    config: Values = field(repr=False)
    state: str
    step: int
    steps: int | None
    seconds: float
    pid: int | None = field(repr=False)
    attempts: int = field(repr=False)
    checkpoints: list[Path] = field(repr=False)
    results: dict[str, Any] | None
    #: The `step` and `score` of the best value of the goal, once the run has finished.
    best: dict[str, Any] | None = field(repr=False)
    digest: str | None = field(repr=False)
    stale: bool = field(repr=False)
    steered: bool = field(repr=False)
    error: str | None = field(repr=False)
    #: Why its last attempt failed or was interrupted.
    cause: str | None = field(repr=False)
    warnings: list[str] = field(repr=False)
    #: What it was told: each with `command`, `step`, `values`, `by`, `time`, `waiting` and `refused`.
    changes: list[dict[str, Any]] = field(repr=False)
    #: For a fork, its parent's `id` and `step`.
    parent: dict[str, Any] | None = field(repr=False)
    window: dict[str, list[int]] = field(repr=False)
    #: The run's own files: `run.folder`. None before its first attempt.
    folder: Path | None = field(repr=False)
    _run: RunFolder | None = field(repr=False, compare=False)
    _outcome: Outcome | None = field(repr=False, compare=False)

    def value(self, metric: str) -> float | None:
        """A done run's result of that name, else the last value that it logged."""
        return self._outcome.value(metric) if self._outcome and self.state == State.DONE else None

    def rows(self, *, system: bool = False) -> Iterator[Row]:
        """Like `metrics`, without holding them all in memory."""
        return read_rows(History(self._run), system=system) if self._run else iter(())

    def metrics(self, *, system: bool = False) -> list[Row]:
        """A dict of `step` and the logged values for each step, once. `system` gives the rows of `log_system`."""
        return list(self.rows(system=system))

    def weights(self, which: Literal["last", "best"] = "last", *, pin: str | None = None) -> "dict[str, torch.Tensor]":
        """The model's state dict on the CPU: at the newest checkpoint, at the goal's best, or as pinned."""
        from perdure.training.snapshots import stored_weights  # Only this needs torch.

        if which not in ("last", "best"):
            raise BadInput(f'The weights are "last" or "best", not {which!r}.')
        if self._run is None:
            raise BadInput(f"{self.name} has not begun, so it has no weights.")
        return stored_weights(History(self._run), self.name, best=which == "best", pin=pin)

    def _json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}


@dataclass(frozen=True)
class Entry:
    """What a run is, whether or not it has begun."""

    id: str
    name: str
    experiment: str
    seed: int
    fold: int | None
    config: Values


def changed_sources(history: History, code: CurrentCode) -> dict[str, str]:
    """The sources that have changed since the run used them, by their present fingerprints."""
    return {name: now for sources in history.sources() for name, now in code.changes(sources).items()}


def read_record(entry: Entry, run: RunFolder | None, code: CurrentCode) -> RunRecord:
    status, stale, spec = Status(), False, None
    try:
        if run is not None:
            spec = run.spec()
            history = History(run)
            status, changes = read_status(history), changed_sources(history, code)
            stale = bool(changes) and not changes.items() <= (files.read_json(run.accepted_file) or {}).items()
    except Damaged as error:
        status = Status(state=State.FAILED, outcome=Outcome(state=State.FAILED, error=str(error)))
    outcome, parent = status.outcome, spec.parent if spec else None
    inherited = _inherited(spec.identity.lineage or []) if spec else []
    return RunRecord(
        **vars(entry),
        state=status.state.value,
        step=status.step,
        steps=status.steps,
        seconds=round(status.seconds, 3),
        pid=status.pid,
        attempts=status.attempts,
        checkpoints=[file.path for file in status.checkpoints],
        results=outcome.results if outcome else None,
        best={key: outcome.best[key] for key in ("step", "score")} if outcome and outcome.best else None,
        digest=outcome.digest if outcome else None,
        stale=stale,
        steered=bool(inherited) or any(command.steers for command in status.commands),
        error=outcome.error if outcome else None,
        cause=outcome.cause.value if outcome and outcome.cause else None,
        warnings=status.warnings,
        changes=inherited + [_change(command, command.id in status.waiting) for command in status.commands],
        parent=parent and {"id": parent["id"], "step": parent["step"]},
        window={"planned": [], "evaluated": [], "missing": []},
        folder=run.output if run else None,
        _run=run,
        _outcome=outcome,
    )


def _inherited(lineage: list[Era]) -> list[dict[str, Any]]:
    steps = [{"command": "steer", "step": step, "values": values} for era in lineage for step, values in era["changes"]]
    return [step | {"by": "(inherited)", "time": None, "waiting": False, "refused": None} for step in steps]


def _change(command: Command, waiting: bool) -> dict[str, Any]:
    when = datetime.fromtimestamp(command.time, UTC).isoformat(timespec="seconds")
    change = {"command": command.kind.value, "step": command.step or None, "values": command.values, "by": command.by}
    return change | {"time": when, "waiting": waiting, "refused": command.refused}
