"""Which parts of which attempts make up a run's one history."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from perdure import disk
from perdure.config.fingerprints import Sources
from perdure.errors import Damaged
from perdure.processes import Process
from perdure.store import layout
from perdure.store.layout import AttemptFolder, CheckpointFile, RunFolder
from perdure.store.records import Start


@dataclass(frozen=True)
class Segment:
    """The steps after `first` and up to `last` are this attempt's."""

    attempt: AttemptFolder
    start: Start
    first: int
    last: float


class History:
    """The highest attempt is the authority. An older one counts up to the lowest step that a later one resumed from."""

    def __init__(self, run: RunFolder, before: "History | None" = None) -> None:
        """With `before`, only the attempts that have begun since are read."""
        self.run = run
        self.attempts: list[AttemptFolder] = [*before.attempts] if before else []
        new = run.attempts(after=self.attempts[-1].number if self.attempts else -1)
        self.attempts += new
        self.starts: list[Start] = [*(before.starts if before else ()), *map(read_start, new)]
        if not self.attempts and run.has_lost_its_attempts():
            raise Damaged(f"{run.attempts_folder} has been deleted or emptied, so all of the run's progress is lost")
        self.segments: list[Segment] = []
        limit = math.inf
        for attempt, start in zip(reversed(self.attempts), reversed(self.starts), strict=True):
            if start.resumed is not None and start.resumed < limit:
                self.segments.insert(0, Segment(attempt, start, start.resumed, limit))
                limit = start.resumed

    def checkpoints(self, among: Collection[int] | None = None) -> list[CheckpointFile]:
        """Oldest first. `among` has the numbers of the only attempts that may have any."""
        return [
            checkpoint
            for segment in self.segments
            if among is None or segment.attempt.number in among
            for checkpoint in segment.attempt.checkpoints()
            if checkpoint.step < segment.last or (checkpoint.step == segment.last and not checkpoint.final)
        ]

    def resumable(self) -> list[CheckpointFile]:
        return [checkpoint for checkpoint in self.checkpoints() if not checkpoint.final]

    def resume_step(self) -> int:
        return max((checkpoint.step for checkpoint in self.resumable()), default=0)

    def has_saved(self) -> bool:
        """Whether there should be a checkpoint to resume from, even if none is left."""
        if not self.segments:
            return False
        latest = self.segments[-1]
        beat = latest.attempt.heartbeat()
        return latest.first > 0 or (beat is not None and beat.saved > 0)

    def snapshot(self, key: str) -> Path:
        """A snapshot's key begins with its step."""
        step = int(key.partition("-")[0])
        for segment in self.segments:
            if step <= segment.last:
                return segment.attempt.snapshot(key)
        raise Damaged(f"{self.run.path} has no snapshot {key}")

    def lasting_segments(self) -> list[Segment]:
        """The segments, except the last one if all of its work will be done again."""
        if self.segments:
            latest = self.segments[-1].attempt
            outcome = latest.outcome()
            if outcome is not None and not outcome.state.finished and not latest.checkpoints():
                return self.segments[:-1]
        return self.segments

    def sources(self) -> list[Sources]:
        """The code that made each lasting segment."""
        return [segment.attempt.sources(expected=_has_lasting_work(segment)) for segment in self.lasting_segments()]


def _has_lasting_work(segment: Segment) -> bool:
    outcome = segment.attempt.outcome()
    return segment.last != math.inf or (outcome is not None and outcome.state.finished)


def read_start(attempt: AttemptFolder) -> Start:
    """If it is lost, the attempt's other files show from which step it counts."""
    try:
        return attempt.start()
    except Damaged:
        if not disk.is_folder(attempt.path):
            raise
    steps = [file.step for file in attempt.checkpoints()] + [file.step for file in attempt.window()]
    steps += [int(path.name.partition("-")[0]) for path, *_ in attempt.saved_files() if "-" in path.name]
    with (
        contextlib.suppress(FileNotFoundError, KeyError, TypeError, ValueError),
        open(attempt / layout.METRICS) as file,
    ):
        steps.append(json.loads(file.readline())["step"])
    outcome = attempt.outcome()
    resumed = max(0, min(steps) - 1) if steps else None
    if attempt.number == 1 or (not steps and outcome is not None and outcome.state.finished):
        resumed = 0
    owner = dataclasses.replace(Process.current(), host="an unknown host", pid=0)
    lost = f"{layout.START} of attempt {attempt.number} is lost, so its machine and library versions are unknown"
    return Start(token="lost", owner=owner, time=0.0, resumed=resumed, environment={}, warnings=[lost])
