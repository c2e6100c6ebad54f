"""A run's state, derived from its files and never stored."""

import contextlib
import dataclasses
import time
from dataclasses import dataclass, field
from typing import Any

from perdure.errors import Damaged
from perdure.store import layout
from perdure.store.exactness import Evidence, read_evidence
from perdure.store.forks import INHERITED
from perdure.store.history import History
from perdure.store.inbox import Command, Inbox, Kind, is_held, read_journal
from perdure.store.layout import AttemptFolder, CheckpointFile
from perdure.store.metrics import lost_rows
from perdure.store.records import Heartbeat, Outcome, Start, State

#: A reader that only looks once shows a run on another host as interrupted after this much silence.
#: It compares two clocks, so nothing is ever decided by it: a driver watches the heartbeat on its own clock.
SILENCE_SECONDS = 120


@dataclass(frozen=True)
class Status:
    state: State = State.PENDING
    step: int = 0
    steps: int | None = None
    seconds: float = 0.0
    pid: int | None = None
    attempts: int = 0
    checkpoints: list[CheckpointFile] = field(default_factory=list)
    outcome: Outcome | None = None
    warnings: list[str] = field(default_factory=list)
    evidence: Evidence = field(default_factory=Evidence)
    #: The commands sent to it, in order: from the journal if they were applied, and otherwise from the inbox.
    commands: list[Command] = field(default_factory=list)
    #: The ids of the commands that its worker has not applied yet.
    waiting: frozenset[str] = frozenset()
    #: What is missing from its files now.
    losses: list[str] = field(default_factory=list)
    #: Whether it was sent commands of which no record is left.
    lost_journal: bool = False
    #: Whether a pause keeps it from training. One that has failed stays failed.
    is_held: bool = False
    #: The starts of its attempts.
    starts: list[Start] = field(default_factory=list)
    #: How long a step took in the last attempt that did any.
    step_seconds: float | None = None


def ending(attempt: AttemptFolder, start: Start) -> tuple[Outcome | None, bool | None]:
    """The outcome if there is one, and whether the worker is still at work (None if this machine cannot know)."""
    outcome = attempt.outcome()
    if outcome is not None:
        return outcome, False
    alive = start.owner.is_alive()
    # It may have finished between the two looks.
    return (attempt.outcome(), False) if alive is False else (None, alive)


def read_status(history: History) -> Status:
    status, box = _of_attempts(history), Inbox(history.run)
    inbox, outcome = box.commands(), status.outcome
    if not (inbox or box.damaged) and (not history.attempts or (outcome is not None and outcome.journal == 0)):
        return status
    if status.state is not State.RUNNING and not status.state.finished and is_held(inbox, history):
        state = State.FAILED if status.state is State.FAILED else State.PAUSED
        status = dataclasses.replace(status, state=state, is_held=True)
    try:
        journal = {entry.id: entry for entry in read_journal(history)}
    except Damaged as error:
        told = [command for command in inbox if command.kind is not Kind.SAVE]
        return dataclasses.replace(status, commands=told, losses=[*status.losses, str(error)], lost_journal=not inbox)
    losses = [f"the command inbox/{id}.json is damaged, and is ignored" for id in box.damaged if id not in journal]
    waiting = {command.id for command in inbox if command.steers and command.id not in journal}
    if status.state.finished:  # These came too late.
        inbox, waiting = [command for command in inbox if command.id not in waiting], set()
    everything = {command.id: command for command in inbox} | journal
    told = [everything[id] for id in sorted(everything) if everything[id].kind is not Kind.SAVE]
    for index, command in enumerate(told):
        if status.state.finished and command.steers and command.step > status.step:
            told[index] = dataclasses.replace(command, refused="the run ended before this step")
    return dataclasses.replace(status, commands=told, waiting=frozenset(waiting), losses=status.losses + losses)


def _of_attempts(history: History) -> Status:
    if not history.attempts:
        return Status()
    latest, start = history.attempts[-1], history.starts[-1]
    outcome, alive = ending(latest, start)
    if alive is None:
        alive = _heard_lately(latest)
    reports: list[Any] = [attempt.outcome() or attempt.heartbeat() or Heartbeat() for attempt in history.attempts[:-1]]
    reports.append(outcome or latest.heartbeat() or Heartbeat())
    state = outcome.state if outcome else State.RUNNING if alive else State.INTERRUPTED
    if start.token == INHERITED:
        state = State.PENDING
    steps = next((report.steps for report in reversed(reports) if report.steps is not None), None)
    step = max(reports[-1].step, start.resumed or 0)
    if state is State.INTERRUPTED and (steps is not None or history.resumable()):
        step = history.resume_step()
    evidence = read_evidence(history)
    warnings = [warning for record in (*history.starts, *reports) for warning in record.warnings]
    warnings += [finding.text for finding in evidence.findings]
    return Status(
        state=state,
        step=step,
        steps=steps,
        seconds=sum(report.seconds for report in reports),
        pid=start.owner.pid if alive and start.owner.is_local() else None,
        attempts=len(history.attempts),
        starts=history.starts,
        checkpoints=history.checkpoints(),
        outcome=outcome,
        warnings=[warning for warning in dict.fromkeys(warnings) if warning not in evidence.silenced],
        evidence=evidence,
        losses=list(lost_rows(history)),
        step_seconds=next((report.step_seconds for report in reversed(reports) if report.step_seconds), None),
    )


def _heard_lately(attempt: AttemptFolder) -> bool:
    for name in (layout.HEARTBEAT, layout.START, layout.COOLING):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - (attempt / name).stat().st_mtime < SILENCE_SECONDS:
                return True
    return False
