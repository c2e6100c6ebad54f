"""A worker's side of steering: it journals commands, and gives the config for each step."""

import dataclasses
import math
import os
from collections import deque
from collections.abc import Callable
from typing import Any

from perdure.config.identity import Identity
from perdure.config.schema import ConfigType
from perdure.config.steering import check_changes, config_at, steered
from perdure.config.validation import Invalid
from perdure.config.values import flatten, lookup
from perdure.errors import BadInput
from perdure.formatting import listing
from perdure.store import files, layout
from perdure.store.inbox import (
    Command,
    Inbox,
    Kind,
    earliest_change,
    hold_step,
    journal_bytes,
    journal_of,
    send_command,
    steered_values,
)
from perdure.store.layout import AttemptFolder, RunFolder
from perdure.training.background_io import BackgroundIO


class Steering:
    def __init__(
        self,
        run: RunFolder,
        attempt: AttemptFolder,
        journal: list[Command],
        kind: ConfigType,
        identity: Identity,
        resumed: int,
        pause_after: int | None,
    ) -> None:
        self._run = run
        self._inbox = Inbox(run)
        self._io = BackgroundIO("inbox")
        #: The inbox as it was last read. The I/O thread replaces it.
        self._commands: list[Command] | None = None
        self._file = attempt / layout.JOURNAL
        self._journal = list(journal)
        self._journalled = {entry.id for entry in journal}
        self._kind = kind
        self._own = identity.config
        self.forked_at = identity.forked_at
        self._last_step = identity.last_step
        self.eras_ends = [era["until"] for era in identity.lineage or []]
        #: In the attempt that begins a fork's own steps: each value that differs from its parent's, from and to.
        self.forked_with: dict[str, tuple[Any, Any]] = {}
        if identity.lineage and resumed == self.forked_at:
            theirs = config_at(resumed, {}, [], identity.lineage)
            pairs = {".".join(path): (lookup(theirs, path), value) for path, value in flatten(identity.config)}
            self.forked_with = {name: (old, new) for name, (old, new) in pairs.items() if old != new}
        #: The fields that this attempt is the first to change, each with its step. It is read from another thread.
        self.applied: dict[str, int] = {}
        #: Of refusals, which whoever steered a run that was not running would not see otherwise.
        self.warnings: list[str] = []
        # The loop does at least one step, so that the code after it finds the loop's variables.
        self._first_own_step = max(resumed, identity.forked_at) + 1
        self._pause_after = pause_after if (pause_after or 0) >= self._first_own_step else None
        self._hold: int | None = None
        self._saves: list[Command] = []
        #: While a fork replays an ancestor, the step at which that ends.
        self.replay_until: float = math.inf
        self.stop_after: float = min((e.step for e in journal if e.kind is Kind.STOP), default=math.inf)

        self.values, changes = self._own, steered_values(self._journal)
        if (era := next((era for era in identity.lineage or [] if era["until"] > resumed), None)) is not None:
            self.replay_until, self.values, changes = era["until"], era["config"], era["changes"]
        self._coming = deque((step, values) for step, values in changes)
        #: What the function sees. Setup code sees the first config, whatever has been steered since.
        self.config: Any = self._build()
        #: No boundary before this step has anything to do here.
        self.due: float = 0

    def _build(self) -> Any:
        try:
            return self._kind.build(self.values)
        except Invalid as problem:
            raise BadInput(f"The run's config does not fit the code as it is now: {problem}") from None

    def length(self, given: int) -> int:
        """Of the loop. An experiment's fork ends at its own last step, whatever the function asks for."""
        if self._last_step is None:
            return given
        if self.replay_until != math.inf:
            return max(given, int(self.replay_until))
        if given != self._last_step:
            self.warnings.append(
                f"this fork ends after step {self._last_step}, but its loop was given {given} steps, so a schedule "
                'based on that number is wrong. Read the number of steps from "steps" in the config, which a fork '
                "sets to its last step"
            )
        return self._last_step

    def poll(self, completed: int) -> None:
        """Journal the commands that are new. While the file system stalls, none is seen, and training continues."""
        if self._commands is None:
            # A command that was sent while the run was not running has been promised its step.
            self._commands = self._inbox.commands()
        elif not self._io.busy:
            self._io.run(self._read_inbox)
        inbox = self._commands
        self._hold = hold_step(inbox)
        new = [command for command in inbox if command.id not in self._journalled]
        self._saves = [command for command in new if command.kind is Kind.SAVE]
        for command in new:
            earliest = earliest_change(self._journal, max(completed, self._first_own_step - 1))
            if command.kind is Kind.STEER:
                self._steer(dataclasses.replace(command, step=max(command.step, earliest)))
            elif command.kind is Kind.STOP:
                last = int(min(self.stop_after, max(command.step, earliest - 1, self._first_own_step)))
                self._record(dataclasses.replace(command, step=last))
                self.stop_after = last
        self.due = 0

    def _read_inbox(self) -> None:
        try:
            self._commands = self._inbox.commands()
        except OSError as error:
            warning = (
                f"the run's inbox of commands could not always be read ({error.strerror}), so a command may have been "
                "applied late"
            )
            self.warnings += [] if warning in self.warnings else [warning]

    def _steer(self, command: Command) -> None:
        try:
            if command.step > self.stop_after:
                raise BadInput(f"The run stops after step {self.stop_after}.")
            check_changes(command.values, self._kind.steerable())
            earlier = [values for _, values in steered_values(self._journal)]
            resolved = self._kind.resolve(steered(self._own, [*earlier, command.values]))
        except Exception as error:  # The user's own validators may raise anything, and the run must continue.
            self._record(dataclasses.replace(command, refused=str(error)))
            self.warnings.append(f"a change to {listing(command.values)} was refused: {error}")
            return
        typed = {name: lookup(resolved, tuple(name.split("."))) for name in command.values}
        self._record(dataclasses.replace(command, values=typed))
        if self.replay_until == math.inf:
            self._coming.append((command.step, typed))

    def _record(self, entry: Command) -> None:
        """Durable before it is applied, or a crash could leave steps that no journal explains."""
        descriptor = files.open_for_append(self._file)
        try:
            files.write_all(descriptor, journal_bytes([entry]))
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        self._journal.append(entry)
        self._journalled.add(entry.id)

    def advance(self, completed: int) -> None:
        """Make `config` that of the next step."""
        changes = []
        while self._coming and self._coming[0][0] <= completed + 1:
            step, values = self._coming.popleft()
            changes.append(values)
            if step >= self._first_own_step:
                self.applied = dict.fromkeys(values, step) | self.applied
        if changes:
            self.values = steered(self.values, changes)
            self.config = self._build()
        if completed == self._pause_after:
            if self._hold is None:
                # Before the save: a run that is killed in between then stops here again, and does not run on.
                send_command(self._run, Kind.PAUSE, "--pause-after", step=completed)
                self._hold = hold_step(Inbox(self._run).commands())
            self._pause_after = None
        steps = [self.stop_after, self._pause_after, self._hold, self._coming[0][0] - 1 if self._coming else None]
        self.due = min(step for step in steps if step is not None)

    def last_step_shared_with(self, other: AttemptFolder) -> Callable[[], float]:
        """A function that gives the last step before a change which that attempt knew nothing of."""
        known = {entry.id for entry in journal_of(other) or ()}

        def last_step() -> float:
            new = [entry for entry in self._journal if entry.id not in known]
            return min((step - 1 for step, _ in steered_values(new)), default=math.inf)

        return last_step

    @property
    def journal_length(self) -> int:
        return len(self._journal)

    def holds(self, completed: int) -> bool:
        return self._hold is not None and completed >= self._hold

    @property
    def wants_save(self) -> bool:
        return bool(self._saves)

    def saved(self, step: int) -> None:
        """Answer the requests to save."""
        for command in self._saves:
            self._record(dataclasses.replace(command, step=step))
        self._saves = []
