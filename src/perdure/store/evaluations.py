"""A run's final window on disk: the snapshots that were planned and saved, and the score of each."""

import contextlib
import math
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from perdure.config.fingerprints import Sources
from perdure.config.window import Evaluation, check_size
from perdure.errors import BadInput, Damaged
from perdure.store import files, layout
from perdure.store.history import History, read_start
from perdure.store.layout import AttemptFolder, RunFolder, WindowFile
from perdure.store.metrics import Row, RowWriter, read_lines
from perdure.store.records import Record, State
from perdure.store.status import Status, ending

#: By metric: a value for each episode, None where it gave none; or one value for them all.
Numbers = dict[str, list[float | None]]


@dataclass(frozen=True, kw_only=True)
class Score(Record):
    step: int
    digest: str
    values: Numbers
    #: The `stamp_of` another trainer's file, which saves reading it again.
    stamp: list[int] | None = None

    def means(self) -> dict[str, float]:
        return {name: mean([v for v in values if v is not None]) for name, values in self.values.items()}

    def shares(self) -> dict[str, float]:
        """Of its episodes, those that have each metric."""
        return {name: 1 - values.count(None) / len(values) for name, values in self.values.items()}


def mean(values: list[float]) -> float:
    try:
        return math.fsum(values) / len(values)
    except OverflowError:
        return sum(value / len(values) for value in values)


def stamp_of(path: Path) -> list[int] | None:
    """None for a folder, whose time says nothing of its files."""
    status = path.stat()
    return None if stat.S_ISDIR(status.st_mode) else [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class ScoreWriter:
    def __init__(self, attempt: AttemptFolder) -> None:
        files.write_file(attempt / layout.SCORES, [])  # So that its name is durable too.
        self._rows = RowWriter(attempt / layout.SCORES)

    def append(self, score: Score) -> None:
        self._rows.append([vars(score)])
        self._rows.sync()

    def close(self) -> None:
        self._rows.close()


def read_scores(evaluation: RunFolder) -> Iterator[Score]:
    """Oldest first. A line that a kill tore is no score, and its snapshot is evaluated again."""
    for attempt in evaluation.attempts():
        for row in read_lines(attempt / layout.SCORES):
            with contextlib.suppress(msgspec.ValidationError):
                yield Score.parse(row)


def episode_rows(evaluation: RunFolder, digests: dict[int, str], episodes: int) -> Iterator[Row]:
    """In order of step. `episode` is None in a row that stands for all of them."""
    scores = {score.step: score for score in read_scores(evaluation) if digests.get(score.step) == score.digest}
    for step, score in sorted(scores.items()):
        rows = list(zip(*score.values.values(), strict=True))
        for episode, row in enumerate(rows):
            place = {"step": step, "episode": episode if len(rows) == episodes else None}
            yield place | {name: v for name, v in zip(score.values, row, strict=True) if v is not None} | place


def evaluator_sources(evaluation: RunFolder) -> list[Sources]:
    """The code of each attempt that made a score."""
    scored = [attempt for attempt in evaluation.attempts() if files.size_of(attempt / layout.SCORES)]
    return [attempt.sources(expected=True) for attempt in scored]


@dataclass(frozen=True, kw_only=True)
class Window:
    #: Of the evaluation. It need not exist yet.
    folder: RunFolder
    episodes: int
    planned: list[int] = field(default_factory=list)
    saved: dict[int, WindowFile] = field(default_factory=dict)
    #: For each step that has been evaluated, each metric's mean over its episodes.
    means: dict[int, dict[str, float]] = field(default_factory=dict)
    #: For each step that has been evaluated, the digest that was.
    digests: dict[int, str] = field(default_factory=dict)
    shares: dict[int, dict[str, float]] = field(default_factory=dict)
    #: Why it cannot be evaluated at all.
    problem: str | None = None

    @property
    def todo(self) -> list[WindowFile]:
        return [self.saved[step] for step in self.missing if step in self.saved]

    @property
    def missing(self) -> list[int]:
        return [step for step in self.planned if step not in self.means]

    @property
    def unsaved(self) -> list[int]:
        return [step for step in self.missing if step not in self.saved]

    def accounts(self) -> dict[str, int]:
        """In episodes."""
        planned, completed = len(self.planned), len(self.means)
        counts = {"planned": planned, "available": planned - len(self.unsaved), "completed": completed}
        return {name: count * self.episodes for name, count in (counts | {"missing": planned - completed}).items()}

    def metrics(self) -> dict[str, dict[str, float]]:
        """Over the snapshots that have been evaluated."""
        columns: dict[str, list[float]] = {}
        for means in self.means.values():
            for name, value in means.items():
                columns.setdefault(name, []).append(value)
        return {name: {"mean": mean(row), "min": min(row), "max": max(row)} for name, row in columns.items()}

    def sparse(self) -> dict[str, int]:
        """The metrics that some completed episodes lack, with the count of those that have them."""
        totals: dict[str, float] = {}
        for name, share in (pair for shares in self.shares.values() for pair in shares.items()):
            totals[name] = totals.get(name, 0) + share
        counts = {name: round(total * self.episodes) for name, total in totals.items()}
        return {name: count for name, count in counts.items() if count < len(self.means) * self.episodes}

    def state(self) -> tuple[str, str | None]:
        """`pending`, `running`, `failed`, `partial` (all that was saved is evaluated) or `done`; and any error."""
        if self.problem is not None:
            return "failed", self.problem
        if not self.todo:
            return "partial" if self.missing else "done", None
        if attempts := self.folder.attempts():
            try:
                outcome, alive = ending(attempts[-1], read_start(attempts[-1]))
            except Damaged as error:
                return "failed", f"{error}. To evaluate again, use perdure eval --force."
            if outcome is not None and outcome.state is State.FAILED:
                return "failed", outcome.error
            if alive is not False:
                return "running", None
        return "pending", None


def saved_snapshots(history: History) -> dict[int, WindowFile]:
    found: dict[int, WindowFile] = {}
    for segment in history.segments:
        found |= {file.step: file for file in segment.attempt.window() if segment.first < file.step <= segment.last}
    return found


def read_window(history: History, status: Status, evaluation: Evaluation) -> Window:
    """A run that has stopped early has the window of the steps that it did."""
    run, done = history.run, status.state is State.DONE
    about: dict[str, Any] = {"folder": run.evaluation(evaluation.hashed()), "episodes": evaluation.episodes}
    if done and status.steps is None:
        return Window(**about, problem="it does not loop over run.steps or perdure.loop, so it has no snapshots")
    try:
        planned = list(check_size(evaluation.steps(status.step if done else status.steps or 0)))
    except BadInput as error:
        return Window(**about, problem=str(error))
    saved = saved_snapshots(history)
    for replay in run.replays():
        with contextlib.suppress(Damaged):  # It is then not trusted.
            if (outcome := replay.latest_outcome()) is not None and outcome.state is State.DONE:
                saved = saved_snapshots(History(replay)) | saved
    # A score outlives its snapshot, so that evaluated ones may be deleted for room.
    wanted = set(planned)
    scores = (score for score in read_scores(about["folder"]) if score.step in wanted)
    valid = (score for score in scores if score.step not in saved or saved[score.step].digest == score.digest)
    return Window(**about, planned=planned, saved=saved, **tally(valid))


def tally(scores: Iterable[Score]) -> dict[str, Any]:
    """A window's `means`, `digests` and `shares`, in order of step."""
    found = sorted({score.step: (score.means(), score.digest, score.shares()) for score in scores}.items())
    return {name: {step: parts[n] for step, parts in found} for n, name in enumerate(("means", "digests", "shares"))}
