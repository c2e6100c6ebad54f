"""A finished run trained again from a checkpoint, for snapshots that it never saved. It is no part of its history."""

import itertools
import shutil
import time
from dataclasses import dataclass

from perdure import disk
from perdure.config.identity import text_digest
from perdure.config.values import canonical
from perdure.errors import Damaged
from perdure.processes import Process
from perdure.store import claims, files, forks, frozen, layout
from perdure.store.history import History
from perdure.store.inbox import journal_bytes, read_journal
from perdure.store.layout import RunFolder
from perdure.store.records import Cause, Outcome, Record, Start, State


@dataclass(frozen=True, kw_only=True)
class Replay(Record):
    steps: list[int]
    #: The run's final digest. A replay is done only if it reaches the same.
    digest: str


def read_replay(folder: RunFolder) -> Replay | None:
    """None for the folder of a run itself."""
    replay = Replay.read(folder.replay_file)
    if replay is None and folder.is_replay:
        raise Damaged(f"{folder.replay_file} is missing")
    return replay


def place(run: RunFolder, replay: Replay) -> RunFolder:
    """One that has failed is never resumed, since its checkpoints may be what went wrong."""
    name = text_digest(canonical(vars(replay)).encode())
    places = (run.replay(f"{name}-{number}") for number in itertools.count(1))
    return next(folder for folder in places if _outcome(folder) is None)


def _outcome(replay: RunFolder) -> Outcome | None:
    """None if it can still continue."""
    try:
        outcome = History(replay).attempts and replay.latest_outcome()
        if disk.is_folder(replay.path) and not (outcome and outcome.state.finished):
            read_replay(replay)
            replay.spec()
    except Damaged as error:
        return Outcome(state=State.FAILED, error=str(error))
    return outcome if outcome and outcome.state is not State.INTERRUPTED else None


def replay_error(run: RunFolder) -> str | None:
    """Of the replay that ended last, if it failed."""
    ended = [replay for replay in run.replays() if _outcome(replay)]
    outcome = _outcome(max(ended, key=lambda replay: replay.attempts_folder.stat().st_mtime)) if ended else None
    return outcome.error if outcome and outcome.state is State.FAILED else None


def create(run: RunFolder, folder: RunFolder, replay: Replay) -> None:
    def fill(prepared: RunFolder) -> None:
        history = History(run)
        files.write_json(prepared.spec_file, run.spec())
        files.write_json(prepared.assumed_file, run.assumed())
        files.write_json(prepared.replay_file, replay)
        forks.inherit(history, replay.steps[0] - 1, prepared)
        hand_journal_on(history, prepared)

    folder.create(fill)


def hand_journal_on(history: History, copy: RunFolder) -> None:
    """So that a copy of the run is steered as the run was. If it begins from step 0, it gets an attempt for that."""
    if not copy.attempts():
        owner = Process.current()
        start = Start(token=forks.INHERITED, owner=owner, time=time.time(), resumed=0, environment={}, warnings=[])
        claims.claim(copy, 1, start)
        files.write_json(copy.attempt(1) / layout.OUTCOME, Outcome(state=State.INTERRUPTED, cause=Cause.FORK))
    files.write_file(copy.attempt(1) / layout.JOURNAL, [journal_bytes(read_journal(history))])


def clean_up(replay: RunFolder, *, trusted: bool) -> None:
    """Once it has ended, only its log and its trusted snapshots are of use."""
    for attempt in replay.attempts():
        for name in (layout.CHECKPOINTS, layout.SNAPSHOTS, *(() if trusted else (layout.WINDOW,))):
            shutil.rmtree(attempt / name, ignore_errors=True)
        for name in (layout.METRICS, layout.SYSTEM_METRICS, layout.MEDIA_INDEX, layout.LOOSE_MEDIA_INDEX):
            (attempt / name).unlink(missing_ok=True)
    shutil.rmtree(replay.media, ignore_errors=True)
    frozen.prune(replay)
