"""Steering, pausing and stopping a run: a command goes into its inbox, and its journal gives the answer."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from perdure import disk
from perdure.config.steering import check_changes
from perdure.config.values import flatten, to_plain, too_deep
from perdure.errors import BadInput
from perdure.results.index import RunIndex
from perdure.results.record import stored
from perdure.store import files, layout
from perdure.store.history import History
from perdure.store.inbox import Command, Inbox, Kind, earliest_change, hold_step, read_journal, send_command, whoever
from perdure.store.records import State
from perdure.store.status import Status, read_status

POLL_SECONDS = 0.05


class Control:
    """Each method returns its step, or None if a running worker has not reached a boundary within `wait` seconds.

    The command is durable either way. One for a run that is not running waits in the inbox for its next attempt.
    """

    def __init__(self, index: RunIndex, wanted: str, by: str | None, wait: float | None) -> None:
        record = index[wanted]
        if record.state == State.PRUNED:
            raise BadInput(f"{record.name} has been pruned by its search. To train it further, fork it.")
        begun = stored(record).folder
        self._index = index
        self._spec = stored(record).spec or (begun.spec() if begun else index.specs[record.id])
        self._run = begun or index.folder.place(record.name, record.id)
        self._by = by or whoever()
        self._wait = wait

    def steer(self, values: Mapping[str, Any]) -> int | None:
        """The first step that uses the values."""
        history, status = self._unfinished("steered", needs_loop=True)
        steerable = self._index.steerable
        plain = dict(values) if too_deep(dict(values)) else to_plain(values)
        tables = {name: value for name, value in plain.items() if name not in steerable and not too_deep(value)}
        plain = {name: plain[name] for name in plain if name not in tables}
        plain |= {".".join(path): value for path, value in flatten(tables)}
        check_changes(plain, steerable)
        if any(command.kind is Kind.STOP for command in Inbox(self._run).commands()):
            raise BadInput(f"{self._spec.name} has been told to stop, so no further step would use the change.")
        step = 0 if status.state is State.RUNNING else self._next_change(history)
        return self._answer(self._send(Kind.STEER, values=plain, step=step), self._next_change)

    def stop(self) -> int | None:
        """The run's last step."""
        history, status = self._unfinished("stopped", needs_loop=True)
        step = 0 if status.state is State.RUNNING else self._last_step(history)
        return self._answer(self._send(Kind.STOP, step=step), self._last_step)

    def save(self) -> int | None:
        """The step of the checkpoint. A run that is not running has nothing unsaved."""
        history, status = self._unfinished("saved", needs_loop=True)
        if status.state is not State.RUNNING:
            return history.resume_step()
        return self._answer(self._send(Kind.SAVE), History.resume_step)

    def pause(self) -> int | None:
        """The step at which the run is paused."""
        self._unfinished("paused")
        if hold_step(Inbox(self._run).commands()) != 0:
            self._send(Kind.PAUSE)
        return self._until(lambda history, status: None if status.state is State.RUNNING else status.step)

    def resume(self) -> int:
        """The step that it will continue from."""
        history, _ = self._unfinished("resumed")
        if hold_step(Inbox(self._run).commands()) is not None:
            self._send(Kind.RESUME)
        return history.resume_step()

    def _unfinished(self, verb: str, *, needs_loop: bool = False) -> tuple[History, Status]:
        name = self._spec.name
        history = History(self._run)
        status = read_status(history)
        if needs_loop and self._spec.identity.command is not None and (verb == "steered" or status.steps is None):
            until = "" if verb == "steered" else " until it has begun a perdure.loop"
            raise BadInput(f"{name} runs a command, which cannot be {verb}{until}. It can be paused and resumed.")
        if status.state.finished:
            raise BadInput(f"{name} is {status.state}, so it cannot be {verb}. To train it further, fork it.")
        return history, status

    def _send(self, kind: Kind, **details: Any) -> Command:
        if not disk.is_folder(self._run.path):
            self._run = self._index.folder.create(self._spec)  # The run has not begun.
        return send_command(self._run, kind, self._by, **details)

    def _next_change(self, history: History) -> int:
        journal = read_journal(history)
        known = {entry.id for entry in journal}
        waiting = [command for command in Inbox(self._run).commands() if command.id not in known]
        return earliest_change(journal + waiting, max(history.resume_step(), self._spec.identity.forked_at))

    def _last_step(self, history: History) -> int:
        return max(self._next_change(history) - 1, self._spec.identity.forked_at + 1)

    def _answer(self, command: Command, foresee: Callable[[History], int]) -> int | None:
        def answered(history: History, status: Status) -> int | None:
            entry = next((entry for entry in read_journal(history) if entry.id == command.id), None)
            if entry is not None:
                files.sync(history.attempts[-1] / layout.JOURNAL)  # The worker may not have synced it yet.
                if entry.refused is not None:
                    raise BadInput(f"{self._spec.name} refused the change: {entry.refused}")
                return entry.step
            if status.state.finished and command.kind is Kind.STEER:
                raise BadInput(
                    f"{self._spec.name} finished before the change reached it. To train it further, fork it."
                )
            if status.state.finished:
                return status.step
            return None if status.state is State.RUNNING else foresee(history)

        return self._until(answered)

    def _until(self, answered: Callable[[History, Status], int | None]) -> int | None:
        began = time.monotonic()
        while True:
            history = History(self._run)
            step = answered(history, read_status(history))
            if step is not None or (self._wait is not None and time.monotonic() - began >= self._wait):
                return step
            time.sleep(min(1.0, POLL_SECONDS + (time.monotonic() - began) / 20))
