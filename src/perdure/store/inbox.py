"""What clients ask of a run, in its inbox, and what its worker has applied, in its journal.

The config at a step is a pure function of the first config and the journal.
"""

import enum
import getpass
import json
import os
import socket
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from perdure.config.values import Values
from perdure.errors import BadInput, Damaged
from perdure.store import files, layout
from perdure.store.history import History
from perdure.store.layout import AttemptFolder, RunFolder
from perdure.store.records import Heartbeat, Record

MAX_COMMANDS = 10_000
MAX_COMMAND_BYTES = 65_536


class LostJournal(Damaged):
    pass


class Kind(enum.StrEnum):
    STEER = "steer"
    STOP = "stop"
    SAVE = "save"
    PAUSE = "pause"
    RESUME = "resume"


@dataclass(frozen=True, kw_only=True)
class Command(Record):
    """Requested in the inbox; applied once it is in the journal. Pauses change no bit, and are not journalled."""

    id: str
    kind: Kind
    by: str
    time: float
    #: Absolute values, by dotted name.
    values: Values = field(default_factory=dict)
    #: For `steer`, the first step that uses the values. For the others, the step after which it happens.
    #: In the inbox it is the earliest such step, and 0 means as soon as possible.
    step: int = 0
    #: In the journal, why nothing was changed.
    refused: str | None = None

    @property
    def steers(self) -> bool:
        return self.kind in (Kind.STEER, Kind.STOP) and self.refused is None


def whoever() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        user = "someone"
    return f"{user}@{socket.gethostname()}"


def send_command(run: RunFolder, kind: Kind, by: str, *, values: Values | None = None, step: int = 0) -> Command:
    """Write a command durably. Its name sorts after all earlier ones, whatever the sender's clock says."""
    numbers = [int(name.partition("-")[0]) for name in _names(run)]
    # A run with a full inbox can still be stopped, and so can never be stuck in a pause.
    if len(numbers) >= MAX_COMMANDS and kind is not Kind.STOP:
        raise BadInput(f"The run has had {MAX_COMMANDS:,} commands, which is the limit. Fork it to continue steering.")
    id = f"{max(numbers, default=0) + 1:06d}-{os.urandom(4).hex()}"
    command = Command(id=id, kind=kind, by=by[:200], time=time.time(), values=values or {}, step=step)
    text = json.dumps(vars(command)).encode()
    if len(text) > MAX_COMMAND_BYTES:
        raise BadInput(f"A command may have {MAX_COMMAND_BYTES:,} bytes, and this one has {len(text):,}.")
    files.make_folder(run.inbox)
    files.write_file(run.inbox / f"{id}.json", [text])
    return command


def _names(run: RunFolder) -> list[str]:
    return sorted(n for n in files.names_in(run.inbox) if n.endswith(".json") and n.partition("-")[0].isdecimal())


class Inbox:
    """Reads each file once."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._read: dict[str, Command | None] = {}
        #: The ids of the commands that cannot be read, and so are ignored.
        self.damaged: list[str] = []

    def commands(self) -> list[Command]:
        names = _names(self._run)
        for name in names:
            if name not in self._read:
                try:
                    # NFS may list a name before it opens it, so one that is not found is tried again the next time.
                    if (command := Command.read(self._run.inbox / name)) is not None:
                        self._read[name] = command
                except Damaged:
                    self._read[name] = None
                    self.damaged.append(name.removesuffix(".json"))
        return [command for name in names if (command := self._read.get(name))]


def hold_step(commands: Sequence[Command]) -> int | None:
    """The step at which the run should pause, if any. A stop cancels a pause, so that it can end the run."""
    holds = [command for command in commands if command.kind in (Kind.PAUSE, Kind.RESUME)]
    if not holds or holds[-1].kind is Kind.RESUME or any(command.kind is Kind.STOP for command in commands):
        return None
    return holds[-1].step


def is_held(commands: Sequence[Command], history: History) -> bool:
    step = hold_step(commands)
    return step is not None and history.resume_step() >= step


def journal_length(history: History) -> int | None:
    """How many entries the journal has at least. None if that is not known."""
    latest = history.attempts[-1]
    report = latest.outcome() or latest.heartbeat() or Heartbeat()
    return max((count for count in (history.starts[-1].journal, report.journal) if count is not None), default=None)


def read_journal(history: History, at_least: int = 0) -> list[Command]:
    """Each attempt begins with a copy of the journal so far, so the highest one's is the whole of it.

    An earlier one's stands in if it has all the entries. Otherwise this raises `Damaged`.
    """
    if not history.attempts:
        return []
    known = journal_length(history)
    wanted = max(known or 0, at_least)
    for attempt in reversed(history.attempts if known is not None else history.attempts[-1:]):
        entries = journal_of(attempt)
        if entries is not None and len(entries) >= wanted:
            return entries
    if not wanted and not _names(history.run):
        return []  # It was never told anything.
    raise LostJournal(
        f"{layout.JOURNAL} of attempt {history.attempts[-1].number} has lost entries, so it is not known how the run "
        "was steered. Restore the file, or start from scratch with --force"
    )


@files.retried
def journal_of(attempt: AttemptFolder) -> list[Command] | None:
    """None if it cannot be parsed."""
    try:
        with open(f"{attempt.path}/{layout.JOURNAL}", "rb", buffering=0) as file:
            # What follows the last newline is a torn entry, which was never applied.
            return [Command.parse(json.loads(line)) for line in file.read().split(b"\n")[:-1]]
    except FileNotFoundError:
        return []
    except ValueError:
        return None


def steered_values(journal: Iterable[Command]) -> list[tuple[int, Values]]:
    """Each change, with the first step that uses it."""
    return [(entry.step, entry.values) for entry in journal if entry.kind is Kind.STEER and entry.steers]


def journal_bytes(entries: Iterable[Command]) -> bytes:
    return b"".join(json.dumps(vars(entry)).encode() + b"\n" for entry in entries)


def earliest_change(commands: Iterable[Command], completed: int) -> int:
    """The first step that a new change may affect. It is never before an earlier change's step."""
    steps = [command.step for command in commands if command.kind is Kind.STEER and command.refused is None]
    return max([completed + 1, *steps])
