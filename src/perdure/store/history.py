"""Which parts of which attempts make up a run's one history."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from perdure.config.fingerprints import Sources
from perdure.errors import Damaged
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
        self.starts: list[Start] = [*(before.starts if before else ()), *(attempt.start() for attempt in new)]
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

    def sources(self) -> list[Sources]:
        """The code that made each segment. An attempt whose work will be redone leaves no mark."""
        segments = self.segments
        if segments:
            latest = segments[-1].attempt
            outcome = latest.outcome()
            if outcome is not None and not outcome.state.finished and not latest.checkpoints():
                segments = segments[:-1]
        return [segment.attempt.sources() for segment in segments]
